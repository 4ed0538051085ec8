"""llguidance, with errors that raise and masks that follow AICI's rules."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from vllm_aici.generation.compiled import MARKER, Allowed, State, grammars, token_trie
from vllm_aici.generation.outlines import Outline, Outliner, Stretch
from vllm_aici.protocol import allows
from vllm_aici.vocabulary import Vocabulary, byte_spec

# Makes a Lark grammar's regexes match bytes, with Unicode off, as AICI's do.
BYTE_MODE = '%llguidance {"allow_invalid_utf8": true}\n'

# Without this, a mask inside forced text would hold the canonical token alone.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'

_PROBE_LIMITS = LLParserLimits(
    initial_lexer_fuel=500_000, precompute_large_lexemes=False, verbose_errors=False
)

# llguidance takes 500 bytes for each piece of a source to quote, and aborts if they are not there.
MAX_PIECES = 300_000

# A state remembers where this many tokens lead.
_MAX_WAYS = 16

BYTES = Vocabulary(byte_spec())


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


def _source(lark: str, prefix: bytes, is_users: bool, canonical: bool) -> str:
    body = {"lark_grammar": lark}
    if canonical and not prefix:
        return json.dumps({"grammars": [body]})
    # Each Lark text costs half a millisecond, however short, so nest two only where needed.
    if not (prefix or is_users or "%ignore" in lark):
        return _NO_FORCING + lark
    outer = BYTE_MODE + _NO_FORCING
    outer += f"start: /{escape(prefix)}/ @body" if prefix else "start: @body"
    return json.dumps({"grammars": [{"lark_grammar": outer}, {"name": "body", **body}]})


class Matcher:
    """Matches `prefix`, and then the grammar `lark`.

    `what` names the grammar in errors. `is_users` marks Lark that the user wrote: it may name
    special tokens, and errors quote it. With `canonical`, forced text has one spelling in tokens.
    Runs of one grammar share the masks of its forced opening, and those of texts with one outline.
    llguidance is given every token all the same, so it would refuse one that such a mask let by.
    Only while `trying` is it not told of a token until it is asked something.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        what: str,
        lark: str,
        prefix: bytes = b"",
        is_users: bool = False,
        canonical: bool = False,
        outliner: Outliner | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._what = what
        self._is_users = is_users
        self._prefix_length = len(prefix)
        self._outliner = outliner
        # In byte mode `.` matches the marker, so special tokens must be taken out of each mask.
        self._eligible = _eligible(vocabulary, lark) if is_users else vocabulary.text_mask
        self._named = self._eligible is not vocabulary.text_mask
        self._source = _source(lark, prefix, is_users, canonical)
        self._tokens: list[int] = []
        self._length = 0  # of those tokens, in bytes
        self.text = bytearray()  # what has been consumed after the prefix
        self.stretch: Stretch | None = None  # of the latest `allowed`
        self._due: list[int] = []  # the forced tokens that are still to come, last first
        self._after_due: State | None = None
        self._way: dict[int, Outline] | None = None  # where to note the last token's outline
        self._is_trying = False
        self._start()
        self._known: State | None = self._grammar.first
        self._check("bad")

    def _start(self) -> None:
        """Give the tokens so far to a new matcher.

        llguidance cannot roll back from an error, nor a user's grammar that has `stop=`.
        """
        self._grammar, self._matcher = grammars.start(
            self._vocabulary, self._source, self._eligible
        )
        self._told = len(self._tokens)
        if self._tokens:
            self._matcher.consume_tokens(self._tokens)

    def _caught_up(self) -> LLMatcher:
        if untold := self._tokens[self._told :]:
            self._told += len(untold)
            self._matcher.consume_tokens(untold)
            self._check()
        return self._matcher

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens."""
        if not count:
            return
        self._take_back(count)
        if self._is_users:
            self._start()
        self._untell()
        self._known = self.stretch = self._after_due = self._way = None
        self._due = []
        self._check()

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Look ahead: whatever is consumed inside is taken back at the end."""
        count, real, told = len(self._tokens), self._matcher, self._told
        state = self._known, self.stretch, self._due[:], self._after_due, self._way
        was_trying, self._is_trying = self._is_trying, True
        if self._is_users:
            self._matcher = real.deep_copy()
        try:
            yield
        finally:
            self._known, self.stretch, self._due, self._after_due, self._way = state
            self._is_trying = was_trying
            self._take_back(len(self._tokens) - count)
            if self._is_users:
                self._matcher, self._told = real, told
            self._untell()

    def _untell(self) -> None:
        """Have llguidance's matcher forget the tokens that were taken back."""
        count, self._told = self._told - len(self._tokens), min(self._told, len(self._tokens))
        if self._matcher.is_error() or (count > 0 and not self._matcher.rollback(count)):
            self._start()

    def _take_back(self, count: int) -> None:
        """From all but llguidance's matcher."""
        self._length -= sum(len(self._vocabulary.tokens[self._tokens.pop()]) for _ in range(count))
        del self.text[max(0, self._length - self._prefix_length) :]
        if self._outliner:
            self._outliner.rewind(len(self.text))

    def is_complete(self) -> bool:
        state = self._known or State()
        if state.is_complete is None:
            state.is_complete = self._caught_up().is_accepting()
        return state.is_complete

    def allowed(self) -> Allowed:
        """The next tokens, EOS included."""
        state = self._state()
        if state.allowed is None:
            allowed = self._grammar.allowed_by(self._caught_up())
            self._check()
            state.allowed = allowed
        return state.allowed

    def after(self, tokens: list[int]) -> Allowed:
        """What `allowed` would be after `tokens`."""
        with self.trying():
            for token in tokens:
                self.consume(token)
            return self.allowed()

    def accepts(self, token: int) -> bool:
        if self._due and token == self._due[-1]:
            return True
        if self._known and self._known.allowed:
            return allows(self._known.allowed.mask, token)
        if self._named:
            return allows(self.allowed().mask, token)
        text = self._vocabulary.tokens[token]
        return bool(text) and MARKER not in text and self._caught_up().validate_tokens([token]) == 1

    def consume(self, token: int) -> None:
        """`token` must be allowed, and not an EOS."""
        self._way = None
        if self._due:
            self._known = self.stretch = None
            if token != self._due.pop():
                self._due, self._after_due = [], None
            elif not self._due:
                self._known, self._after_due = self._after_due, None
        elif not (self.stretch and self.stretch.outlasts(token)):
            ways = self._known.ways if self._known else None
            if outline := ways and ways.get(token):
                self._known, self.stretch = grammars.state(self._grammar, outline), outline.stretch
            else:
                self._known, self.stretch, self._way = None, None, ways
        spelled = self._vocabulary.tokens[token]
        self.text += spelled[max(0, self._prefix_length - self._length) :]
        self._length += len(spelled)
        self._tokens.append(token)
        if not self._is_trying:
            self._caught_up()

    def forced_tokens(self) -> list[int]:
        state = self._state()
        if state.forced is None:
            state.forced, allowed = self._find_forced()
            state.after_forced = State(allowed) if state.forced else None
        self._due, self._after_due = state.forced[::-1], state.after_forced
        return state.forced[:]

    def captures(self) -> list[tuple[str, bytes]]:
        probe = self._caught_up().deep_copy()
        if probe.is_accepting():
            probe.consume_token(self._vocabulary.eos_ids[0])  # which closes the last terminal
        return probe.get_captures()

    def _state(self) -> State:
        if self._known is None:
            outliner = self._outliner if self._length >= self._prefix_length else None
            outline = outliner(cast(bytes, self.text)) if outliner else None
            self._known = grammars.state(self._grammar, outline) if outline else State()
            self.stretch = outline.stretch if outline else None
            if outline and self._way is not None and len(self._way) < _MAX_WAYS:
                self._way[self._tokens[-1]] = outline
        return self._known

    def _find_forced(self) -> tuple[list[int], Allowed | None]:
        """The forced tokens, and what may follow them if that had to be found out."""
        # Asking commits a matcher to those bytes, after which it finds no forced special token.
        matcher = self._caught_up().deep_copy() if self._named else self._caught_up()
        rest = matcher.compute_ff_bytes().partition(MARKER)[0]
        self._check()
        vocabulary = self._vocabulary
        try:
            tokens = vocabulary.tokenize(rest, special=False) if rest else []
        except ValueError:  # part of a character, which this model can only write whole
            return [], None
        for count, token in enumerate(tokens):
            text = vocabulary.tokens[token]
            if not text or not rest.startswith(text):  # the tokenizer's normalizer changed it
                return tokens[:count], None
            longer = vocabulary.index.extending(rest)
            if longer and longer & (allowed := self.after(tokens[:count])).bits:
                return tokens[:count], allowed
            rest = rest[len(text) :]
        return tokens, None

    def _check(self, lead: str = "cannot go on with the") -> None:
        matcher = self._matcher
        if not matcher.is_error():
            return
        self._grammar.masks = sys.maxsize  # a lexer that has passed a limit stays broken
        cause = matcher.get_error().removesuffix("<non-verbose/>")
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
        mask = matcher.compute_bitmask()
        answers += [None if matcher.is_error() else allows(mask, n) for n in range(len(batch))]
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
    return vocabulary.mask_from(bits | int.from_bytes(vocabulary.text_mask, "little"))
