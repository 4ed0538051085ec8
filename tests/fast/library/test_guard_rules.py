"""What each guard takes for a fault."""

import json

import pytest

from pyaici.guards import Redact
from pyaici.guards.edits import mend
from pyaici.guards.loops import find_loop
from pyaici.guards.repeats import is_futile

FILE = '''\
def area(width, height):
    """In square metres."""
    return width * height


def volume(width, height, depth):
    if depth < 0:
        raise ValueError("negative depth")
    return width * height * depth
'''


def turn(name, arguments, result):
    call = {"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def numbered(form):
    return "".join(form.format(*pair) for pair in enumerate(FILE.splitlines(True), 1))


READ = turn("read", {"path": "/src/shapes.py"}, FILE)


def mended(old, messages=READ, **others):
    return mend(messages, {"path": "shapes.py", "old_string": old, **others})


@pytest.mark.parametrize(
    "shown",
    [
        FILE,
        "Here it is:\n" + numbered("{:6}\t{}"),
        numbered("{:4}→{}"),
        numbered("{}: {}"),
        numbered("{}|{}"),
        json.dumps({"path": "shapes.py", "content": FILE}),
        [{"type": "text", "text": FILE}],
        [{"type": "input_text", "text": FILE}],  # as on /v1/responses
    ],
)
@pytest.mark.parametrize(
    ("old", "span"),
    [
        ("  if depth < 0:\n    raise", "    if depth < 0:\n        raise"),
        ("if depth<0:  \n", "if depth < 0:\n"),
        ("raise ValueError('negative depth')", 'raise ValueError("negative depth")'),
        ("In square meters.", None),  # two slips are too many for so short a text
        ("height\n\ndef volume(", "height\n\n\ndef volume("),
        ("     7\t    if depth < 0:\n     8\t        raise", "    if depth < 0:\n        raise"),
        ("    if depth < 0:\n        raise", None),
        ("return width*height", None),  # in two places
        ("return width * height + margin", None),
    ],
)
def test_an_edit_is_mended_where_one_span_is_nearly_it(shown, old, span):
    messages = turn("read", {"path": "/src/shapes.py"}, shown)
    assert mended(old, messages).get("old_string") == span


def test_the_new_text_loses_the_slips_that_it_shares():
    old, new = "  if depth < 0:\n      raise", "  if depth <= 0:\n      raise"
    assert mended(old, new_string=new)["new_string"] == "    if depth <= 0:\n        raise"
    assert "new_string" not in mended("  if  depth < 0:", new_string="    if depth <= 0:")


def test_an_edit_is_compared_with_the_file_as_it_now_is():
    edit = {"path": "shapes.py", "old_string": "depth < 0", "new_string": "depth < 1"}
    edited = READ + turn("edit", edit, "Done.")
    assert mended("    if depth < 1:\n        raise", edited) == {}
    assert mended("if depth<1:", edited) == {"old_string": "if depth < 1:"}
    assert mended("if depth<0:", READ + turn("sh", {"command": "fix shapes.py"}, "")) == {}
    assert mended("if depth<0:", turn("read", {"path": "other_shapes.py"}, FILE)) == {}
    assert mended("if depth<0:", [{"role": "user", "content": f"shapes.py:\n{FILE}"}])
    done = {"new_string": "return width * height * depth"}
    assert mended("return width * height / depth", **done) == {}


@pytest.mark.parametrize(
    ("arguments", "results", "futile"),
    [
        ({"path": "a"}, ["x", "x"], True),
        ({"path": "a"}, ["y", "x", "x"], True),
        ({"path": "a"}, ["x"], False),
        ({"path": "a"}, ["10% done", "20% done"], False),
        ({"job": 7}, ['{"status": "IN_PROGRESS"}'] * 5, False),
        ({"command": "sleep 30; ls out"}, ["", ""], False),
    ],
)
def test_a_call_is_futile_unless_the_agent_gets_news_or_waits(arguments, results, futile):
    messages = [message for result in results for message in turn("f", arguments, result)]
    assert is_futile(messages, "f", arguments, 2) == futile
    assert not is_futile(messages, "g", arguments, 2)
    assert not is_futile([*messages, {"role": "user", "content": "Again."}], "f", arguments, 2)


SENTENCE = "Wait, I should check that once more. "


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("So. " + SENTENCE * 9, True),
        ("So. " + SENTENCE * 3, False),
        ("".join(f"{n}. Be kind to your neighbours.\n" for n in range(1, 15)), True),
        ("我需要再检查一下这个问题。" * 30, True),
        ("the " * 100, True),
        ("| none | none | none |\n" * 100, False),
        ("[" + "0, " * 1000, False),
        ("[" + "0, " * 4000, True),
        ("```\n" + "connection refused, trying again\n" * 50, False),
        ("".join(f"Step {n} is done as the one before.\n" for n in range(50)), False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_loop_is_prose_that_repeats_or_data_without_end(text, loops):
    assert bool(find_loop(text)) == loops


def redacted(text, is_cut=False, **rules):
    guard = Redact(**rules, placeholder="*")
    return guard.replaced(text, guard.find(text, is_cut=is_cut)[0])


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("Ask jane.doe@mail.acme.co.uk.", "Ask *."),
        (r'"Hi\njane\u0040acme.com"', r'"Hi\n*"'),
        ("+44 20 7946 0958, (415) 555-0132, 415-555-0132 or 415 555 0132", "*, *, * or *"),
        ("4111 1111 1111 1111, not 4111 1111 1111 1112", "*, not 4111 1111 1111 1112"),
        ('{"card": 4111111111111111}', '{"card": "*"}'),
        ("KEY=sk-" + "a1" * 12 + ";", "KEY=*;"),
        ("-----BEGIN PRIVATE KEY-----\n" + "QUJD\n" * 9 + "-----END PRIVATE KEY-----!", "*!"),
        ("On 2024-05-17, 1700000000 s, v1.2.3, task-runner-configuration-file", None),
    ],
)
def test_each_kind_of_secret_is_found(text, result):
    assert redacted(text) == (result or text)


def test_a_cut_secret_goes_too_and_a_cut_word_stays():
    assert redacted("Ask jane@acme.", is_cut=True) == "Ask *"
    assert redacted("Ask somebody", is_cut=True) == "Ask somebody"
    assert redacted("cafe\u0301 No 12", phrases=["café"], regexes=[r"(?<=No )\d+"]) == "* No *"
