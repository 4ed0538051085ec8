"""Typed programs on `vllm.LLM`, whose engine has a process of its own."""

import json

import pydantic
import pytest

import pyaici
import pyaici.server as aici
from tests.engine.rollouts import check_rollouts, tutor
from tests.engine.serving import MODEL


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    from vllm import LLM

    patch = pytest.MonkeyPatch()
    patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # other tests have started threads
    llm = LLM(
        MODEL,
        dtype="float32",
        enforce_eager=True,
        block_size=32,
        max_model_len=512,
        kv_cache_memory_bytes=500_000_000,
        distributed_executor_backend="uni",
        additional_config={"aici": {"store": str(tmp_path_factory.mktemp("store"))}},
    )
    patch.undo()
    yield llm
    llm.llm_engine.engine_core.shutdown()


class City(pydantic.BaseModel):
    city: str


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}? Answer as JSON."}]


@pyaici.program(max_tokens=40)
async def capital(country: str) -> City:
    if not country:
        raise ValueError("no country")
    await aici.turn(*question(country))
    return await aici.gen(City)


def test_a_batch_gives_what_stock_gives(llm, tmp_path):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    countries = ["France", "Japan", "Italy"]
    schema = StructuredOutputsParams(json=City.model_json_schema())
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=schema)
    stock = llm.chat(list(map(question, countries)), params, use_tqdm=False)
    expected = [City(**json.loads(reply.outputs[0].text)) for reply in stock]

    program, path = capital.options(llm=llm), tmp_path / "done.jsonl"
    *values, failure = program.map([*countries, ""], checkpoint=path)
    assert values == expected and "no country" in str(failure)
    assert len(path.read_text().splitlines()) == 4
    assert program.run("France") == expected[0]
    with pytest.raises(pyaici.APIError, match="context of 512"):
        program.options(max_tokens=600).run("France")


def test_a_tool_answers_and_one_that_raises_fails_its_own_run(llm):
    @pyaici.program(llm=llm, on_ask=lambda number: 12 // number)
    async def divide(number: int) -> int:
        return await aici.ask(number)

    quotient, failure = divide.map([4, 0])
    assert quotient == 3 and "ZeroDivisionError" in str(failure)


def test_rollouts_have_the_probabilities_of_transformers(llm):
    check_rollouts(tutor.options(llm=llm), MODEL)
