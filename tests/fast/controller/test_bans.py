"""`with ban(...)`, in the sandbox."""

import json
import textwrap
from functools import partial

import pytest

from pyaici import testing
from tests.constraint_tools import SMOL
from vllm_aici.protocol import Program, ReplyOptions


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


def test_a_step_under_a_ban_spells_only_its_own_tokens():
    body = """
        from vllm_aici.controller.session import current
        vocabulary, sizes = current().vocabulary, []
        spell = vocabulary.detokenize
        vocabulary.detokenize = lambda tokens: sizes.append(len(tokens)) or spell(tokens)
        with ban(["abc"]):
            for _ in range(10): await NextToken()
        assert max(sizes) <= 2, sizes
    """
    assert reply(body, "0123456789") == "0123456789"


def test_a_ban_forgets_text_that_was_taken_back():
    body = """
        with ban(["abc"]):
            await FixedTokens("xab")
            assert is_banned("c")
            await backtrack(2)
            await FixedTokens("ya")
            assert not is_banned("c") and is_banned("bc")
    """
    assert reply(body, "") == "xya"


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


EMAIL = r"\w+@\w+\.com"
BAN_EMAILS = {"name": "ban-phrases", "arg": {"regexes": [EMAIL]}}


def under_ban(script, *inner, **options):
    result = testing.run([BAN_EMAILS, *inner], prompt=">", script=script, openai=True, **options)
    assert not result.forks[0].error
    return result


@pytest.mark.parametrize("limit", [4, 7, 8, 13, 15])
def test_a_tail_that_the_requests_limit_cuts_is_dropped_only_if_it_would_be_banned(limit):
    guilty = under_ban("To jane@acme.com", max_tokens=limit)
    assert (guilty.reply, guilty.forks[0].finish_reason) == ("To ", "length")
    assert (guilty.result, guilty.warnings) == ({"rewinds": 1}, [])
    innocent = under_ban("To jane@acme.cow", max_tokens=limit)
    assert innocent.reply == "To jane@acme.cow"[:limit]
    assert (innocent.forks[0].finish_reason, innocent.result) == ("length", {"rewinds": 0})


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("max_tokens=12", "To jane@acme"),
        ("max_bytes=12", "To jane@acme"),
        ("stop_at='.'", "To jane@acme."),
        ("stop_at=ord('.'), keep_stop=False", "To jane@acme"),
        ("stop_at='me.', keep_stop=False", "To jane@ac"),
        ("stop_regex='[.@]'", "To jane@"),
    ],
)
def test_a_tail_that_a_generations_limit_or_stop_cuts(options, kept):
    source = "from pyaici.server import *\nasync def main():\n"
    source += f"    set_result(await gen_text({options}))\nstart(main())"
    for script, text in ("To jane@acme.com", "To "), ("To jane@acme.cow", kept):
        result = under_ban(script, {"name": source})
        assert result.reply == result.results[1] == text


@pytest.mark.parametrize("script", ["jane@acme.com", "To jane@acme.com"])
def test_the_requests_own_stop_ends_a_reply_whose_tail_is_dropped(script, monkeypatch):
    monkeypatch.setattr(testing, "ReplyOptions", partial(ReplyOptions, stop=["."]))
    result = under_ban(script, max_tokens=50, max_fuel=2000)
    assert (result.reply, result.result) == (script.removesuffix("jane@acme.com"), {"rewinds": 1})


def test_a_generation_that_would_be_left_with_nothing_writes_something_else():
    source = "from pyaici.server import *\nasync def main():\n"
    source += "    await gen_text(regex='[a-z@.]+', max_tokens=6)\nstart(main())"
    text = under_ban("jane@acme.com", {"name": source}).reply
    assert text and not text.startswith("j")


def test_a_program_that_runs_into_the_requests_limit_leaves_no_tail():
    source = "from pyaici.server import *\nasync def main():\n"
    source += "    await gen_text(max_tokens=None)\n    await FixedTokens('!')\nstart(main())"
    result = under_ban("To jane@acme.com", {"name": source}, max_tokens=12)
    assert (result.reply, result.forks[0].finish_reason) == ("To ", "length")


def test_a_tail_that_stays_undecided_is_dropped_with_a_warning():
    result = under_ban("To " + "x" * 500, max_tokens=10)
    assert result.reply == "To " and "was dropped" in result.warnings[0]
    assert result.usage.sampled_tokens < 60


def test_a_ban_reads_the_values_of_a_response_format():
    stack = [{"name": "ban-phrases", "arg": {"phrases": ['say "hi"']}}]
    shape = {"name": "s", "schema": {"enum": ['say "hi"', "wave"]}}
    result = testing.run(
        stack,
        script=r'"say \"hi\""',
        response_format={"type": "json_schema", "json_schema": shape},
        openai=True,
    )
    assert json.loads(result.reply) == "wave"


def test_an_empty_ban_bans_nothing():
    assert reply("with ban([]):\n    await gen_text()", "abc") == "abc"
    assert testing.run("ban-phrases", arg={"phrases": []}, script="abc").reply == "abc"


def test_classify_takes_the_likeliest_label_that_is_not_banned():
    def classify(*phrases):
        ban = {"name": "ban-phrases", "arg": {"phrases": phrases}}
        labels = {"name": "classify", "arg": {"labels": ["maybe", "yes", "yet"]}}
        return testing.run([ban, labels], prompt=">", script="yes", openai=True)

    result = classify("yes")
    assert (result.reply, result.results[1]["probabilities"]["yes"]) == ("yet", 0)
    assert "every label is banned" in classify("e").forks[0].error


@pytest.mark.parametrize(("limit", "text"), [(2, ""), (4, "日"), (5, "日"), (6, "日本")])
def test_a_limit_leaves_no_half_of_a_character(limit, text):
    assert reply(f"await gen_text(max_tokens={limit})", "日本語") == text


@pytest.mark.parametrize("tokenizer", [None, SMOL])
@pytest.mark.parametrize(
    ("schema", "script", "value"),
    [
        ({"type": "array", "uniqueItems": True}, '["red", "red", "blue"]', ["red"]),
        (
            {"type": "array", "uniqueItems": True},
            '["hummingbirds", "hummingbirds"]',
            ["hummingbirds"],
        ),
        ({"type": "array", "uniqueItems": True}, "[17, 17]", [17]),
        ({"type": "object"}, '{"red": 1, "red": 2}', {"red": 1}),
    ],
)
def test_a_model_with_no_other_idea_ends_where_it_would_repeat(schema, script, value, tokenizer):
    result = testing.run("json", arg={"schema": schema}, script=script, tokenizer=tokenizer)
    assert result.result["value"] == value
