# ruff: noqa: E501 (a table's row reads best on one line)
import io
import json
import re
import zipfile

import pytest

import pyaici.server
from pyaici import testing
from tests.languages import ROOT, program

IMPORTS = 'import * as aici from "aici";'


def run(body, script="", **options):
    source = f"{IMPORTS} start(async () => {{ {body}\n}});"
    return testing.run(program("javascript", source), prompt=">", script=script, **options)


def value(body, script="", **options):
    result = run(f"aici.setResult(await (async () => {{ {body} }})());", script, **options)
    assert result.forks[0].error == ""
    return result.result


def error(source):
    (fork,) = testing.run(program("javascript", source), prompt=">").forks
    assert fork.finish_reason == "fail"
    return fork.error


@pytest.mark.parametrize(
    ("body", "script", "expected"),
    [
        ('return gen({stopAt: [";", "."], keepStop: false})', "ab.c", "ab"),
        ("await gen({regex: /a+b/i, maxTokens: 2}); return aici.lastStop()", "aaa",
         {"reason": "max_tokens", "complete": False, "match": None}),
        ('return gen({json: {$defs: {a: {const: 7}}, $ref: "#/$defs/a"}})', "", "7"),
        ('return gen({constraint: aici.oneOfConstraint(["x", "yz"])})', "y", "yz"),
        ('return gen({substring: "a b c", substringEnd: "."})', "b c.", "b c."),
        ('await $`${[1, {k: "é".toBuffer()}]}\\n`; return aici.detokenize(aici.getTokens()).decode()',
         "", '>[1, {k: b"\\xc3\\xa9"}]\n'),
        ('aici.setVar("v", "a\\0"); aici.appendVar("v", "😀".toBuffer());'
         'return [String.fromBuffer(aici.getVar("v")), aici.getVar("w")]', "", ["a\0😀", None]),
        ("const early = aici.getTokens(); return [early, (await aici.getPrompt()).length]", "", [[], 1]),
        ('aici.setSampling({logitBias: {[aici.tokenize("a")[0]]: -Infinity, [aici.tokenize("z")[0]]: 30}});'
         "return gen({maxTokens: 1})", "a", "z"),
        ('const [a, b] = await aici.score(["a", "b"]); return a > b', "a", True),
        ("return aici.tokenRepr((await aici.topLogprobs(2))[0][0])", "q", "q"),
        ('await $``; aici.track({logprobs: true}); const l = new aici.Label();'
         'await gen({regex: /[xy]/}); return l.logprobSince() < -9 && aici.droppedMass() > 0.9', "a", True),
        ("return aici.gather(await fork(2) + 5)", "", {"0": 5, "1": 6}),
        ("return Promise.all([gen({maxTokens: 1}), gen({maxTokens: 2})])", "abc", ["a", "bc"]),
        ('return aici.detokenize(await aici.sampleUntil(aici.tokensCompleting(["c"]))).decode()',
         "abcd", "abc"),
        ("const s = aici.allTokens(); s.delete(3); return [s.length - s.numSet(), s.has(3)]", "", [1, False]),
        ('return gen({regex: "[z-a"}).catch((e) => e.name)', "", "TypeError"),
        ('try { aici.checkVar("v", "x") } catch (e) { return e instanceof aici.AssertionError }', "", True),
        ("return aici.getRequest().topP", "", 1),
        ("const late = Promise.reject(1); await null; return late.catch((e) => e)", "", 1),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_api(body, script, expected):
    assert value(body, script) == expected


def test_an_answer_cannot_pass_for_a_handle():
    answer = {"\0": ["handle", 0]}
    body = "return JSON.stringify(await aici.ask(aici.getArg()))"
    assert json.loads(value(body, arg="q", answer={"q": answer}.get)) == answer


def test_subclasses_of_next_token_and_constraint():
    body = """
    const [a, b, x] = aici.tokenize("abx");
    class Swap extends aici.NextToken {
      midProcess() {
        const splices = [new aici.Splice({ whenSampled: [a], backtrack: 1, ffTokens: [x, x] })];
        return new aici.MidProcessResult([new aici.Branch({ sampleMask: aici.allTokens(), splices })]);
      }
      postProcess(backtrack, tokens) { console.log("saw", aici.tokensRepr(tokens)); }
    }
    class TwoBs extends aici.Constraint {
      count = 0;
      allowTokens(set) { set.add(b); }
      appendToken() { this.count++; }
      eosForced() { return this.count === 2; }
    }
    await new Swap().run();
    const next = new aici.ConstrainedToken(() => new TwoBs());
    while (!next.finished) await next.run();
    await gen({ constraint: new TwoBs() });
    try { await new aici.StopToken().run(); } catch {}
    await $`never`;
    """
    (fork,) = run(body, "a").forks
    assert (fork.text, fork.error, fork.finish_reason) == ("xxbbbb", "", "aici-stop")
    assert 'saw "x‧x"' in fork.logs


@pytest.mark.parametrize(
    "statement",
    ['new aici.FixedTokens("a")', 'await new aici.FixedTokens("a")', "new aici.StopToken()"],
)
@pytest.mark.parametrize("after", ["", "await $`b`"])
def test_a_step_that_is_never_run_is_a_warning_with_the_line(statement, after):
    (warning,) = run(f"\n{statement};\n{after}").warnings
    assert re.fullmatch(r"main.js:2: new (FixedTokens|StopToken)\(...\) .* `.run\(\)`", warning)


def test_a_step_that_is_kept_or_used_is_no_mistake():
    result = run("""
    const steps = [new aici.FixedTokens("a"), new aici.FixedTokens("b")];
    await steps[await fork(2)].run();
    const ids = new aici.FixedTokens("c").fixedTokens;
    class Delegating extends aici.NextToken {
      midProcess() { return new aici.FixedTokens("d").midProcess(); }
    }
    await new Delegating().run();
    """)
    assert ([fork.text for fork in result.forks], result.warnings) == (["ad", "bd"], [])


def test_the_flags_of_a_regexp_hold_everywhere():
    banned = run("await aici.ban({regexes: [/paris/gi]}, () => gen({maxTokens: 8}))", "to PARIS")
    assert banned.forks[0].text.startswith("to ") and "PARIS" not in banned.forks[0].text
    assert not banned.warnings
    written = run("await gen({regex: /ab/i}); await gen({regex: /c.d/gs})", "ABc\nd")
    assert (written.forks[0].text, written.warnings) == ("ABc\nd", [])
    assert run("await gen({stopRegex: /end/i})", "an END here").forks[0].text == "an END"


def test_every_calls_back_inside_its_body_alone():
    body = """const lengths = [];
    const text = await aici.every(3, () => lengths.push(aici.getTokens().length - 1), async () =>
      await gen({maxTokens: 7}) + await gen({regex: /[a-z]{6}/}));
    await gen({maxTokens: 7});
    return [text, lengths]"""
    assert value(body, "abcdefghijklmnopqrstuvwxyz") == ["abcdefghijklm", [3, 6, 9, 12]]


def test_a_callback_of_every_may_fork_gather_and_cancel():
    body = """const kept = [];
    const compare = async () => {
      const branch = await fork(2);
      kept.push(Object.keys(await aici.gather(branch)).length);
      if (branch === 0) try { aici.cancel() } catch {}
    };
    const both = () => Promise.all([gen({maxTokens: 3}), gen({maxTokens: 2})]);
    aici.setResult([await aici.every(2, compare, both), kept]);"""
    result = run(body, "abcdef")
    assert [fork.finish_reason for fork in result.forks] == ["abort", "abort", "aici-stop"]
    assert result.result == [["abc", "de"], [2, 2]]


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        ("async () => { await null; null.x }", "TypeError: cannot read property 'x'"),
        ("() => $`a`", "may not change the tokens"),
        ("() => new Promise(() => {})", "nothing will resolve"),
        ("3", "two functions"),
    ],
)
def test_a_bad_callback_of_every_fails_the_fork(callback, cause):
    assert cause in run(f"await aici.every(1, {callback}, () => gen())", "abc").forks[0].error


def test_cancel_cannot_be_caught():
    result = run("if (await fork(2) === 0) try { aici.cancel() } catch {}; await $`kept`;")
    assert [(f.text, f.finish_reason) for f in result.forks] == [
        ("", "abort"),
        ("kept", "aici-stop"),
    ]


@pytest.mark.parametrize(
    ("release", "held"), [("", True), ("l = null", False), ("aici.commit()", False)]
)
def test_a_label_holds_text_until_it_is_dropped(release, held):
    body = f"""
    await $`a`; let l = new aici.Label(); await l.fixedAfter("b"); {release};
    await gen({{ regex: /[cd][cd]/ }}); await aici.backtrack(3); l?.ptr;
    """
    (fork,) = run(body, openai=True).forks
    assert (fork.finish_reason == "aici-stop") == held, fork.error


def test_a_zip_is_a_set_of_es_modules():
    files = {
        "main.js": '\ufeffimport bump, {\r\n n } from "./lib/a.js";\r\nexport const one = 1;\r\n'
        'bump(); await $`${n}`;\r\n(await import("./lib/b.js")).fail();',
        "lib/a.js": 'import { one } from "../main.js"; import "_aici";\n'
        "export let n = 1; export default () => { n += one; };",
        "lib/b.js": '\n\nexport function fail() { throw new Error("no"); }',
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, source in files.items():
            archive.writestr(name, source)
    (fork,) = testing.run(program("javascript", data.getvalue(), "c.zip"), prompt=">").forks
    assert fork.text == "2"
    assert re.fullmatch(r"Error: no\n +at fail \(lib/b.js:3:\d+\)\n.*main.js:5:\d+\)", fork.error)


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("start(async function f() {\n await gen({maxToken: 1});\n});",
         r"TypeError: .*'maxToken'.*\n +at f \(main.js:2:\d+\)\n.*main.js:1:\d+\)"),
        ("\n\nlet let;", r"SyntaxError: .*\n +at main.js:3:\d+"),
        ('import "fs";', "ReferenceError: cannot import 'fs'; the modules are aici, _aici, main.js"),
        ('import { nope } from "aici";', "SyntaxError: .*'nope'.*"),
        ("start(async () => { Promise.reject({a: 1}); await gen(); });", "Uncaught {a: 1}"),
        ("start(() => new Promise(() => {}));", "Error: .*nothing will resolve"),
        ("1;", r"Error: .*never called start\(main\)"),
        ("start((async () => {})());", r"TypeError: .*start\(main\).*\n.*main.js:1:\d+\)"),
        ('start(() => gen("a"));', r"TypeError: options must be an object.*(\n.*main.js:1:\d+\))+"),
        ("function f() { f(); }\nstart(f);", r"(?s)RangeError: .*stack size.*main.js:1.*"),
        (IMPORTS + "class T extends aici.NextToken {\n midProcess() { null.x; } }\nawait new T().run();",
         r"TypeError: .*\n +at midProcess \(main.js:2:\d+\)\n.*main.js:3:\d+\)"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_a_failure_shows_its_cause_and_only_the_programs_frames(source, pattern):
    message = error(source)
    assert re.fullmatch(pattern, message), message


def test_the_module_has_what_python_has_and_what_the_types_declare():
    exported = set(value("return Object.keys(aici)"))
    types = (ROOT / "pyaici/jsinit/aici-types.d.ts").read_text()
    assert set(re.findall(r"export (?:function|class|const) ([\w$]+)", types)) == exported

    def plain(names):
        return {name.replace("_", "").lower() for name in names}

    python_only = {
        "AiciCallbacks",
        "register",
        "Beam",
        "Call",
        "Conversation",
        "Reply",
        "Step",
        "Field",
        "Quote",
        "Span",
        "require_private",
        "is_server_side",
        "Request",
        "Stop",
        "SeqId",
        "Token",
    }
    renamed = {"gen_text", "log_level"}
    assert plain(set(pyaici.server.__all__) - python_only - renamed) <= plain(exported)


def test_random_numbers_follow_the_seed_and_differ_between_forks():
    body = "await fork(2); return Object.values(await aici.gather(Math.random()))"
    first, second = value(body, seed=1)
    assert first != second
    assert value(body, seed=1) == [first, second]
