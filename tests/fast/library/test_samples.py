"""The sample arguments that the playground offers and ci/regression runs."""

import ast
import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

import pyaici.server
from pyaici import testing
from vllm_aici.api.playground import STATIC
from vllm_aici.registry.description import describe_argument
from vllm_aici.registry.names import controllers_in
from vllm_aici.sandbox.host.pool import JailedPool

SAMPLES = json.loads((STATIC / "library.json").read_bytes())
CONTROLLERS = dict(controllers_in(Path(__file__).parents[3] / "controllers"))


@pytest.mark.parametrize("name", sorted({*SAMPLES, *CONTROLLERS}))
def test_each_controller_accepts_its_sample(name):
    sample = SAMPLES[name]
    options = {"arg": json.dumps(sample["argument"]), "prompt": sample["prompt"], "seed": 0}
    result = testing.run(CONTROLLERS[name], **options, max_tokens=8)
    assert {fork.error for fork in result.forks} == {""}


@pytest.mark.parametrize("name", CONTROLLERS)
def test_only_a_controller_that_forks_needs_a_process(name, monkeypatch):
    """And a shared worker gives what the same file gives as a client's program."""
    sample = SAMPLES[name]
    options = {"arg": sample["argument"], "prompt": sample["prompt"], "max_tokens": 24, "seed": 1}
    private = testing.run(CONTROLLERS[name], **options)
    spawn = mock.create_autospec(JailedPool.spawn, side_effect=JailedPool.spawn)
    monkeypatch.setattr(JailedPool, "spawn", spawn)
    shared = testing.run(name, **options)
    assert (shared.reply, shared.result) == (private.reply, private.result)
    assert spawn.called == (len(shared.forks) > 1)


@pytest.mark.parametrize("name", CONTROLLERS)
def test_no_controller_assigns_to_a_global(name):
    """The runs in a shared worker have one set between them."""
    nodes = ast.walk(ast.parse(CONTROLLERS[name].read_bytes()))
    assert not any(isinstance(node, ast.Global) for node in nodes)


@pytest.mark.parametrize("name", CONTROLLERS)
def test_each_field_has_help(name, monkeypatch):
    monkeypatch.setattr(pyaici.server, "start", lambda main: main.close())
    monkeypatch.setattr(pyaici.server, "log_level", 1)  # each controller assigns to it
    module = runpy.run_path(str(CONTROLLERS[name]))
    fields, _ = describe_argument(module["Arg"])
    assert module["__doc__"] and len(fields) == len(module["Arg"].__struct_fields__)
    assert [field.name for field in fields if not field.help] == []
