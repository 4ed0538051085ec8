"""Bans compare what a reader sees, however the text arrives."""

import json
import random
import re
import unicodedata

import pytest

from tests.fast.generation.test_machine import banning, drive, wanting
from vllm_aici.generation.bans import BanCheck
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.instruction import Ban, Generate, Source
from vllm_aici.generation.reading import Reading
from vllm_aici.generation.stops import Stops

STRING = Source("json", ({"type": "string"},))
LETTERS = [*'aeEK é"\\/\n', "ệ", "ß", "\u212a", "각", "が", "😀", "\u0301", "\u0323", "\u0302"]


def seen_by_a_reader(text, ignore_case):
    text = unicodedata.normalize("NFC", text)
    return unicodedata.normalize("NFC", text.casefold()) if ignore_case else text


@pytest.mark.parametrize("seed", range(8))
def test_a_ban_finds_what_a_reader_sees_and_streams_none_of_it(seed):
    rng = random.Random(seed)
    for _ in range(120):
        is_json, ignore_case, as_regex = (rng.random() < 0.5 for _ in range(3))
        value = "".join(rng.choices(LETTERS, k=8))
        start = rng.randrange(6)
        phrase = seen_by_a_reader(value, ignore_case)[start : start + rng.randint(1, 3)] or "\u0301"
        value = unicodedata.normalize(rng.choice(["NFC", "NFD"]), value) if seed % 2 else value
        if is_json:
            value = "".join(json.dumps(c, ensure_ascii=rng.random() < 0.5)[1:-1] for c in value)
        if seen_by_a_reader(phrase, ignore_case) != phrase or unicodedata.combining(phrase[0]):
            continue
        ban = Ban((), (re.escape(phrase),)) if as_regex else Ban((phrase.encode(),))
        check = BanCheck(Ban(ban.phrases, ban.regexes, ignore_case), is_json)
        text, length, streamed, fault = value.encode(), 0, 0, None
        while not fault and length < len(text):
            streamed = max(streamed, check.pending_from)
            length += rng.randint(1, 3)
            if not (fault := check.inspect(text[:length], False)) and rng.random() < 0.2:
                check.rewind(length := rng.randint(streamed, length))
        assert fault and fault.start >= streamed, (phrase, value, is_json, ignore_case, as_regex)


@pytest.mark.parametrize("ban", [{"regexes": ["caf[éè]"]}, {"regexes": ["cafe\u0301"]}, {}])
@pytest.mark.parametrize("wanted", ["un cafe\u0301", "un café"])
def test_an_accent_is_banned_in_either_form(ban, wanted):
    generate = banning(*([] if ban else ["café"]), **ban)
    assert drive(generate, wanting(wanted, "un thé"))[0] == "un thé"
    assert drive(generate, wanting("un cafe noir"))[0] == "un cafe noir"


def test_a_letter_that_an_accent_could_ban_ends_a_lease():
    assert drive(banning("étal"), wanting("un e\u0301tal", "un mot"))[0] == "un mot"
    assert drive(banning("cafe"), wanting("un café"))[0] == "un café"


@pytest.mark.parametrize(
    ("phrase", "spelled"),
    [
        ('say "hi"', r"say \"hi\""),
        ("Paris", r"\u0050ari\u0073"),
        ("a/b", r"a\/b"),
        ("é", r"e\u0301"),
        ("😀", r"\ud83d\ude00"),
        ("C:\\x", r"C:\\x"),
    ],
)
def test_a_ban_reads_the_value_of_a_json_string(phrase, spelled):
    model = wanting(f'"- {spelled}"', '"- ok"')
    assert drive(Generate(STRING), model)[0] == f'"- {spelled}"'
    assert drive(banning(phrase, source=STRING), model)[0] == '"- ok"'
    call = wanting(f'Call {{ "to": "{spelled}"}}', 'Call { "to": "ok"}')
    assert drive(banning(phrase), call)[0] == 'Call { "to": "ok"}'


def test_an_escape_is_not_taken_for_what_it_is_not():
    wanted = r'"a\nice \u2014 \\n"'
    generate = banning("nice", "\\\n", regexes=[r"\d{4}"], source=STRING)
    assert drive(generate, wanting(wanted))[0] == wanted
    assert drive(banning("\n"), wanting(r'print("a\n")'))[0] == r'print("a\n")'


def test_a_look_behind_sees_as_far_back_as_it_needs():
    generate = banning(regexes=[r"(?<=pin:.*)\d"])
    start = "pin:" + "é" * 50
    assert drive(generate, wanting(start + "7", start + "x"))[0] == start + "x"


def test_a_match_that_only_new_text_decides_counts():
    model = wanting("b", "c")
    assert drive(banning(regexes=["a(?=b)"], before="a"), model)[0] == "c"
    assert drive(banning(regexes=["a(?!c)"], before="a"), model)[0] == "b"  # it was one already


def test_a_ban_holds_what_another_check_may_reopen():
    class NoX:
        """It objects to an "x" one byte late."""

        pending_from = 0

        def inspect(self, text, final):
            self.pending_from = len(text) - text.endswith(b"x")
            return Fault(len(text) - 2, len(text) - 1, "an x") if text[-2:-1] == b"x" else None

        def rewind(self, length):
            self.pending_from = length

    generate = banning("abc", source=Source("regex", ("abx.|abc|no",)), fast_forward=False)
    assert drive(generate, wanting("abxy", "abc", "no"), checks=[NoX()])[0] == "no"


def test_the_first_stop_to_end_counts_and_then_the_first_listed():
    assert Stops([b"abcd", b"bc"]).find(b"xabcd").text == b"bc"
    assert Stops([b"bc", b"abc"]).find(b"xabcd").text == b"bc"
    stops = Stops([b"ab"])
    assert stops.find(b"ab").start == 0
    assert stops.find(b"aba", after=2) is None
    assert stops.find(b"abab", after=3).start == 2


def test_no_text_is_read_over_and_over(monkeypatch):
    sizes, read = [], Reading.read
    monkeypatch.setattr(Reading, "read", lambda *args: sizes.append(len(args[1])) or read(*args))
    ban, text = Ban((), (r"\w+@\w+",)), "voilà un mot ".encode() * 200
    check = BanCheck(ban)
    for length in range(len(text)):
        assert not check.inspect(text[:length], False)
    for length in range(0, len(text), 5):  # as a program that makes many short generations
        BanCheck(Ban((), ban.regexes, before=text[:length]))
    assert max(sizes) < 20
