"""`aici run --local`, and the client's reading of what the real core reports."""

import json

import pytest

from pyaici import cli, testing
from pyaici.results import Transcript
from tests.uploads import PYTHON

TREE = """
import pyaici.server as aici

async def main():
    await aici.FixedTokens("é")
    start = aici.Label()
    await aici.gen_text(regex="€.", max_tokens=2)  # ends inside a character
    branch = await aici.fork(3)
    aici.append_var("order", str(branch))
    if branch:
        await aici.FixedTokens(f" ↩ {branch}", following=start)
    if branch == 1 and await aici.fork(2):
        raise ValueError("only this one")
    print("done")
    aici.set_result([1])

aici.start(main())
"""


def test_folded_stream_equals_the_result():
    expected = testing.run(TREE, prompt="Hi")
    assert [bool(fork.error) for fork in expected.forks] == [False, False, False, True]
    transcript = Transcript()
    for event in expected.trace:
        transcript.add(event)
    for field in ["forks", "variables", "usage", "result"]:
        assert getattr(transcript.result(), field) == getattr(expected, field)


@pytest.mark.parametrize("target", [["main.py"], ["."], ["--upload", "main.py"]])
def test_local_run(tmp_path, monkeypatch, capsys, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.py").write_text(PYTHON.decode(), encoding="utf-8-sig", newline="\r\n")
    assert cli.main(["run", "--local", "--json", "--arg", "it", *target]) == 0
    assert json.loads(capsys.readouterr().out)["forks"][0]["text"] == "got it"


def test_local_failure_names_the_file(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("\n1 / 0\n")
    assert cli.main(["run", "--local", str(tmp_path / "mine.py")]) == 1
    out, err = capsys.readouterr()
    assert '"mine.py", line 2' in out
    assert err == "aici: fork 0 failed: ZeroDivisionError: division by zero\n"


def test_a_local_stack(capsys):
    inside = "--inside", 'ban-phrases={"phrases": ["b"]}', "--inside", "heal"
    options = "--local", "--json", "--prompt", ">", "--script", "abc", "--max-tokens", "3"
    assert cli.main(["run", *options, *inside, "--ctrl", "heal"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["forks"][0]["text"].startswith("a") and "b" not in result["forks"][0]["text"]
    assert result["results"] == [{"rewinds": 1}, None, None]
