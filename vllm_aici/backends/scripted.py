"""The stand-in for a model that `pyaici.testing` runs controllers against."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from vllm_aici import protocol as p
from vllm_aici.backends import sampling
from vllm_aici.core.drafts.price import Price
from vllm_aici.core.run import Run, drafting
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.host.backend import Birth, Output, Pass, Result
from vllm_aici.vocabulary import Vocabulary

Script = str | Callable[[list[int]], Iterable[float]] | None

# The logits of a text script. Tokens that continue it gain one for each of their bytes.
_ON_SCRIPT, _EOS = 40.0, 20.0
_PASS_COST = 16  # in positions, about as on a CPU


class ScriptedModel:
    """A `Model` with no cache: each row comes from the whole sequence."""

    def __init__(self, vocabulary: Vocabulary, script: Script) -> None:
        self._vocabulary = vocabulary
        self._script = script or ""
        self._runs: dict[Sequence, Run] = {}
        self._due: list[tuple[Sequence, Run]] = []

    def add(self, birth: Birth) -> None:
        self._runs.update(dict.fromkeys(birth.children, birth.run))
        if not (context := birth.run.context).config.no_guessing:
            context.price = Price.of(batch=1, pass_cost=_PASS_COST, least_gain=0)

    def schedule(self) -> bool:
        self._runs = {s: run for s, run in self._runs.items() if s.finish_reason is None}
        calls = p.Sample | p.Score | p.TopLogprobs | p.Beams
        self._due = [(s, run) for s, run in self._runs.items() if isinstance(s.call, calls)]
        return bool(self._due)

    def step(self) -> Pass:
        outputs = [Output(run, s, self._serve(run, s)) for s, run in self._due]
        return Pass({output.run: 0 for output in outputs}, outputs)

    def _serve(self, run: Run, sequence: Sequence) -> Result:
        tokens = sequence.tokens(0, len(sequence))
        match sequence.call:
            case p.Score(continuations):
                return p.Scores([self._score(run, tokens, more) for more in continuations])
            case p.TopLogprobs(k):
                return sampling.likeliest(self._logits(run, tokens), k)
            case p.Beams():
                return [self._draw(run, beam.sequence) for beam in run.searches[sequence].live]
        if draft := drafting.draft_for(run, sequence):
            return sampling.draw_along(
                draft, lambda count: self._logits(run, tokens + draft[:count]), run, sequence
            )
        return [self._draw(run, sequence)]

    def _draw(self, run: Run, sequence: Sequence) -> Draw:
        tokens = sequence.tokens(0, len(sequence))
        followers = [self._logits(run, other.tolist()) for other in sequence.follower_contexts()]
        return sampling.draw(self._logits(run, tokens), run, sequence, followers)

    def _logits(self, run: Run, tokens: list[int]) -> np.ndarray:
        vocabulary = self._vocabulary
        if callable(self._script):
            return np.fromiter(self._script(tokens), float)
        logits = np.zeros(vocabulary.size)
        logits[vocabulary.eos_ids[0]] = _EOS
        whole = vocabulary.detokenize(run.prompt) + self._script.encode()
        rest = whole[len(vocabulary.detokenize(tokens)) :]
        for length in range(1, min(len(rest), 64) + 1):
            logits[self._spellings.get(rest[:length], [])] = _ON_SCRIPT + length
        return logits

    @cached_property
    def _spellings(self) -> dict[bytes, list[int]]:
        by_bytes: dict[bytes, list[int]] = {}
        for token, text in enumerate(self._vocabulary.tokens):
            by_bytes.setdefault(text, []).append(token)
        return by_bytes

    def _score(self, run: Run, tokens: list[int], more: list[int]) -> float:
        rows = (self._logits(run, tokens + more[:i]) for i in range(len(more)))
        return sum(float(sampling.log_softmax(row)[t]) for row, t in zip(rows, more, strict=True))
