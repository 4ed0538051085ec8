"""The playground on vLLM, with `--api-key` and under `--root-path`."""

import json

import pytest

from tests.browser import chromium, joined, open_playground, paste, run, texts
from tests.engine.serving import ROOT_PATH


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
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
        model=server.model, prompt="The capital of France is", max_tokens=32, temperature=0
    )
    assert page.text_content("#plain") == plain.choices[0].text


@pytest.mark.parametrize("example", ["Fill in a JSON Schema", "ban-phrases"])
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
