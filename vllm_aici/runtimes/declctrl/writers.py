"""The state of a step that writes text. Nothing here talks to the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import regex

from vllm_aici.generation import constraints
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.protocol import Lease, Sample, Sampled, Splice
from vllm_aici.runtimes.declctrl.expressions import elements
from vllm_aici.runtimes.declctrl.syntax import Choose, Expr, Fixed, Gen, TextStep
from vllm_aici.vocabulary import Vocabulary

_WORD_END = regex.compile(rb"[^ \t\n][ \t\n]")


class Writer(ABC):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.output = bytearray()

    @abstractmethod
    def may_end(self) -> bool: ...

    @abstractmethod
    def must_end(self) -> bool: ...

    @abstractmethod
    def allowed(self) -> TokenSet:
        """The tokens that continue this step. Ending it is the next step's business."""

    @abstractmethod
    def take(self, token: int, previous: bytes) -> Splice | None:
        """Add a token, which came after the text `previous`. Return a correction, if any."""

    def forced(self) -> list[int]:
        return []

    def lease(self, most: int) -> Lease | None:
        """How long neither `allowed` nor `may_end` can change, up to `most` tokens."""
        return None

    @abstractmethod
    def ends_after(self, count: int) -> bool:
        """Whether the step is sure to end with `count` more tokens, if not before."""


class Options(Writer):
    """`Choose`, and `Fixed` as a choice of one."""

    def __init__(self, vocabulary: Vocabulary, options: list[bytes]) -> None:
        super().__init__(vocabulary)
        self._choice = constraints.ChooseConstraint(vocabulary, options)

    def may_end(self) -> bool:
        return self._choice.eos_allowed()

    def must_end(self) -> bool:
        return self._choice.eos_forced()

    def allowed(self) -> TokenSet:
        allowed = TokenSet(self.vocabulary.size)
        self._choice.allow_tokens(allowed)
        # Otherwise an EOS in the set is text that an option spells out.
        if self._choice.eos_allowed():
            allowed.remove_mask(self.vocabulary.eos_mask)
        return allowed

    def take(self, token: int, previous: bytes) -> None:
        self._choice.append_token(token)
        self.output += self.vocabulary.token_bytes(token)

    def forced(self) -> list[int]:
        options = self._choice.options
        return options[0][self._choice.ptr :] if len(options) == 1 else []

    def ends_after(self, count: int) -> bool:
        return self._choice.ends_next()


class Generated(Writer):
    """`Gen`: the generation machine, with AICI's limits and `inner` choices."""

    def __init__(self, vocabulary: Vocabulary, step: Gen, inner: dict[bytes, list[bytes]]) -> None:
        super().__init__(vocabulary)
        self._step = step
        self._inner = inner
        self._tokens = self._words = 0
        self._choice: Options | None = None  # open since the last `after`
        sources = {"regex": step.rx, "yacc": step.yacc}
        source = next((Source(k, (text,)) for k, text in sources.items() if text is not None), None)
        stops = (step.stop_at.encode(),) if step.stop_at else ()
        self._afters = TokenSet(vocabulary.size)
        for after in inner:
            self._afters.add_mask(vocabulary.tokens_that_may_complete(after))
        self._generation = Generation(vocabulary, Generate(source, False, stop_texts=stops))

    def may_end(self) -> bool:
        if self._step.stop_at or (self._choice and not self._choice.may_end()):
            return False
        return self._generation.complete and bool(self._generation.constraint or self.output)

    def must_end(self) -> bool:
        limits = (
            (self._tokens, self._step.max_tokens),
            (self._words, self._step.max_words),
            (len(self.output), self._step.max_bytes),
        )
        reached = any(limit is not None and used >= limit for used, limit in limits)
        return reached or self._draw() is None

    def allowed(self) -> TokenSet:
        if self._choice and not self._choice.may_end():
            return self._choice.allowed()
        allowed = TokenSet(self.vocabulary.size)
        if draw := self._draw():
            allowed.add_mask(draw.mask or b"")
        if self._generation.complete:
            allowed.remove_mask(self.vocabulary.eos_mask)
        return allowed

    def lease(self, most: int) -> Lease | None:
        step, draw = self._step, self._draw()
        counts_text = step.max_words is not None or step.max_bytes is not None
        if (
            counts_text
            or self._choice
            or not (draw and draw.lease and (self.output or step.stop_at))
        ):
            return None
        if step.max_tokens is not None:
            most = min(most, step.max_tokens - self._tokens)
        until = TokenSet(self.vocabulary.size)
        for mask in self._afters.bits, draw.lease.until or b"":
            until.add_mask(mask)
        return Lease(min(most, draw.lease.max_tokens), bytes(until.bits), draw.lease.steers)

    def ends_after(self, count: int) -> bool:
        return self._tokens + count == self._step.max_tokens

    def _draw(self) -> Sample | None:
        action = self._generation.next()
        return action if isinstance(action, Sample) else None

    def take(self, token: int, previous: bytes) -> Splice | None:
        text = self.vocabulary.token_bytes(token)
        correction = None
        if self._choice and self._choice.allowed()[token]:
            self._choice.take(token, previous)
            if self._choice.must_end():
                self._choice = None
        else:
            self._choice = None
            kept = self._open_choice(text)
            if kept != text:
                # The token runs on past `after`, where only an option may stand.
                text, correction = kept, Splice(1, self.vocabulary.tokenize(kept, special=False))
        self.output += text
        self._tokens += 1
        self._words += bool(_WORD_END.search(previous[-1:] + text))
        self._generation.take(Sampled(0, correction.ff_tokens if correction else [token], token))
        return correction

    def _open_choice(self, text: bytes) -> bytes:
        """If an `after` ends in `text`, open its choice. Return `text` up to there."""
        for end in range(1, len(text) + 1):
            for after, options in self._inner.items():
                if (self.output[-len(after) :] + text[:end]).endswith(after):
                    self._choice = Options(self.vocabulary, options)
                    return text[:end]
        return text


def make_writer(step: TextStep, vocabulary: Vocabulary, value: Callable[[Expr], bytes]) -> Writer:
    if isinstance(step, Fixed):
        return Options(vocabulary, [value(step.text)])
    if isinstance(step, Choose):
        return Options(vocabulary, elements(value(step.options)))
    assert isinstance(step, Gen)
    inner = {rule.after.encode(): elements(value(rule.options)) for rule in step.inner}
    return Generated(vocabulary, step, inner)
