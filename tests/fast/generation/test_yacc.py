import itertools
import random

import pytest
import regex

from tests.constraint_tools import BYTES, matches
from vllm_aici.generation.constraints import CfgConstraint

GRAMMAR = r"""
%start program  // a comment
%left "+"
%%
SKIP : "/[ \t\n]*/" | "///.*\n/" ;
Name : "/[a-z]+/" ;
name : '/"[^"]*"/' ; /* differs in case alone */
program : %empty | program statement ;
statement : "int" Name ";" | "int" "*" Name ";" | Name "=" value ";" ;
value : Name | name | "\n" | value "+" value %prec "+" | value "/" value | "++" value ;
%%
ignored {
"""


@pytest.mark.parametrize(
    ("text", "good"),
    [
        ("", True),
        (" int x ;\n", True),
        ("int*x;", True),
        ("int// why\nx;", True),
        ("intx;", False),
        ("intx=y;", True),
        ("int int;", False),
        ('x = "a b" / y;', True),
        ("x=\\n;", True),
        ("x=a+ ++b;", True),
        ("x=a+++b;", False),
        ("int x", False),
    ],
)
def test_the_dialect(text, good):
    assert matches(CfgConstraint(BYTES, GRAMMAR), text) == good


def test_a_bom_and_crlf_change_nothing():
    assert matches(CfgConstraint(BYTES, "\ufeff" + GRAMMAR.replace("\n", "\r\n")), "int x;")


def test_the_longer_regex_wins_a_tie():
    grammar = '%%\ns : "/[a-c]+/" "1" | "/a|b|c|d/" "2" ;'
    accepted = [t for t in ("a1", "a2", "ab1") if matches(CfgConstraint(BYTES, grammar), t)]
    assert accepted == ["a2", "ab1"]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("%%\ns : missing ;", "the rule 'missing' is not defined"),
        ('%start t\n%%\ns : "a" ;', "the rule 't' is not defined"),
        ('%%\ns : "a"\n', "line 3: expected a symbol"),
        ('%%\ns : "a" { act(); } ;', "found {"),
        ('s : "a" ;', "expected a declaration or %%"),
        ('%nonassoc "a"\n%%\ns : "a" ;', "%nonassoc is not supported"),
        ('%%\ns : "/[z-a]/" | "b" ;', "invalid character class range"),
        ('%%\ns : "a" s ;', "no text matches it"),
        ("%%", "no rules"),
    ],
)
def test_errors(grammar, cause):
    with pytest.raises(RuntimeError, match=cause):
        CfgConstraint(BYTES, grammar)


def test_damaged_grammars_compile_or_are_refused():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(200):
        text = list(GRAMMAR)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text[start : start + rng.randint(0, 4)] = rng.choice(["", *"\"'/\\|;:%*(\n\0é"])
        try:
            matches(CfgConstraint(BYTES, "".join(text)), "int x;")
            outcomes.add("compiled")
        except RuntimeError as error:
            assert str(error).startswith("bad "), "".join(text)
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}


def lex(text, terminals):
    """AICI's lexer: read while any terminal can go on, then take the first that matches."""
    patterns = {t: t[1:-1] if t[0] == "/" else regex.escape(t) for t in terminals}
    lexemes = []
    while text:
        length = 0
        while length < len(text) and any(
            regex.fullmatch(p, text[: length + 1], partial=True) for p in patterns.values()
        ):
            length += 1
        found = [t for t, p in patterns.items() if regex.fullmatch(p, text[:length])]
        if not found:
            return None
        lexemes.append(found[0])
        text = text[length:]
    return tuple(lexeme for lexeme in lexemes if lexeme != "/ /")


def sentences(rules, longest):
    found = {name: set() for name in rules}
    while True:
        before = sum(map(len, found.values()))
        for name, alternatives in rules.items():
            for symbols in alternatives:
                parts = itertools.product(*(found.get(s, {(s,)}) for s in symbols))
                found[name] |= {s for s in (sum(p, ()) for p in parts) if len(s) <= longest}
        if sum(map(len, found.values())) == before:
            return found["S"]


@pytest.mark.parametrize("seed", range(12))
def test_random_grammars_agree_with_a_reference(seed):
    rng = random.Random(seed)
    terminals = ["a", "ab", "+", "++", "/[ab]+/"]
    symbols = [*terminals, "S", "T"]
    rules = {
        name: [[rng.choice(terminals)], *(rng.choices(symbols, k=rng.randint(0, 3)) for _ in "12")]
        for name in "ST"
    }
    rules["Unused"] = [[terminal] for terminal in terminals]
    source = '%%\nS : ;\nSKIP : "/ /" ;\n' + "\n".join(
        f"{name} : {' '.join(s if s in rules else repr(s) for s in alternative)} ;"
        for name, alternatives in rules.items()
        for alternative in alternatives
    )
    rules["S"].append([])
    language = sentences(rules, 4)

    # One compiled grammar serves all texts, by looking ahead from its start.
    matcher = CfgConstraint(BYTES, source)._matcher._matcher
    for length in range(5):
        for text in map("".join, itertools.product("ab+ ", repeat=length)):
            tokens = [*text.encode(), 256]
            accepted = matcher.validate_tokens(tokens) == len(tokens)
            assert accepted == (lex(text, [*terminals, "/ /"]) in language), (source, text)
