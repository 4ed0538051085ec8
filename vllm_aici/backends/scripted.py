"""The stand-in for a model that `pyaici.testing` runs controllers against."""

import heapq
import math
import random
from array import array
from collections.abc import Callable, Iterable

from vllm_aici import protocol as p
from vllm_aici.core.run import Run
from vllm_aici.core.sampling import resolve
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.vocabulary import Vocabulary

Script = str | Callable[[list[int]], Iterable[float]] | None

# The logits of a text script. Tokens that continue it gain one for each of their bytes.
_ON_SCRIPT, _EOS = 40.0, 20.0


class ScriptedModel:
    def __init__(self, vocabulary: Vocabulary, script: Script) -> None:
        self._vocabulary = vocabulary
        self._script = script or ""

    def step(self, run: Run) -> bool:
        """Serve every sequence that waits for the model. Return whether any did."""
        calls = p.Sample | p.Score | p.TopLogprobs
        waiting = [s for s in run.live.values() if isinstance(s.call, calls)]
        for sequence in waiting:
            tokens = sequence.tokens(0, len(sequence))
            match sequence.call:
                case p.Sample():
                    run.on_draws(sequence, [self._draw(run, sequence, tokens)])
                case p.Score(continuations):
                    scores = [self._score(run, tokens, more) for more in continuations]
                    run.on_probed(sequence, p.Scores(scores))
                case p.TopLogprobs(k):
                    logprobs = enumerate(_log_softmax(self._logits(run, tokens)))
                    top = heapq.nlargest(k, logprobs, key=lambda pair: pair[1])
                    run.on_probed(sequence, p.Likeliest(top))
        run.usage.steps += bool(waiting)
        return bool(waiting)

    def _logits(self, run: Run, tokens: list[int]) -> list[float]:
        if callable(self._script):
            return list(self._script(tokens))
        vocabulary = self._vocabulary
        logits = [0.0] * vocabulary.size
        logits[vocabulary.eos_ids[0]] = _EOS
        whole = vocabulary.detokenize(run.prompt) + self._script.encode()
        said = vocabulary.detokenize(tokens)
        rest = whole[len(said) :]
        for length in range(1, min(len(rest), 64) + 1):
            for token in self._spellings().get(rest[:length], ()):
                logits[token] = _ON_SCRIPT + length
        return logits

    def _spellings(self) -> dict[bytes, list[int]]:
        if not hasattr(self, "_by_bytes"):
            self._by_bytes: dict[bytes, list[int]] = {}
            for token in range(self._vocabulary.size):
                self._by_bytes.setdefault(self._vocabulary.token_bytes(token), []).append(token)
        return self._by_bytes

    def _score(self, run: Run, tokens: list[int], more: list[int]) -> float:
        return sum(
            _log_softmax(self._logits(run, tokens + more[:i]))[t] for i, t in enumerate(more)
        )

    def _draw(self, run: Run, sequence: Sequence, tokens: list[int]) -> Draw:
        raw = self._logits(run, tokens)
        mask, sampling = sequence.mask, sequence.sampling
        logits = dict(enumerate(raw))
        if mask is not None:
            logits = {t: logit for t, logit in logits.items() if p.allows(mask, t)}
        if bias := sampling.bias:
            for token, value in zip(array("i", bias.ids), array("f", bias.values), strict=True):
                if token in logits:
                    logits[token] += value
        noise = random.Random(None if sequence.seed is None else sequence.seed + len(tokens))
        token = _choose(logits, resolve(sampling, run.request), noise)
        if not sampling.track:
            return Draw(token, mask)
        logprobs = _log_softmax(raw)
        kept = sum(math.exp(logprobs[t] + min(0.0, logits[t] - raw[t])) for t in logits)
        return Draw(token, mask, logprobs[token], max(0.0, 1 - kept))


def _choose(logits: dict[int, float], how: p.RequestInfo, noise: random.Random) -> int:
    best = max(logits, key=logits.__getitem__)
    if not how.temperature or logits[best] == -math.inf:
        return best
    ranked = sorted(logits, key=logits.__getitem__, reverse=True)[: how.top_k or None]
    weights = [math.exp((logits[t] - logits[best]) / how.temperature) for t in ranked]
    weights = [weight for weight in weights if weight >= how.min_p]
    goal, count = how.top_p * sum(weights), 0
    while count < len(weights) and goal > 0:
        goal -= weights[count]
        count += 1
    return noise.choices(ranked[:count], weights[:count])[0]


def _log_softmax(logits: list[float]) -> list[float]:
    top = max(logits)
    norm = top + math.log(sum(math.exp(logit - top) for logit in logits))
    return [logit - norm for logit in logits]
