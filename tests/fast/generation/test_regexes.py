"""Regexes and GBNF. Python's `re` is the judge."""

import random
import re
from itertools import product

import pytest

from tests.constraint_tools import BYTES, at_random, feed, generate, matches, passes, wanting
from vllm_aici.generation.constraints import GbnfConstraint, LarkConstraint, RegexConstraint

VERBOSE = """(?x) \\d+  # whole
  \\. [ #]  # a point, then one of two
  \\d"""


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("[а-я]+", ["да"], ["da"]),
        (".{1,4}", ["日本", "日本語だ"], ["日本".encode()[:4]]),
        (r"[\u4e00-\u9fff]\N{EM DASH}\p{Greek}\x{e9}", ["日—λé"], ["日—lé"]),
        ("(?i)σ[a-k]", ["ΣK", "ςa", "σ\u212a"], ["σl"]),
        ("(?i)[^a]", ["b"], ["A"]),
        (VERBOSE, ["12. 5", "1.#5"], ["12", "12.5"]),
        (r"(?=.*\d)(?=.*[A-Z])\w{3}", ["a1B"], ["a1b", "aBc"]),
        (r"\w+(?<!ing)", ["sin"], ["sing"]),
        (r"(?!misc$)[a-z]+", ["miscount"], ["misc"]),
        (r"\Aa{,2}{b}\Z", ["{b}", "aa{b}"], ["aaa{b}"]),
        (r"[]a[]+", ["[a]"], ["b"]),
        (r"[a-z&&[^aeiou]][[:digit:]]\pL\z", ["b1é"], ["a1é"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_masks_alone(pattern, good, bad):
    for text in good + bad:
        constraint = RegexConstraint(BYTES, pattern)
        assert constraint.checks() == []
        assert matches(constraint, text) == (text in good), text


@pytest.mark.parametrize(
    ("pattern", "first", "second"),
    [
        (r"café\b.*", "cafés", "café, s"),
        (r"(?:(?!no).)*", "a note", "a nut"),
        (r"<(?P<tag>\w+)></(?P=tag)>", "<ab></ac>", "<ab></ab>"),
        (r"(\w+) \1", "ab a", "ab ab"),
    ],
)
def test_a_rewind_does_what_masks_cannot(pattern, first, second):
    assert not re.fullmatch(pattern, first)
    assert generate(RegexConstraint(BYTES, pattern), wanting(first, second))[0] == second


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a)", "unopened group, at position 1"),
        (r"\1(a)", "back-reference"),
        (r"\p{No such}", "unknown Unicode"),
        ("*a", "nothing to repeat"),
        (r"\q", "unknown escape"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, cause):
    with pytest.raises(RuntimeError, match=cause):
        RegexConstraint(BYTES, pattern)


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(
            ["a", "é", " ", ".", "[^a]", "[a ]", r"\b", r"\B", "^", "$", "(?<=a)", "(?<!é)"]
        )
    forms = [
        "{}{}",
        "{}{}",
        "{}{}",
        "(?:{}|{})",
        "(?:{})*{}",
        "(?:{})?{}",
        "(?={}){}",
        "(?!{}){}",
        "{}(?:{}){{1,2}}",
    ]
    return rng.choice(forms).format(*(random_pattern(rng, rng.randrange(depth)) for _ in "ab"))


# Not the empty text, in which Python's `\B` depends on its version.
TEXTS = ["".join(chars) for size in (1, 2, 3) for chars in product("aé ", repeat=size)]


def test_random_patterns():
    rng, finished = random.Random(0), 0
    for _ in range(100):
        pattern = random_pattern(rng, 4)
        matching = [text for text in TEXTS if re.fullmatch(pattern, text)]
        try:
            RegexConstraint(BYTES, pattern)
        except RuntimeError as error:
            assert "matches no text" in str(error) and not matching, pattern
            continue
        assert [t for t in TEXTS if passes(RegexConstraint(BYTES, pattern), t)] == matching, pattern
        try:
            text, _ = generate(RegexConstraint(BYTES, pattern), at_random(rng, "aé ", 3), 30)
        except RuntimeError as error:
            assert f"the regex {pattern!r}" in str(error)  # a check gave up; no mask was a dead end
            continue
        finished += bool(text)
        assert not text or re.fullmatch(pattern, text), (pattern, text)
    assert finished > 30


# Lark and GBNF.


@pytest.mark.parametrize(
    "lark",
    [
        'start: "<r>" /.+/ "</r>"',
        'start: "<r>" TEXT "</r>" // a "comment"\nTEXT: CHAR+\nCHAR: /./',
        'start: reply+\nreply: "<r>" text "</r>"\ntext: /(.|\\n)*/',
    ],
)
def test_a_terminal_does_not_swallow_its_closing_text(lark):
    assert matches(LarkConstraint(BYTES, lark), "<r>a < b</r>")


def test_named_captures():
    lark = """start: name "=" "<" note ">" size
        name[capture]: /[a-z]+/
        note[capture="why"]: /.*/
        size[capture]: /[0-9]+/"""
    constraint = LarkConstraint(BYTES, lark)
    assert feed(constraint, "ab=<so>12")
    assert constraint.captures() == [("name", b"ab"), ("why", b"so"), ("size", b"12")]
    assert matches(constraint, "3")


SUMS = """\ufeff# Sums.\r
root  ::= start ("+" start)*\r
start ::= [0-9]{1,2} | "(" root ")" | Start # with a "quote"\r
\r
Start ::= "\\u00e9\\x41\\"#" [^\\]a-z\\n] .\r
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, ["1+(22+3)", 'éA"#日\n'], ["123", "(1", 'éA"#]a']),
        ('root ::= word "s"\nword ::= [a-z]+', ["classs"], ["cat"]),
    ],
    ids=["recursive", "regular"],
)
def test_gbnf(grammar, good, bad):
    for text in good + bad:
        assert matches(GbnfConstraint(BYTES, grammar), text) == (text in good), text


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('a ::= "x"', "no rule 'root'"),
        ("root ::= Item", "no rule 'Item'"),
        ('root ::= ("x"', "line 1"),
        ("root ::= [z-a]", "backwards"),
    ],
)
def test_bad_gbnf_is_refused(grammar, cause):
    with pytest.raises(RuntimeError, match=f"bad GBNF grammar: .*{cause}"):
        GbnfConstraint(BYTES, grammar)


def derives(rules, symbols, text):
    """Whether `symbols` derive `text`, by brute force. Each alternative has a terminal."""
    if not symbols or sum(symbol not in rules for symbol in symbols) > len(text):
        return not symbols and not text
    head, *rest = symbols
    if head in rules:
        return any(derives(rules, [*option, *rest], text) for option in rules[head])
    return text.startswith(head) and derives(rules, rest, text[1:])


def test_random_grammars():
    rng, finished = random.Random(0), 0
    for _ in range(50):
        rules = {
            name: [
                [rng.choice("ab"), *rng.choices(["a", "b", "root", "x", "y"], k=rng.randint(0, 2))]
                for _ in range(2)
            ]
            for name in ("root", "x", "y")
        }
        grammar = "\n".join(
            f"{name} ::= "
            + " | ".join(" ".join(s if s in rules else f'"{s}"' for s in o) for o in options)
            for name, options in rules.items()
        )
        texts = ["".join(chars) for size in range(1, 6) for chars in product("ab", repeat=size)]
        sentences = [text for text in texts if derives(rules, ["root"], text)]
        try:
            GbnfConstraint(BYTES, grammar)
        except RuntimeError as error:
            endless = re.search(r"the rule '(?:the_)?(\w+)' never ends", str(error))[1]
            assert not any(derives(rules, [endless], text) for text in texts), grammar
            continue
        assert [t for t in texts if passes(GbnfConstraint(BYTES, grammar), t)] == sentences, grammar
        text, _ = generate(GbnfConstraint(BYTES, grammar), at_random(rng, "ab", 2), 12)
        finished += text is not None
        assert text is None or derives(rules, ["root"], text), (grammar, text)
    assert finished > 10
