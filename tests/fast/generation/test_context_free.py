"""GBNF, and a request's Lark, give just their context-free language, wherever a word may end."""

import random
from itertools import product

import pytest

from tests.constraint_tools import BYTES, matches
from vllm_aici.generation.constraints import GbnfConstraint, LarkConstraint
from vllm_aici.generation.grammars import gbnf

LISTS = 'root ::= list "end"\nlist ::= word | "(" list ")"\nword ::= [a-z]+'
JSON = r"""
root   ::= object
value  ::= object | "[" ws (value ("," ws value)*)? "]" ws | string | number | "null" ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
string ::= "\"" ([^"\\] | "\\" ["\\nt])* "\"" ws
number ::= "-"? [0-9]+ ("." [0-9]+)? ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (LISTS, ["abend", "endend", "(ab)end"], ["end", "ab"]),
        ('root ::= "a"\n  | "b" # so\n  | "(" root ")"', ["a", "(b)"], [""]),
        ('root ::=\n  | "a"\n  | "b"\n', ["", "a", "b"], ["ab"]),
        ('root ::= ("a" | "abc") rest\nrest ::= "bd" | "(" rest', ["abd", "abc(bd"], ["abcd"]),
        ('root ::= "è"+ rest\nrest ::= "é" | "(" rest', ["èèé"], ["èè"]),
        ('root ::= a.b "y"\na.b ::= "\\x7f\\/😀" (="y")', ["\x7f/😀y"], ["\x7f/😀yy"]),
        (JSON, ['{"a": [1.5, {"é\\n":null}]\n}'], ['{"a":  1}', '{"a":1.}']),
    ],
    ids=range(7),
)
def test_gbnf(grammar, good, bad):
    assert [text for text in good + bad if matches(GbnfConstraint(BYTES, grammar), text)] == good


def test_terminals_that_are_safe_stay_whole():
    """A string that the parser read by characters would make each of its masks slow."""
    lines = dict(line.split(": ", 1) for line in gbnf.to_lark(JSON).split("\n"))
    (content,) = (name for name, body in lines.items() if body.startswith(r"/[\x00-\x21"))
    assert not any(content in body.split() for name, body in lines.items() if name[0] == "r")
    assert sum(name[0] == "r" for name in lines) < 25


def test_a_requests_lark():
    lark = """?start: list "END"i [tail] -> whole // so
    list: WORD
        | "(" list ")"
    tail: ("0".."3") ~ 1..2
    WORD: /[a-z]+/"""
    good, bad = ["abend", "(a)End03"], ["end", "aend4", "aend000"]
    grammar = gbnf.any_to_lark(lark)
    assert [text for text in good + bad if matches(LarkConstraint(BYTES, grammar), text)] == good
    spaced = gbnf.any_to_lark('start: "a" "b"\n%ignore " "')
    assert matches(LarkConstraint(BYTES, spaced), "a b")


def test_lark_whose_lexer_could_never_end():
    lark = 'start: list "end"\nlist: WORD | "(" list ")"\nWORD: /[a-z]+/'
    assert matches(LarkConstraint(BYTES, lark), "abend")
    assert not matches(LarkConstraint(BYTES, lark), "end")


LENGTH = 5
TEXTS = ["".join(chars) for size in range(LENGTH + 1) for chars in product("ab", repeat=size)]
LEAVES = {
    '"a"': {"a"},
    '"b"': {"b"},
    '"ab"': {"ab"},
    '"aab"': {"aab"},
    '"a"*': {"a" * n for n in range(LENGTH + 1)},
    '"b"?': {"", "b"},
    "[ab]{1,2}": {text for text in TEXTS if 1 <= len(text) <= 2},
    '("ab" | "b" "a"+)': {"ab", *("b" + "a" * n for n in range(1, LENGTH))},
}


def sentences(rules):
    """The short ones, found by applying every rule until nothing is new."""
    found, before = {**LEAVES, **dict.fromkeys(rules, frozenset())}, None
    while found != before:
        before = dict(found)
        for name, options in rules.items():
            for option in options:
                texts = {""}
                for symbol in option:
                    texts = {a + b for a in texts for b in found[symbol] if len(a + b) <= LENGTH}
                found[name] = found[name] | texts
    return found["root"]


def test_random_grammars():
    rng, names = random.Random(0), ["root", "x", "y"]
    for _ in range(60):
        rules = {
            name: [
                rng.choices([*LEAVES], k=rng.randint(1, 2)),
                rng.choices([*LEAVES, *names * 2], k=3),
            ]
            for name in names
        }
        grammar = "\n".join(f"{n} ::= {' | '.join(map(' '.join, o))}" for n, o in rules.items())
        accepted = {text for text in TEXTS if matches(GbnfConstraint(BYTES, grammar), text)}
        assert accepted == sentences(rules), grammar
