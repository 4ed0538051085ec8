"""The generation machine, driven with lists."""

import random
from unittest import mock

import pytest
import regex
from msgspec import structs

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.constraints import JsonConstraint
from vllm_aici.generation.finders import Pattern, Phrases
from vllm_aici.generation.instruction import Ban, Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.planner import Planner
from vllm_aici.generation.reading import Reading
from vllm_aici.generation.search import Search
from vllm_aici.protocol import Sample, Sampled, Splice, allows
from vllm_aici.vocabulary import Vocabulary, byte_spec

VOCABULARY = Vocabulary(byte_spec())
EOS = VOCABULARY.eos_ids[0]


def ids(text):
    return VOCABULARY.tokenize(text)


def wanting(*texts):
    """A model that prefers the first text that it can still write, then EOS, then "_"."""

    def ranked(tokens):
        said = VOCABULARY.detokenize(tokens)
        wanted = [t.encode()[len(said) :] for t in texts if t.encode().startswith(said)]
        return [
            *(ids(rest[:1])[0] if rest else EOS for rest in wanted),
            EOS,
            *ids("_"),
            *range(256),
        ]

    return ranked


def drive(generate, model, drafter=None, **options):
    """Play the host. Return the text, and what could be streamed before each draw."""
    generation = Generation(VOCABULARY, generate, **options)
    tokens, settled, streamed = [], 0, []
    while isinstance(action := generation.next(), Splice | Sample):
        if isinstance(action, Splice):
            assert len(tokens) - action.backtrack >= settled, "it took back streamed text"
            tokens[len(tokens) - action.backtrack :] = action.ff_tokens
            continue
        settled = max(settled, len(tokens) if action.hold is None else action.hold)
        first, mask = len(tokens), action.mask
        while True:
            streamed.append(settled)
            tokens.append(next(t for t in model(tokens) if allows(mask, t)))
            lease = action.lease
            if not lease or len(tokens) - first == lease.max_tokens:
                break
            if allows(lease.until, tokens[-1]):
                break
            if lease.drafts is not None:
                expected, mask = structs.astuple(lease.drafts[len(tokens) - first - 1])
                if tokens[-1] != expected:
                    break
            settled = len(tokens) if action.hold is None else settled
        drafts = drafter(tokens) if drafter and action.reads_drafts else []
        generation.take(Sampled(0, tokens[first:], tokens[-1], drafts=drafts))
    return VOCABULARY.detokenize(tokens).decode(errors="replace"), streamed


@pytest.mark.parametrize("most", [None, 70])
@pytest.mark.parametrize("bans", [(), (Ban((b"xyz",)),)])
def test_a_long_json_string_is_leased_and_comes_out_the_same(most, bans, monkeypatch):
    string = {"type": "string", "minLength": 40} | ({"maxLength": most} if most else {})
    schema = {"type": "array", "items": string, "uniqueItems": True}
    long = "a" * 45 + 'é\\"\\nxyz' + "b" * 30
    model = wanting(f'["{long}","{long}"]', f'["{long}"]', f'["{"a" * 45}é\\"\\n{"_" * 9}"]')
    generate = Generate(Source("json", (schema,)), max_tokens=150, bans=bans)
    draws = mock.create_autospec(Generation.take, side_effect=Generation.take)
    monkeypatch.setattr(Generation, "take", draws)
    leased, calls = drive(generate, model), draws.call_count
    monkeypatch.setattr(Planner, "_lease_for", lambda *_: None)
    assert drive(generate, model) == leased
    assert calls < draws.call_count - calls - 10


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 50},
        {"stop_texts": (b"ee f",), "keep_stop": False},
        {"bans": (Ban((b"cc, d",)),)},
        {"lead": b"zz"},
    ],
)
def test_a_regex_that_loops_is_leased_and_comes_out_the_same(fields, monkeypatch):
    text = fields.get("lead", b"").decode() + " ".join(["", "a" * 40, "cc,", "d", "e" * 30, "f"])
    model = wanting(f"{text} END", f"{text[:44]} END")
    generate = Generate(pattern("( [a-z]+,?)+ END"), **{"max_tokens": 150} | fields)
    draws = mock.create_autospec(Generation.take, side_effect=Generation.take)
    monkeypatch.setattr(Generation, "take", draws)
    (leased, _), calls = drive(generate, model), draws.call_count
    monkeypatch.setattr(Planner, "_lease_for", lambda *_: None)
    assert drive(generate, model)[0] == leased
    assert calls < draws.call_count - calls - 25


SUMS = 'start: sum "=" /[0-9]{2}/ "; ok"?\nsum: TERM | "(" sum ")" | sum "+" sum\nTERM: /[0-9a-z]/'
UNIQUE = {"type": "array", "items": {"type": "integer", "maximum": 9}, "uniqueItems": True}


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        (Source("lark", (SUMS,)), ["(a+b)+(c+(1+2))+x+y=42; ok", "(a+b)+(d+1)+x+y+z=42"]),
        (Source("json", (UNIQUE, "compact")), ["[1,2,3,4,3,5,6,7,8]", "[1,2,3,4,9,5,6,7,8]"]),
        (Source("regex", (r"(?!.*c-d)([a-z]-){9}",)), ["a-b-c-d-e-f-g-h-i-", "a-b-c-x-e-f-g-h-i-"]),
    ],
)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"fast_forward": False},
        {"max_tokens": 13},
        {"stop_texts": (b"x+", b"6,", b"g-"), "keep_stop": False},
        {"bans": (Ban((b"(c+", b"4,3", b"-d")),)},
        {"followed_by": b"!"},
    ],
)
def test_drafts_save_round_trips_and_change_nothing(source, texts, fields, monkeypatch):
    model, rng = wanting(*texts), random.Random(0)
    generate = Generate(source, **{"max_tokens": 60} | fields)

    def drafter(tokens):
        drafts = []
        for _ in range(4):
            wrong = rng.choice([EOS, VOCABULARY.size, *ids("1+,a")])
            drafts.append(model(tokens + drafts)[0] if rng.random() < 0.9 else wrong)
            if drafts[-1] in (EOS, VOCABULARY.size):
                break
        return drafts

    draws = mock.create_autospec(Generation.take, side_effect=Generation.take)
    monkeypatch.setattr(Generation, "take", draws)
    (expected, _), calls = drive(generate, model), draws.call_count
    for _ in range(10):
        assert drive(generate, model, drafter)[0] == expected
    if not generate.fast_forward:
        assert draws.call_count - calls < 10 * calls * 0.6  # a retry goes token by token


@pytest.mark.parametrize("drafts", [False, True])
def test_the_model_is_not_asked_to_end_a_decoy(drafts):
    wanted, asked = wanting('"a\\n"', '"ab"'), set()

    def model(tokens):
        asked.add(VOCABULARY.detokenize(tokens))
        return wanted(tokens)

    def drafter(tokens):
        return ids('"a\\n\x01'[len(tokens) :])

    generate = Generate(Source("json", ({"enum": ["ab", "ac"]},)), fast_forward=False)
    assert drive(generate, model, drafter if drafts else None)[0] == '"ab"'
    assert b'"a\\' in asked and b'"a\\n' not in asked


def test_a_stop_may_cut_text_that_a_check_has_read():
    generate = Generate(Source("json", (UNIQUE, "compact")), stop_texts=(b",3,",), keep_stop=False)
    assert drive(generate, wanting("[1,2,3,4]"))[0] == "[1,2"


def test_a_subclass_is_asked_at_every_token_of_a_long_json_string():
    asked = set()

    class Watching(JsonConstraint):
        def eos_forced(self):
            asked.add(len(self.appended))
            return super().eos_forced()

    constraint = Watching(VOCABULARY, {"type": "string"})
    drive(Generate(), wanting(f'"{"a" * 99}"'), constraint=constraint)
    assert asked == set(range(102))


def banning(*phrases, regexes=(), ignore_case=False, before="", **fields):
    ban = Ban(tuple(p.encode() for p in phrases), tuple(regexes), ignore_case, before.encode())
    return Generate(bans=(ban,), **fields)


def pattern(source):
    return Source("regex", (source,))


@pytest.mark.parametrize(
    ("source", "banned", "spared"),
    [
        (r"\bcafé\b", "un café noir", "des cafés"),
        (r"\bcafé\b", "un café", "un café2"),
        (r"\p{Han}", "a 思 b", "a ю b"),
        (r"[\u4e00-\u9fff]", "a 考", "a é"),
        (r"\u2014", "a—b", "a–b"),
        (r"[–—]", "a–b", "a-b"),
        (r"x \by", "x y", "x  y"),
        (r"a\B", "ab", "a b"),
        (r"no(?!t)", "a nod", "a note"),
        (r"(?<=é)\w\d", "éü1", "eü1"),
        (r"end$", "the end", "the ending"),
    ],
)
def test_a_banned_regex_means_what_it_does_on_text(source, banned, spared):
    generate = banning(regexes=[source])
    assert not regex.search(source, drive(generate, wanting(banned))[0])
    assert drive(generate, wanting(spared))[0] == spared


@pytest.mark.parametrize(
    ("phrase", "wanted"), [("STRASSE", "a straße"), ("ΣΟΦΌΣ", "a σοφός"), ("k", "a \u212a")]
)
def test_case_is_folded_as_in_unicode(phrase, wanted):
    for generate in banning(phrase, ignore_case=True), banning(regexes=[phrase], ignore_case=True):
        assert drive(generate, wanting(wanted, "a b"))[0] == "a b"
    assert drive(banning(phrase), wanting(wanted))[0] == wanted


@pytest.mark.parametrize(
    ("source", "kept"),
    [(r"\p{Han}", "é "), (r"[。.]", "é 思考"), (r"\bé\b", ""), (r"\u8003", "é 思")],
)
def test_a_stop_regex_means_what_it_does_on_text(source, kept):
    assert drive(Generate(stop_regex=source, keep_stop=False), wanting("é 思考。x"))[0] == kept


def test_many_phrases_cost_no_more_than_sorting_them():
    rng = random.Random(0)
    phrases = ["".join(rng.choices("abcdefgé ", k=12)) for _ in range(5000)]
    generate = banning(*phrases, ignore_case=True)
    assert drive(generate, wanting("x" + phrases[7].upper(), "xy"))[0] == "xy"


def test_only_what_could_become_banned_is_held_back():
    text, streamed = drive(banning("abc"), wanting("xyabz"))
    assert (text, streamed) == ("xyabz", [0, 1, 2, 2, 2, 5])


def test_a_phrase_that_began_earlier_loses_its_last_token():
    assert drive(banning("abc", before="abc a"), wanting("bc", "bd"))[0] in ("", "bd")
    assert drive(banning("abc", before="abc "), wanting("bc"))[0] == "bc"
    assert "z" not in drive(banning(regexes=["a.*z|b"], before="a b"), wanting("yz"))[0]


def test_a_ban_covers_forced_text():
    generate = banning("Paris", source=pattern("(in Paris|at Lyon)"))
    assert drive(generate, wanting("in Paris"))[0] == "at Lyon"
    with pytest.raises(RuntimeError, match="the ban on 'Paris'"):
        drive(banning("Paris", source=pattern("in Paris")), wanting(""))


@pytest.mark.parametrize("limit", [{"max_tokens": 3}, {"max_bytes": 3}])
def test_a_limit_does_not_let_a_whole_word_through(limit):
    assert drive(banning(regexes=[r"\bcat\b"], **limit), wanting("cats", "dogs"))[0] == "dog"


def test_a_closer_that_a_limit_cuts_leaves_no_fragment():
    generate = Generate(followed_by=b" years", max_tokens=5)
    assert drive(generate, wanting("42 years"))[0] == "42 years"


class Odd:
    """The whole text must be an odd number."""

    pending_from = 0

    def inspect(self, text, final):
        return Fault(0, len(text) + 1, "an even number") if final and int(text) % 2 == 0 else None

    def rewind(self, length):
        pass


def test_a_check_rules_out_only_what_failed():
    generate = Generate(pattern(r"\d{1,2}"))
    assert drive(generate, wanting("2", "23"), checks=[Odd()])[0] == "23"
    assert drive(generate, wanting("24", "25"), checks=[Odd()])[0] == "25"
    with pytest.raises(RuntimeError, match="an even number"):
        drive(Generate(pattern("[24][68]")), wanting(""), checks=[Odd()])


@pytest.mark.parametrize("seed", range(60))
def test_random_bans_stops_and_constraints(seed):
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices("abé ", k=rng.randint(2, 3)))

    def model(tokens):
        said = VOCABULARY.detokenize(tokens)
        alphabet = [b"\xa9"] if said.endswith(b"\xc3") else [b"a", b"b", b"\xc3", b" "]
        return [
            *(ids(piece)[0] for piece in rng.sample(alphabet, len(alphabet))),
            *range(99, 256),
            EOS,
        ]

    phrases, source = [word(), word()], rf"\b{word().strip() or 'a'}\b"
    fields = {"source": rng.choice([None, pattern("(?u)[abcé ]+")]), "max_tokens": 40}
    if rng.random() < 0.5:
        fields |= {"stop_texts": (word().encode() * 2,), "keep_stop": rng.random() < 0.5}
    text, _ = drive(banning(*phrases, regexes=[source], **fields), model)
    assert not regex.search("|".join([*phrases, source]), text)


@pytest.mark.parametrize("seed", range(20))
def test_a_search_finds_what_the_regex_module_finds(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("aAßsé", k=rng.randint(2, 4))) for _ in range(3)]
    text = "".join(rng.choices("aAßSÉ", k=30)).encode()
    source = "|".join(words)
    for finder in Phrases([w.encode() for w in words], Reading()), Pattern(source):
        search = Search(finder, Reading())
        found = next((n for n in range(len(text) + 1) if search.scan(text[:n], False)), None)
        ends = (n for n in range(len(text) + 1) if regex.search(source.encode(), text[:n]))
        assert found == next(ends, None)
