"""How a request's fields and the operator's presets become a stack."""

import functools
import json

import pytest

from pyaici import testing
from vllm_aici.api.rollout import Rollout
from vllm_aici.config import Config, key_digest
from vllm_aici.errors import Refusal
from vllm_aici.registry import Registry
from vllm_aici.registry.access import ADMIN
from vllm_aici.registry.stacks import Item, Resolved, parse

BAN = {"name": "ban-phrases", "arg": {"phrases": ["x"]}}
SOURCE = b"import pyaici.server as aici\naici.start(aici.rest())\n"


@pytest.fixture
def load(tmp_path):
    def load(presets, **options):
        text = presets if isinstance(presets, str) else json.dumps(presets, indent=1)
        (tmp_path / "p.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        config = Config(store=str(tmp_path), presets=str(tmp_path / "p.json"), **options)
        return Rollout(Registry(config))

    return load


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"controllers": "["}, "controllers must be"),
        ({"controllers": ["dry"]}, "controllers must be"),
        ({"controllers": [{"name": "dry", "args": {}}]}, "`args`"),
        ({"controllers": [], "controller": "dry"}, "not both"),
        ({"controller_arg": ""}, "without a controller"),
    ],
)
def test_bad_fields_are_named(fields, cause):
    with pytest.raises(Refusal, match=cause):
        parse(fields)


@pytest.mark.parametrize(
    "presets, options, cause",
    [
        ("{", {}, "p.json, line 1"),
        ("", {}, "p.json, line 1"),
        ("[]", {}, "must be an object"),
        ('{\n// mine\n"a": []}', {}, "line 2: JSON has no comments"),
        ('{\n"a": [],\n\n}', {}, "line 2: JSON allows no trailing comma|line 2: Illegal trailing"),
        ('{"a": [], "a": []}', {}, "'a' is given twice"),
        ({"a": BAN}, {}, "line 3: 'a': .*unknown field `name`"),
        ({"a": [], "b": {"stack": [], "Mode": "shadow"}}, {}, "line 5: 'b': .*`Mode`"),
        ({"a": {"stack": [], "mode": "Shadow"}}, {}, "line 4: 'a': .*'Shadow'"),
        ({"a": {"stack": [], "share": 10}}, {}, "line 4: 'a': .*<= 1"),
        ({"a": [{"name": "heal"}, {"Name": "heal"}]}, {}, "line 7: 'a': .*`Name`"),
        ({"a": {"stack": [{"name": "heal"}, {"name": "Heal"}]}}, {}, "line 8: 'a': unknown contr"),
        ({"a": [{"name": "pyctrl", "arg": "\ndef"}]}, {}, "'a': pyctrl: bad program: .*line 2"),
        ({"a": [{"name": "none"}]}, {}, "none has no place"),
        ({"a": [{"name": "nope"}]}, {}, "'a': unknown controller 'nope'"),
        ({"a": [{"name": "classify"}, BAN]}, {}, "classify never calls"),
        ({"a": [BAN]}, {"default_preset": "b"}, "has no 'b'"),
        ({"a": [{"name": "ban-phrases", "arg": {"regexes": ["("]}}]}, {}, "'a': ban-phrases: inv"),
    ],
)
def test_a_bad_file_stops_the_start(load, presets, options, cause):
    with pytest.raises(Refusal, match=cause):
        load(presets, **options)


def test_only_what_the_operator_vouches_for_runs_inside_a_preset(load):
    rollout = load({"a": [BAN]}, admin_key=key_digest("k"))
    stacks, registry, preset = rollout.stacks, rollout.registry, rollout.presets.table.presets["a"]
    module_id, _ = registry.upload(SOURCE, "m.py")
    registry.tag(module_id, ["blessed"], caller=ADMIN)
    python = next(tag.module_id for tag in registry.tags() if tag.tag == "pyctrl")
    registry.tag(python, ["interpreter"], caller=ADMIN)
    for name in "heal", "blessed":
        resolved = stacks.resolve([Item(name)], preset)
        assert ([e.program.name for e in resolved.entries], resolved.private) == (
            ["ban-phrases", name],
            1,
        )
    for name in module_id, "pyctrl", "interpreter", "gh:microsoft/aici/pyctrl":
        with pytest.raises(Refusal, match="cannot run inside the preset a") as refused:
            stacks.resolve([Item(name, "pass")], preset)
        assert refused.value.status == 403


def test_tagged_only_covers_every_entry(load):
    stacks = load({}, tagged_only=True).stacks
    with pytest.raises(Refusal, match="tagged"):
        stacks.resolve(parse({"controllers": [BAN, {"name": "pyctrl", "arg": "pass"}]}))


def test_a_preset_counts_toward_the_limit(load):
    rollout = load({"a": [BAN] * 8})
    with pytest.raises(Refusal, match="those of the preset a included"):
        rollout.stacks.resolve([Item("heal")], rollout.presets.table.presets["a"])


FAILING = """import pyaici.server as aici
async def main():
    await aici.GetPrompt()
    raise ValueError(aici.get_arg())
aici.start(main())
"""


@pytest.fixture
def run_as_preset(monkeypatch):
    """The first entry is the preset's."""
    monkeypatch.setattr(testing, "Resolved", functools.partial(Resolved, preset="p", private=1))
    return lambda *stack, **options: testing.run(stack, max_tokens=4, openai=True, **options)


@pytest.mark.parametrize(
    "entry, logged",
    [
        ({"name": FAILING, "arg": "hidden\n\x1b[2J"}, "ValueError: hidden\n  '\\x1b[2J'"),
        ({"name": "ban-phrases", "arg": {"hidden": 1}}, "':\n  ban-phrases: "),
    ],
)
def test_a_preset_s_error_is_logged_and_kept_from_the_client(run_as_preset, caplog, entry, logged):
    assert run_as_preset(entry).forks[0].error == "the preset p failed; the server's log says why"
    (message,) = caplog.messages
    assert message.startswith("The preset p failed") and logged in message and "hidden" in message


def test_a_preset_s_warning_is_logged_once_and_kept_from_the_client(run_as_preset, caplog):
    run = run_as_preset({"name": SOURCE.decode() + "aici.warn('hush')\n" * 2})
    assert not run.warnings and "hush" not in run.forks[0].logs
    (message,) = caplog.messages
    assert message == "The preset p warns in request 'run-local':\n  main.py: hush"


def test_a_search_cannot_list_what_a_preset_redacts(run_as_preset):
    stack = [{"name": "redact"}, {"name": "beam-search", "arg": {"width": 2}}]
    run = testing.run(stack, script="Write to jane@acme.com", max_tokens=30)
    assert "beams cannot run inside a preset's guards" in run.forks[0].error
    assert "acme" not in repr(run)


def test_a_preset_that_forks_is_reported_as_one_fork(run_as_preset):
    (fork,) = run_as_preset({"name": "best-of", "arg": {"n": 3}}).forks
    assert (fork.finish_reason, fork.error) == ("aici-stop", "")


def test_an_error_of_the_client_s_own_entry_is_not_logged(run_as_preset, caplog):
    assert "ValueError: mine" in run_as_preset(BAN, {"name": FAILING, "arg": "mine"}).forks[0].error
    assert not caplog.messages


def test_under_a_preset_a_client_is_warned_of_its_own_format_alone(run_as_preset):
    misspelt = {"type": "json_schema", "json_schema": {"schema": {"enum": [1], "maxlength": 1}}}
    warns = SOURCE.decode() + "aici.warn('hidden')"
    (warning,) = run_as_preset({"name": warns}, response_format=misspelt).warnings
    assert "maxLength" in warning
