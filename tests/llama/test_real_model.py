"""SmolLM2 as a GGUF file: behind `aici serve`, in the engine, and with no server."""

import contextlib
import json

import pytest

import pyaici
import pyaici.server as aici
from pyaici import testing
from tests import conformance
from tests.engine.served.test_languages import (  # noqa: F401 (they run here too)
    test_all_languages_give_the_same_tokens,
    test_the_wasm_example_masks_splices_and_forks,
)
from tests.engine.served.test_regression import (  # noqa: F401
    test_every_library_controller_runs_its_sample,
)
from tests.llama import serving
from tests.llama.rig import Rig, reference
from tests.llama.test_engine import edit_at_random

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    with serving.serve(tmp_path_factory.mktemp("llama"), smollm, "--ctx-size", 2048) as server:
        yield server


def test_a_chat(server):
    reply = server.openai.chat.completions.create(
        model=server.model, messages=CAPITAL, temperature=0, max_tokens=12
    )
    assert "Paris" in reply.choices[0].message.content


@pytest.fixture(scope="module")
def real(smollm):
    with contextlib.closing(Rig(smollm, ctx_size=2048)) as rig:
        yield rig


def test_conformance_on_a_real_model(real, smollm):
    results = edit_at_random(real, [0, 2], edits=8, ids=(100, 20_000))
    with reference(smollm) as logits_of:
        conformance.check(results, logits_of, real.vocabulary, 0.1, exact=False)


def test_a_request_gives_the_same_tokens_alone_and_in_a_batch(real):
    texts = "The capital of France is", "One, two, three,", "def add(a, b):", "Roses are red,"

    def jobs(salt):
        return [real.job(None, real.vocabulary.tokenize(t), max_tokens=6, salt=salt) for t in texts]

    together = [result.forks[0].text for result in real.run(*jobs("together"))]
    assert together == [real.run(job)[0].forks[0].text for job in jobs("alone")]
    assert together[0].startswith(" Paris") and together[1].startswith(" four, five")


def test_the_command_runs_a_model_with_no_server(smollm):
    arg = json.dumps({"schema": {"enum": ["Rome", "Paris"]}})
    flags = "--ctrl", "json", "--arg", arg, "--prompt", "The capital of France is called ", "--json"
    done = serving.finish(serving.aici("run", "--local", "--model", smollm, *flags))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["forks"][0]["text"] == '"Paris"'


@pyaici.program
async def following(numbers: str) -> int:
    await aici.FixedTokens(numbers)
    return int(await aici.gen_text(regex=" [0-9]"))


def test_a_typed_program_runs_a_model_with_no_server(smollm):
    assert following.test("1, 2, 3, 4,", model=smollm) == 5
    with pytest.raises(ValueError, match="fills the context"):
        testing.run("none", prompt="a " * 9000, model=smollm)
