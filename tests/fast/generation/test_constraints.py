import json
import random
from unittest import mock

import pytest
from llguidance import LLParserLimits
from msgspec.structs import replace

from tests.constraint_tools import BYTES, allowed_texts, feed, mask, matches
from vllm_aici.generation import compiled
from vllm_aici.generation.constraints import (
    CfgConstraint,
    ChooseConstraint,
    Constraint,
    DynamicLexer,
    JsonConstraint,
    LarkConstraint,
    OneOfConstraint,
    RegexConstraint,
    SubStrConstraint,
)
from vllm_aici.vocabulary import Vocabulary

# Bytes, a few longer tokens, a second EOS, and logits that are wider than the tokenizer.
WORDS = Vocabulary(
    replace(
        BYTES.spec,
        tokens=(*BYTES.spec.tokens, b"ab", b"abc", b" a", b" 1", b""),
        special_tokens=(*BYTES.spec.special_tokens, ("</s>", 262)),
        eos_ids=(256, 262),
        vocab_size=300,
    )
)
EOS = b""
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\d+", ["12"], ["٣", ""]),
        (r"\w\s", ["a ", "é ", "a\xa0"], ["- "]),
        (r"(?u)\w", ["é"], ["-"]),
        (r"..", ["éa"], ["é", b"\x80\x81", "a\n"]),
        (r"(?-u)[\x80-\xfe]{2}", ["é", b"\x80\x81"], ["éé"]),
        (r"(?-u)..", ["é"], ["éa"]),
        (r"[^a]+", ["é"], ["a"]),
        (r"^a|b$", ["a", "b"], ["ab"]),
        (r"(|kg)", ["", "kg"], ["k"]),
        ("", [""], ["a"]),
        ("a/b\n\\\\", ["a/b\n\\"], ["a/b"]),
        (r"[01]*1[01]{30}", ["01" + "0" * 30], ["1" + "0" * 31]),
    ],
)
def test_regex(pattern, good, bad):
    for text in good + bad:
        assert matches(RegexConstraint(WORDS, pattern), text) == (text in good), text


@pytest.mark.parametrize(
    "make", [lambda: Constraint(WORDS), lambda: RegexConstraint(WORDS, "(?s).*")]
)
def test_the_only_special_tokens_allowed_are_eos(make):
    assert [token for token in mask(make()).ids() if not WORDS.tokens[token]] == [256, 262]
    assert not any(map(make().token_allowed, [257, 299, 300, -1]))


def test_a_grammar_is_compiled_once_and_each_use_starts_afresh():
    compiled.grammars.forget()
    first = RegexConstraint(BYTES, "once|again")
    assert feed(first, "on")
    with mock.patch.object(compiled, "LLMatcher", side_effect=AssertionError):
        second = RegexConstraint(BYTES, "once|again")
    assert allowed_texts(second) == {b"o", b"a"}
    assert matches(second, "again") and matches(first, "ce")


def test_remembered_masks_are_those_of_a_fresh_grammar():
    pattern, rng = "abab?c[ab]ab(c|abc)+", random.Random(0)

    def walk(seed, forget):
        if forget:
            compiled.grammars.forget()
        constraint, choices, masks = RegexConstraint(WORDS, pattern), random.Random(seed), []
        for _ in range(8):
            forced = constraint.forced_tokens() if choices.random() < 0.7 else []
            masks.append(sorted(set(mask(constraint).ids()) - set(WORDS.eos_ids)))
            for token in forced or [choices.choice(masks[-1])]:
                constraint.append_token(token)
        return masks

    seeds = [rng.random() for _ in range(40)]
    assert [walk(seed, False) for seed in seeds] == [walk(seed, True) for seed in seeds]


def test_uses_of_one_grammar_do_not_add_up_to_its_lexers_limit(monkeypatch):
    monkeypatch.setattr(compiled, "LIMITS", LLParserLimits(max_lexer_states=6000))
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices("ab", k=100))
        assert feed(RegexConstraint(BYTES, "[ab]*a[ab]{24}"), text)
    compiled.grammars.forget()


def test_no_eos_before_the_match_is_complete():
    constraint = RegexConstraint(WORDS, r"[^\]]{2}")
    for _ in range(2):
        assert EOS not in allowed_texts(constraint)
        assert not constraint.token_allowed(262)
        constraint.append_token(97)
    assert constraint.eos_forced()
    assert list(mask(constraint).ids()) == [256, 262]
    constraint.append_token(262)
    with pytest.raises(RuntimeError, match='does not allow token 97, "a"'):
        constraint.append_token(97)


def test_options_go_by_tokens_and_one_of_by_bytes():
    assert allowed_texts(ChooseConstraint(WORDS, ["abc", ""])) == {b"abc", EOS}
    assert allowed_texts(OneOfConstraint(WORDS, ["abc", ""])) == {b"a", b"ab", b"abc", EOS}
    assert matches(OneOfConstraint(WORDS, ["a.|é", "<|im_end|>"]), "<|im_end|>")


def test_an_option_that_is_a_prefix_of_another():
    constraint = ChooseConstraint(WORDS, ["no", "not"])
    assert constraint.forced_tokens() == list(b"no")
    assert matches(constraint, "no") and not constraint.eos_forced()
    assert matches(constraint, "t") and constraint.eos_forced()


@pytest.mark.parametrize(
    ("pattern", "forced"),
    [("xab", [b"x", b"ab"]), ("xab[cd]", [b"x"]), ("xab[de]", [b"x", b"ab"]), ("x?", [])],
)
def test_forced_tokens_leave_a_tail_that_a_longer_token_could_cover(pattern, forced):
    constraint = RegexConstraint(WORDS, pattern)
    assert [WORDS.tokens[token] for token in constraint.forced_tokens()] == forced
    assert b"x" in allowed_texts(constraint)


@pytest.mark.parametrize(
    "make",
    [
        lambda **k: RegexConstraint(WORDS, "1", **k),
        lambda **k: OneOfConstraint(WORDS, ["1"], **k),
        lambda **k: ChooseConstraint(WORDS, ["1"], **k),
        lambda **k: SubStrConstraint(WORDS, "1", **k),
        lambda **k: CfgConstraint(WORDS, '%%\ns: "1";', **k),
        lambda **k: LarkConstraint(WORDS, 'start: "1"', **k),
        lambda **k: JsonConstraint(WORDS, {"const": 1}, **k),
        lambda **k: Constraint(WORDS, **k),
    ],
)
def test_healing(make):
    assert b" 1" in allowed_texts(make(prefix=b" "))
    assert not make(prefix=b" ").eos_allowed()
    assert not matches(make(prefix=b" "), "1")
    assert matches(make(prefix=b" "), " 1")
    assert matches(make(prefix=b"\xa9"), b"\xa91")


@pytest.mark.parametrize(
    ("split", "end", "good", "bad"),
    [
        ("word", '"', ['cat"', '"é" cat."', 'A"'], ['"', 'ca"', 'A "', ' cat"', "cat", 'A sat"']),
        ("word", "", ["A cat", "sat.", "sat.\nIt"], ["", "sat", "sat.\n", "A "]),
        ("char", "", ["t s", "é"], ["", "é".encode()[:1], "tac"]),
        ("sentence", "", ["A cat sat.", 'It saw "é" cat. End'], ["A cat", "A cat sat.\n"]),
    ],
)
def test_substring(split, end, good, bad):
    for text in good + bad:
        constraint = SubStrConstraint(WORDS, 'A cat sat.\nIt saw "é" cat. End', end, split)
        assert matches(constraint, text) == (text in good), text


def test_lark_may_name_a_special_token():
    constraint = LarkConstraint(WORDS, 'start: "x" <|im_start|> "y"')
    for token, forced in [(120, [120]), (257, []), (121, [121])]:
        assert constraint.forced_tokens() == forced
        assert list(mask(constraint).ids()) == [token]
        constraint.append_token(token)
    assert constraint.eos_forced()


def test_dynamic_lexer():
    lexer = DynamicLexer(WORDS, "-")
    assert feed(lexer.constraint(), "1 + ") and not lexer.token_allowed(97)
    lexer.add("a-1")
    assert feed(lexer.constraint(), "a") and allowed_texts(lexer) == {b"-"}
    lexer.add("ax")
    assert matches(lexer.constraint(), "x") and not lexer.token_allowed(ord("2"))
    assert feed(lexer.constraint(), "(") and EOS not in allowed_texts(lexer)
    assert matches(lexer.constraint(), "a-1")
    with pytest.raises(RuntimeError, match="'1a' is not an identifier"):
        lexer.add("1a")


@pytest.mark.parametrize(
    ("text", "good"),
    [
        ('{"ok":true}', True),
        ('{"ok": true, "x\\n": "\\""}', False),
        ('{"ok":  true}', True),
        ('{\n"ok":true}', True),
        ('{"ok":true,"ok":1}', False),
        ('{"ok":true,"\\u006fk":1}', False),
    ],
)
def test_json(text, good):
    assert matches(JsonConstraint(WORDS, OK), text) == good


@pytest.mark.parametrize("value", ["<|im_end|>", "\x01\n\x7f/é"])
def test_a_json_value_is_plain_text(value):
    constraint = JsonConstraint(WORDS, {"const": value})
    assert matches(constraint, json.dumps(value, ensure_ascii=False))


def test_json_bounds_beyond_doubles_are_exact():
    schema = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
    assert matches(JsonConstraint(WORDS, schema), str(2**63 - 1))
    assert not matches(JsonConstraint(WORDS, schema), str(2**63))


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        (RegexConstraint, "[z-a", "invalid character class range"),
        (RegexConstraint, "a\\", "lone backslash"),
        (RegexConstraint, "(" * 2000 + ")" * 2000, "nested"),
        (OneOfConstraint, [], "empty"),
        (SubStrConstraint, "  ", "nothing to quote"),
        (SubStrConstraint, "a " * 500_000, "limit of 300000"),
        (LarkConstraint, "start: missing", 'unknown name: "missing"'),
        (LarkConstraint, "start: " + "(" * 2000 + '"a"' + ")" * 2000, "too deep"),
        (JsonConstraint, "{", "not JSON"),
        (JsonConstraint, nested(100), "limit of 100"),
        (JsonConstraint, nested(2000), "limit of 100"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_sources_are_refused_with_the_cause(kind, source, cause):
    with pytest.raises(RuntimeError, match=cause):
        kind(WORDS, source)


def test_the_deepest_schema_and_many_options_work():
    assert matches(JsonConstraint(WORDS, nested(99)), "[[[]]]")
    assert matches(OneOfConstraint(WORDS, [f"item{n}" for n in range(50_000)]), "item49999")
