"""llama.cpp as a `Model`: what each sequence's call needs computed, and its answer."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field

import numpy as np

from vllm_aici import protocol as p
from vllm_aici.backends import sampling
from vllm_aici.backends.llamacpp.batcher import Batcher, Query
from vllm_aici.backends.llamacpp.cache import Claim
from vllm_aici.backends.llamacpp.native import Llama
from vllm_aici.core.drafts.price import Price
from vllm_aici.core.run import Run, drafting
from vllm_aici.core.sequence import Sequence
from vllm_aici.host.backend import Birth, Failure, Output, Pass, Result

# What an empty pass costs, in positions. Quantized weights are quick to read and slow to apply.
_CPU_PASS_COST, _GPU_PASS_COST = 4, 64
_LEAST_GAIN = 0.5  # tokens that a draft must be expected to save


@dataclass(eq=False)
class _State:
    run: Run
    sequence: Sequence
    rank: tuple[int, ...]
    claims: list[Claim] = field(default_factory=list)  # one for each query
    queries: list[Query] = field(default_factory=list)  # for the call that it waits on
    answer: Callable[[], Result] | None = None  # once they are done
    awaited: bool = True  # it took part in the latest pass, or is new


class LlamaModel:
    def __init__(self, llama: Llama) -> None:
        self.batcher = Batcher(llama)
        self._llama = llama
        self._states: dict[Sequence, _State] = {}
        self._arrivals = itertools.count()
        self._due: list[_State] = []
        self._planned: list = []
        self._step_s = 0.0
        self._idle_since: float | None = None

    def add(self, birth: Birth) -> None:
        run = birth.run
        order = (
            self._states[birth.parent].rank[:2]
            if birth.parent
            else (run.spec.priority, next(self._arrivals))
        )
        for child in birth.children:
            self._states[child] = _State(run, child, (*order, child.id))

    def schedule(self) -> bool:
        self._set_price()
        for state in list(self._states.values()):
            self._advance(state)
        self._due = sorted((s for s in self._states.values() if s.answer), key=lambda s: s.rank)
        self._planned = []
        if any(all(query.done for query in state.queries) for state in self._due):
            return True  # answers that cost nothing go first, so that their sequences join the pass
        if not self._due or self._worth_waiting():
            return False
        self._planned = self.batcher.plan([q for s in self._due for q in s.queries if not q.done])
        # A sequence's finished queries may hold the room that its others need.
        blocked = (state for state in self._due if any(query.blocked for query in state.queries))
        spare = [q.claim for state in blocked for q in state.queries if q.done and q.claim.slot]
        for claim in spare:
            self.batcher.cache.release(claim)
        return bool(self._planned or spare)

    def step(self) -> Pass:
        if self._planned:
            start = time.monotonic()
            self.batcher.run(self._planned)
            self._step_s, self._idle_since = time.monotonic() - start, None
            for state in self._states.values():
                state.awaited = False
        computed: Counter[Run] = Counter()
        outputs = []
        for state in self._due:
            for query in state.queries:
                self.batcher.recall(query)
                if query.computed:
                    computed[state.run] += query.computed
                    query.computed = 0
            if state.answer and all(query.done for query in state.queries):
                outputs.append(Output(state.run, state.sequence, state.answer()))
                state.answer, state.queries, state.awaited = None, [], True
        return Pass(computed, outputs)

    def _set_price(self) -> None:
        state = next(iter(self._states.values()), None)
        # Recurrent state cannot be cut back to a rejected token.
        if state and not (state.run.context.config.no_guessing or self._llama.is_recurrent):
            cost = _GPU_PASS_COST if self._llama.uses_gpu else _CPU_PASS_COST
            state.run.context.price = Price.of(len(self._states), cost, _LEAST_GAIN)

    def _worth_waiting(self) -> bool:
        """A pass costs little more with another sequence in it, so wait a little for answers."""
        late = next(
            (s for s in self._states.values() if s.awaited and s.sequence.owes_answer), None
        )
        if late is None:
            return False
        now = time.monotonic()
        self._idle_since = self._idle_since or now
        timeout_s = late.run.context.config.step_timeout_ms / 1000
        return now - self._idle_since < min(timeout_s, self._step_s / 2)

    def _advance(self, state: _State) -> None:
        sequence = state.sequence
        if sequence.owes_answer or (state.answer and not sequence.finish_reason):
            return
        match sequence.call:
            case p.Sample() if draft := drafting.draft_for(state.run, sequence):
                self._ask_along(state, draft)
            case p.Sample():
                self._ask_for_draws(state, [sequence])
            case p.Beams():
                # Each beam may continue any other, so none may overwrite a slot of the last step.
                self._release(state, 0)
                self._ask_for_draws(state, [b.sequence for b in state.run.searches[sequence].live])
            case p.TopLogprobs(k):
                row = self._ask_for_row(state, sequence.context)
                state.answer = lambda: sampling.likeliest(row[0], k)
            case p.Score(continuations):
                scores = self._ask_for_scores(state, continuations)
                state.answer = lambda: p.Scores(scores)
            case _ if sequence.finish_reason:
                state.queries = []
                del self._states[sequence]
        # One that rests or has ended keeps its tokens in the cache only while there is room.
        self._release(state, len(state.queries))

    def _release(self, state: _State, num_kept: int) -> None:
        for claim in state.claims[num_kept:]:
            self.batcher.cache.release(claim)
        del state.claims[num_kept:]

    def _ask_for_draws(self, state: _State, sequences: list[Sequence]) -> None:
        contexts = [[s.context, *s.follower_contexts()] for s in sequences]
        most = state.run.context.max_model_len
        if any(len(context) > most for own in contexts for context in own):
            state.answer = lambda: Failure(f"a follower has passed the model's context of {most}")
            return
        rows = [[self._ask_for_row(state, context) for context in own] for own in contexts]
        state.answer = lambda: [
            sampling.draw(row[0], state.run, sequence, [other[0] for other in others])
            for sequence, (row, *others) in zip(sequences, rows, strict=True)
        ]

    def _ask_along(self, state: _State, draft: list[int]) -> None:
        sequence, rows = state.sequence, list[np.ndarray]()
        tokens, start = sequence.context.tolist() + draft, len(sequence.context) - 1
        self._ask(state, tokens, start, lambda _, row: rows.append(row.copy()))
        state.answer = lambda: sampling.draw_along(draft, rows.__getitem__, state.run, sequence)

    def _ask_for_row(self, state: _State, tokens: Tokens[int]) -> list[np.ndarray]:
        rows: list[np.ndarray] = []
        self._ask(state, tokens, len(tokens) - 1, lambda _, row: rows.append(row))
        return rows

    def _ask_for_scores(self, state: _State, continuations: list[list[int]]) -> list[float]:
        context, scores = state.sequence.context.tolist(), [0.0] * len(continuations)

        def scorer(indices: Tokens[int]) -> Callable[[int, np.ndarray], None]:
            def take(position: int, row: np.ndarray) -> None:
                logprobs = sampling.log_softmax(row)
                for i in indices:
                    scores[i] += float(logprobs[continuations[i][position + 1 - len(context)]])

            return take

        if indices := [i for i, tokens in enumerate(continuations) if tokens]:
            self._ask(state, context, len(context) - 1, scorer(indices))
        for i in indices:
            if head := continuations[i][:-1]:
                self._ask(state, context + head, len(context), scorer([i]))
        return scores

    def _ask(
        self,
        state: _State,
        tokens: Tokens[int],
        start: int,
        take: Callable[[int, np.ndarray], None],
    ) -> None:
        index = len(state.queries)
        if index == len(state.claims):
            state.claims.append(Claim((*state.rank, index), state.run.request.cache_salt))
        query = Query(state.claims[index], np.array(tokens, np.int32), start, take)
        state.queries.append(query)
        self.batcher.recall(query)
