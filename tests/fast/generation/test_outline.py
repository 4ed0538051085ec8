"""Masks that replies share by their outlines, against llguidance asked afresh."""

import codecs
import random

import pytest

from tests.constraint_tools import BYTES, vocabulary_of
from tests.fast.generation.test_schema import CONDITION, INTEGER, STRING, TREE, record
from vllm_aici.generation import compiled
from vllm_aici.generation.constraints import JsonConstraint, LarkConstraint, RegexConstraint
from vllm_aici.generation.matcher import Matcher
from vllm_aici.generation.regexes import compile_regex, outline
from vllm_aici.generation.schema import compile_schema
from vllm_aici.generation.schema.outline import JsonOutliner
from vllm_aici.protocol import allows

SHORT = STRING | {"minLength": 2, "maxLength": 6}
SCHEMAS = [
    SHORT,
    record(a=SHORT, b={"enum": ["a", "ab", 1, 12]}, c=STRING | {"minLength": 3}),
    record(a={"anyOf": [SHORT, {"const": "abababab"}, STRING | {"pattern": "^b+$"}]}),
    record(a={"anyOf": [SHORT, {"type": "null"}]}, b=STRING | {"maxLength": 90}),
    {"properties": {"a": SHORT, "b": INTEGER}, "maxProperties": 2, "type": "object"},
    {"type": "array", "prefixItems": [SHORT], "items": {"enum": [1, "b"]}, "maxItems": 3},
    {"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 2}},
    {"anyOf": [record(a={"const": 1}, b=SHORT), record(a={"const": 2}, b=INTEGER)]},
    {"enum": [[1, "a"], [2, "b"], {"a": 1, "b": 1}, {"a": 2, "b": 2}]},
    CONDITION,
    TREE,
]
PIECES = [*'ab12 é\\n"""",,:[]{}', "ab", '":', '",', '"}', '":"', b"\xc3", b"\xa9"]


@pytest.mark.parametrize("whitespace", ["compact", "spaced", "flexible"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_shared_answer_is_the_one_that_llguidance_gives(schema, whitespace, monkeypatch):
    monkeypatch.setattr(compiled, "_PRIVATE", compiled._SHARED)
    vocabulary, rng = vocabulary_of("byte-level"), random.Random(0)
    liked = [vocabulary.tokenize(piece)[0] for piece in PIECES]
    lark = compile_schema(schema, whitespace).lark
    for _ in range(25):
        ours = JsonConstraint(vocabulary, schema, whitespace)._matcher
        plain = Matcher(vocabulary, "", lark)
        for _ in range(25):
            assert ours.allowed() == plain.allowed(), ours.text
            forced = ours.forced_tokens()
            assert forced == plain.forced_tokens(), ours.text
            choices = [token for token in liked if plain.accepts(token)]
            last = plain.allowed().bits.bit_length() - 1
            tokens = forced if forced and rng.random() < 0.8 else [rng.choice(choices or [last])]
            if tokens[0] in vocabulary.eos_ids:
                break
            for token in tokens:
                ours.consume(token)
                plain.consume(token)


def walk(matcher, tokens):
    with matcher.trying():
        for token in tokens:
            matcher.consume(token)
            yield matcher.allowed(), matcher.is_complete()


@pytest.mark.parametrize(
    "source",
    [
        *SCHEMAS,
        {"type": "array", "items": {"enum": [1]}, "maxItems": 140},
        record(a=STRING, b={"type": "array", "items": record(a=INTEGER)}),
        r"( [ab]+[,:]?)+ 12",
        r"(a+b|[12]{2}é?)*\[",
    ],
)
def test_a_remembered_way_leads_where_llguidance_goes(source, monkeypatch):
    """Drafts and rewinds over few tokens, so that most of the ways have been taken before."""
    monkeypatch.setattr(compiled, "_PRIVATE", compiled._SHARED)
    vocabulary, rng = vocabulary_of("byte-level"), random.Random(0)
    liked = [vocabulary.tokenize(piece)[0] for piece in PIECES]
    is_regex = isinstance(source, str)
    lark = (compile_regex(source) if is_regex else compile_schema(source, "compact")).lark
    for turn in range(4):
        plain, tokens, answers = Matcher(vocabulary, "", lark), [], []
        while len(tokens) < 300 and (choices := [t for t in liked if plain.accepts(t)]):
            goes_on = [t for t in choices if plain.after([t]).mask != vocabulary.eos_mask]
            tokens.append(rng.choice(goes_on or choices))
            plain.consume(tokens[-1])
            answers.append((plain.allowed(), plain.is_complete()))
        if is_regex:
            ours = RegexConstraint(vocabulary, source)._matcher
        else:
            ours = JsonConstraint(vocabulary, source, "compact")._matcher
        for place, token in enumerate(tokens):
            draft = slice(place, place + rng.randrange(6))
            assert [*walk(ours, tokens[draft])] == answers[draft], ours.text
            ours.consume(token)
            if turn % 2 and rng.random() < 0.1:
                ours.rollback(1)
                ours.consume(token)
            assert (ours.allowed(), ours.is_complete()) == answers[place], ours.text


def test_a_draft_along_known_ways_is_not_read(monkeypatch):
    vocabulary = vocabulary_of("byte-level")

    def draft(name):
        matcher = JsonConstraint(vocabulary, record(name=STRING), "compact")._matcher
        pieces = '{"', "name", '":"', name, '"}'
        return [*walk(matcher, [token for text in pieces for token in vocabulary.tokenize(text)])]

    draft("Ann")
    monkeypatch.setattr(JsonOutliner, "__call__", None)
    assert [is_complete for _, is_complete in draft("Bob")][-2:] == [False, True]


def test_a_reply_with_other_values_computes_no_mask():
    vocabulary = vocabulary_of("byte-level")
    schema = record(name=SHORT, tags={"type": "array", "items": STRING})

    def masks_for(name, tag):
        matcher = JsonConstraint(vocabulary, schema, "compact")._matcher
        before = matcher._grammar.masks
        for piece in '{"', "name", '":"', name, '","', "tags", '":["', tag, '"]}':
            matcher.allowed()
            for token in vocabulary.tokenize(piece):
                matcher.consume(token)
        return matcher._grammar.masks - before

    compiled.grammars.forget()
    assert masks_for("Ann", "tall") > 5
    assert masks_for("Bob", "rather short") == 0


ATOMS = [
    "a",
    "b",
    " ",
    "é",
    ".",
    "[ab]",
    "[^a]",
    "[a-zé ]",
    r"\w",
    r"\W",
    r"\d",
    r"\S",
    r"\/",
    "()",
]
REGEX_PIECES = [*"ab /1éю٣_\n", "ab", " a", "ba", " the", "12", b"\xc3", b"\xa9"]


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(ATOMS)
    parts = [random_regex(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    count = rng.choice(["", "", "*", "+", "+", "?", "{2}", "{0,3}", "{2,}", "+?"])
    return f"({rng.choice(['', '', '|']).join(parts)}){count}"


@pytest.mark.parametrize("dialect", ["python", "lark"])
def test_a_regex_has_the_masks_and_the_stretches_that_llguidance_gives(dialect, monkeypatch):
    monkeypatch.setattr(outline, "_MIN_BYTES", 1)
    vocabulary, rng = vocabulary_of("byte-level"), random.Random(0)
    liked = [vocabulary.tokenize(piece)[0] for piece in REGEX_PIECES]
    stretched = 0
    for _ in range(80):
        regex = f"{random_regex(rng, 3)}+{random_regex(rng, 2)}".replace("?+", "?")
        lark = compile_regex(regex).lark if dialect == "python" else f"start: /{regex}/"
        for _ in range(3):
            if dialect == "python":
                ours = RegexConstraint(vocabulary, regex)._matcher
            else:
                ours = LarkConstraint(vocabulary, lark)._matcher
            plain, promised = Matcher(vocabulary, "", lark), None
            for _ in range(20):
                assert ours.allowed() == plain.allowed(), (regex, ours.text)
                assert ours.forced_tokens() == plain.forced_tokens(), (regex, ours.text)
                assert promised in (None, plain.allowed()), (regex, ours.text)
                if not (choices := [token for token in liked if plain.accepts(token)]):
                    break
                token = rng.choice(choices)
                stays = ours.stretch and not allows(ours.stretch.enders, token)
                promised = plain.allowed() if stays else None
                stretched += bool(stays)
                ours.consume(token)
                plain.consume(token)
    assert stretched > 100


@pytest.mark.parametrize(
    ("regex", "text", "stay", "end"),
    [
        (r"( [a-z]+[,.]?)+ END", " an old river", [" the", "ing"], [",", " ", " E"]),
        (r"[^\n]+\n\n", "Any text at all", [" the", ".", "é"], ["\n", b"\xc3"]),
        (r"[а-я ]+\.", "старая река", ["а", " "], ["."]),
        (r"(\d+,)+", "12,345,678", ["1"], [","]),
    ],
)
def test_a_stretch_ends_only_at_tokens_that_may_leave_it(regex, text, stay, end):
    vocabulary = vocabulary_of("byte-level")
    matcher = RegexConstraint(vocabulary, regex)._matcher
    for token in vocabulary.tokenize(text):
        matcher.consume(token)
    matcher.allowed()
    ends = [allows(matcher.stretch.enders, vocabulary.tokenize(piece)[0]) for piece in stay + end]
    assert ends == [False] * len(stay) + [True] * len(end)


def test_an_outline_goes_back_without_reading_the_text_again(monkeypatch):
    lark = r"start: /(\w+ )+\./"
    ours, plain = LarkConstraint(BYTES, lark)._matcher, Matcher(BYTES, "", lark)
    read, decode = [], codecs.utf_8_decode
    monkeypatch.setattr(codecs, "utf_8_decode", lambda text: read.append(len(text)) or decode(text))
    for _ in range(20):
        for byte in "one é".encode():
            for matcher in ours, plain:
                matcher.consume(byte)
            assert ours.allowed() == plain.allowed()
        assert ours.stretch is None  # llguidance's `\w` is not ours beyond ASCII
        for matcher in ours, plain:
            matcher.rollback(2)
        assert ours.allowed() == plain.allowed()
    ours.consume(ord("a"))
    assert ours.allowed() and ours.stretch and max(read) < 10


@pytest.mark.parametrize(
    "lark",
    ["start: /(?i)k+/", r"start: /\p{L}+/", "start: /[a-z]+/i", 'start: /a+/ "b"', "start: /a{9}/"],
)
def test_other_grammars_are_left_to_llguidance(lark):
    assert outline.lone_regex(lark) is None
