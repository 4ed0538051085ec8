"""The sample arguments that the playground offers and ci/regression runs."""

import json
from pathlib import Path

import pytest

from pyaici import testing
from vllm_aici.api.playground import STATIC
from vllm_aici.registry.names import controllers_in

SAMPLES = json.loads((STATIC / "library.json").read_bytes())
CONTROLLERS = dict(controllers_in(Path(__file__).parents[3] / "controllers"))


@pytest.mark.parametrize("name", sorted({*SAMPLES, *CONTROLLERS}))
def test_each_controller_accepts_its_sample(name):
    sample = SAMPLES[name]
    result = testing.run(
        CONTROLLERS[name], arg=json.dumps(sample["argument"]), prompt=sample["prompt"], max_tokens=8
    )
    assert {fork.error for fork in result.forks} == {""}
