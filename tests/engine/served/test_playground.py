import json
import re

import pytest

from tests.browser import chromium, finish, open_playground, run, table, texts


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    url = server.url.removesuffix("v1/") + "aici"
    with open_playground(browser, url, server.api_key) as page:
        yield page


def test_the_first_example_shows_a_tree(page, server):
    assert run(page) == "done"
    assert page.text_content("#model") == server.model
    assert texts(page, "#tree li .name") == ["fork 0", "fork 1", "fork 2"]
    assert texts(page, "#tree .forced")[0].startswith("The capital of France is")
    assert "".join(texts(page, "#tree del")).startswith(". Its language is ")
    assert re.fullmatch(r"\d{4}", table(page, "variables")["tower"])
    assert len(json.loads(page.text_content("#result"))) == 3
    assert texts(page, "#dropped dd")


def test_ask_is_answered(page):
    page.select_option("#example", label="Ask the client")
    page.click("#run")
    page.fill("#asks input", "Peru")
    page.click("#asks button")
    assert finish(page) == "done"
    assert "The capital of Peru is" in page.text_content("#tree")


def test_a_library_controller_runs_by_name(page):
    assert run(page, "classify") == "done"
    assert page.is_hidden("#program")
    assert json.loads(page.text_content("#result"))


def test_a_wrong_key_is_refused(page):
    page.fill("#key", "wrong")
    assert run(page) == "failed"
    assert "API key" in page.text_content("#error")
