"""llguidance, with errors that raise and masks that follow AICI's rules."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from vllm_aici import isolation
from vllm_aici.protocol import allows
from vllm_aici.vocabulary import Vocabulary, byte_spec

# Makes a Lark grammar's regexes match bytes, with Unicode off, as AICI's do.
BYTE_MODE = '%llguidance {"allow_invalid_utf8": true}\n'

# Without this, a mask inside forced text would hold the canonical token alone.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'

# Higher than llguidance's defaults, which a C grammar or a long list of options would pass. The
# sandbox's own limits on time and memory apply as well.
LIMITS = LLParserLimits(
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    max_items_in_row=20_000,
    step_max_items=500_000,
    verbose_errors=False,
)

_PROBE_LIMITS = LLParserLimits(
    initial_lexer_fuel=500_000, precompute_large_lexemes=False, verbose_errors=False
)

# llguidance takes 500 bytes for each piece of a source to quote, and aborts if they are not there.
MAX_PIECES = 300_000

BYTES = Vocabulary(byte_spec())

# llguidance puts this byte, which UTF-8 never uses, in front of a special token's spelling.
_MARKER = b"\xff"
_MAX_KNOWN = 8  # masks that a matcher, or a grammar, remembers


def regex_terminal(pattern: str) -> str:
    """`pattern` in Lark's notation, where `//` would be a comment."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RuntimeError(f"bad regex: {pattern!r} ends in a lone backslash")
    return f"/{regex_to_lark(pattern or '(?:)', '')}/"


def escape(text: str | bytes) -> str:
    """A regex for exactly these bytes, in `BYTE_MODE`. It also serves inside a class."""
    data = text.encode() if isinstance(text, str) else text
    return re.sub(rb"\W", lambda match: rb"\x%02x" % match[0][0], data).decode()


def run_terminal(pieces: Sequence[str]) -> str:
    """Lark for any run of consecutive `pieces`, or none."""
    if len(pieces) > MAX_PIECES:
        cause = f"its {len(pieces)} words, spaces or characters pass the limit of {MAX_PIECES}"
        raise RuntimeError(f"bad source to quote: {cause}")
    return f"%regex {json.dumps({'substring_chunks': pieces})}"


class _Tokens:
    """A vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = vocabulary.eos_ids[0]
        self.tokens = [b"" if _MARKER in text else text for text in vocabulary.tokens]
        for name, token in vocabulary.spec.special_tokens:
            # With no bytes, an EOS is allowed only where the match is complete.
            if token < vocabulary.size and token not in vocabulary.eos_ids:
                self.tokens[token] = _MARKER + name.encode()

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize(text, special=False)


@cache
def token_trie(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), eos_token=vocabulary.eos_ids)


@dataclass(eq=False)
class _Grammar:
    start: LLMatcher
    masks: int = 0  # computed by its copies
    last_mask: bytes = b""
    # The masks after forced tokens alone, which every run of the grammar meets.
    opening: dict[tuple[int, ...], bytes] = field(default_factory=dict)


class _Compiled:
    """The grammars that this process has used lately, for each `cache_salt`.

    Copies of a matcher share its lexer, which grows with each mask and may grow only so far. So a
    grammar is compiled afresh now and then: less often in a shared worker, where a run that meets
    the limit just moves out.
    """

    MAX_CHARS = 1 << 15

    def __init__(self) -> None:
        self._grammars: dict[tuple[Vocabulary, str | None, str], _Grammar] = {}

    def start(self, vocabulary: Vocabulary, source: str) -> tuple[_Grammar, LLMatcher]:
        max_grammars, max_masks = (64, 50_000) if isolation.is_shared else (8, 2000)
        key = vocabulary, isolation.cache_salt, source
        grammar = self._grammars.pop(key, None)
        if grammar is None or grammar.masks > max_masks:
            grammar = _Grammar(
                LLMatcher(token_trie(vocabulary), source, log_level=0, limits=LIMITS)
            )
            if len(source) > self.MAX_CHARS:
                return grammar, grammar.start
        self._grammars[key] = grammar
        if len(self._grammars) > max_grammars:
            del self._grammars[next(iter(self._grammars))]
        return grammar, grammar.start.deep_copy()

    def forget(self) -> None:
        self._grammars.clear()


_compiled = _Compiled()


class _Allowed(NamedTuple):
    bits: int
    mask: bytes
    size: int


@isolation.salted_cache(256)
def _narrowed(found: bytes, eligible: bytes) -> _Allowed:
    """Most masks come again, and big integers are slow."""
    bits = _number(found) & _number(eligible)
    return _Allowed(bits, bits.to_bytes(len(eligible), "little"), bits.bit_count())


def _source(grammar: str | dict[str, Any], prefix: bytes, is_users: bool, canonical: bool) -> str:
    body = {"lark_grammar": grammar} if isinstance(grammar, str) else grammar
    if canonical and not prefix:
        return json.dumps({"grammars": [body]})
    # Each Lark text costs half a millisecond, however short, so nest two only where needed.
    if isinstance(grammar, str) and not (prefix or is_users or "%ignore" in grammar):
        return _NO_FORCING + grammar
    outer = BYTE_MODE + _NO_FORCING
    outer += f"start: /{escape(prefix)}/ @body" if prefix else "start: @body"
    return json.dumps({"grammars": [{"lark_grammar": outer}, {"name": "body", **body}]})


class Matcher:
    """Matches `prefix`, and then `grammar`: Lark text, or an entry of llguidance's JSON format.

    `what` names the grammar in errors. `is_users` marks Lark that the user wrote: it may name
    special tokens, and errors quote it. With `canonical`, forced text has one spelling in tokens.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        what: str,
        grammar: str | dict[str, Any],
        prefix: bytes = b"",
        is_users: bool = False,
        canonical: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._what = what
        self._is_users = is_users
        # In byte mode `.` matches the marker, so special tokens must be taken out of each mask.
        self._eligible = _eligible(vocabulary, str(grammar)) if is_users else vocabulary.text_mask
        self._named = self._eligible is not vocabulary.text_mask
        self._allowed: _Allowed | None = None

        self._source = _source(grammar, prefix, is_users, canonical)
        self._grammar, self._matcher = _compiled.start(vocabulary, self._source)
        self._check("bad")
        # Masks already computed, by the tokens since the last one that was a choice.
        self._known = self._grammar.opening
        self._path: tuple[int, ...] = ()
        self._forced = b""

    def restart(self, tokens: list[int]) -> None:
        """Begin again and consume `tokens`. llguidance cannot roll every grammar back."""
        self._allowed, self._known, self._path, self._forced = None, {}, (), b""
        self._grammar, self._matcher = _compiled.start(self._vocabulary, self._source)
        self._matcher.consume_tokens(tokens)
        self._check("cannot go on with the")

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> int:
        """The next tokens as bits of an int, EOS included."""
        return self._next().bits

    def num_allowed(self) -> int:
        return self._next().size

    def mask(self) -> bytes:
        return self._next().mask

    def consume(self, token: int) -> None:
        """`token` must be allowed, and not an EOS."""
        self._allowed = None
        if self._forced and self._forced.startswith(text := self._vocabulary.tokens[token]):
            self._path, self._forced = (*self._path, token), self._forced[len(text) :]
        else:
            self._known, self._path, self._forced = {}, (), b""
        self._matcher.consume_token(token)
        self._check("cannot go on with the")

    def accepts(self, token: int) -> bool:
        if self._allowed is not None or self._named:
            return allows(self.mask(), token)
        text = self._vocabulary.tokens[token]
        return bool(text) and _MARKER not in text and self._matcher.validate_tokens([token]) == 1

    def after(self, tokens: list[int]) -> int:
        """What `allowed` would be after `tokens`."""
        return self._after(tokens).bits if tokens else self.allowed()

    def captures(self) -> list[tuple[str, bytes]]:
        probe = self._matcher.deep_copy()
        if probe.is_accepting():
            probe.consume_token(self._vocabulary.eos_ids[0])  # which closes the last terminal
        return probe.get_captures()

    def forced_bytes(self) -> bytes:
        # Asking commits a matcher to those bytes, after which it finds no forced special token.
        matcher = self._matcher.deep_copy() if self._named else self._matcher
        forced = matcher.compute_ff_bytes()
        self._check("cannot go on with the")
        self._forced = forced.partition(_MARKER)[0]
        return self._forced

    def _next(self) -> _Allowed:
        if self._allowed is None:
            self._allowed = self._after([])
            self._check("cannot go on with the")
        return self._allowed

    def _after(self, tokens: list[int]) -> _Allowed:
        path = (*self._path, *tokens)
        if (found := self._known.get(path)) is None:
            matcher = self._matcher
            if tokens:
                matcher = matcher.deep_copy()
                matcher.consume_tokens(tokens)
            found = matcher.compute_bitmask()
            if found == self._grammar.last_mask:  # whose hash is known
                found = self._grammar.last_mask
            self._grammar.last_mask = found
            self._grammar.masks += 1
            if len(self._known) < _MAX_KNOWN and not matcher.is_error():
                self._known[path] = found
        return _narrowed(found, self._eligible)

    def _check(self, lead: str) -> None:
        if not self._matcher.is_error():
            return
        self._grammar.masks = sys.maxsize  # a lexer that has passed a limit stays broken
        cause = self._matcher.get_error().removesuffix("<non-verbose/>")
        cause = cause.replace("NoExtensionBias", "no token can continue the text")
        if not self._is_users:
            # The place and the excerpt are of Lark text that the user never saw.
            cause = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| (?s:.*)", "", cause)
        cause = re.sub(r"(?m)^(.{150}).{10,}(.{150})$", r"\1 … \2", cause)
        raise RuntimeError(f"{lead} {self._what}: {cause.strip()}")


def which_match_something(terminals: list[str], definitions: str = "") -> list[bool | None]:
    """For each Lark terminal, whether any text matches it; None if that is too hard to tell.

    Each stands behind a byte of its own, so that one mask answers for many.
    """
    answers: list[bool | None] = []
    for first in range(0, len(terminals), 127):
        batch = terminals[first : first + 127]
        options = "".join(f" | /\\x{n:02x}/ ({terminal})" for n, terminal in enumerate(batch))
        lark = f"{_NO_FORCING}start: PROBE-\nPROBE-: /\\x7f/{options}\n{definitions}"
        matcher = LLMatcher(token_trie(BYTES), lark, log_level=0, limits=_PROBE_LIMITS)
        mask = _number(matcher.compute_bitmask())
        answers += [None if matcher.is_error() else bool(mask >> n & 1) for n in range(len(batch))]
    return answers


def _eligible(vocabulary: Vocabulary, lark: str) -> bytes:
    """Ordinary text, and the special tokens that a user's grammar names."""
    if "<" not in lark:
        return vocabulary.text_mask
    if re.search(r"<\[[\d\s^*,-]+\]>", lark):  # tokens by id
        return vocabulary.valid_mask
    named = (token for name, token in vocabulary.spec.special_tokens if name in lark)
    if not (bits := sum(1 << token for token in named if token < vocabulary.size)):
        return vocabulary.text_mask
    return (bits | _number(vocabulary.text_mask)).to_bytes(len(vocabulary.text_mask), "little")


def _number(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
