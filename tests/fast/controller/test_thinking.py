"""`think` with a scripted model. tests/engine/test_families.py has vLLM's real parsers."""

import pytest
from msgspec.structs import replace

from pyaici import testing
from vllm_aici.vocabulary import Reasoning, byte_spec

PROGRAM = """import pyaici.server as aici
async def main():
    before = aici.thinking()
    thought = await aici.think(%s)
    assert await aici.think() == ""
    await aici.gen_text(regex="[0-9]+")
    aici.set_result([before, thought, aici.thinking()])
aici.start(main())"""
THINKER = replace(byte_spec(), reasoning=Reasoning("<think>", "</think>"))


@pytest.mark.parametrize(
    ("prompt", "always", "script", "text", "result"),
    [
        ("Q<think>\n", False, "hm</think>42", "hm</think>42", ["open", "hm", "closed"]),
        ("Q<think></think>\n\n", True, "42", "42", ["closed", "", "closed"]),
        ("Is <think> a tag? ", False, "42", "42", ["no", "", "no"]),
        ("Q", True, "<think>hm</think>42", "<think>hm</think>42", ["no", "hm", "closed"]),
    ],
)
def test_thinking_ends_before_the_answer(prompt, always, script, text, result):
    run = testing.run(PROGRAM % always, prompt=prompt, script=script, tokenizer=THINKER)
    assert (run.forks[0].error, run.reply, run.result) == ("", text, result)


def test_a_model_that_ends_while_thinking_still_answers():
    run = testing.run(PROGRAM % False, prompt="<think>", script="hm", tokenizer=THINKER, seed=0)
    assert run.reply.startswith("hm</think>") and run.reply[10:].isdigit()


def test_without_a_parser_it_does_nothing():
    run = testing.run(PROGRAM % True, prompt="<think>", script="42")
    assert (run.reply, run.result) == ("42", ["no", "", "no"])


def test_javascript_has_it_too():
    source = """import { start, think, reasoning, setResult } from "aici";
start(async () => setResult([await think(), reasoning().close]));"""
    program = testing.Program("javascript", "main.js", source.encode())
    run = testing.run(program, prompt="<think>", script="hm</think>", tokenizer=THINKER)
    assert run.result == ["hm", "</think>"], run.forks[0].error
