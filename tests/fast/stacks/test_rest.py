"""`rest()` nests controllers in one sandbox."""

import datetime
import io
import json
import textwrap
import zipfile

import pytest

from pyaici import testing
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Program

NUMBER = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [12, 345]}}}


def python(body, arg=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    source = f"import pyaici.server as aici\nasync def main():\n{body}\naici.start(main())\n"
    return {"name": "pyctrl", "arg": source, "input": arg}


def javascript(body):
    source = f'import * as aici from "aici"; aici.start(async () => {{ {body} }});'
    return {"name": "jsctrl", "arg": source}


PASS = python("await aici.rest()")
WRAP = """
    await aici.FixedTokens(aici.get_arg()[0])
    aici.set_result(await aici.rest())
    await aici.FixedTokens(aici.get_arg()[1])
"""


def run(*stack, **options):
    return testing.run(list(stack), **{"prompt": ">", "openai": True, **options})


def error_of(result):
    return "".join(fork.error for fork in result.forks)


def test_each_entry_has_its_own_argument_and_result():
    result = run(python(WRAP, "()"), python(WRAP, "[]"), PASS, script="([hi")
    assert result.reply == "([hi])"
    assert result.results == ["[hi]", "hi", None]
    assert result.result == "hi"


def test_languages_mix():
    inner = javascript('await aici.fixed("j"); aici.setResult(await aici.rest());')
    result = run(javascript("aici.setResult(await aici.rest());"), python(WRAP, "()"), inner)
    assert error_of(result) == ""
    assert result.results[0] == result.reply == f"(j{result.results[2]})"


def test_declctrl_can_be_innermost():
    steps = {"name": "declctrl", "arg": {"steps": [{"Fixed": {"text": {"String": {"str": "d"}}}}]}}
    assert run(python(WRAP, "()"), steps).reply == "(d)"


def test_an_inner_top_level_is_through_before_its_coroutine_goes_on():
    inner = python("await aici.GetPrompt()\nawait aici.FixedTokens(LATER)")
    inner["arg"] += "LATER = 'late'\naici.log_level = 0"
    result = run(python("await aici.rest()\nawait aici.FixedTokens('!')"), inner)
    assert result.reply == "late!"
    assert result.forks[0].logs.count("FIXED") == 1


def test_an_inner_entrys_sampling_ends_with_it():
    inner = python("aici.set_sampling(logit_bias={ord('x'): 1e4})\nawait aici.NextToken()")
    assert (
        run(python("await aici.rest()\nawait aici.NextToken()"), inner, script="ab").reply != "xx"
    )


def test_archives_may_have_modules_of_the_same_name():
    def archive(word):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as files:
            files.writestr("words.py", f"WORD = {word!r}")
            body = "import words\nawait aici.rest()\nimport words\naici.set_result(words.WORD)"
            files.writestr("main.py", python(body)["arg"])
        return {"name": Program("python", "module.zip", data.getvalue())}

    assert run(archive("outer"), archive("inner"), script="a").results == ["outer", "inner"]


def test_each_fork_runs_the_rest():
    outer = """
        await aici.FixedTokens("ab"[await aici.fork(2)])
        await aici.rest()
        if not aici.self_seq_id():
            aici.cancel()
    """
    assert run(python(outer), python("await aici.FixedTokens('!')")).reply == "b!"


def test_a_fork_that_is_not_the_reply_need_not_call_rest():
    outer = python("if not await aici.fork(2):\n    await aici.rest()")
    result = run(outer, PASS, script="ok")
    assert (result.reply, error_of(result)) == ("ok", "")


def test_code_after_rest_runs_when_tokens_run_out():
    outer = python("aici.set_result([await aici.rest(), aici.last_stop().reason])")
    result = run(outer, PASS, script="a long reply", max_tokens=4)
    assert result.results[0] == ["a lo", "max_tokens"]
    assert (result.reply, result.forks[0].finish_reason) == ("a lo", "length")


def test_an_entry_that_never_calls_rest_must_be_last():
    assert "pyctrl never calls rest(), so heal" in error_of(run(python("pass"), {"name": "heal"}))
    with pytest.raises(Refusal, match=r"classify never calls rest\(\), so heal cannot"):
        run({"name": "classify", "arg": {"labels": ["a"]}}, {"name": "heal"})


def test_an_error_names_its_entry_and_shows_its_own_line():
    error = error_of(run(PASS, javascript("await aici.rest();"), python("1 / 0")))
    assert error.startswith("pyctrl, inside pyctrl, jsctrl: Traceback") and "1 / 0" in error
    error = error_of(run(python("await aici.rest()\n{}['outer']"), python("pass")))
    assert "{}['outer']" in error


def test_a_stack_has_a_limit():
    assert run(*[PASS] * 8, script="ok").reply == "ok"
    with pytest.raises(Refusal, match="may have 8 entries"):
        run(*[PASS] * 9)


def test_rest_obeys_the_format():
    assert json.loads(run(PASS, PASS, script="3 cats", response_format=NUMBER).reply) == 345


@pytest.mark.parametrize("fast_forward", [False, True])
@pytest.mark.parametrize("wanted, is_valid", [('"2024-02-29"', True), ('"2025-02-29"', False)])
def test_only_an_invalid_value_is_changed(fast_forward, wanted, is_valid):
    asked = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "format": "date"}}}
    entry = python(f"await aici.rest(fast_forward={fast_forward})")
    reply = run(entry, script=wanted, response_format=asked).reply
    assert datetime.date.fromisoformat(json.loads(reply)) and (reply == wanted) == is_valid


def test_rest_tells_what_the_format_does_not_enforce():
    misspelt = {"type": "json_schema", "json_schema": {"schema": {"enum": [1], "maxlength": 1}}}
    (warning,) = run(PASS, response_format=misspelt).warnings
    assert "did you mean 'maxLength'?" in warning


@pytest.mark.parametrize("text, cause", [("345", ""), ("34", "unfinished"), ("37", "'37'")])
def test_a_last_entry_that_writes_its_own_reply_must_obey_the_format(text, cause):
    error = error_of(run(python(f"await aici.FixedTokens({text!r})"), response_format=NUMBER))
    assert cause in error
    assert ("pyctrl wrote a reply that breaks response_format" in error) == bool(cause)


def test_warnings_are_given_once():
    result = run(python("aici.warn('mind')\naici.warn('mind')"))
    assert (result.warnings, result.forks[0].logs) == (["mind"], "warning: mind\n")
