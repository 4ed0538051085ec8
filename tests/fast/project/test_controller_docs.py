"""The examples in the pages about controllers work."""

import re
from pathlib import Path

import pytest

import pyaici.server as aici
from pyaici import testing

ROOT = Path(__file__).parents[3]
PAGES = ["writing-controllers", "controller-api", "porting-logits-processors"]


def page(name):
    return next((ROOT / "docs").rglob(f"{name}.md")).read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


EXAMPLES = {
    f"{name}-{index}": source
    for name in PAGES
    for index, source in enumerate(blocks(page(name), "python"))
} | {"tour": (ROOT / "examples" / "tour.py").read_text(encoding="utf-8")}
SECTIONS = dict(re.findall(r"^## `([\w-]+)`\n(.*?)(?=^## |\Z)", page("library"), re.S | re.M))


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    source = EXAMPLES[name]
    if "testing.run" in source:
        exec(source, {})
        return
    forks = testing.run(source, prompt=">", script="a reply", seed=0).forks
    assert [fork.error for fork in forks if fork.error] == []
    assert any(fork.text and fork.finish_reason == "aici-stop" for fork in forks)


@pytest.mark.parametrize("path", sorted(ROOT.glob("controllers/[a-z]*.py")), ids=lambda p: p.stem)
def test_library_argument(path):
    (arg,) = blocks(SECTIONS[path.stem.replace("_", "-")], "json")
    result = testing.run(path, arg=arg, prompt="Hi", script="a reply", max_tokens=40, seed=0)
    assert [fork.error for fork in result.forks if fork.error] == []
    assert result.reply


def test_the_reference_has_every_name():
    code = " ".join(re.findall(r"`[^`\n]+`", page("controller-api")))
    assert set(aici.__all__) - set(re.findall(r"\w+", code)) == set()
