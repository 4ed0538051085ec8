"""The constraints that llguidance matches."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from vllm_aici.generation import quotes
from vllm_aici.generation.checks import Check, Resumed
from vllm_aici.generation.constraints.base import Constraint, allowed_by, check_options, check_text
from vllm_aici.generation.grammars import dead_ends, gbnf, sql, yacc
from vllm_aici.generation.matcher import BYTE_MODE, Matcher, escape
from vllm_aici.generation.regexes import compile_regex
from vllm_aici.generation.regexes.check import RegexCheck
from vllm_aici.generation.regexes.outline import RegexOutliner, lone_regex
from vllm_aici.generation.schema import compile_schema, decoys
from vllm_aici.generation.schema.compiler import Style
from vllm_aici.generation.schema.fields import FieldCheck, compile_patterns
from vllm_aici.generation.schema.outline import JsonOutliner
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.text import decode_text
from vllm_aici.vocabulary import Vocabulary


class MatcherConstraint(Constraint):
    """The base of the constraints that work on bytes, and so admit any tokenization."""

    warnings: Sequence[str] = ()
    _own_checks: list[Check] | None = None  # none are left once a generation runs them

    def __init__(
        self,
        vocabulary: Vocabulary,
        what: str,
        lark: str,
        prefix: bytes,
        is_users: bool = False,
        canonical: bool = False,
    ) -> None:
        super().__init__(vocabulary, prefix=prefix)
        pattern = None if canonical else lone_regex(lark)
        outliner = RegexOutliner(vocabulary, pattern) if pattern else None
        self._matcher = Matcher(vocabulary, what, lark, prefix, is_users, canonical, outliner)

    def checks(self) -> list[Check]:
        self._own_checks = []
        before = bytes(self._matcher.text)
        return [Resumed(check, before) if before else check for check in self._make_checks()]

    def append_token(self, token: int) -> None:
        """Outside a generation, which could go back, failing a check raises `RuntimeError`."""
        super().append_token(token)
        if self._own_checks is None:
            self._own_checks = self._make_checks()
        text = cast(bytes, self._matcher.text)  # a check may be given a live buffer
        for check in self._own_checks:
            if fault := check.inspect(text, final=token in self.vocabulary.eos_ids):
                raise RuntimeError(f"the text breaks its constraint: {fault.reason}")

    def eos_allowed(self) -> bool:
        return self._matcher.is_complete()

    def eos_forced(self) -> bool:
        return self.eos_allowed() and self._matcher.allowed().size <= len(self.vocabulary.eos_ids)

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.bits[:] = self._matcher.allowed().mask

    def forced_tokens(self) -> list[int]:
        return self._matcher.forced_tokens()

    def _fits(self, token: int) -> bool:
        return self._matcher.accepts(token)

    def _advance(self, token: int) -> None:
        self._matcher.consume(token)

    def _retreat(self, count: int) -> None:
        self._matcher.rollback(count)
        self._own_checks = None if self._own_checks else self._own_checks

    def _make_checks(self) -> list[Check]:
        return []


class RegexConstraint(MatcherConstraint):
    """A whole match of `pattern`, in Python's syntax or Rust's. `\\d` and `\\w` are ASCII."""

    def __init__(self, vocabulary: Vocabulary, pattern: str, *, prefix: bytes = b"") -> None:
        self._pattern = check_text("a regex", pattern)
        lark, self._is_exact = compile_regex(pattern)
        super().__init__(vocabulary, "regex", lark, prefix)

    def _make_checks(self) -> list[Check]:
        return [] if self._is_exact else [RegexCheck(self._pattern)]


class OneOfConstraint(MatcherConstraint):
    """The bytes of one of `options`. Special tokens' spellings are plain text."""

    def __init__(
        self, vocabulary: Vocabulary, options: Iterable[str | bytes], *, prefix: bytes = b""
    ) -> None:
        if not (texts := check_options(options)):
            raise RuntimeError("bad options: the list is empty")
        pattern = "|".join(map(escape, texts))
        super().__init__(vocabulary, "options", f"{BYTE_MODE}start: /(?:{pattern})/", prefix)


class SubStrConstraint(MatcherConstraint):
    """One or more consecutive units of `template`, then `stop_at`, which is part of the output.

    `split` is the unit: "word" (whitespace separates words), "char" or "sentence".
    """

    examples = b"[]"

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str,
        stop_at: str = "",
        split: str = "word",
        *,
        prefix: bytes = b"",
    ) -> None:
        grammar = quotes.grammar(check_text("a substring's source", template), stop_at, split)
        super().__init__(vocabulary, "substring", grammar, prefix)


class CfgConstraint(MatcherConstraint):
    """A sentence of a grammar in AICI's dialect of yacc."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = yacc.to_lark(check_text("a grammar", grammar))
        super().__init__(vocabulary, "yacc grammar", lark, prefix)


class LarkConstraint(MatcherConstraint):
    """A sentence of a grammar in llguidance's dialect of Lark, which may name special tokens."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = dead_ends.mend(decode_text(check_text("a grammar", grammar)), "Lark grammar")
        super().__init__(vocabulary, "Lark grammar", lark, prefix, is_users=True)

    def captures(self) -> list[tuple[str, bytes]]:
        """The name and the text of each finished rule that is marked `[capture]`, in order."""
        return self._matcher.captures()


class GbnfConstraint(MatcherConstraint):
    """A sentence of a grammar in llama.cpp's notation."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = gbnf.to_lark(check_text("a grammar", grammar))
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
        whitespace: str | Style = "flexible",
        extra_keys: bool = False,
        patterns: Mapping[str, str] | None = None,
        max_retries: int = 4,
        *,
        prefix: bytes = b"",
        canonical: bool = False,
    ) -> None:
        Constraint.__init__(self, vocabulary, prefix=prefix)
        self._compiled = compile_schema(schema, whitespace, extra_keys)
        self._canonical = canonical
        self._patterns = compile_patterns(patterns or {}, self._compiled.root)
        self._max_retries = max_retries
        self._has_decoys = False
        self.warnings = self._compiled.warnings
        self.examples = self._compiled.examples
        self.retries: Counter[str] = Counter()

    @cached_property
    def _matcher(self) -> Matcher:  # type: ignore[override]
        """It is made at its first use, because only a generation can take a decoy back."""
        vocabulary, compiled = self.vocabulary, self._compiled
        is_generating = self._own_checks == [] and self.can_roll_back and not self._canonical
        self._has_decoys = (
            is_generating
            and compiled.lark_with_decoys != compiled.lark
            and decoys.are_possible(vocabulary)
        )
        lark = compiled.lark_with_decoys if self._has_decoys else compiled.lark
        outliner = JsonOutliner(vocabulary, compiled.root)
        return Matcher(
            vocabulary, "JSON Schema", lark, self.prefix, False, self._canonical, outliner
        )

    def _make_checks(self) -> list[Check]:
        checks: list[Check] = [decoys.DecoyCheck()] if self._has_decoys else []
        checks.append(self._compiled.check())
        if self._patterns:
            checks.append(FieldCheck(self._patterns, self._max_retries, self.retries))
        return checks


def _keeps(constraint: Constraint, *methods: str) -> bool:
    for name in methods:
        function = getattr(getattr(constraint, name), "__func__", None)
        if function is not vars(MatcherConstraint)[name]:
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
