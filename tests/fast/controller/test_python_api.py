"""pyaici.server, in the real sandbox against a scripted model."""

import math
import random
import textwrap

import msgspec
import pytest

from pyaici import testing
from vllm_aici import protocol
from vllm_aici.vocabulary import Vocabulary, byte_spec

EOS = Vocabulary(byte_spec()).eos_ids[0]


def attempt(body, before="", **options):
    main = textwrap.indent(textwrap.dedent(body), "    ")
    source = (
        f"from pyaici.server import *\n{textwrap.dedent(before)}\n"
        f"async def main():\n{main}\nstart(main())\n"
    )
    return testing.run(source, **{"prompt": ">", **options})


def run(body, before="", **options):
    result = attempt(body, before, **options)
    assert [fork.error for fork in result.forks if fork.error] == []
    return result


@pytest.mark.parametrize(
    ("arguments", "script", "text", "reason", "complete"),
    [
        ("", "hi", "hi", "eos", True),
        ("", "x" * 30, "x" * 20, "max_tokens", False),
        ("max_tokens=None", "x" * 30, "x" * 30, "eos", True),
        ("max_tokens=0", "x", "", "max_tokens", False),
        ("stop_at='END OF'", "1 END OF 2", "1 END OF", "stop_at", True),
        ("stop_at='aab', keep_stop=False", "xaaab", "xa", "stop_at", True),
        ("stop_at=[';', ')'], keep_stop=False", "f(x);", "f(x", "stop_at", True),
        ("stop_at=tokenize('b'), keep_stop=False", "abc", "a", "stop_at", True),
        (r"stop_regex=r'\d\d'", "a1b23c", "a1b23", "stop_regex", True),
        (r"stop_regex=r'(?<=b)\d+c', keep_stop=False", "1cb23cd", "1cb", "stop_regex", True),
        ("max_bytes=3", "abcdef", "abc", "max_bytes", False),
        ("max_bytes=4", "a🦜b", "a", "max_bytes", False),
        ("max_bytes=5", "a🦜b", "a🦜", "max_bytes", False),
        ("max_bytes=4, regex='éé€'", "", "éé", "max_bytes", False),
        ("stop_regex='xé?y', keep_stop=False", "a xy b", "a ", "stop_regex", True),
        (r"stop_regex=r'\[é{2}\]'", "[é] [éé] b", "[é] [éé]", "stop_regex", True),
        ("options=[]", "x", "", "eos", False),
        ("max_words=2", " a bc d", " a bc ", "max_words", False),
        ("regex='<[a-z]{200}>', max_tokens=5", "<abcdef", "<abcd", "max_tokens", False),
        ("regex='abcdefgh', max_tokens=3", "", "abc", "max_tokens", False),
        ("regex='abcdefgh', stop_at='cd', keep_stop=False", "", "ab", "stop_at", False),
        ("regex=''", "x", "", "constraint", True),
        ("regex='(|kg)'", "kg", "kg", "constraint", True),
        ("options=['', 'kg']", "", "", "eos", True),
        ("one_of=['yes', 'no']", "no", "no", "constraint", True),
        ("substring='a b c', substring_end='!'", "b c!", "b c!", "constraint", True),
        ('lark=\'start: "a" "b"\'', "", "ab", "constraint", True),
        ("json={'const': 'x' * 30}", "", f'"{"x" * 30}"', "constraint", True),
        ("constraint=RegexConstraint('[ab]c')", "bc", "bc", "constraint", True),
    ],
)
def test_how_a_generation_ends(arguments, script, text, reason, complete):
    body = f"set_result([await gen_text({arguments}), last_stop().reason, last_stop().complete])"
    result = run(body, script=script, openai=True)
    assert result.result == [text, reason, complete]
    assert result.reply == text


@pytest.mark.parametrize("constraint", ["", r"regex=r'\d+',"])
@pytest.mark.parametrize("script", ["42 years old", "42"])
def test_followed_by_leaves_its_text_and_no_eos(constraint, script):
    body = f"set_result(await gen_text({constraint} followed_by=' years'))"
    result = run(body, script=script, openai=True)
    assert (result.result, result.reply) == ("42", "42 years")
    assert EOS not in result.forks[0].token_ids


def test_leases_give_what_single_tokens_give():
    rng = random.Random(0)
    for _ in range(25):
        script = "".join(rng.choices("ab c", k=40))
        stops = ["".join(rng.choices("ab c", k=rng.randint(2, 4))) for _ in range(2)]
        keep = rng.random() < 0.5
        ends = [(script.find(s) + len(s), script.find(s)) for s in stops if s in script]
        expected = script[: min(ends)[0 if keep else 1]] if ends else script
        stop = rng.choice([f"stop_at={stops}", f"stop_regex={'|'.join(stops)!r}"])
        body = f"await gen_text({stop}, keep_stop={keep}, max_tokens=None)"
        assert run(body, script=script, openai=True).reply == expected, (script, body)


def test_free_text_takes_one_answer(samples):
    run(r"await gen_text(stop_at='\n', max_tokens=None)", script="x" * 50 + "\n")
    assert len(samples) == 1


def test_a_template_takes_one_pass_for_each_field(samples):
    body = """
        for name in "abcd":
            await FixedTokens(f"\\n{name}: ")
            await gen_text(options=["north", "south"])
    """
    assert run(body).usage.steps == 4
    assert [sample.edit_likely for sample in samples] == [True] * 4


def test_the_text_that_follows_a_limit_is_foreseen(samples):
    run("await gen_text(regex='[a-z]+', max_tokens=2, followed_by='!?')", script="ab")
    assert [bytes(sample.then) for sample in samples] == [b"", b"!?"]


def test_fast_forward_can_be_turned_off():
    assert run("await gen_text(regex='abc')").usage.steps == 0
    assert run("await gen_text(regex='abc', fast_forward=False)").usage.steps == 3


def test_sampling_is_sent_when_it_changes(samples):
    body = """
        set_sampling(top_k=5)
        await gen_text(max_tokens=1, temperature=0.5)
        await gen_text(max_tokens=1, temperature=0.5)
        await NextToken()
        set_sampling(top_k=None)
        await NextToken()
        await NextToken()
    """
    run(body, script="abcde")
    Sampling = protocol.Sampling
    expected = [Sampling(0.5, top_k=5), None, Sampling(top_k=5), Sampling(), None]
    assert [sample.sampling for sample in samples] == expected


def test_text_is_held_from_the_oldest_live_label(samples):
    body = """
        await NextToken()
        old = Label()
        await NextToken()
        new = Label()
        await NextToken()
        del old
        await NextToken()
        commit()
        await NextToken()
        del new
        await NextToken()
        commit(keep=1)
        await NextToken()
    """
    run(body, script="abcdefg")
    assert [sample.hold for sample in samples] == [None, 2, 2, 3, 5, None, 6]


def test_the_prompt_arrives_after_the_top_level():
    source = """
import pyaici.server as aici
async def main():
    label = aici.Label()
    print("first", aici.get_tokens(), label.ptr)
    print("prompt", len(await aici.GetPrompt()), aici.get_prompt_len())
    await aici.FixedTokens("ab", following=label)
    await aici.gen_tokens(max_tokens=1, regex="c")
aici.test(main())
print("top")
"""
    (fork,) = testing.run(source, prompt="xyz").forks
    assert fork.logs.splitlines() == [
        *("first [] 0", "top", "prompt 3 3"),
        *('FIXED "a‧b"', "BACKTRACK 3", 'GEN: "c"', "TEST OK"),
    ]
    assert bytes(fork.token_ids) == b"abc"


def test_next_token_subclass_with_a_conditional_splice():
    before = """
        class Swap(NextToken):
            def __init__(self):
                pass
            def mid_process(self):
                splice = Splice(when_sampled=tokenize("a"), backtrack=1, ff_tokens=tokenize("XY"))
                return MidProcessResult([Branch(sample_mask=all_tokens(), splices=[splice])])
            def post_process(self, backtrack, tokens):
                self.value = detokenize(tokens).decode()
        class Skip(NextToken):
            def mid_process(self):
                return MidProcessResult.skip()
    """
    body = """
        swap = Swap()
        set_result([await swap, await Skip(), await swap, await swap, swap.finished])
        try:
            await StopToken()
        finally:
            set_result("resumed")
    """
    assert run(body, before, script="a.b").result == ["XY", [], "b", "", True]


def test_own_constraint():
    before = """
        class Vowels(Constraint):
            def allow_tokens(self, ts):
                for token in tokenize("ae"):
                    ts[token] = True
    """
    body = "await ConstrainedToken(Vowels); await gen_text(constraint=Vowels(), max_tokens=2)"
    assert run(body, before, script="exe").forks[0].text == "eae"


def test_forks_share_variables_and_gather():
    body = """
        branches = [Branch(splices=[Splice(ff_tokens=tokenize(text))]) for text in "abc"]
        me = await fork(branches)
        if me == 0:
            await wait_vars("x")
            check_vars({"x": "1"})
        elif me == 1:
            append_var("x", "1")
        values = await gather(me * 10)
        if me == 0:
            cancel()
        set_result(list(values.items()))
    """
    result = run(body, openai=True)
    assert [(f.text, f.finish_reason) for f in result.forks] == [
        ("a", "abort"),
        ("b", "aici-stop"),
        ("c", "aici-stop"),
    ]
    assert (result.reply, result.result) == ("b", [[0, 0], [1, 10], [2, 20]])


def test_registered_callbacks():
    source = """
from pyaici.server import *
from pyaici.server_native import register, self_seq_id
class Low(AiciCallbacks):
    def mid_process(self, backtrack, tokens, fork_group):
        if len(fork_group) == 2:
            return MidProcessResult.splice(0, tokenize(str(fork_group.index(self_seq_id()))))
        return MidProcessResult([] if tokens else [Branch.noop(), Branch.noop()])
register(Low())
"""
    assert [fork.text for fork in testing.run(source, prompt=">").forks] == ["0", "1"]


def test_callbacks_sample_freely_by_default():
    source = "from pyaici.server import *\nregister(AiciCallbacks())"
    assert testing.run(source, prompt=">", script="abcd", max_tokens=3).forks[0].text == "abc"


def test_a_constrained_token_with_no_options_is_eos():
    body = "set_result(await ConstrainedToken(lambda: ChooseConstraint([])))"
    assert run(body, script="x").result == [EOS]


@pytest.mark.parametrize("arguments", ["regex='(|kg)'", "regex=''", "options=['', 'kg']"])
def test_an_empty_alternative_between_forced_texts(arguments):
    body = f"await FixedTokens('['); await gen_text({arguments}); await FixedTokens(']')"
    assert run(body, script="[]", openai=True).reply == "[]"


def test_the_request_s_limit_inside_a_constraint_is_length():
    (fork,) = run("await gen_text(regex='<[a-z]{200}>')", script="<abcdefg", max_tokens=5).forks
    assert (fork.text, fork.finish_reason) == ("<abcd", "length")


@pytest.mark.parametrize(("pattern", "text"), [(r"\[[^\]]{3}\]", "[aaa]"), ("[a-z ]+", "a")])
def test_a_second_eos_ends_a_constraint_only_when_it_is_satisfied(pattern, text):
    second = 257
    body = f"""
        set_sampling(logit_bias={{{second}: 100}})
        set_result([await gen_text(regex={pattern!r}), last_stop().complete])
    """
    spec = msgspec.structs.replace(byte_spec(), eos_ids=(EOS, second))
    assert run(body, tokenizer=spec, script=text + "aa").result == [text, True]


def test_forcing_for_ever_ends_with_length():
    (fork,) = run("while True: await FixedTokens('a')", max_tokens=5).forks
    assert (fork.text, fork.finish_reason) == ("aaaaa", "length")


def test_probabilities():
    def logits(tokens):
        values = [-100.0] * Vocabulary(byte_spec()).size
        values[ord("a")], values[ord("b")] = math.log(0.75), math.log(0.25)
        return values

    body = """
        track(logprobs=True, dropped_mass=True)
        await GetPrompt()
        label = Label()
        await gen_text(max_tokens=3)
        await backtrack(1)
        await FixedTokens("zz")
        set_sampling(logit_bias={ord("a"): float("-inf")})
        await NextToken()
        (_, top), = await top_logprobs(1)
        set_result([label.logprob_since(), dropped_mass(), top, *await score(["", "a"], end="b")])
    """
    a, b = math.log(0.75), math.log(0.25)
    assert run(body, script=logits).result == pytest.approx([2 * a + b, 0.75, a, b, a + b])


@pytest.mark.parametrize(
    "rest",
    [
        "await gen_text()",
        "await gen_text(regex='[a-z]+')",
        "await gen_text(options=['lo', 'p'])",
        "await gen_text(stop_at='l', max_tokens=1) + await gen_text()",
    ],
)
def test_results_begin_after_healed_bytes(rest):
    body = f"""
        await GetPrompt()
        label = Label()
        await heal()
        set_result([{rest}, label.text_since()])
    """
    result = run(body, prompt="hel", script="lo", openai=True)
    assert (result.result, result.reply) == (["lo", "lo"], "lo")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("await gen_text(regex='[z-a')", "RuntimeError"),
        ("await gen_text(regex='a', options=['a'])", "regex and options"),
        ("await gen_text(stop_regex='(')", "invalid stop_regex"),
        ("await gen_text(stop_at=[''])", "empty string"),
        ("await gen_text(max_tokens=-1)", "max_tokens must be"),
        ("await gen_text(temperature=float('nan'))", "temperature must be"),
        ("await FixedTokens([10**6])", "token id 1000000"),
        ("await FixedTokens(3)", "str or bytes"),
        ("await backtrack(9)", "cannot backtrack 9"),
        ("await fork(99)", "--aici-max-forks"),
        ("await fork([Branch(sample_mask=TokenSet())])", "allows no token"),
        ("await score('abc')", "must be a list"),
        ("await ask(1)", "stream"),
        ("set_sampling(top_p=0)", "top_p"),
        ("set_sampling(logit_bias={1: float('inf')})", "logit_bias[1]"),
        ("set_result({1, 2})", "not JSON serializable"),
        ("set_var('x', 1)", "str or bytes"),
        ("label = Label(); await NextToken(); label.logprob_since()", "track("),
    ],
)
def test_bad_arguments_point_at_the_line(line, cause):
    (fork,) = attempt(f"await GetPrompt()\n{line}").forks
    assert fork.finish_reason == "fail"
    assert cause in fork.error
    assert line in fork.error
    assert fork.error.count("File ") == 1
