"""The playground's example that needs a server with a tool parser."""

from tests.browser import browser_named, open_playground, run, texts


def test_the_example_of_a_repaired_call(server):
    with (
        browser_named("chromium") as browser,
        open_playground(browser, f"{server.root}/aici", server.api_key) as page,
    ):
        assert texts(page, "#preset option")[0] == server.model
        assert run(page, "A repaired tool call") == "done"
        assert '"path": "docs/license.md"' in page.text_content("#reply")
        assert "docs/license.md" not in page.text_content("#plain")
        assert len(texts(page, "#repairs dd")) == 1
