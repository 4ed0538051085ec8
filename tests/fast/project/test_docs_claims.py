"""What the manual shows but cannot run here is still what the product reads and says."""

import ast
import json
import re
import shlex

import pytest

from pyaici import cli
from tests.docs import PAGES, ROOT, blocks, name_of
from vllm_aici.config import Config


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_json_parses_and_commands_and_flags_exist(page):
    flags = {name.replace("_", "-") for name in Config.__struct_fields__}
    assert set(re.findall(r"--aici-([a-z][a-z-]*)", page.read_text(encoding="utf-8"))) <= flags
    for block in blocks(page):
        if block.language == "json":
            json.loads(block.text)
        lines = block.text.replace("\\\n", " ").splitlines() if block.language == "sh" else []
        for line in filter(re.compile(r"aici \w").match, lines):
            # Brackets mark what may be left out.
            arguments = shlex.split(re.sub(r" \[--[^]]*]", "", line), comments=True)[1:]
            cli._parser(arguments[0]).parse_args(arguments)


def test_each_message_under_troubleshooting_is_one_that_the_code_has():
    paths = [path for package in ("vllm_aici", "pyaici") for path in (ROOT / package).rglob("*.py")]
    texts = "\n".join(
        node.value
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (ROOT / "docs/how-to/troubleshooting.md").read_text(encoding="utf-8")
    messages = re.findall(r"^\| `([^`]+)` \|", page, re.M)
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert len(messages) > 30
    assert [part for part in parts if part not in texts] == []
