"""`watch`, `conversation` and `count`, with a model that is steered into each fault."""

import json

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from pyaici import ast_ as ast
from pyaici import testing
from pyaici.errors import ControllerFailed
from tests.languages import ROOT, Case, program
from vllm_aici.core.conversation import pack_conversation
from vllm_aici.vocabulary import Reasoning, Vocabulary, byte_spec

# Two control codes give way to tokens that straddle the edges of a line and of a value.
PIECES = {b"\1": b"\nse", b"\2": b'"sr'}
SPEC = replace(
    byte_spec(),
    tokens=tuple(PIECES.get(text, text) for text in byte_spec().tokens),
    reasoning=Reasoning("<think>", "</think>", "optional"),
    tool_parser="hermes",
)
VOCABULARY = Vocabulary(SPEC)
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


def call(path, name="read"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'path': path}})}\n</tool_call>"


def wanting(*texts):
    """It writes the first of `texts` that is still open to it, and otherwise ends."""

    def logits(tokens):
        said, row = VOCABULARY.detokenize(tokens[1:]), [0.0] * VOCABULARY.size
        row[SPEC.eos_ids[0]] = 10
        for rank, text in reversed(list(enumerate(t.encode() for t in texts))):
            if text.startswith(said):
                row[(VOCABULARY.tokenize(text[len(said) :]) or SPEC.eos_ids)[0]] = 30 - rank
        return row

    return logits


def python(*lines):
    return program("python", Case("\n".join(lines), "", [], []).source("python"))


def guard(verdict, settings, inner="await rest()"):
    return python(
        f"def judge(reply): return {verdict}",
        f"with watch(judge, {settings}) as scope:",
        f"    {inner}",
        "set_result(scope.repairs)",
    )


def run(source, *texts, **options):
    options = {"tools": TOOLS, "check": True, "max_tokens": 300} | options
    return testing.run(
        source, prompt=">", script=wanting(*texts), tokenizer=SPEC, openai=True, **options
    )


def test_each_part_is_shown_once_and_an_idle_watch_changes_nothing(samples):
    text = f"<think>Hm\nso</think>{'Reading. ' * 9}{call('a')}{call('b')}"
    source = python(
        "seen = []",
        "async def note(reply):",
        "    await top_logprobs(1)",
        "    seen.append([reply.event, reply.call and reply.call.arguments, reply.unseen[-12:]])",
        "    set_result([seen, reply.thinking, reply.text[:8], len(reply.calls), reply.is_cut])",
        "with watch(note, on=['thought', 'call', 'end']):",
        "    await rest()",
    )
    result = run(source, text)
    events = [
        ["thought", None, "m\nso</think>"],
        ["call", {"path": "a"}, "</tool_call>"],
        ["call", {"path": "b"}, "</tool_call>"],
        ["end", None, ""],
    ]
    assert (result.reply, result.result) == (text, [events, "Hm\nso", "Reading.", 2, False])
    assert len(samples) < len(text) / 3


def test_the_engine_is_not_told_to_expect_an_edit_at_each_line(samples):
    run(guard("None", "on=['line']"), "one\ntwo\nthree")
    assert [sample.edit_likely for sample in samples] == [False] * 3


def test_only_the_call_is_held_back(samples):
    run(guard("None", "on=['call', 'line'], hold=['call']"), "Reading it." + call("a"))
    assert samples[0].hold is None and samples[0].lease.max_tokens > 100
    assert {sample.hold for sample in samples} == {None, len(">Reading it.")}


PATHS = "OneOfConstraint(['src/main.py', 'README'])"
UNKNOWN = "reply.call.arguments['path'] not in ('src/main.py', 'README')"


@pytest.mark.parametrize(
    "verdict",
    [
        f"Retry(at='path', constraint={PATHS})",
        "Retry(at='path', insert='src/mai')",
        "Retry()",
        "Retry(at=reply.call)",
        "Retry(at=reply.unseen.index('mine') + 1, avoid=True)",
        "Replace('src/main.py', at='path')",
        "Replace(reply.unseen.replace('mine', 'main'))",
    ],
)
def test_a_wrong_argument_is_mended_before_it_is_streamed(verdict):
    wrong, right = "Go." + call("src/mine.py"), "Go." + call("src/main.py")
    result = run(guard(f"{verdict} if {UNKNOWN} else None", "on='call'"), wrong, right)
    assert (result.reply, result.result, result.warnings) == (right, 1, [])


def test_a_call_is_written_again_under_its_tools_grammar():
    retry = "Retry(constraint=CallConstraint(conversation().tools))"
    verdict = f"{retry} if call_fault(reply.call) else None"
    result = run(guard(verdict, "on='call'"), call("a", "reed"), call("a"))
    assert (result.reply, result.result) == (call("a"), 1)


def test_the_models_reply_goes_through_when_retries_run_out():
    result = run(guard("Retry(temperature=0.001)", "on='call', max_retries=2"), call("a"))
    assert (result.reply, result.result) == (call("a"), 2)
    assert result.warnings == ["a fault went through, because no retry is left"]


def test_a_reply_may_not_end_empty():
    empty = "None if reply.text else Finish() if reply.is_thinking else Retry()"
    texts = "<think>Hm", "<think>Hm</think>", "<think>Hm</think>Yes"
    result = run(guard(empty, "on='end'"), *texts)
    assert (result.reply, result.result) == (texts[-1], 2)


REDACT = "Replace(reply.unseen.replace('secret', '[x]'))"


@pytest.mark.parametrize("max_tokens", [300, 16])
def test_a_line_is_replaced_even_if_it_never_ends(max_tokens):
    texts = "é\nsecret\nsecret", "é\n[x]\nsecret"
    result = run(guard(REDACT, "on='line'"), *texts, max_tokens=max_tokens)
    assert result.reply == "é\n[x]\n[x]"


def test_a_repair_that_meets_the_limit_is_still_shown_to_the_other_watches():
    retry = "Retry(constraint=RegexConstraint('secret!{99}')) if reply.text == 'A' else None"
    stack = [{"name": guard(REDACT, "on='line'")}, {"name": guard(retry, "on='end'")}]
    assert run(stack, "A", max_tokens=12).reply == "A[x]!!!!!"


@pytest.mark.parametrize("verdict", ["Retry(at=0, ", "Retry(at=0, insert='c', ", "Replace('c', "])
def test_the_client_is_told_why_text_was_taken_back(verdict):
    source = guard(f"{verdict}reason='why') if reply.text == 'ab' else None", "on='line'")
    assert '"why"' in json.dumps(to_builtins(run(source, "ab", "c").trace))


def test_a_limit_is_told_from_the_models_own_end():
    source = guard("warn(str(reply.is_cut))", "on='end'")
    assert run(source, "abcdef", max_tokens=3).warnings == ["True"]
    assert run(source, "abcdef").warnings == ["False"]


def test_hold_keeps_text_that_a_later_verdict_needs():
    hold = "Hold() if 'One' in reply.unseen else None"
    verdict = f"Retry(at=0, insert='Two.') if reply.unseen.endswith('!') else {hold}"
    result = run(guard(verdict, "on='line'"), "Hi\nOne\nmore\n!")
    assert result.reply == "Hi\nTwo."


def test_finish_breaks_off_a_line_that_goes_on_and_on():
    source = guard("Finish() if 'la' * 8 in reply.unseen else None", "on='line', every=20")
    texts = "<think>" + "la" * 99, f"<think>{'la' * 16}l</think>Done"
    assert run(source, *texts).reply == texts[1]
    assert run(source, "la" * 99).reply == "la" * 10


def test_what_a_verdict_inserts_passes_an_outer_ban():
    stack = [
        {"name": "ban-phrases", "arg": {"phrases": ["cat"]}},
        {"name": guard("Retry(insert=' cat') if reply.text == 'A' else None", "on='end'")},
    ]
    assert "cat" not in run(stack, "A").reply


def test_a_watch_reaches_into_a_format():
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string"}}}
    texts = '<think>a secret</think>"secret"', '<think>a [x]</think>"secret"'
    source = guard(REDACT, "on='line'", "await think(always=True), await rest()")
    result = run(source, *texts, response_format=schema)
    assert result.reply == '<think>a [x]</think>"[x]"'


@pytest.mark.parametrize(
    "inner",
    [
        python("await FixedTokens('a secret')"),
        python("for _ in range(9): await NextToken()"),
        program("declctrl", json.dumps({"steps": [ast.gen()]})),
    ],
    ids=range(3),
)
def test_text_that_cannot_be_replaced_is_not_streamed(inner):
    stack = [{"name": guard(REDACT, "on='line'")}, {"name": inner}]
    result = run(stack, "a secret\n", check=False)
    assert "text that cannot be changed" in result.forks[0].error and result.reply == ""


@pytest.mark.parametrize(
    ("verdict", "settings", "message"),
    [
        ("True", "on='end'", "returns None, Hold, Retry, Replace or Finish, not True"),
        ("Retry(at='nope')", "on='call'", "no call with an argument 'nope'"),
        ("None", "on='calls'", "`on` takes one or more of line, thought, call, end"),
        ("None", "on='call', every=3", "`every` is only for"),
        ("gen_text()", "on='end'", "may not change the tokens"),
        ("count('')", "on='end'", "from 1 to 64 printable characters"),
    ],
)
def test_a_mistake_is_named(verdict, settings, message):
    with pytest.raises(ControllerFailed, match=message):
        run(guard(verdict, settings), call("a"))


def test_the_conversation_is_the_requests_without_its_pictures():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    source = python("c = conversation()", "set_result([c.messages, c.tools, c.tool_choice])")
    assert run(source, tools=None).result == [[], [], None]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hé"}]}]
    assert testing.run(source, messages=messages, tools=TOOLS).result == [messages, TOOLS, "auto"]
    packed = pack_conversation([{"role": "user", "content": [picture]}])
    assert json.loads(packed.messages)[0]["content"] == [{"type": "image_url"}]


def test_the_manuals_rule_keeps_a_call_to_the_paths_that_were_shown():
    source = (ROOT / "docs/how-to/watching.md").read_text().split("```")[1].removeprefix("python")
    messages = [{"role": "user", "content": "Look at src/main.py and docs/a.md"}]
    for path in "src/main.py", "src/mine.py":
        result = testing.run(source, messages=messages, tools=TOOLS, script=call(path), openai=True)
        assert result.reply == call("src/main.py")


def test_javascript_watches_too():
    source = """import * as aici from "aici";
    const names = aici.conversation().tools.map((tool) => tool.function.name);
    const judge = async ({ call, event, unseen }) => {
      if (event === "line") return new aici.Replace(unseen.replace("secret", "[x]"));
      if (call.arguments.path === "README" && !aici.callFault(call)) return;
      aici.count("paths");
      return new aici.Retry({ at: "path", constraint: aici.oneOfConstraint(["README"]) });
    };
    const onRepair = (repairs) => aici.setResult([names, repairs]);
    await aici.watch(judge, { on: ["line", "call"], onRepair }, () => aici.rest());"""
    texts = "secret\n", "[x]\n" + call("READ"), "[x]\n" + call("README")
    result = run(program("javascript", source), *texts)
    assert (result.reply, result.result) == (texts[-1], [["read"], 2])
