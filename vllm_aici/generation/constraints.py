"""Constraints: which tokens may come next.

Each takes the `Vocabulary` first, and has AICI's five methods and `forced_tokens`. With `prefix`,
the output must start with those bytes, and the constraint begins after them (token healing).

A bad pattern, grammar or schema raises `RuntimeError` with the cause. So do passing one of
llguidance's limits, and appending a token that is not allowed. Every EOS id of the model counts
as EOS, and appending one changes nothing.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from vllm_aici.generation import yacc
from vllm_aici.generation.checks import Check, Resumed
from vllm_aici.generation.compiled import token_trie
from vllm_aici.generation.grammars import dead_ends, gbnf, sql
from vllm_aici.generation.matcher import (
    BYTE_MODE,
    BYTES,
    Matcher,
    escape,
    regex_terminal,
    run_terminal,
)
from vllm_aici.generation.regexes import compile_regex
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.schema.fields import FieldCheck
from vllm_aici.generation.schema.outline import Outline, enders
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.vocabulary import Vocabulary


def preload(vocabulary: Vocabulary) -> None:
    """Build what all constraints share. The zygote calls this once, so that no run pays for it."""
    token_trie(vocabulary)
    token_trie(BYTES)
    enders(vocabulary)
    vocabulary.tokens_containing(b" ")


class Constraint:
    """Any text, or EOS. `prefix` holds the healing bytes that are still to come."""

    can_roll_back = True

    def __init__(self, vocabulary: Vocabulary, *, prefix: bytes = b"") -> None:
        self.vocabulary = vocabulary
        self.prefix = self._first_prefix = prefix
        self.appended: list[int] = []

    def eos_allowed(self) -> bool:
        """Whether the text so far is a complete match. It computes no mask."""
        return not self.prefix

    def eos_forced(self) -> bool:
        """Whether EOS is allowed, and nothing else is."""
        return False

    def token_allowed(self, token: int) -> bool:
        if token in self.vocabulary.eos_ids:
            return self.eos_allowed()
        return 0 <= token < self.vocabulary.size and self._fits(token)

    def append_token(self, token: int) -> None:
        if not self.token_allowed(token):
            shown = self.vocabulary.tokens_repr([token])
            raise RuntimeError(f"the constraint does not allow token {token}, {shown}")
        if token not in self.vocabulary.eos_ids:
            self._advance(token)
            self.appended.append(token)
            self.prefix = self.prefix[len(self.vocabulary.tokens[token]) :]

    def allow_tokens(self, ts: TokenSet) -> None:
        """Make `ts` the set of allowed tokens, whatever it held."""
        if self.prefix:
            ts.bits[:] = self.vocabulary.tokens_that_may_begin(self.prefix)
        else:
            ts.bits[:] = self.vocabulary.text_mask

    def forced_tokens(self) -> list[int]:
        """The text that must come next, canonically tokenized; never an EOS. It appends nothing.

        A tail that a longer allowed token could cover is left to be sampled.
        """
        return []

    def checks(self) -> list[Check]:
        """What the masks leave to be checked, for one generation."""
        return []

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens, not counting an EOS."""
        del self.appended[len(self.appended) - count :]
        self.prefix = self._first_prefix[len(self.vocabulary.detokenize(self.appended)) :]
        self._restart(self.appended)

    def _fits(self, token: int) -> bool:
        text = self.vocabulary.tokens[token]
        return bool(text) and (text.startswith(self.prefix) or self.prefix.startswith(text))

    def _advance(self, token: int) -> None:
        pass

    def _restart(self, tokens: list[int]) -> None:
        """Begin again, and advance by `tokens`."""


class ChooseConstraint(Constraint):
    """One of `options`, in its own tokenization only. Special tokens' spellings are recognized.

    `options` holds the token lists that still fit, and `ptr` counts the tokens appended. As in
    AICI, `allow_tokens` adds to the set, where other constraints replace it, and an empty list
    gives an EOS.
    """

    def __init__(
        self, vocabulary: Vocabulary, options: Iterable[str | bytes], *, prefix: bytes = b""
    ) -> None:
        super().__init__(vocabulary, prefix=prefix)
        self.options = [vocabulary.tokenize(prefix + option) for option in _options(options)]
        if not self.options:
            self.options = [[*vocabulary.tokenize(prefix), vocabulary.eos_ids[0]]]
        self._all_options = self.options
        self.ptr = 0

    def eos_allowed(self) -> bool:
        return any(len(option) == self.ptr for option in self.options)

    def eos_forced(self) -> bool:
        return all(len(option) == self.ptr for option in self.options)

    def token_allowed(self, token: int) -> bool:
        return self._fits(token) or super().token_allowed(token)

    def append_token(self, token: int) -> None:
        # An option may spell an EOS, which is then one of its tokens like any other.
        if token in self.vocabulary.eos_ids and self._fits(token):
            self._advance(token)
        else:
            super().append_token(token)

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.add_mask(self.vocabulary.mask_of(self._next_tokens()))
        if self.eos_allowed():
            ts.add_mask(self.vocabulary.eos_mask)

    def forced_tokens(self) -> list[int]:
        columns = zip(*(option[self.ptr :] for option in self.options), strict=False)
        shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
        return list(takewhile(lambda token: token not in self.vocabulary.eos_ids, shared))

    def decided_next(self) -> bool:
        """Whether one more token leaves a single option, so that the rest is forced."""
        following = [tuple(option[self.ptr : self.ptr + 1]) for option in self.options]
        return len(set(following)) == len(following)

    def _next_tokens(self) -> set[int]:
        return {option[self.ptr] for option in self.options if len(option) > self.ptr}

    def _fits(self, token: int) -> bool:
        return token in self._next_tokens()

    def _advance(self, token: int) -> None:
        self.options = [o for o in self.options if o[self.ptr : self.ptr + 1] == [token]]
        self.ptr += 1

    def _restart(self, tokens: list[int]) -> None:
        self.options = [o for o in self._all_options if o[: len(tokens)] == tokens]
        self.ptr = len(tokens)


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
        outliner: Callable[[], Outline] | None = None,
    ) -> None:
        super().__init__(vocabulary, prefix=prefix)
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
        eos_count = len(self.vocabulary.eos_ids)
        return self.eos_allowed() and self._matcher.allowed().size <= eos_count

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
        self._pattern = _text("a regex", pattern)
        self._compiled = compile_regex(pattern)
        super().__init__(vocabulary, "regex", self._compiled.lark, prefix)

    def _make_checks(self) -> list[Check]:
        return [*self._compiled.checks(self._pattern)]


class OneOfConstraint(MatcherConstraint):
    """The bytes of one of `options`. Special tokens' spellings are plain text."""

    def __init__(
        self, vocabulary: Vocabulary, options: Iterable[str | bytes], *, prefix: bytes = b""
    ) -> None:
        if not (texts := _options(options)):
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
        if not _text("a substring's source", template).strip(blanks):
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
        lark = yacc.to_lark(_text("a grammar", grammar))
        super().__init__(vocabulary, "yacc grammar", lark, prefix)


class LarkConstraint(MatcherConstraint):
    """A sentence of a grammar in llguidance's dialect of Lark, which may name special tokens."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = dead_ends.mend(_text("a grammar", grammar).removeprefix("\ufeff"), "Lark grammar")
        super().__init__(vocabulary, "Lark grammar", lark, prefix, is_users=True)

    def captures(self) -> list[tuple[str, bytes]]:
        """The name and the text of each finished rule that is marked `[capture]`, in order."""
        return self._matcher.captures()


class GbnfConstraint(MatcherConstraint):
    """A sentence of a grammar in llama.cpp's notation."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, *, prefix: bytes = b"") -> None:
        lark = dead_ends.mend(gbnf.to_lark(_text("a grammar", grammar)), "GBNF grammar")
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

    `whitespace` is "spaced" (an optional space after each comma and colon), "flexible" or
    "compact". `patterns` maps paths to regexes that the fields there must match; a field is written
    again up to `max_retries` times, as `retries` counts.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        schema: Mapping[str, Any] | bool | str,
        whitespace: str = "spaced",
        patterns: Mapping[str, str] | None = None,
        max_retries: int = 4,
        *,
        prefix: bytes = b"",
    ) -> None:
        self._compiled = compile_schema(schema, whitespace)
        self._patterns = patterns
        self._max_retries = max_retries
        self.warnings = self._compiled.warnings
        self.retries: Counter[str] = Counter()
        outliner = partial(Outline, self._compiled.root, vocabulary.index.longest)
        super().__init__(vocabulary, "JSON Schema", self._compiled.lark, prefix, outliner=outliner)

    def _make_checks(self) -> list[Check]:
        if not self._patterns:
            return [self._compiled.check()]
        return [self._compiled.check(), FieldCheck(self._patterns, self._max_retries, self.retries)]


class DynamicLexer(Constraint):
    """Free text in which every identifier is one that was added. EOS may only follow one.

    An identifier is `[A-Za-z_][A-Za-z0-9_]*`, with `additional_id_chars` allowed anywhere in it.
    """

    can_roll_back = False  # its state outlasts a generation

    def __init__(self, vocabulary: Vocabulary, additional_id_chars: str = "") -> None:
        super().__init__(vocabulary)
        self._first = "A-Za-z_" + escape(additional_id_chars)
        self._identifier = re.compile(f"[{self._first}][{self._first}0-9]*".encode())
        self._known: set[bytes] = set()
        self._word = b""  # the identifier that the text so far ends in
        self._compiled: Matcher | None = None

    def add(self, identifier: str) -> None:
        """Allow `identifier` from now on, also in the middle of a generation."""
        word = identifier.encode()
        if not self._identifier.fullmatch(word):
            raise RuntimeError(f"{identifier!r} is not an identifier")
        if word not in self._known:
            self._known.add(word)
            self._compiled = None

    def constraint(self) -> Constraint:
        """The lexer itself, as all of its constraints share one state."""
        return self

    def eos_allowed(self) -> bool:
        return self._word in self._known

    def allow_tokens(self, ts: TokenSet) -> None:
        ts.bits[:] = self._matcher().allowed().mask
        if not self.eos_allowed():
            ts.remove_mask(self.vocabulary.eos_mask)

    def _fits(self, token: int) -> bool:
        return self._matcher().accepts(token)

    def _advance(self, token: int) -> None:
        self._matcher().consume(token)
        text = self._word + self.vocabulary.tokens[token]
        ending = (m[0] for m in self._identifier.finditer(text) if m.end() == len(text))
        self._word = next(ending, b"")

    def _matcher(self) -> Matcher:
        if self._compiled is None:
            pattern = f"[^{self._first}]*"
            if self._known:
                word = f"({'|'.join(map(escape, sorted(self._known)))})"
                pattern = f"([^{self._first}]|{word}[^{self._first}0-9])*{word}?"
            grammar = f"{BYTE_MODE}start: /{pattern}/"
            self._compiled = Matcher(self.vocabulary, "identifiers", grammar)
            for token in self.vocabulary.tokenize(self._word, special=False):
                self._compiled.consume(token)
        return self._compiled


def allowed_by(constraint: Constraint, vocabulary: Vocabulary) -> TokenSet:
    """The constraint's mask. As in AICI, an empty one becomes EOS alone."""
    allowed = TokenSet(vocabulary.size)
    constraint.allow_tokens(allowed)
    if allowed.bits == bytes(len(allowed.bits)):
        allowed.add_mask(vocabulary.eos_mask)
    return allowed


def mask_of(constraint: Constraint, vocabulary: Vocabulary) -> tuple[bytes, int]:
    """The same as bytes, and for how many tokens it will stay so, unless one is of `enders`."""
    if getattr(constraint.allow_tokens, "__func__", None) is MatcherConstraint.allow_tokens:
        matcher = constraint._matcher  # type: ignore[attr-defined]
        if (allowed := matcher.allowed()).size:
            return allowed.mask, matcher.lasts()
    return bytes(allowed_by(constraint, vocabulary).bits), 0


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return value


def _options(options: Iterable[str | bytes]) -> list[bytes]:
    if isinstance(options, str | bytes):
        raise TypeError("options must be a list of strings, not one string")
    encoded = [o if isinstance(o, bytes) else _text("an option", o).encode() for o in options]
    return list(dict.fromkeys(encoded))
