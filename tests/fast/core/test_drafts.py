"""Drafts on the scripted model: what is guessed, and that only the number of passes changes."""

import json
import random
from array import array

import pytest

from pyaici import testing
from tests.constraint_tools import SMOL
from tests.engine.serving import main_of
from tests.fast.core import rig
from vllm_aici import protocol as p
from vllm_aici.core.drafts.drafter import Drafter
from vllm_aici.core.drafts.layouts import Layouts
from vllm_aici.core.drafts.sources import Allowance, Source, longest_match
from vllm_aici.core.events import RunSpec
from vllm_aici.core.outlet import Outlet
from vllm_aici.core.run import Run, drafting
from vllm_aici.core.sequence import Draw
from vllm_aici.generation.schema import compile_schema
from vllm_aici.vocabulary import Vocabulary, byte_spec

BYTES = Vocabulary(byte_spec())
EXAMPLES = b'[{"name": "", "age": 0, "tags": ["", ""]}]'
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
NOTE = "The prize went to Tom Becker, 52, a baker from Berlin.\n"
LINES = [f"    total_{n} = weigh(parcel_{n * 7}, rate={n % 5})\n" for n in range(24)]


def guess_after(reply, prompt="", layout=None, prediction=""):
    drafter, context = Drafter(), array("i", BYTES.tokenize(prompt))
    drafter.requested = Source(prediction.encode(), len(context)) if prediction else None
    drafter.lay_out(layout, len(context))
    for token in BYTES.tokenize(reply):
        context.append(token)
        pieces = drafter.guess(context, BYTES)
    return b"".join(piece.text for piece in pieces).decode()


def layout_of(layouts=None, salt=None):
    return (layouts or Layouts()).get(salt, EXAMPLES, Allowance())


def test_the_longest_match_is_the_one_that_a_plain_search_finds():
    rng = random.Random(0)
    for _ in range(500):
        source, tail = (bytes(rng.choices(b"ab", k=rng.randint(1, most))) for most in (40, 9))
        ends = [tail[start:] for start in range(len(tail)) if tail[start:] in source]
        expected = (source.find(ends[0]) + len(ends[0]), len(ends[0])) if ends else None
        assert longest_match(source, tail, 0, len(source)) == expected


@pytest.mark.parametrize(
    ("reply", "guess"),
    [
        ("{", '"name": "'),
        ("{\n   ", ' "name": "'),
        ('{"name": "Tom', ' Becker", "age": '),
        ('{\n  "name": "Tom Becker",\n  "age": 5', '2,\n  "tags": [\n    "'),
        ('{"name": "a \\" }", "a', 'ge": '),
    ],
)
def test_a_first_reply_is_guessed_from_the_schema_and_the_prompt(reply, guess):
    assert guess_after(reply, NOTE, layout_of()) == guess


def test_a_name_is_copied_up_to_the_first_word_with_no_capital():
    note = "Tom Becker is a baker, and sells rye bread by the loaf.\n"
    assert guess_after('{"name": "Tom', note, layout_of()) == ' Becker", "age": '
    assert guess_after('{"name": "rye', note, layout_of()) == ' bread by the loaf", "age": '


def test_one_of_a_schemas_strings_is_guessed_from_its_start():
    schema = {
        "properties": {"state": {"enum": ["sent", 'late "again"']}, "age": {"type": "integer"}}
    }
    layout = Layouts().get(None, compile_schema(schema).examples, Allowance())
    assert guess_after('{"state": "la', "It is later.", layout) == 'te \\"again\\"", "age": '
    assert guess_after('{"state": "sent', "It was sent by air.", layout) == '", "age": '


@pytest.mark.parametrize(("reply", "is_likely"), [('{"name": "Tom"}', True), ("Well", False)])
def test_a_layout_learns_whether_its_texts_begin_with_json(reply, is_likely):
    layout = layout_of()
    for _ in range(9):
        drafter, context = Drafter(), array("i", BYTES.tokenize(NOTE))
        drafter.lay_out(layout, len(context))
        whether, opening = drafter.guess(context, BYTES)
        drafter.guess(context + array("i", BYTES.tokenize(reply)), BYTES)
    assert opening.text == b'{"name": "'
    assert (whether.chance > 0.8) if is_likely else (whether.chance < 0.3)


def test_a_prediction_that_does_not_fit_gives_way_to_the_prompt():
    assert guess_after("went to Tom", NOTE, prediction="0123").startswith(" Becker, 52")
    assert guess_after("went to Tom", NOTE, prediction="went to Tom Sawyer") == " Sawyer"


def test_a_layout_is_learned_without_its_values_and_for_one_salt():
    layouts = Layouts()
    reply = '{ "age" : 4711, "secret key" : "hunter2", "tags" : [ "x", "name" ] }'
    guess_after(reply, layout=layout_of(layouts, "ours"))
    assert guess_after("{", layout=layout_of(layouts, "ours")) == ' "age" : '
    assert guess_after("{", layout=layout_of(layouts, "theirs")) == '"name": "'
    (kept,) = layout_of(layouts, "ours")._recent
    assert kept == b'\1{ "age" : \0, "\0" : "\0", "tags" : [ "\0", "\0" ] }'


@pytest.mark.parametrize("examples", [b"{", b"3", b"[" * 4000, b'["\\ud800"]', b"\xff"])
def test_examples_that_make_no_sense_do_no_harm(examples):
    layout = Layouts().get(None, examples, Allowance())
    assert guess_after('{"name": "Tom', NOTE, layout).startswith(" Becker")


def edited(lines):
    return [*lines[:5], "    # new\n", *lines[5:11], *lines[14:18], "    x = 1\n", *lines[19:]]


def run(body, script, **options):
    """The run's usage, once its reply has been compared with that of a server with no drafts."""
    program = main_of(body) if isinstance(body, str) else body
    ours, plain = (
        testing.run(program, script=script, no_guessing=off, **options) for off in (False, True)
    )
    assert ours.forks[0].error == "" and plain.usage.drafted == 0
    assert [fork.token_ids for fork in ours.forks] == [fork.token_ids for fork in plain.forks]
    return ours.usage, plain.usage


def predicting(text):
    return f"with aici.draft({text!r}):\n    await aici.gen_text(max_tokens=2000)"


def test_a_prediction_finds_its_place_after_an_insertion_a_deletion_and_a_change():
    ours, plain = run(predicting("".join(LINES)), "".join(edited(LINES)))
    assert ours.steps < plain.steps / 7
    assert ours.steps + ours.accepted == plain.steps


@pytest.mark.parametrize("until", [b"2", b"6"], ids=["of the controller", "as a repetition"])
def test_a_prediction_is_not_accepted_beyond_a_stop(until):
    spec = RunSpec(rig.PROGRAM, reply=True, prediction=b"12345")
    ours = Run(rig.new_context(), spec, list(b"p"), p.RequestInfo(40))
    ours.start()
    sequence = ours.sequences[0]
    ours.on_message(sequence, p.Sample(lease=p.Lease(40, until=rig.only(until))))
    sequence.drafter.guess(sequence.context, rig.VOCABULARY)
    drafting.count(ours, sequence, 5, 5)
    draws = [Draw(token, sequence.mask, drafted=token in b"12345") for token in b"123456"]
    ours.on_draws(sequence, draws)
    ours.on_message(sequence, p.Exit())
    tokens, _, ending = Outlet(ours, repeats=lambda tokens: len(tokens) == 2).take()
    assert tokens == list(b"12") and ending.outcome.prediction == (2, 3)


def test_a_megabyte_that_is_all_wrong_costs_few_positions():
    body = "with aici.draft('0123456789 ' * 100_000):\n    await aici.gen_text(max_tokens=2000)"
    ours, plain = run(body, "".join(LINES))
    assert ours.drafted < plain.steps / 20


def test_copy_ahead_drafts_from_the_prompt():
    ours, plain = run([{"name": "copy-ahead"}], "".join(LINES[3:15]), prompt="".join(LINES))
    assert ours.steps < plain.steps / 6


def test_javascript_drafts_too(tmp_path):
    text = "".join(LINES[:6])
    (path := tmp_path / "main.js").write_text(
        "import { draft, gen, start } from 'aici';\n"
        f"start(() => draft({json.dumps(text)}, () => gen({{maxTokens: 500}})));"
    )
    ours, plain = run(path, text)
    assert ours.steps < plain.steps / 6


@pytest.mark.parametrize("indent", [None, 2])
def test_a_schema_is_drafted_by_default(indent):
    reply = json.dumps({"name": "Tom Becker", "age": 52}, indent=indent)
    ours, plain = run([{"name": "json", "arg": {"schema": SCHEMA}}], reply, prompt=NOTE)
    assert ours.steps < plain.steps / 3


def test_a_quote_is_drafted_by_default():
    text = "The train to the coast was late again, and we had to wait for it in the rain."
    body = f"await aici.gen_text(substring={text!r}, max_tokens=100)"
    ours, plain = run(body, f'{text}"', prompt=f'{text}\nHe said: "', tokenizer=SMOL)
    assert ours.steps < plain.steps / 2


@pytest.mark.parametrize("seed", range(4))
def test_a_draft_changes_no_token_under_a_temperature_a_ban_and_forks(seed):
    def script(tokens):
        wanted = BYTES.tokenize(LINES[0] * 9)[len(tokens) - 1]
        return [7.5 * (token == wanted) for token in range(BYTES.size)]

    body = f"""with aici.draft({LINES[0] * 9!r}), aici.ban(["weigh"]):
    await aici.gen_tokens(max_tokens=20)
    await aici.fork(2)
    await aici.gen_tokens(max_tokens=60)"""
    ours, _ = run(body, script, prompt=">", temperature=1, seed=seed)
    assert ours.drafted > ours.accepted > 0
