"""A typed program on a `vllm.LLM` in this process, against that `LLM`'s structured outputs."""

import json
import tempfile
import time
from collections.abc import Callable
from typing import Any

import pydantic

import pyaici
import pyaici.server as aici
from aici_bench.extraction import MAX_TOKENS, documents
from aici_bench.machine import quiet_vllm
from aici_bench.measure import Trials, at_most
from aici_bench.workloads.latency import Timed, report

_COUNT = 100


class Offline:
    name = "offline"

    def __init__(self, model: str) -> None:
        quiet_vllm()
        from vllm import LLM

        self._store = tempfile.TemporaryDirectory(prefix="aici-bench-")
        self._model = model
        self.llm = LLM(
            model,
            dtype="float32",  # so that rounding does not make the replies differ
            enforce_eager=True,
            block_size=32,
            max_model_len=512,
            num_gpu_blocks_override=16 * _COUNT,
            gpu_memory_utilization=0.4,
            distributed_executor_backend="uni",
            additional_config={"aici": {"store": self._store.name}},
        )

    def describe(self) -> dict[str, str]:
        return {"model": self._model}

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        self._store.cleanup()


@pyaici.program(max_tokens=MAX_TOKENS, temperature=0)
async def extract(question: str) -> Any:
    # A class of an installed package would travel by its name, which a sandbox does not know.
    person = pydantic.create_model("Person", name=str, age=int, city=str)
    await aici.turn({"role": "user", "content": question})
    return await aici.gen(person)


def typed_batch(backend: Offline, trials: Trials) -> None:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    people = [each for each in documents() if each.model == "Person" and each.reply.endswith("}")]
    questions = [each.question for each in people * _COUNT][:_COUNT]
    schema = StructuredOutputsParams(json=people[0].schema)
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, structured_outputs=schema)

    def ours() -> list[Any]:
        return extract.options(llm=backend.llm).map(questions)

    def stock() -> list[Any]:
        chats = [[{"role": "user", "content": question}] for question in questions]
        replies = backend.llm.chat(chats, params, use_tqdm=False)
        return [json.loads(reply.outputs[0].text) for reply in replies]

    def timed(side: Callable[[], list[Any]]) -> Timed:
        start = time.perf_counter()
        values = side()
        return Timed(1000 * (time.perf_counter() - start), tuple(map(repr, values)))

    stock()  # both sides find the prompts in the cache
    arms = {"controller": lambda: timed(ours), "`LLM.chat`": lambda: timed(stock)}
    measure = f"`gen(Type)` over {_COUNT} documents"
    report(trials, measure, trials.interleave(arms), ["`LLM.chat`"], at_most(1.1))
