"""The library's controllers, beside each other and beside a request's own options."""

import itertools
import json
from pathlib import Path

import pytest

from pyaici import testing
from vllm_aici.errors import Refusal

SAMPLES = Path(__file__).parents[3] / "vllm_aici/api/playground_static/library.json"
LIBRARY = {name: sample["argument"] for name, sample in json.loads(SAMPLES.read_text()).items()}
PAIR = {"type": "array", "items": {"enum": ["cat", "dog"]}, "minItems": 2, "maxItems": 2}
FORMAT = {"type": "json_schema", "json_schema": {"name": "pair", "schema": PAIR}}


def attempt(*stack, **options):
    entries = [{"name": name, "arg": arg} for name, arg in stack]
    return testing.run(entries, **{"prompt": ">", "openai": True, "seed": 0, **options})


def error_of(result):
    return "".join(fork.error for fork in result.forks)


def run(*stack, **options):
    result = attempt(*stack, **options)
    assert error_of(result) == ""
    return result


@pytest.mark.parametrize("outer", LIBRARY)
def test_each_pair_works_or_is_refused_by_both_names(outer):
    for inner in LIBRARY:
        stack = [(name, LIBRARY[name]) for name in (outer, inner)]
        try:
            result = attempt(*stack, script="a reply", max_tokens=12)
        except Refusal as refusal:
            assert refusal.status == 400
            error = str(refusal)
        else:
            error = error_of(result)
            assert error or (result.reply and len(result.results) == 2)
        assert not error or (outer in error and inner in error and "cannot" in error), error


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_three_controllers_and_a_format_hold_in_any_order(order):
    stack = [
        ("reasoning-budget", {"max_tokens": 2, "wrap_up": ""}),
        ("ban-phrases", {"phrases": ["cat"]}),
        ("best-of", {"n": 2, "temperature": 0.01}),
    ]
    script = '<think>hm</think>["cat","cat"]'
    result = run(*(stack[i] for i in order), script=script, response_format=FORMAT, max_tokens=60)
    thought, answer = result.reply.split("</think>")
    assert (thought, json.loads(answer)) == ("<think>hm", ["dog", "dog"])
    assert result.results[order.index(0)]["thinking_tokens"] == 2
    assert result.results[order.index(1)]["rewinds"] > 0


def test_constraints_that_leave_no_token_are_named():
    result = attempt(("ban-phrases", {"phrases": ["cat", "dog"]}), response_format=FORMAT)
    assert "ban-phrases, response_format: no text can be written" in error_of(result)


def test_an_inner_entry_cannot_force_what_an_outer_one_bans():
    result = attempt(("ban-phrases", {"phrases": ["cat"]}), ("heal", {"prefill": "a cat sat"}))
    assert (
        error_of(result)
        == "heal, inside ban-phrases: its own text breaks the ban on 'cat', in ban-phrases"
    )
    assert result.reply == ""


def test_healing_reaches_into_a_format():
    result = run(("heal", {}), prompt="x:", script='["cat","dog"]', response_format=FORMAT)
    assert json.loads(result.reply) == ["cat", "dog"]


@pytest.mark.parametrize("budget, kept", [(3, "思"), (4, "思"), (5, "思"), (6, "思考"), (2, "")])
def test_a_budget_ends_between_characters(budget, kept):
    arg = {"max_tokens": budget, "wrap_up": "!"}
    result = run(("reasoning-budget", arg), script="<think>思考中")
    assert result.reply.startswith(f"<think>{kept}!</think>")
    assert result.result["thinking_tokens"] == len(kept.encode())


def test_no_second_block_opens():
    script = "<think>ab</think>\n\nso <think>more and more"
    result = run(("reasoning-budget", {"max_tokens": 20}), script=script, max_tokens=60)
    assert (
        result.reply.startswith("<think>ab</think>\n\nso ") and result.reply.count("<think>") == 1
    )


@pytest.mark.parametrize(
    "prompt, start",
    [
        ("Q<think>\nLet me see", "xx</think>"),
        ("<think>a</think>b Q:", "<think>xx</think>"),
        ("Q<think>\n\n</think>\n\n", "xxxxxxxxxxxx"),
    ],
)
def test_the_budget_knows_whether_a_block_is_open(prompt, start):
    arg = {"max_tokens": 2, "wrap_up": ""}
    assert run(("reasoning-budget", arg), prompt=prompt, script="x" * 30).reply.startswith(start)


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "f"},
        {"name": "f", "parameters": {}},
        {"type": "function", "function": {"name": "f", "parameters": {}}},
        {"type": "function", "name": "f", "parameters": {"properties": {}}},
    ],
)
def test_a_tools_arguments_are_an_object(tool):
    start = '<tool_call>\n{"name": "f", "arguments": '
    asked = []
    arg = {"tools": [tool], "calculator": False, "required": True}
    run(("tools", arg), script=start + "1}", answer=asked.append, max_tokens=90)
    assert asked == [{"name": "f", "arguments": {}}]
