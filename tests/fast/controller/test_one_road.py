"""Whatever the language, an inner program's text passes the rules of the entries around it."""

import json
import random
import re

import msgspec
import pytest

from pyaici import ast_ as ast
from pyaici import testing
from tests.fast.controller.test_wasm import Module
from tests.languages import Case, program
from vllm_aici.vocabulary import Vocabulary, byte_spec

# Each byte is a token, except that three control codes give way to longer pieces.
PIECES = {b"\1": b"ab", b"\2": b"c a", b"\3": b"bc"}
SPEC = byte_spec()
SPEC = msgspec.structs.replace(SPEC, tokens=tuple(PIECES.get(t, t) for t in SPEC.tokens))
VOCABULARY = Vocabulary(SPEC)
LETTERS = [t for t, text in enumerate(SPEC.tokens) if re.fullmatch(rb"[abc ]+", text)]
LANGUAGES = ["python", "javascript", "declctrl", "wasm", "register"]


def source_of(language, body):
    return program(language, Case(body, body, body, []).source(language))


def python(*lines):
    return source_of("python", "\n".join(lines))


def inside(outer, inner, script, **options):
    stack = [outer, {"name": inner}]
    return testing.run(stack, prompt="x", script=script, tokenizer=SPEC, openai=True, **options)


def banning(**arg):
    return {"name": "ban-phrases", "arg": arg}


def stepping(language, steps):
    """A program that answers each step by itself: with a mask, a splice, or both."""
    if language == "register":
        source = f"""from pyaici.server import *
steps = iter({steps})
class Low(AiciCallbacks):
    def mid_process(self, backtrack, tokens, fork_group):
        for allowed, backtrack, forced in steps:
            mask = allowed and TokenSet()
            for token in allowed or ():
                mask[token] = True
            splices = [Splice(backtrack=backtrack, ff_tokens=forced)]
            return MidProcessResult([Branch(sample_mask=mask, splices=splices)])
        return MidProcessResult.stop()
register(Low())"""
        return program("python", source)
    module, code = Module(), []
    for allowed, backtrack, forced in steps:
        branch = {"splices": [{"backtrack": backtrack, "ff_tokens": forced}]}
        bias = allowed and f"{module.put(VOCABULARY.mask_of(allowed))} drop (call $bias) drop "
        code.append((bias or "") + module.answer(branch | ({"sample_mask": 0} if allowed else {})))
    return program("wasm", module.build(*code), "c.wasm")


def word(rng, most=3):
    return "".join(rng.choices("abc ", k=rng.randint(1, most)))


def random_program(language, rng):
    if language in ("wasm", "register"):
        steps = [(LETTERS, 0, [])]
        for _ in range(10):
            forced = VOCABULARY.tokenize(word(rng, 1)) if rng.random() < 0.2 else []
            allowed = None if forced and rng.random() < 0.5 else rng.sample(LETTERS, 5)
            steps.append((allowed, int(bool(forced) and rng.random() < 0.5), forced))
        return stepping(language, steps)
    lines = {
        "python": ["start = Label()"],
        "javascript": ["const start = new Label();"],
        "declctrl": [ast.label("start", ast.fixed(""))],
    }[language]
    for _ in range(rng.randint(2, 5)):
        text, count = word(rng, 2), rng.randint(2, 6)
        rx = rng.choice([f"[abc ]{{{count}}}", r"([abc])[abc ]{2}\1", "[abc]{1,3}( [abc])?"])
        options = [word(rng) for _ in range(5)]
        gen = rng.choice(
            [
                {"max_tokens": count},
                {"max_bytes": count},
                {"max_tokens": 8, "stop_at": text},
                {"max_tokens": 8, "followed_by": text},
                {"regex": rx},
                {"options": options},
            ]
        )
        kind = rng.choices(["gen", "force", "return"], [8, 1, 1])[0]
        if language == "python":
            force = f"FixedTokens({text!r}, {'start' if kind == 'return' else None})"
            lines.append(f"await gen_text(**{gen})" if kind == "gen" else f"await {force}")
        elif language == "javascript":
            force = f"{'start.fixedAfter' if kind == 'return' else 'fixed'}({text!r})"
            lines.append(f"await gen({json.dumps(gen)});" if kind == "gen" else f"await {force};")
        elif kind != "gen":
            lines.append(ast.fixed(text, following="start" if kind == "return" else None))
        elif "options" in gen:
            lines.append(ast.choose(options))
        elif "followed_by" in gen:
            lines += (
                ast.gen(inner={"a": ast.e_list(*map(ast.e_str, options))}, max_tokens=8),
                ast.fixed(text),
            )
        else:
            lines.append(ast.gen(rx=gen.pop("regex", None), **gen))
    return source_of(language, lines if language == "declctrl" else "\n".join(lines))


def random_model(seed):
    def logits(tokens):
        rng = random.Random(f"{seed} {tokens}")
        return [30 + rng.random() if t in LETTERS else 0.0 for t in range(VOCABULARY.size)]

    return logits


@pytest.mark.parametrize("language", LANGUAGES)
def test_random_programs_never_emit_banned_text(language):
    finished = intervened = 0
    for seed in range(20):
        rng = random.Random(seed)
        inner, phrase = (
            random_program(language, rng),
            rng.choice(["ab", "bc", "c a", "cab", "ba", "a "]),
        )
        pattern = rng.choice(
            [phrase, phrase, f"{phrase[0]} ?{phrase[-1]}", rf"\b{phrase[:2]}", "a(?=b)"]
        )
        ban = banning(phrases=[phrase]) if pattern == phrase else banning(regexes=[pattern])
        result = inside(ban, inner, random_model(seed), max_tokens=rng.choice([7, 60, 60]))
        (fork,) = result.forks
        assert not re.search(pattern, result.reply), seed
        if fork.error:
            assert re.search("its own text breaks|no text can be written", fork.error), seed
        else:
            assert result.reply == fork.text, seed
            finished += 1
            intervened += result.results[0]["rewinds"] > 0
    assert finished >= 10 and intervened >= 3


@pytest.mark.parametrize(
    "inner",
    [
        python('await gen_text(followed_by=" Paris", max_tokens=2)'),
        python('await gen_text(followed_by=" Paris")'),
        python('await gen_text(regex="to", followed_by=" Paris")'),
        python('await gen_text(followed_by="ris")'),
        python("a = Label()", "await FixedTokens('x')", "await replace(a, Label(), 'Paris')"),
        python("await FixedTokens('Par-')", "await backtrack(1)", "await FixedTokens('is')"),
        source_of("declctrl", [ast.gen(), ast.fixed(" Paris")]),
        stepping("register", [(LETTERS, 1, list(b"Paris"))]),
    ],
    ids=range(8),
)
def test_forced_text_that_an_outer_entry_bans_is_refused(inner):
    result = inside(banning(phrases=["Paris"]), inner, "to Paris")
    assert "its own text breaks the ban on 'Paris', in ban-phrases" in result.forks[0].error
    assert "Paris" not in result.forks[0].text + result.reply


def test_a_banned_token_that_begins_forced_text_is_taken_back():
    for inner in (
        python('await gen_text(followed_by="ab")'),
        source_of("declctrl", [ast.gen(), ast.fixed("ab")]),
    ):
        (fork,) = inside(banning(phrases=["ab"]), inner, "to ab").forks
        assert (fork.finish_reason, fork.text) == ("fail", "to ")


def test_an_entry_may_close_with_text_that_it_bans_itself():
    own = python('with ban(["Paris"]):', '    await gen_text(followed_by=" Paris")')
    assert testing.run(own, prompt="x", script="to Paris").forks[0].text == "to Paris"


@pytest.mark.parametrize("tail", ["Pa", "Par", "Pari"])
def test_a_ban_covers_the_text_that_heal_has_removed(tail):
    inner = python(f"await FixedTokens('to {tail}')", "await heal()", "await gen_text()")
    assert re.match("to Pari(?!s)", inside(banning(phrases=["Paris"]), inner, "to Paris").reply)


def test_heal_does_not_bring_the_prompt_under_a_ban():
    inner = python("await heal()", "await NextToken()", "await gen_text(max_tokens=2)")
    stack = [banning(phrases=["yS"], regexes=["^So"]), {"name": inner}]
    assert re.match("S(?!o)", testing.run(stack, prompt="xy", script="So.").reply)


def test_text_that_heal_spells_again_is_not_the_inner_entrys_own():
    outer = python("with ban(['ab']):", "    await FixedTokens('ab')", "    await rest()")
    inner = python("await heal()", "await gen_text(max_tokens=1)", "await FixedTokens('!')")
    assert inside({"name": outer}, inner, "ab.", check=True).reply == "ab.!"


def test_a_backtrack_that_uncovers_banned_text_is_refused():
    inner = python("await FixedTokens('cats')", "await FixedTokens('.')", "await backtrack(2)")
    assert "breaks the ban" in inside(banning(regexes=[r"cat\b"]), inner, "").forks[0].error


def test_a_ban_reads_the_text_of_many_steps_once():
    inner = python(
        "from vllm_aici.generation.finders import Pattern",
        "probe, probes = Pattern.probe, []",
        "Pattern.probe = lambda *arguments: probes.append(1) or probe(*arguments)",
        "for _ in range(150):",
        "    await NextToken()",
        "    await FixedTokens('x')",
        "set_result(len(probes))",
    )
    assert inside(banning(regexes=["z+y"]), inner, "x" * 300, check=True).results[1] < 10_000


@pytest.mark.parametrize(
    "inner",
    [
        python('await gen_text(regex="to Par")', "await gen_text()"),
        python("await gen_text(max_tokens=5)", "await gen_text()"),
        python("while True: await NextToken()"),
        python("await FixedTokens('to Paris, and beyond')"),
        source_of("declctrl", [ast.gen()]),
        stepping("register", [(list(b"t"), 0, list(b"o Paris, and beyond"))]),
    ],
    ids=["constraint", "two generations", "single steps", "forced", "declctrl", "splice"],
)
def test_a_secret_that_cannot_be_replaced_is_not_streamed(inner):
    redact = {"name": "redact", "arg": {"phrases": ["Paris"]}}
    result = inside(redact, inner, "to Paris, and beyond", max_tokens=9)
    assert "cannot be changed" in result.forks[0].error
    assert "P" not in result.reply


def test_a_placeholder_that_the_constraint_refuses_is_named():
    redact = {"name": "redact", "arg": {"phrases": ["Paris"]}}
    result = inside(redact, python("await gen_text(regex='[a-zP ]{12}')"), "to Paris and")
    cause = "redact has to replace text with '[REDACTED]', which the constraint in force refuses"
    assert cause in result.forks[0].error
    assert "P" not in result.reply


@pytest.mark.parametrize("order", [1, -1])
def test_redact_leaves_the_prompt_alone_under_heal(order):
    stack = [{"name": "redact", "arg": {"phrases": ["ab"]}}, {"name": "heal"}][::order]
    options = {"prompt": "x ab", "script": ", or ab", "tokenizer": SPEC, "openai": True}
    assert testing.run(stack, **options).reply == ", or [REDACTED]"


def test_a_single_step_gets_its_token_even_if_that_may_begin_banned_text():
    inner = stepping("register", [(list(b"Paris."), 0, [])] * 5)
    assert re.fullmatch("Pari[^s]", inside(banning(phrases=["Paris"]), inner, "Paris").reply)


def test_declctrl_goes_back_to_the_start_of_banned_text():
    inner = source_of("declctrl", [ast.choose(["Paris", "Pau"]), ast.fixed("!")])
    assert inside(banning(phrases=["Paris"]), inner, "Paris!").reply == "Pau!"
    options = ast.e_list(ast.e_str("Paris"), ast.e_str("Pau"))
    inner = source_of("declctrl", [ast.gen(inner={"[": options}, max_bytes=4)])
    assert inside(banning(phrases=["Par"]), inner, "[Paris").reply == "[Pau"


@pytest.mark.parametrize("language", LANGUAGES[2:])
def test_outer_sampling_and_labels_reach_every_language(language):
    outer = python(
        "set_sampling(logit_bias={ord('c'): 99})",
        "track(logprobs=True)",
        "await GetPrompt()",
        "start = Label()",
        "text = await rest()",
        "set_result([text, len(start.steps_since())])",
        "await FixedTokens('gone', following=start)",
    )
    if language == "declctrl":
        inner = source_of(language, [ast.gen(max_tokens=3)])
    else:
        inner = stepping(language, [(LETTERS, 0, [])] * 3)
    result = inside({"name": outer}, inner, "aaa")
    assert (result.results[0], result.reply) == (["ccc", 3], "gone")
