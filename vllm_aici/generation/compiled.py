"""The grammars that llguidance has compiled lately, and what it has said of their states."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from vllm_aici import isolation
from vllm_aici.generation.outlines import Outline
from vllm_aici.vocabulary import Vocabulary

# Higher than llguidance's defaults, which a C grammar or a long list of options would pass. The
# sandbox's own limits on time and memory apply as well.
LIMITS = LLParserLimits(
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    max_items_in_row=20_000,
    step_max_items=500_000,
    verbose_errors=False,
)

# llguidance puts this byte, which UTF-8 never uses, in front of a special token's spelling.
MARKER = b"\xff"
_MAX_KEPT_CHARS = 1 << 17  # of a grammar's source


class _Tokens:
    """A vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = vocabulary.eos_ids[0]
        self.tokens = [b"" if MARKER in text else text for text in vocabulary.tokens]
        for name, token in vocabulary.spec.special_tokens:
            # With no bytes, an EOS is allowed only where the match is complete.
            if token < vocabulary.size and token not in vocabulary.eos_ids:
                self.tokens[token] = MARKER + name.encode()

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize(text, special=False)


@cache
def token_trie(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), eos_token=vocabulary.eos_ids)


class Allowed(NamedTuple):
    bits: int
    mask: bytes
    size: int


@dataclass(eq=False, slots=True)
class State:
    """What may follow some text. Each answer is filled in by the first run that needs it."""

    allowed: Allowed | None = None
    forced: list[int] | None = None
    after_forced: "State | None" = None
    is_complete: bool | None = None
    # The outline after each of some tokens, unless that depends on more than this state.
    ways: dict[int, Outline] | None = None


@dataclass(eq=False)
class Grammar:
    start: LLMatcher
    eligible: bytes  # the tokens that it may ever allow
    first: State = field(default_factory=lambda: State(ways={}))
    masks: int = 0  # computed by copies of `start`
    _last: tuple[bytes, Allowed] | None = None

    def allowed_by(self, matcher: LLMatcher) -> Allowed:
        self.masks += 1
        found = matcher.compute_bitmask()
        if self._last is None or found != self._last[0]:  # comparing is quicker than hashing
            self._last = found, _narrowed(found, self.eligible)
        return self._last[1]


@isolation.salted_cache(256)
def _narrowed(found: bytes, eligible: bytes) -> Allowed:
    """Most masks come again, and big integers are slow."""
    bits = int.from_bytes(found, "little") & int.from_bytes(eligible, "little")
    return Allowed(bits, bits.to_bytes(len(eligible), "little"), bits.bit_count())


class _Room(NamedTuple):
    grammars: int
    states: int  # of all grammars together
    masks: int  # that one compilation serves


_SHARED, _PRIVATE = _Room(64, 2048, 50_000), _Room(8, 128, 2000)


def _room() -> _Room:
    return _SHARED if isolation.is_shared else _PRIVATE


class Cache:
    """Each `cache_salt` has grammars of its own. The least recently used makes room.

    Copies of a matcher share its lexer, which grows with each mask and may grow only so far. So a
    grammar is compiled afresh now and then: less often in a shared worker, where a run that meets
    the limit just moves out.
    """

    def __init__(self) -> None:
        self._grammars: dict[Hashable, Grammar] = {}
        # By a grammar's first state, which unlike the grammar keeps no lexer alive.
        self._states: dict[tuple[State, Hashable], State] = {}

    def start(
        self, vocabulary: Vocabulary, source: str, eligible: bytes
    ) -> tuple[Grammar, LLMatcher]:
        room = _room()
        key = vocabulary, isolation.cache_salt, source, eligible
        grammar = self._grammars.pop(key, None)
        if grammar is None or grammar.masks > room.masks:
            start = LLMatcher(token_trie(vocabulary), source, log_level=0, limits=LIMITS)
            grammar = Grammar(start, eligible)
            if len(source) > _MAX_KEPT_CHARS:
                return grammar, start
        _keep(self._grammars, key, grammar, room.grammars)
        return grammar, grammar.start.deep_copy()

    def state(self, grammar: Grammar, outline: Outline) -> State:
        key = grammar.first, outline.key
        state = self._states.pop(key, None) or State(ways={} if outline.leads else None)
        _keep(self._states, key, state, _room().states)
        return state

    def forget(self) -> None:
        self._grammars.clear()
        self._states.clear()


def _keep(recent: dict, key: Hashable, value: object, room: int) -> None:
    recent[key] = value
    if len(recent) > room:
        del recent[next(iter(recent))]


grammars = Cache()
