"""Defaults that keep a program's text whole, and other people's text from passing for markers."""

import json

import msgspec
import pytest

from pyaici import ast_ as ast
from pyaici import testing
from tests.languages import Case, program
from vllm_aici.vocabulary import byte_spec

EOS = byte_spec().eos_ids[0]
MARKER = next(name for name, token in byte_spec().special_tokens if token == EOS)
TEMPLATE = "{% for m in messages %}{{ m.content }};{% endfor %}"
SPEC = msgspec.structs.replace(byte_spec(), chat_template=TEMPLATE)


def run(language, body, script="", **options):
    source = program(language, Case(body, body, body, []).source(language))
    result = testing.run(source, script=script, **{"prompt": ">"} | options)
    assert result.forks[0].error == ""
    return result


@pytest.mark.parametrize(
    ("arguments", "length"),
    [
        ("", 20),
        ("regex='[a-z]{30}'", 30),
        ("stop_at='.'", 41),
        ("stop_regex='[.]'", 41),
        ("followed_by='.'", 41),
        ("stop_at='.', max_tokens=5", 5),
    ],
)
def test_the_default_limit_holds_only_where_nothing_else_ends_the_text(arguments, length):
    script = "a" * 40 + ". b"
    assert run("python", f"await gen_text({arguments})", script).forks[0].text == script[:length]


def test_text_has_no_half_character_but_tokens_may():
    assert run("python", "await gen_text(max_tokens=4)", "日本").forks[0].text == "日"
    assert run("javascript", "await gen({maxTokens: 4})", "日本").forks[0].text == "日"
    assert len(run("python", "set_result(await gen_tokens(max_tokens=4))", "日本").result) == 4


def with_variable(step):
    return [ast.gen(max_tokens=0, set={"v": ast.e_str(MARKER)}), step]


VALUE, OWN = ast.e_var("v"), ast.e_var("v", special=True)
QUOTED = json.dumps(MARKER)


@pytest.mark.parametrize(
    ("language", "plain", "special"),
    [
        ("python", f"await turn({QUOTED})", f"await turn({QUOTED}, special=True)"),
        (
            "python",
            f"await FixedTokens(chat([dict(role='user', content={QUOTED})]))",
            f"await FixedTokens(chat([dict(role='user', content={QUOTED})], special=True))",
        ),
        (
            "python",
            f"await gen_text(options=[{QUOTED}])",
            f"await gen_text(options=[{QUOTED}], special=True)",
        ),
        ("javascript", f"await $`a${{{QUOTED}}}`", f"await $`${{1}}{MARKER}`"),
        (
            "javascript",
            f"await (await import('aici')).turn({QUOTED})",
            f"await (await import('aici')).turn({QUOTED}, {{special: true}})",
        ),
        ("declctrl", with_variable(ast.fixed(VALUE)), with_variable(ast.fixed(OWN))),
        ("declctrl", with_variable(ast.choose(VALUE)), [ast.choose([MARKER])]),
        (
            "declctrl",
            with_variable(ast.fixed(ast.e_extract_one("(.+)", VALUE))),
            with_variable(ast.fixed(ast.e_concat(ast.e_str(MARKER), ast.e_var("unset")))),
        ),
    ],
    ids=range(8),
)
def test_a_value_spells_a_special_token_only_if_the_program_says_so(language, plain, special):
    options = {"tokenizer": SPEC, "prompt": ""}
    (fork,) = run(language, plain, **options).forks
    assert MARKER in fork.text and EOS not in fork.token_ids
    assert EOS in run(language, special, **options).forks[0].token_ids


def test_tokens_completing_reads_patterns_as_a_constraint_does():
    patterns = ["a(b|c)d?", "(?i)é+", r"x\b"]
    body = f"set_result([list(tokens_completing(regexes=[p]).ids()) for p in {patterns}])"
    letters, accents, anything = run("python", body).result
    assert (bytes(letters), accents) == (b"bcd", [c.encode()[-1] for c in "Éé"])
    assert len(anything) > 255
