import json

import msgspec
import pytest

from pyaici import ast_ as ast
from pyaici import testing
from tests.languages import program
from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.declctrl import expressions, syntax
from vllm_aici.vocabulary import Vocabulary, byte_spec

EOS = byte_spec().eos_ids[0]


def run(steps, script="", **options):
    source = json.dumps({"steps": steps})
    return testing.run(program("declctrl", source), script=script, **{"prompt": ">"} | options)


def text(steps, script):
    (fork,) = run(steps, script).forks
    assert fork.error == ""
    return fork.text


YACC = '%start s\n%%\ns : "(" s ")" | "x" ;'
INNER = {"[": ast.e_list(ast.e_str("ab"), ast.e_str("cd"))}


@pytest.mark.parametrize(
    ("steps", "script", "expected"),
    [
        ([ast.gen(rx=r"\d+"), ast.fixed(" years")], "123 days", "123 years"),
        ([ast.gen(rx=r"\d*"), ast.gen(rx="a*"), ast.fixed("!")], "!", "!"),
        ([ast.gen(), ast.fixed(".")], "..a", ".."),
        ([ast.gen(stop_at="END"), ast.fixed("E!")], "E END x", "E ENDE!"),
        ([ast.gen(), ast.fixed("."), ast.gen(max_tokens=2)], "abc.defg", "abc.de"),
        ([ast.gen(max_tokens=3)], "abcdef", "abc"),
        ([ast.gen(max_bytes=2)], "abcdef", "ab"),
        ([ast.gen(max_words=2)], "a  b c d", "a  b "),
        ([ast.gen(max_tokens=0), ast.fixed("x")], "abc", "x"),
        ([ast.gen(yacc=YACC), ast.fixed(";")], "((x))", "((x));"),
        ([ast.choose(["a", "abc"]), ast.fixed("!")], "a!", "a!"),
        ([ast.choose(["a", "abc"]), ast.fixed("!")], "ab!", "abc!"),
        ([ast.choose(["", "kg"]), ast.fixed("]")], "]", "]"),
        ([ast.gen(inner=INNER, max_tokens=9)], "x[cz][ab]", "x[cd][ab]"),
        ([ast.fixed("a"), ast.stop(), ast.fixed("b")], "", "a"),
        ([ast.label("l", ast.gen()), ast.fixed("z", following="l")], "abc", "z"),
        ([], "abc", ""),
        ([ast.gen(rx=r"([ab])-\1")], "a-b", "a-a"),
        ([ast.gen(rx=r"([ab])-\1+"), ast.fixed("!")], "a-ab!", "a-a!"),
        ([ast.gen(rx=r"(?!a$)a+"), ast.fixed("!")], "a!!", "aa!"),
        ([ast.gen(max_tokens=4)], "日本", "日"),
    ],
)
def test_steps(steps, script, expected):
    assert text(steps, script) == expected


def test_eos_is_offered_only_where_the_chain_reaches_the_end():
    assert run([ast.gen(rx="a+")], "aa").forks[0].token_ids[-1] == EOS
    assert EOS not in run([ast.gen(rx="a+"), ast.fixed("!")], "aa").forks[0].token_ids


def test_a_token_goes_to_the_last_step_that_takes_it():
    steps = [ast.gen(rx="[ab]+", set_var="x"), ast.gen(rx="b+", set_var="y")]
    assert run(steps, "aabb").variables == {"x": "aa", "y": "bb"}


def test_a_fork_fires_once_the_step_before_may_end():
    steps = [ast.gen(rx=r"\d+"), ast.fork([ast.fixed("a")], [ast.fixed("b")]), ast.fixed(".")]
    assert [fork.text for fork in run(steps, "123").forks] == ["1a.", "1b."]


def test_the_prompt_is_a_label():
    (fork,) = run([ast.fixed("new", following="prompt")], prompt="old").forks
    assert fork.token_ids == Vocabulary(byte_spec()).tokenize("new")


def test_text_after_a_followed_label_is_held_from_openai_clients():
    steps = [
        ast.gen(rx="a"),
        ast.label("l", ast.gen(rx="[a-z]{3}")),
        ast.fixed("!", following="l"),
    ]
    result = run(steps, "abcd", openai=True)
    assert (result.forks[0].error, result.reply) == ("", "a!")


def test_a_token_that_runs_past_after_is_cut():
    spec = byte_spec()
    tokens = [b"[z" if text == b"\1" else text for text in spec.tokens]

    def model(so_far):
        return [float(text == b"[z") for text in tokens]

    tokenizer = msgspec.structs.replace(spec, tokens=tuple(tokens))
    steps = [ast.gen(inner={"[": ast.e_str("ab")}, max_tokens=3)]
    assert run(steps, model, tokenizer=tokenizer).forks[0].text == "[ab"


def test_json_to_steps():
    example = {"name": "", "ok": True, "n": [1], "x": 1.5, "k": "a|b", "id": "[A-Z]{2}", "z": None}
    wanted = (
        '{\n"name":"a\\"b",\n"ok":false,\n"n":[12],\n"x":0.5,\n"k":"b",\n"id":"XY",\n"z":null\n}'
    )
    assert text(ast.json_to_steps(example), wanted) == wanted


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (ast.compile_pattern("<{{v}}|{{unset}}> {{"), "<a=1 é=22|> {{"),
        (ast.e_ifeq(ast.e_current(), ast.e_str("now"), ast.e_str("y"), ast.e_str("n")), "y"),
        (ast.e_extract_one(r"(\d+)", ast.e_var("v")), "1"),
        (ast.e_extract_one("(z)", ast.e_var("v")), ""),
        (ast.e_extract_all(r"(?<k>\w)=(\d+)", ast.e_var("v"), "$2${k}$$$9"), "1a$，22é$"),
    ],
)
def test_expressions(expr, expected):
    (step,) = syntax.parse(json.dumps({"steps": [ast.fixed(expr)]}).encode())
    variables = {"v": "a=1 é=22".encode(), "unset": b""}
    value = expressions.evaluate(step.fixed.text, variables.get, b"now")
    assert expressions.joined(value).decode() == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('{"steps": [\r\n  {"Stop": {}},\r\n]}', "line 3, column 1"),
        ("", "truncated"),
        ("[]", "Expected `object`"),
        ("{}", "`steps`"),
        (
            '{"steps": [{}]}',
            "exactly one of Fixed, Choose, Gen, Fork, Wait, Stop - at `$.steps[0]`",
        ),
        ('{"steps": [{"Gen": {"regex": "a"}}]}', "`regex` - at `$.steps[0].Gen`"),
        ('{"steps": [{"Gen": {"max_tokens": -1}}]}', "$.steps[0].Gen.max_tokens"),
        ('{"steps": [{"Gen": {"rx": "a", "yacc": "b"}}]}', "at most one of rx"),
        ('{"steps": [{"Fixed": {"text": "a"}}]}', "$.steps[0].Fixed.text"),
        ([ast.fork([ast.stop()])], "$.steps[0].Fork.branches"),
        ([ast.fork([ast.stop()], [ast.fixed("", following="x")])], "branches[1][0].Fixed"),
        ([ast.fixed(ast.e_extract_one("(", ast.e_str("")))], "Invalid regex"),
        ('{"steps": [' + '{"Fork": {"branches": [[' * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_program_names_its_fault(source, message):
    source = source if isinstance(source, str) else json.dumps({"steps": source})
    with pytest.raises(ControllerError) as raised:
        syntax.parse(source.encode())
    assert message in str(raised.value)


def test_a_bom_and_missing_nulls_change_nothing():
    document = {"steps": [ast.fixed("a"), ast.gen(rx="b")]}
    expected = syntax.parse(json.dumps(document).encode())
    ast.clear_none(document)
    assert "null" not in json.dumps(document)
    assert syntax.parse(json.dumps(document).encode("utf-8-sig")) == expected


@pytest.mark.parametrize(
    ("step", "message"),
    [(ast.gen(rx="[z-a"), "regex"), (ast.fixed(ast.e_current()), "only inside `stmts`")],
)
def test_a_fault_at_run_time_fails_the_fork(step, message):
    (fork,) = run([step]).forks
    assert fork.finish_reason == "fail"
    assert message in fork.error


@pytest.mark.parametrize(
    ("step", "path"),
    [
        (ast.gen(set_var="v" * 4097), "Gen.stmts[0].Set.var"),
        (ast.fixed(ast.e_var("v" * 4097)), "Fixed.text.Var.var"),
        (ast.wait_vars("v" * 4097), "Wait.vars[0]"),
        (ast.wait_vars(*map(str, range(1025))), "Wait.vars"),
    ],
)
def test_variables_past_the_limits_fail_before_the_start(step, path):
    (fork,) = run([ast.fixed("a"), step]).forks
    assert fork.text == ""
    assert f"`$.steps[1].{path}`" in fork.error


def test_fixed_text_after_a_step_of_known_length_is_foreseen(samples):
    steps = [ast.choose(["a", "b"]), ast.fixed("!?"), ast.gen(rx="[a-z]+", max_tokens=2)]
    assert text([*steps, ast.fixed(";"), ast.choose(["a", "bc"]), ast.fixed(".")], "")
    assert [bytes(sample.then) for sample in samples] == [b"", b"", b";", b""]


def test_free_text_and_long_loops_are_leased(samples):
    script = "a" * 50 + "." + "b" * 60 + "!"
    assert text([ast.gen(stop_at="."), ast.gen(rx="[a-z]+"), ast.fixed("!")], script) == script
    assert len(samples) < 15
