"""A `Choose` or a `Gen`, as an instruction for the generation machine and a guide for it.

Nothing here talks to the host.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import regex
from msgspec.structs import replace

from vllm_aici.generation.constraints import ChooseConstraint
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.output import Output
from vllm_aici.protocol import Sample, allows
from vllm_aici.runtimes.declctrl.expressions import options
from vllm_aici.runtimes.declctrl.syntax import Choose, Expr, Gen
from vllm_aici.vocabulary import Part, Vocabulary

_WORD_END = regex.compile(rb"[^ \t\n][ \t\n]")


class Offer(NamedTuple):
    """What a step offers the model at one position. Sets of tokens are bits of an int."""

    tokens: int  # those that go on with the step
    may_end: bool


class _Progress(NamedTuple):
    """Where a `Gen` stands after one of its tokens."""

    size: int = 0  # in bytes
    words: int = 0
    choice: list[list[int]] = []  # noqa: RUF012  # what is left of each open option of `inner`


class Writer:
    def __init__(
        self, vocabulary: Vocabulary, step: Choose | Gen, value: Callable[[Expr], list[Part]]
    ) -> None:
        self._vocabulary = vocabulary
        self._gen = gen = step if isinstance(step, Gen) else Gen()
        source = None
        if isinstance(step, Choose):
            source = Source("options", options(value(step.options)))
        elif gen.rx is not None:
            source = Source("regex", (gen.rx,))
        elif gen.yacc is not None:
            source = Source("yacc", (gen.yacc,))
        self._constraint = source.make(vocabulary, b"") if source else None
        self._inner = {
            rule.after.encode(): ChooseConstraint(vocabulary, *options(value(rule.options))).options
            for rule in gen.inner
        }
        self.instruction = Generate(
            # The next step's tokens may compete with any of a `Gen`'s, so it forces none.
            fast_forward=isinstance(step, Choose),
            stop_texts=(gen.stop_at.encode(),) if gen.stop_at else (),
            max_tokens=gen.max_tokens,
            whole_characters=True,
        )
        self._progress = [_Progress()]  # before each token, and after the last
        self._previous = b""

    @cached_property
    def opening(self) -> Offer:
        """What it offers as a later step of the chain, before it has begun."""
        generation = self.begin(replace(self.instruction, fast_forward=False), b"")
        sample = generation.next()
        return self.offer(sample, generation) if isinstance(sample, Sample) else Offer(0, True)

    def begin(self, instruction: Generate, previous: bytes) -> Generation:
        """`previous` is the text of the token before the step, which may end a word."""
        self._previous = previous
        return Generation(self._vocabulary, instruction, self._constraint, guide=self._guide)

    def offer(self, sample: Sample, generation: Generation) -> Offer:
        """The machine allows EOS where the step may end, but ending is the next step's business."""
        vocabulary, mask = self._vocabulary, sample.mask or self._vocabulary.valid_mask
        tokens = bits(mask)
        # An option may spell EOS, which is then one of its tokens like any other.
        if generation.complete or not self.instruction.fast_forward:
            tokens &= ~bits(vocabulary.eos_mask)
        may_end = generation.complete and allows(mask, vocabulary.eos_ids[0])
        return Offer(tokens, not tokens or (may_end and self._is_enough(generation.output)))

    def lease_ends(self, output: Output) -> int | None:
        """The tokens after which the offer may change, beyond the machine's own; `None` for all."""
        gen = self._gen
        if gen.max_words is not None or gen.max_bytes is not None or self._progress[-1].choice:
            return None
        return self._after_tokens if output.text or gen.stop_at else None

    def corrected(self, output: Output, tokens: list[int]) -> list[int]:
        """Cut the last token if it runs on past an `after`, where only an option may stand."""
        if not self._inner or any(rest[:1] == tokens for rest in self._progress[-1].choice):
            return tokens
        vocabulary, longest = self._vocabulary, max(map(len, self._inner))
        before = output.text[-longest:] + vocabulary.detokenize(tokens[:-1])
        last = vocabulary.token_bytes(tokens[-1])
        ends = range(1, len(last) + 1)
        end = next((n for n in ends if (before + last[:n]).endswith(tuple(self._inner))), len(last))
        if end == len(last):
            return tokens
        return tokens[:-1] + vocabulary.tokenize(last[:end], special=False)

    def _is_enough(self, output: Output) -> bool:
        return not self._gen.stop_at and bool(self._constraint or output.text)

    @cached_property
    def _after_tokens(self) -> int:
        tokens = 0
        for after in self._inner:
            tokens |= bits(self._vocabulary.tokens_that_may_complete(after))
        return tokens

    def _guide(self, output: Output) -> bytes | None:
        """AICI's limits, which end a step once they are reached, and the choices of `inner`."""
        gen, progress = self._gen, self._progress
        if not (self._inner or gen.max_words is not None or gen.max_bytes is not None):
            return None
        del progress[len(output.tokens) + 1 :]  # the machine may have gone back
        for token in output.tokens[len(progress) - 1 :]:
            progress.append(self._advanced(progress[-1], token, output.text))
        size, words, choice = progress[-1]
        limits = (words, gen.max_words), (size, gen.max_bytes)
        if any(limit is not None and used >= limit for used, limit in limits):
            return self._vocabulary.eos_mask
        if choice and all(choice):
            return self._vocabulary.mask_of(rest[0] for rest in choice)
        return None

    def _advanced(self, progress: _Progress, token: int, text: bytearray) -> _Progress:
        piece = self._vocabulary.token_bytes(token)
        size = progress.size + len(piece)
        previous = text[progress.size - 1 : progress.size] or self._previous[-1:]
        words = progress.words + bool(_WORD_END.search(previous + piece))
        if choice := [rest[1:] for rest in progress.choice if rest[:1] == [token]]:
            return _Progress(size, words, choice if any(choice) else [])
        opened = (rests for after, rests in self._inner.items() if text.endswith(after, 0, size))
        return _Progress(size, words, next(opened, []))


def bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
