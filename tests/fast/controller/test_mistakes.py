"""What an author, or the caller of a built-in controller, is told of a slip."""

import pytest

from pyaici import testing
from tests.engine.serving import main_of


@pytest.mark.parametrize(
    "call", ["FixedTokens('a')", "NextToken()", "StopToken()", "gen_text()", "fork(2)"]
)
def test_a_missing_await_is_a_warning_with_the_line(call):
    (fork,) = testing.run(main_of(f"aici.{call}")).forks
    assert (fork.text, fork.error) == ("", "")
    assert "await" in fork.logs and call.partition("(")[0] in fork.logs
    assert "main.py, line 4" in fork.logs or "main.py:4" in fork.logs


def test_a_step_that_is_kept_or_awaited_is_no_mistake():
    body = """steps = [aici.FixedTokens("a"), aici.FixedTokens("b")]
await steps[await aici.fork(2)]
await aici.NextToken()
ids = aici.FixedTokens("c").fixed_tokens
del steps"""
    result = testing.run(main_of(body))
    assert [fork.text[0] for fork in result.forks] == ["a", "b"]
    assert not result.warnings


@pytest.mark.parametrize(
    ("name", "arg", "cause"),
    [
        ("ban-phrases", {"regexes": ["(a"]}, "(a"),
        ("classify", {"labels": 3}, "$.labels"),
        ("grammar", {"name": "cobol"}, "cobol"),
        ("json", {"schema": {"type": "thing"}}, "thing"),
    ],
)
def test_a_built_in_s_bad_argument_is_one_line(name, arg, cause):
    (fork,) = testing.run(name, arg=arg, prompt=">").forks
    assert cause in fork.error and "\n" not in fork.error
