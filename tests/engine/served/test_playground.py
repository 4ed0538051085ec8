"""The playground on vLLM, with `--api-key` and under `--root-path`."""

import json
import math

import pytest

from tests.browser import browser_named, finish, joined, open_playground, paste, run, table, texts
from tests.engine.serving import ROOT_PATH


@pytest.fixture(scope="module")
def browser():
    with browser_named("chromium") as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with open_playground(browser, f"{server.root}{ROOT_PATH}/aici", server.api_key) as page:
        yield page


def test_the_first_example_shows_a_tree_beside_the_plain_reply(page, server):
    assert run(page) == "done"
    assert page.text_content("#model") == server.model
    assert texts(page, "#tree .prompt") == ["The", " capital", " of", " France", " is"]
    assert texts(page, "#tree li .name") == ["fork 0", "fork 1", "fork 2"]
    assert joined(page, "#tree del") == ". Its language is French"
    assert json.loads(page.text_content("#result")) == ["Seine", "1889", "Louvre"]
    plain = server.openai.completions.create(
        model=server.model,
        prompt="The capital of France is",
        max_tokens=32,
        temperature=0,
        logprobs=5,
    )
    assert page.text_content("#plain") == plain.choices[0].text

    page.hover("#tree .sampled")
    top = plain.choices[0].logprobs.top_logprobs[0]
    rivals = {json.loads(token): shown for token, shown in table(page, "inspector .rivals").items()}
    assert rivals.keys() == top.keys()
    for token, logprob in top.items():
        assert float(rivals[token][:-1]) == pytest.approx(100 * math.exp(logprob), abs=0.1)
    assert table(page, "inspector .facts")["probability"] == rivals[" Paris"]


def test_the_demo_model_gets_the_examples_right(page):
    assert run(page, "Fill in a JSON Schema") == "done"
    assert json.loads(page.text_content("#reply")) == {"name": "Ada Lovelace", "born": 1815}
    assert texts(page, "#tree .special")[0] == "<|im_start|>"
    assert run(page, "JavaScript") == "done"
    assert table(page, "variables") == {"Italy": " Rome.", "Japan": " Tokyo.", "Spain": " Madrid."}
    assert run(page, "json") == "done"
    assert json.loads(page.text_content("#reply")) == {"name": "Ada Lovelace", "born": 1815}

    assert run(page, "A prediction: the same reply in fewer passes") == "cut short"
    assert page.text_content("#reply") == page.text_content("#plain")
    assert "June" in page.text_content("#reply") and int(table(page, "usage")["passes saved"]) > 8
    page.select_option("#example", label="smc")
    page.fill("#seed", "0")
    assert run(page) == "done" and page.text_content("#reply") == " Paris."

    page.select_option("#example", label="Ask the client")
    page.click("#run")
    page.fill("#asks input", "Italy")
    page.click("#asks button")
    assert finish(page) == "done"
    assert page.text_content("#reply") == " Italy is Rome."


@pytest.mark.parametrize("example", ["Fill in a JSON Schema", "A stack: a ban around a program"])
def test_each_snippet_repeats_the_run(page, server, example):
    page.select_option("#example", label=example)
    page.uncheck("#compare")
    run(page)
    reply = page.text_content("#reply")
    assert reply
    assert json.loads(paste(page, "curl", server.api_key))["forks"][0]["text"] == reply
    assert paste(page, "OpenAI client", server.api_key) == f"{reply}\n"
    assert paste(page, "pyaici", server.api_key).startswith(f"{reply}\n")


def test_a_wrong_key_is_refused(page):
    page.fill("#key", "wrong")
    assert run(page) == "failed"
    assert "API key" in page.text_content("#error")


def test_a_controller_is_described_to_the_client(server):
    fields = {field.name: field for field in server.client.describe("best-of").fields}
    assert (fields["n"].default, fields["n"].required) == ("4", False)
