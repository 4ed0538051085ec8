"""The library on a real model, through the clients that people use."""

import json
import re
from pathlib import Path

import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def xargs(controller, arg):
    return {"vllm_xargs": {"controller": controller, "controller_arg": json.dumps(arg)}}


def chat(server, controller, arg, **options):
    options = {"max_tokens": 16, "temperature": 0, "timeout": 180, **options}
    return server.openai.chat.completions.create(
        model=server.model, messages=QUESTION, extra_body=xargs(controller, arg), **options
    )


def outcome(completion):
    (choice,) = completion.choices
    return choice.message.content, choice.aici["result"]


def test_ban_phrases_never_streams_one(server):
    plain = server.openai.chat.completions.create(
        model=server.model, messages=QUESTION, max_tokens=6, temperature=0, timeout=180
    )
    phrase = " ".join(plain.choices[0].message.content.split()[1:3])
    chunks = chat(server, "ban-phrases", {"phrases": [phrase]}, stream=True, max_tokens=10)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text
    assert phrase not in text


def test_reasoning_budget(server):
    arg = {"min_tokens": 4, "max_tokens": 6, "wrap_up": "", "think_temperature": 0.7}
    text, result = outcome(chat(server, "reasoning-budget", arg, max_tokens=20, seed=1))
    assert re.match(r"<think>.+</think>\n\n", text, re.DOTALL)
    assert 4 <= result["thinking_tokens"] <= 6


def test_classify(server):
    labels = ["Paris", "Paris Hilton", "Rome"]
    text, result = outcome(chat(server, "classify", {"labels": labels}))
    probabilities = result["probabilities"]
    assert list(probabilities) == labels
    assert sum(probabilities.values()) == pytest.approx(1)
    assert text == result["label"] == max(labels, key=probabilities.get)


def test_best_of(server):
    arg = {"n": 3, "sentence_tokens": 4}
    text, result = outcome(chat(server, "best-of", arg, max_tokens=8, seed=1))
    assert text
    assert result["mean_logprob"] < 0


def test_heal_replies_with_only_what_follows_the_prompt(server):
    prompt = "The United States of Amer"
    healed = server.openai.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=2,
        temperature=0,
        extra_body=xargs("heal", {}),
        timeout=180,
    )
    assert healed.choices[0].text.startswith("ica")


def test_tools_ask_the_client(server):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    arg = {
        "tools": [{"name": "weather", "parameters": schema}],
        "calculator": False,
        "required": True,
        "max_calls": 1,
    }
    result = server.client.run(
        "tools",
        arg,
        messages=QUESTION,
        max_tokens=64,
        on_ask=lambda call: f"rain in {call['arguments']['city']}",
    )
    (call,) = result.result["calls"]
    assert call["result"] in ("rain in Paris", "rain in Rome")
    assert f'<tool_response>\n"{call["result"]}"' in result.forks[0].text


def test_the_tour(server):
    source = (Path(__file__).parents[3] / "examples" / "tour.py").read_text(encoding="utf-8")
    result = server.run(source)
    assert [fork["finish_reason"] for fork in result["forks"]] == ["aici-stop"] * 2
    assert result["forks"][0]["text"].endswith(f"Eiffel Tower: {result['variables']['year']}\n")
    assert "flows through" not in result["forks"][0]["text"]
