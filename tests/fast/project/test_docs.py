"""The manual's links resolve, and its controllers run. See tests/docs.py."""

import re

import pytest

import pyaici.server as aici
from pyaici import testing
from tests.docs import FENCED, PAGES, ROOT, blocks, name_of, prose

CONTROLLERS = {
    f"{name_of(page)}-{number}": block.text
    for page in PAGES
    for number, block in enumerate(blocks(page))
    if block.is_controller and not block.tested_by
} | {"tour": (ROOT / "examples" / "tour.py").read_text(encoding="utf-8")}
LIBRARY = (ROOT / "docs/reference/library.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## `([\w-]+)`\n(.*?)(?=^## |\Z)", LIBRARY, re.S | re.M))


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)
    for block in blocks(page):
        assert not block.tested_by or (ROOT / block.tested_by).is_file()


def test_the_index_has_every_page():
    index = ROOT / "docs/README.md"
    listed = {path for path, _ in links(index)}
    assert {page.resolve() for page in PAGES[1:] if page != index} <= listed


@pytest.mark.parametrize("name", CONTROLLERS)
def test_a_controller_runs(name):
    forks = testing.run(CONTROLLERS[name], prompt=">", script="a reply", seed=0).forks
    assert [fork.error for fork in forks if fork.error] == []
    assert any(fork.text and fork.finish_reason == "aici-stop" for fork in forks)


@pytest.mark.parametrize("path", sorted(ROOT.glob("controllers/[a-z]*.py")), ids=lambda p: p.stem)
def test_library_argument(path):
    section = FENCED.findall(SECTIONS[path.stem.replace("_", "-")])
    (arg,) = [text for _, language, text in section if language == "json"]
    result = testing.run(path, arg=arg, prompt="Hi", script="a reply", max_tokens=40, seed=0)
    assert [fork.error for fork in result.forks if fork.error] == []
    assert result.reply


def test_the_reference_has_every_name():
    page = (ROOT / "docs/reference/controller-api.md").read_text(encoding="utf-8")
    code = " ".join(re.findall(r"`[^`\n]+`", page))
    assert set(aici.__all__) - set(re.findall(r"\w+", code)) == set()
