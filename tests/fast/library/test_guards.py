"""The guards as controllers, on a model that is steered into each fault."""

from functools import partial

import pytest
from msgspec.structs import replace

from pyaici import testing
from tests import call_examples
from tests.fast.library.test_guard_rules import FILE, SENTENCE, turn
from vllm_aici.vocabulary import Reasoning, byte_spec

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("read", "edit")
]
READ = ("read", {"path": "shapes.py"})
ASKED = [{"role": "user", "content": "Fix shapes.py."}]
MESSAGES = ASKED + turn(*READ, FILE)


def calling(*calls, parser="hermes", **parts):
    return call_examples.reply(parser, calls, **parts)


def run(name, *texts, arg=None, messages=MESSAGES, parser="hermes", template="", **options):
    """The model writes the first of `texts` that is still open to it, and otherwise ends."""
    reasoning = None if parser == "openai" else Reasoning("<think>", "</think>", "optional")
    vocabulary = call_examples.vocabulary_for(parser, reasoning)
    eos, start = vocabulary.eos_ids[0], []
    wanted = [[*vocabulary.tokenize(text), eos] for text in texts]

    def logits(tokens):
        start[:] = start or [len(tokens)]
        said, row = tokens[start[0] :], [0.0] * vocabulary.size
        row[eos] = 10
        for rank, text in reversed([*enumerate(wanted)]):
            if text[: len(said)] == said:
                row[text[len(said)]] = 30 - rank
        return row

    result = testing.run(
        name,
        arg=arg or "",
        messages=messages,
        tools=TOOLS,
        tool_parser=vocabulary.spec.tool_parser,
        tokenizer=replace(vocabulary.spec, **({"chat_template": template} if template else {})),
        script=logits,
        openai=True,  # so taking back what was streamed is an error
        check=True,
        **{"max_tokens": 2000} | options,
    )
    tokens = result.forks[0].token_ids[start[0] :]
    return vocabulary.spell([t for t in tokens if t != eos]), result.result["repairs"]


@pytest.mark.parametrize("name", ["agent-guard", "redact"])
def test_a_reply_with_no_fault_is_left_alone(name):
    edit = ("edit", {"path": "shapes.py", "old_string": "depth < 0", "new_string": "depth <= 0"})
    text = calling(READ, edit, text="| 0 | 0 |\n" * 30, thinking="One thing\nor another.")
    assert run(name, text) == (text, 0)
    assert run(name, text, max_tokens=len(text) - 30) == (text[:-30], 0)


@pytest.mark.parametrize("name", ["no-empty-reply", "agent-guard"])
@pytest.mark.parametrize(
    ("fault", "mended"),
    [
        ("", "Done."),
        ("<think>Hm.</think>", "<think>Hm.</think>Done."),
        ("<think>Hm.", "<think>Hm.</think>Done."),
    ],
)
def test_a_turn_does_not_end_with_nothing(name, fault, mended):
    assert run(name, fault, mended) == (mended, 1)


@pytest.mark.parametrize(
    ("said", "after", "repairs"),
    [
        ("It is Paris.", "", 0),
        ("<think>Hm.</think>Paris. ", "", 0),
        ("<think>Hm.</think>", "", 1),
        ("It is Paris.", "assistant:", 1),
        ("It is Paris.", byte_spec().special_tokens[-1][0], 1),
    ],
)
def test_a_continued_turn_that_has_text_may_end(said, after, repairs):
    messages = [*ASKED, {"role": "assistant", "content": said}]
    template = "{{ messages[-1].content | trim }}" + after
    result = run("no-empty-reply", "", "Done.", messages=messages, template=template)
    assert result == ("Done." * repairs, repairs)


def test_a_call_left_in_the_thinking_becomes_one_but_not_one_that_was_only_considered():
    call = calling(READ, text="")
    assert run("no-empty-reply", f"<think>Hm.{call}") == (f"<think>Hm.</think>{call}", 1)
    considered = f"<think>Hm.{call} No.</think>Done."
    assert run("no-empty-reply", considered) == (considered, 0)


@pytest.mark.parametrize("end", ["\n", ""])
def test_a_loop_is_broken_off(end):
    text, repairs = run("no-loops", (SENTENCE + end) * 50)
    assert repairs == 1 and 8 <= text.count(SENTENCE) <= 13
    asked = [{"role": "user", "content": f"Write this 20 times: {SENTENCE}"}]
    assert run("no-loops", (SENTENCE + end) * 20, messages=asked)[1] == 0


def test_a_loop_that_the_format_demands_goes_through():
    text = (SENTENCE + "\n") * 20
    demanded = {"type": "structural_tag", "format": {"type": "const_string", "value": text}}
    assert run("no-loops", text, response_format=demanded)[0] == text


def test_a_list_that_repeats_one_short_item_is_ended():
    items = [f"{number}. Be kind now.\n" for number in range(1, 60)]
    assert run("no-loops", "".join(items)) == ("".join(items[:19]), 1)


def test_thinking_that_keeps_looping_is_closed():
    line = SENTENCE + "\n"
    first = "<think>" + line * 8
    second = first + "Or no.\n"
    third = second + "Or no.\n"
    text, repairs = run("no-loops", *(start + line * 30 for start in (first, second, third)))
    assert (text, repairs) == (third + line + "</think>", 3)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "glm47", "mistral", "openai"])
def test_a_futile_call_gives_way_to_the_models_next_choice(parser):
    again, other = (calling(("read", {"path": p}), parser=parser) for p in ("shapes.py", "b.py"))
    twice = MESSAGES + turn(*READ, FILE)
    assert run("no-repeat-calls", again, other, messages=twice, parser=parser) == (other, 1)
    assert run("no-repeat-calls", again, other, parser=parser) == (again, 0)


@pytest.mark.parametrize(
    "parser", ["hermes", "qwen3_coder", "glm47", "deepseek_v31", "mistral", "openai"]
)
def test_an_inexact_edit_is_mended(parser):
    def edit(old):
        arguments = {"path": "shapes.py", "old_string": old, "new_string": "if depth <= 0: raise"}
        return calling(("edit", arguments), parser=parser)

    mended = edit("if depth < 0:\n        raise")
    assert run("agent-guard", edit("if depth < 0:\n  raise"), mended, parser=parser) == (mended, 1)
    off = {"exact_edits": False}
    assert run("agent-guard", edit("if depth<0"), parser=parser, arg=off)[1] == 0


@pytest.mark.parametrize(
    "shape",
    [
        lambda secret: f"Write to {secret} today.",
        lambda secret: f"A long line, {'and so on, ' * 9}{secret}",
        lambda secret: f"<think>Is it {secret}?</think>",
        lambda secret: calling(("edit", {"to": [secret], "text": f"Hi\n{secret}"})),
        lambda secret: calling(("edit", {"to": secret}), text="Sure.\n"),
    ],
)
def test_a_secret_is_redacted_wherever_it_stands(shape):
    assert run("redact", shape("jane@acme.com")) == (shape("[REDACTED]"), 1)


def test_a_secret_that_the_limit_cuts_is_redacted():
    arg = {"kinds": ["email"], "placeholder": "*"}
    assert run("redact", "Write to jane@acme.com", arg=arg, max_tokens=18) == ("Write to *", 1)


def test_a_look_behind_sees_what_was_streamed():
    arg = {"regexes": [r"(?<=The password is: )\w+"], "placeholder": "HIDDEN"}
    assert run("redact", "The password is: hunter2\n", arg=arg) == ("The password is: HIDDEN\n", 1)


def test_redact_reads_a_regex_as_a_ban_does():
    arg = {"regexes": ["[a-z&&[^aeiou]]{4}"], "placeholder": "*"}
    assert run("redact", "a house, a rhythm\n", arg=arg) == ("a house, a *hm\n", 1)


def test_the_name_of_a_group_means_nothing_to_redact():
    arg = {"regexes": [r"(?P<card>\d{4})"], "placeholder": "*"}
    assert run("redact", "It ends in 1234.\n", arg=arg) == ("It ends in *.\n", 1)


def test_redact_sees_what_an_inner_guard_has_mended():
    def edit(old):
        return calling(("edit", {"path": "a.txt", "old_str": old}))

    stack = [{"name": "redact", "arg": {"kinds": ["email"]}}, {"name": "agent-guard"}]
    messages = ASKED + turn("read", {"path": "a.txt"}, "Please write to jane@acme.com today.")
    slipped = edit("Please write to jane @acme.com")
    text, _ = run(stack, slipped, messages=messages)
    assert text == edit("Please write to [REDACTED]")


def test_an_edit_may_quote_what_an_earlier_call_of_the_reply_wrote():
    def edit(old, new):
        return "edit", {"path": "shapes.py", "old_string": old, "new_string": new}

    first = edit("return width * height * depth", "return width * height * depths")
    text = calling(first, edit("return width * height * depths", "return 0"))
    assert run("exact-edits", text) == (text, 0)
    slipped = calling(first, edit("return width*height * depths", "return 0"))
    assert run("exact-edits", slipped, text) == (text, 1)


def test_a_call_is_not_futile_after_another_in_the_same_reply():
    text = calling(("edit", {"path": "shapes.py"}), READ)
    assert run("no-repeat-calls", text, messages=MESSAGES + turn(*READ, FILE)) == (text, 0)


def test_a_redacted_reply_goes_on_if_it_has_become_shorter_than_min_tokens(monkeypatch):
    monkeypatch.setattr(testing, "ReplyOptions", partial(testing.ReplyOptions, min_tokens=12))
    arg, texts = {"placeholder": "*"}, ("To jane@acme.com", "To * as you asked.")
    assert run("redact", *texts, arg=arg) == (texts[1], 1)
    assert run("redact", "Write to me, jane@acme.com", arg=arg) == ("Write to me, *", 1)
