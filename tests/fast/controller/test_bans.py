"""`with ban(...)`, in the sandbox."""

import textwrap

import pytest

from pyaici import testing
from vllm_aici.protocol import Program


def reply(body, script):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    source = f"from pyaici.server import *\nasync def main():\n{body}\nstart(main())"
    result = testing.run(source, prompt=">", script=script, openai=True, max_tokens=12)
    assert not result.forks[0].error
    return result.reply


@pytest.mark.parametrize(
    "inside",
    [
        "await gen_text(max_tokens=6)",
        "await sample_until(max_tokens=6)",
        "for _ in range(6): await NextToken()",
        "for _ in range(3): await gen_text(max_tokens=2)",
        "await FixedTokens('xa'); await gen_text(max_tokens=4)",
        "await gen_text(constraint=Constraint(), max_tokens=6)",
        "await gen_text(constraint=RegexConstraint('[a-z]{6}'))",
    ],
)
def test_a_ban_covers_every_way_to_generate(inside):
    assert reply(inside, "xabcyz") == "xabcyz"
    text = reply(f"with ban(['abc']):\n    {inside}", "xabcyz")
    assert text.startswith("x") and "abc" not in text


def test_a_ban_ends_with_its_block_and_spares_fixed_text():
    body = """
        with ban(["ab"]):
            await FixedTokens("ab")
            await gen_text(max_tokens=1)
        await gen_text()
    """
    assert reply(body, "ab ab") == "ab ab"


def test_the_end_of_the_request_lets_no_whole_word_through():
    body = "with ban(regexes=[r'\\bcat\\b']):\n    await gen_text(max_tokens=None)"
    assert not reply(body, "12345678 cats").endswith(" cat")


def test_javascript_bans_too():
    source = b"""
        import { ban } from "aici";
        start(() => ban({ regexes: [/P\\w+s/] }, () => gen({ regex: "Paris|Lyon" })));
    """
    result = testing.run(Program("javascript", "main.js", source), script="Paris")
    assert (result.forks[0].error, result.forks[0].text) == ("", "Lyon")
