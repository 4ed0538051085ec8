"""Real client libraries, used as the manual shows them."""

import pytest

from tests.docs import ROOT, blocks
from tests.engine.stacks.asking import choice


@pytest.fixture(scope="module")
def page(server):
    """The page's names after it has run, and what it printed."""
    printed = []
    names = {"print": lambda *values: printed.append(values)}
    for block in blocks(ROOT / "docs/how-to/applications.md"):
        if block.language == "python":
            text = block.text.replace("http://127.0.0.1:8000", server.root)
            exec(text.replace('"none"', repr(server.api_key)), names)
    return names, printed


def test_every_client_gets_a_reply_under_the_ban(server, page):
    names, (chat, parsed, response, message, langchain, instructor) = page
    assert "Paris" in choice(server)["message"]["content"]
    for text, result in chat, response, message:
        assert text and "Paris" not in text and "rewinds" in result
    assert chat == response and chat[1]["rewinds"] > 0
    for (city,) in parsed, langchain, instructor:
        assert isinstance(city, names["City"]) and "Paris" not in city.name


def test_langchain_streams_and_calls_tools(page):
    names, _ = page
    llm, question = names["llm"], names["QUESTION"]
    pieces = [chunk.content for chunk in llm.stream(question, max_tokens=10) if chunk.content]
    assert len(pieces) > 4 and "Paris" not in "".join(pieces)
    city = llm.with_structured_output(names["City"], method="function_calling").invoke(question)
    assert "Paris" not in city.name
