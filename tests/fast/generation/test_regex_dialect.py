"""A pattern means what it does in its own language. Python's `re` and QuickJS are the judges."""

import json
import random
import re
from itertools import product

import pytest
import quickjs

from tests.constraint_tools import BYTES, at_random, generate, passes
from vllm_aici.generation.constraints import RegexConstraint
from vllm_aici.generation.regexes import searcher

# Among them: another script's digit, a combining accent, two odd spaces, and the Kelvin sign.
ALPHABET = "aKöÖ1٢\u0301 \xa0\x1c\n_\u212a"
TEXTS = ["".join(chars) for size in (1, 2) for chars in product(ALPHABET, repeat=size)]
ATOMS = [rf"\{letter}" for letter in "wWsSdDbBn"] + [*".kö^$"]
ATOMS += ["[^k]", r"[^\d]", r"[^\D]", r"[^\W\d]", r"[\xc0-\xff]", r"[\s\S]"]
FORMS = ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?={}){}", "(?!{}){}", "(?:{})?{}"]


def random_pattern(rng, depth, forms=FORMS):
    if depth == 0:
        return rng.choice(ATOMS)
    parts = (random_pattern(rng, rng.randrange(depth), forms) for _ in "ab")
    return rng.choice(forms).format(*parts)


def written(pattern, texts):
    try:
        return [text for text in texts if passes(RegexConstraint(BYTES, pattern), text)]
    except RuntimeError as error:
        assert "matches no text" in str(error)
        return []


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\w+", ["Köln", "日本"], ["a b"]),
        (r"\W+", ["—"], ["ö"]),
        (r"[a-z\xc0-\xff]+", ["köln"], [b"k\xc3"]),
        (r"(?-u)k\xc3", [b"k\xc3"], ["kÃ"]),
        (r"\d\D", ["1a"], ["٢a", "1٢"]),
        (r"(?u)\d(?a:\w)", ["٢a"], ["1ö"]),
        (r"a{,}b++b?", ["b", "aabb"], ["a{,}b"]),
        (r"(?!a$)a\nb?", ["a\nb"], ["a\n"]),
        (r"(*JS:is)ö.\w", ["Ö\na"], ["ö\nö"]),
    ],
)
def test_what_can_be_written(pattern, good, bad):
    assert written(pattern, good + bad) == good


def test_python_agrees_on_random_patterns():
    rng, finished = random.Random(0), 0
    forms = [*FORMS, "(?:{})++{}", "(?i:{}){}"]
    for _ in range(80):
        pattern = rng.choice(["", "", "(?i)", "(?a)", "(?ms)"]) + random_pattern(rng, 2, forms)
        for text in TEXTS:
            ours, theirs = searcher(pattern).whole.search(text), re.search(pattern, text)
            assert (ours and ours.span()) == (theirs and theirs.span()), (pattern, text)
        texts = rng.sample(TEXTS, 30)
        allowed, matching = written(pattern, texts), [t for t in texts if re.fullmatch(pattern, t)]
        assert {*allowed} <= {*matching}, pattern
        assert all("٢" in text for text in {*matching} - {*allowed}), pattern
        if allowed:
            text, _ = generate(RegexConstraint(BYTES, pattern), at_random(rng, ALPHABET, 3), 30)
            finished += bool(text)
            assert not text or re.fullmatch(pattern, text), (pattern, text)
    assert finished > 20


def test_quickjs_agrees_on_random_regexps():
    rng, javascript = random.Random(0), quickjs.Context()
    for _ in range(40):
        source, flags = random_pattern(rng, 2), rng.choice(["", "i", "s", "m", "gu"])
        texts = rng.sample(TEXTS, 30)
        whole = f"new RegExp({json.dumps(f'(?<![^])(?:{source})(?![^])')}, {flags!r})"
        found = javascript.eval(f"JSON.stringify({json.dumps(texts)}.filter(t => {whole}.test(t)))")
        assert written(f"(*JS:{flags}){source}", texts) == json.loads(found), (source, flags)


def test_a_search_waits_for_what_decides_an_assertion():
    growing = searcher(r"(?P<word>café)\b", ignore_case=True).growing
    assert growing.match("CAFÉ", partial=True).partial and not growing.match("cafés")
    assert growing.match("CAFÉ!")["word"] == "CAFÉ"


def test_a_count_that_the_two_syntaxes_read_differently_is_refused():
    with pytest.raises(RuntimeError, match="drop its spaces"):
        RegexConstraint(BYTES, "a{1, 2}")
