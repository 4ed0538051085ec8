"""A very long JSON reply with rewinds, through the real jail under the default limits.

No engine takes part. The model here costs next to nothing, so the time is that of the controllers
and the host, which should grow in proportion to the reply.
"""

import json
import os
import signal
import time
from contextlib import closing
from functools import partial
from importlib.resources import files
from types import SimpleNamespace
from typing import Any, NamedTuple

from aici_bench.backend import Backend, BenchError
from aici_bench.measure import Trials, at_most
from aici_bench.workloads.constrained import record
from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.core.context import Context
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Draw, Sequence
from vllm_aici.host.backend import Birth, Output, Pass
from vllm_aici.host.loop import Host
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.registry import Registry
from vllm_aici.registry.stacks import Item, Stacks
from vllm_aici.sandbox.host import open_pool
from vllm_aici.vocabulary import Vocabulary, spec_from_tokenizer

CONTEXT_LENGTH = 131072
_TOKENS_PER_REWIND = 1000
_BANNED, _ALLOWED = b"lemon", b"melon"
_ROW = record(id={"type": "integer"}, name={"type": "string"}, ripe={"type": "boolean"})
_STACK = [
    Item("ban-phrases", {"phrases": [_BANNED.decode()]}),
    Item("json", {"schema": {"type": "array", "items": _ROW}}),
]
# How many of its workers the run loses near its end. The third makes it move out.
LOSSES = {"undisturbed": 0, "its worker lost": 1, "moved out": 3}


class Written(NamedTuple):
    seconds: float
    longest_pause_s: float  # between two tokens
    tokens: int
    rewinds: int
    has_moved_out: bool


class _Writer:
    """A `Model` that writes a text, with a banned word at first in every thousand tokens."""

    def __init__(self, vocabulary: Vocabulary, text: bytes, tokens: int) -> None:
        self.rewinds = 0
        self._vocabulary = vocabulary
        self._ids = {piece: token for token, piece in enumerate(vocabulary.tokens)}
        self._text = bytearray(text)
        step = len(text) * _TOKENS_PER_REWIND // tokens
        places = (text.find(_ALLOWED, start) for start in range(step // 2, len(text), step))
        self._mistakes = [place for place in places if place >= 0][::-1]
        for place in self._mistakes:
            self._text[place : place + len(_BANNED)] = _BANNED
        self._ends = [0]  # in the text, of each of the sequence's tokens after the prompt

    def add(self, birth: Birth) -> None:
        self._run = birth.run

    def schedule(self) -> bool:
        return isinstance(self._run.sequences[0].call, p.Sample)

    def step(self) -> Pass:
        sequence = self._run.sequences[0]
        draw = Draw(self._choose(sequence), sequence.mask, sequence.sampling)
        return Pass({self._run: 0}, [Output(self._run, sequence, [draw])])

    def _choose(self, sequence: Sequence) -> int:
        ends, pieces, mask = self._ends, self._vocabulary.tokens, sequence.mask
        del ends[max(1, len(ends) - 16) :]  # no rewind here goes further back
        for token in sequence.tokens(sequence.prompt_len + len(ends) - 1, len(sequence)):
            ends.append(ends[-1] + len(pieces[token]))
        rest = bytes(self._text[ends[-1] : ends[-1] + 8])
        wanted = (self._ids.get(rest[:length]) for length in range(len(rest), 0, -1))
        allowed = (t for t in wanted if t is not None and (mask is None or p.allows(mask, t)))
        token = next(allowed, self._vocabulary.eos_ids[0])
        if self._mistakes and ends[-1] + len(pieces[token]) >= self._mistakes[-1] + len(_BANNED):
            place = self._mistakes.pop()
            self._text[place : place + len(_ALLOWED)] = _ALLOWED
            self.rewinds += 1
        return token


class Desk:
    """A pool of sandboxes, and what it takes to have them write a long reply."""

    def __init__(self, vocabulary: Vocabulary, config: Config) -> None:
        self._vocabulary = vocabulary
        self._config = config.sized_for(max_num_seqs=256, max_model_len=CONTEXT_LENGTH)
        self.pool: Any = open_pool(vocabulary.spec, self._config, lambda: None)

    def write(self, tokens: int, losses: int = 0) -> Written:
        """Write about so many tokens, and kill the run's worker at nine tenths of them."""
        vocabulary, text = self._vocabulary, self._document(tokens)
        resolved = Stacks(Registry(self._config)).resolve(_STACK)
        program, arg, stack = resolved.arranged(p.ReplyOptions())
        context = Context(self._config, vocabulary, CONTEXT_LENGTH)
        prompt = vocabulary.tokenize("Fruit:")
        request = p.RequestInfo(CONTEXT_LENGTH - len(prompt), temperature=0.0)
        run = Run(context, RunSpec(program, arg, reply=True, stack=stack), prompt, request)
        model = _Writer(vocabulary, text, tokens)
        host = Host(Supervisor(context, self.pool, lambda: None), model)
        reply, killed, is_shared, pause_s = list[int](), set[int](), True, 0.0
        began = last = time.monotonic()
        host.submit(run)
        while not run.done:
            if host.turn(model):
                pause_s, last = max(pause_s, time.monotonic() - last), time.monotonic()
                pids = {w.guest.process.pid for w in self.pool.workers.values() if w.keys}
                is_shared = bool(pids)
                if len(killed) < losses and len(reply) > 0.9 * tokens:
                    for pid in pids - killed - {0}:
                        os.kill(pid, signal.SIGKILL)
                        killed.add(pid)
            reply += run.release()
        ended = time.monotonic()
        host.remove(run)
        if run.error or vocabulary.detokenize(reply) != text:
            raise BenchError(run.error or "the reply is not the text that the model meant")
        pause_s = max(pause_s, ended - last)
        return Written(ended - began, pause_s, len(reply), model.rewinds, not is_shared)

    def close(self) -> None:
        self.pool.close()

    def _document(self, tokens: int) -> bytes:
        def rows(count: int) -> bytes:
            name = f"a {_ALLOWED.decode()} from the market"
            rows = [{"id": 1000 + n, "name": name, "ripe": n % 3 == 0} for n in range(count)]
            return json.dumps(rows).encode()

        return rows(tokens * 100 // len(self._vocabulary.tokenize(rows(100))))


def json_with_rewinds(backend: Backend, trials: Trials) -> None:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = Tekkenizer.from_file(str(files("mistral_common") / "data" / "tekken_240718.json"))
    wrapped = SimpleNamespace(tokenizer=tekken)  # as vLLM holds it
    spec = spec_from_tokenizer(wrapped, vocab_size=tekken.n_words, eos_ids=[tekken.eos_id])
    with closing(Desk(Vocabulary(spec), Config(spare_sandboxes=2))) as desk:
        desk.write(_TOKENS_PER_REWIND)
        for name, losses in LOSSES.items():
            arms = {f"{n:,}": partial(desk.write, n, losses) for n in (10_000, 100_000)}
            short, long = trials.interleave(arms).values()
            costs = [[1e6 * each.seconds / each.tokens for each in side] for side in (short, long)]
            title = f"JSON of 100,000 tokens with 100 rewinds, {name}"
            baseline = "10,000 tokens with 10", costs[0]
            trials.add(title, "µs a token", costs[1], baseline, goal=at_most(1.5))
            pauses = [1000 * each.longest_pause_s for each in long]
            note = f"{sum(each.has_moved_out for each in long)} of {len(long)} left their worker"
            trials.add(f"{title}: the longest pause", "ms", pauses, note=note)
