"""The constraints that llguidance matches."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from vllm_aici.generation.checks import Check, Resumed
from vllm_aici.generation.constraints.base import Constraint, allowed_by, check_options, check_text
from vllm_aici.generation.grammars import dead_ends, gbnf, sql, yacc
from vllm_aici.generation.matcher import (
    BYTE_MODE,
    Matcher,
    escape,
    regex_terminal,
    run_terminal,
)
from vllm_aici.generation.outlines import Outliner
from vllm_aici.generation.regexes import compile_regex
from vllm_aici.generation.regexes.outline import RegexOutliner, lone_regex
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.schema.fields import FieldCheck
from vllm_aici.generation.schema.outline import JsonOutliner
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import Vocabulary


class MatcherConstraint(Constraint):
    """The base of the constraints that work on bytes, and so admit any tokenization."""

    warnings: Sequence[str] = ()

    def __init__(
        self,
        vocabulary: Vocabulary,
        what: str,
        grammar: str | dict[str, Any],
        prefix: bytes,
        is_users: bool = False,
        canonical: bool = False,
        outliner: Callable[[], Outliner] | None = None,
    ) -> None:
        super().__init__(vocabulary, prefix=prefix)
        if isinstance(grammar, str) and not canonical and (pattern := lone_regex(grammar)):
            outliner = partial(RegexOutliner, vocabulary, pattern)
        self._matcher = Matcher(vocabulary, what, grammar, prefix, is_users, canonical, outliner)
        self._own_checks: list[Check] | None = None  # none are left once a generation runs them

    def checks(self) -> list[Check]:
        self._own_checks = []
        before = self._matcher.text
        return [Resumed(check, before) if before else check for check in self._make_checks()]

    def append_token(self, token: int) -> None:
        """Outside a generation, which could go back, failing a check raises `RuntimeError`."""
        super().append_token(token)
        if self._own_checks is None:
            self._own_checks = self._make_checks()
        for check in self._own_checks:
            if fault := check.inspect(self._matcher.text, final=token in self.vocabulary.eos_ids):
                raise RuntimeError(f"the text breaks its constraint: {fault.reason}")

    def eos_allowed(self) -> bool:
        return self._matcher.is_complete()

    def eos_forced(self) -> bool:
        return self.eos_allowed() and self._matcher.must_end()

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.bits[:] = self._matcher.allowed().mask

    def forced_tokens(self) -> list[int]:
        return self._matcher.forced_tokens()

    def _fits(self, token: int) -> bool:
        return self._matcher.accepts(token)

    def _advance(self, token: int) -> None:
        self._matcher.consume(token)

    def _restart(self, tokens: list[int]) -> None:
        self._matcher.restart(tokens)
        self._own_checks = None if self._own_checks else self._own_checks

    def _make_checks(self) -> list[Check]:
        return []


class RegexConstraint(MatcherConstraint):
    """A whole match of `pattern`, in Python's syntax or Rust's. `\\d` and `\\w` are ASCII."""

    def __init__(self, vocabulary: Vocabulary, pattern: str, *, prefix: bytes = b"") -> None:
        self._pattern = check_text("a regex", pattern)
        self._compiled = compile_regex(pattern)
        super().__init__(vocabulary, "regex", self._compiled.lark, prefix)

    def _make_checks(self) -> list[Check]:
        return [*self._compiled.checks(self._pattern)]


class OneOfConstraint(MatcherConstraint):
    """The bytes of one of `options`. Special tokens' spellings are plain text."""

    def __init__(
        self, vocabulary: Vocabulary, options: Iterable[str | bytes], *, prefix: bytes = b""
    ) -> None:
        if not (texts := check_options(options)):
            raise RuntimeError("bad options: the list is empty")
        pattern = "|".join(map(escape, texts))
        super().__init__(vocabulary, "options", f"{BYTE_MODE}start: /(?:{pattern})/", prefix)


# For each unit of quotation: what stands between two units, and what a quote may not end in.
_SPLITS = {
    "word": (r"( +)", " "),
    "char": (r"", ""),
    "sentence": (
        r"((?<=[.!?])\s+|(?<=[.!?][\"')”’])\s+|(?<=[。！？])\s*|\s*\n\s*|^\s+|\s+$)",
        " \t\r\n",
    ),
}


class SubStrConstraint(MatcherConstraint):
    """One or more consecutive units of `template`, then `stop_at`, which is part of the output.

    `split` is the unit: "word" (only spaces separate words), "char" or "sentence".
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str,
        stop_at: str = "",
        split: str = "word",
        *,
        prefix: bytes = b"",
    ) -> None:
        if split not in _SPLITS:
            raise RuntimeError(f"bad substring split {split!r}: use one of {', '.join(_SPLITS)}")
        separator, blanks = _SPLITS[split]
        if not check_text("a substring's source", template).strip(blanks):
            raise RuntimeError("bad substring: the source has nothing to quote")
        chunks = [chunk for chunk in re.split(separator, template) if chunk]
        edge = f"[^{escape(blanks)}]" if blanks else "."
        grammar = (
            f"{BYTE_MODE}start: QUOTE\n"
            f"QUOTE: (RUN & /(?s:{edge}(.*{edge})?)/) {regex_terminal(escape(stop_at))}\n"
            f"RUN: {run_terminal(chunks)}"
        )
        super().__init__(vocabulary, "substring", grammar, prefix)


class CfgConstraint(MatcherConstraint):
    """A sentence of a grammar in AICI's dialect of yacc."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = yacc.to_lark(check_text("a grammar", grammar))
        super().__init__(vocabulary, "yacc grammar", lark, prefix)


class LarkConstraint(MatcherConstraint):
    """A sentence of a grammar in llguidance's dialect of Lark, which may name special tokens."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = dead_ends.mend(
            check_text("a grammar", grammar).removeprefix("\ufeff"), "Lark grammar"
        )
        super().__init__(vocabulary, "Lark grammar", lark, prefix, is_users=True)

    def captures(self) -> list[tuple[str, bytes]]:
        """The name and the text of each finished rule that is marked `[capture]`, in order."""
        return self._matcher.captures()


class GbnfConstraint(MatcherConstraint):
    """A sentence of a grammar in llama.cpp's notation."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = dead_ends.mend(gbnf.to_lark(check_text("a grammar", grammar)), "GBNF grammar")
        super().__init__(vocabulary, "GBNF grammar", lark, prefix)


class SqlConstraint(MatcherConstraint):
    """A `SELECT` that SQLite can prepare, given these tables and the columns of each."""

    def __init__(self, vocabulary: Vocabulary, tables: sql.Tables, *, prefix: bytes = b"") -> None:
        self._tables = tables
        super().__init__(vocabulary, "tables", sql.grammar(tables), prefix)

    def _make_checks(self) -> list[Check]:
        return [sql.PrepareCheck(self._tables)]


class JsonConstraint(MatcherConstraint):
    """JSON that is valid under `schema`: a dict, a bool, or JSON text.

    `whitespace` is "flexible", "spaced" (an optional space after each comma and colon) or
    "compact". With `extra_keys`, an object may have undeclared keys even where its schema does not
    invite them. `patterns` maps paths to regexes that the fields there must match; a field is
    written again up to `max_retries` times, as `retries` counts.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        schema: Mapping[str, Any] | bool | str,
        whitespace: str = "flexible",
        extra_keys: bool = False,
        patterns: Mapping[str, str] | None = None,
        max_retries: int = 4,
        *,
        prefix: bytes = b"",
    ) -> None:
        self._compiled = compile_schema(schema, whitespace, extra_keys)
        self._patterns = patterns
        self._max_retries = max_retries
        self.warnings = self._compiled.warnings
        self.retries: Counter[str] = Counter()
        outliner = partial(JsonOutliner, vocabulary, self._compiled.root)
        super().__init__(vocabulary, "JSON Schema", self._compiled.lark, prefix, outliner=outliner)

    def _make_checks(self) -> list[Check]:
        if not self._patterns:
            return [self._compiled.check()]
        return [self._compiled.check(), FieldCheck(self._patterns, self._max_retries, self.retries)]


def _keeps(constraint: Constraint, *methods: str) -> bool:
    for name in methods:
        if (
            getattr(getattr(constraint, name), "__func__", None)
            is not vars(MatcherConstraint)[name]
        ):
            return False
    return True


def mask_of(constraint: Constraint, vocabulary: Vocabulary) -> bytes:
    """`allowed_by` as bytes."""
    if _keeps(constraint, "allow_tokens"):
        allowed = constraint._matcher.allowed()  # type: ignore[attr-defined]
        if allowed.size:
            return allowed.mask
    return bytes(allowed_by(constraint, vocabulary).bits)


def matcher_of(constraint: Constraint | None) -> Matcher | None:
    """The matcher that has all the say. A subclass expects its methods to see every token."""
    methods = "allow_tokens", "append_token", "eos_allowed", "eos_forced", "forced_tokens"
    if isinstance(constraint, MatcherConstraint) and _keeps(constraint, *methods):
        return constraint._matcher
    return None
