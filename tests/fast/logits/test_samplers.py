"""The library's samplers against plain NumPy, on a toy model."""

import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest

from pyaici import cli, testing
from tests import sampler_rules as rules
from tests.fast.logits.toy import EOS, SIZE, VALID, model, run

PROMPT = "abcab:abcabd"
RULES = [
    ("top-n-sigma", {}, rules.top_n_sigma(1), 1.5),
    ("typical", {"mass": 0.4}, rules.typical(0.4), 1),
    ("xtc", {"probability": 1, "threshold": 0.05}, rules.xtc(0.05), 0),
    ("mirostat", {"tau": 2}, rules.mirostat(2, 0.1), 1),
    ("dry", {}, rules.dry(0.8, 1.75, 2, b'\n:"*'), 0),
    ("dry", {"allowed_length": 1, "breakers": ["c"]}, rules.dry(0.8, 1.75, 1, b"c"), 0),
    ("dry", {"breakers": ["ab", "cabd"]}, rules.dry(0.8, 1.75, 2, b"", [b"ab", b"cabd"]), 0),
    ("dry", {"allowed_length": 1, "window": 6}, rules.dry(0.8, 1.75, 1, b'\n:"*', window=6), 0),
    *(("no-repeat-ngram", {"n": n}, rules.no_repeat_ngram(n), 0) for n in (1, 2, 3)),
]


def recorded(*entries, **options):
    stack = [{"name": rules.RECORDER}, *({"name": name, "arg": arg} for name, arg in entries)]
    result = run(stack, **{"prompt": PROMPT, "max_tokens": 80, "seed": 0, **options})
    tokens = result.forks[0].token_ids
    return result.result, [model(tokens[:n]) for n in range(len(PROMPT), len(tokens))]


@pytest.mark.parametrize(("name", "arg", "rule", "temperature"), RULES)
def test_a_sampler_follows_its_rule(name, arg, rule, temperature):
    steps, rows = recorded((name, arg), temperature=temperature)
    assert len(steps) == 80
    rules.check_steps(steps, PROMPT.encode(), rows, rule, not temperature, VALID)


def test_an_inner_sampler_sees_what_the_outer_one_left():
    steps, rows = recorded(("no-repeat-ngram", {"n": 2}), ("top-n-sigma", {}), temperature=1)

    def rule(x, tokens):
        return rules.top_n_sigma(1)(rules.no_repeat_ngram(2)(x, tokens), tokens)

    rules.check_steps(steps, PROMPT.encode(), rows, rule, False, VALID)


def test_xtc_acts_in_its_share_of_the_steps_and_repeats_with_the_seed():
    entry = "xtc", {"threshold": 0.001, "probability": 0.3}
    steps, rows = recorded(entry, max_tokens=400)
    acted = [token != row.argmax() for (token, _), row in zip(steps, rows, strict=True)]
    assert np.mean(acted) == pytest.approx(0.3, abs=0.07)
    assert recorded(entry)[0] == steps[:80] != recorded(entry, seed=1)[0]


@pytest.mark.parametrize("negative", ["never so", ""])
def test_guidance(negative):
    steps, rows = recorded(("cfg", {"negative_prompt": negative, "scale": 2.5}))

    def rule(x, tokens):
        other = list(negative.encode() or PROMPT[-1:].encode()) + tokens[len(PROMPT) :]
        u = rules.log_softmax(model(other))
        return u + 2.5 * (rules.log_softmax(x) - u)

    rules.check_steps(steps, PROMPT.encode(), rows, rule, True, VALID)


def test_the_watermark_is_found_in_marked_text_alone(tmp_path, capsys):
    def letters(tokens):
        row = model(tokens, bytes(range(33, 127)))
        row[:33] = row[127:] = -30
        return row

    def detect(stack, key):
        text = run(stack, script=letters, max_tokens=200, temperature=1, seed=0).reply
        (tmp_path / "text").write_text(text, encoding="utf-8-sig")
        flags = ["--key", key, "--tokenizer", "bytes", "--json"]
        assert cli.main(["detect", str(tmp_path / "text"), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    marked = [{"name": "watermark", "arg": {"key": "sesame"}}]
    found = detect(marked, "sesame")
    assert found["watermarked"] and found["z_score"] > 8 and found["p_value"] < 1e-15
    for found in detect(marked, "another"), detect(rules.RECORDER, "sesame"):
        assert not found["watermarked"] and abs(found["z_score"]) < 3 and found["p_value"] > 1e-3


A, B = b"ab"


def tree(tokens):
    """Three tokens only, with probabilities that a mask distorts badly."""
    row = np.full(SIZE, -60.0)
    reply = bytes(tokens[1:])
    chances = {b"": (0.8, 0.15, 0.05), b"a": (0.02, 0.03, 0.95), b"b": (0.6, 0.35, 0.05)}
    row[[A, B, EOS]] = np.log(
        chances.get(reply, (0.1, 0.1, 0.8) if reply[-1:] == b"a" else (1,) * 3)
    )
    return row


def logprob(tokens):
    context = [ord(">"), *tokens]
    return sum(rules.log_softmax(tree(context[: i + 1]))[t] for i, t in enumerate(tokens))


def test_a_wide_beam_search_finds_the_best_texts():
    texts = [[*t, EOS] for n in range(3) for t in itertools.product((A, B), repeat=n)]
    texts += map(list, itertools.product((A, B), repeat=3))
    best = sorted((logprob(text) / len(text) for text in texts), reverse=True)
    result = run("beam-search", arg={"width": 15}, prompt=">", script=tree, max_tokens=3)
    assert [beam["score"] for beam in result.result["beams"]] == pytest.approx(best, abs=1e-4)
    assert (result.reply, len(result.forks)) == ("a", 1)


def test_beam_search_keeps_to_a_ban():
    stack = [{"name": "ban-phrases", "arg": {"phrases": ["a"]}}]
    stack += [{"name": "beam-search", "arg": {"width": 15}}]
    assert run(stack, prompt=">", script=tree, max_tokens=3).reply == "bbb"


def test_smc_converges_to_the_exact_distribution():
    power, temperature = 1.5, 2
    texts = ["aa", "ab", "ba", "bb"]
    weights = np.array([math.exp(power * logprob([*text.encode(), EOS])) for text in texts])

    def distance(particles, runs):
        arg = {"regex": "[ab]{2}", "interval": 1, "power": power, "temperature": temperature}
        options = {"arg": {**arg, "particles": particles}, "prompt": ">", "script": tree}
        results = [run("smc", **options, seed=seed) for seed in range(runs)]
        counts = Counter(result.reply for result in results)
        evidence = np.mean([math.exp(result.result["log_evidence"]) for result in results])
        shares = np.array([counts[text] / runs for text in texts])
        return abs(shares - weights / weights.sum()).sum() / 2, evidence

    assert distance(1, 20)[0] > 0.4
    near, evidence = distance(12, 20)
    assert near < 0.2
    assert evidence == pytest.approx(weights.sum(), rel=0.25)


@pytest.mark.parametrize("seed", range(3))
def test_smc_replies_with_a_particle_that_fits_when_others_are_cut_short(seed):
    arg = {"regex": "a|b{9}", "particles": 8, "temperature": 2}
    result = run("smc", arg=arg, prompt=">", script=tree, max_tokens=3, seed=seed)
    assert result.reply == "a"


def voters(tokens):
    """The first token settles the answer. After "c" the model is unsure of every token."""
    row = np.zeros(SIZE)
    reply = bytes(tokens[1:])
    if not reply:
        row[list(b"abc")] = 30, 28.5, 29.5
    else:
        text = b"........ is %d." % (reply[0] - A)
        row[[*text, EOS][len(reply) - 1]] = 18 if reply[0] == ord("c") else 40
    return row


def test_vote_takes_the_commonest_answer_and_drops_unsure_traces():
    arg = {"n": 12, "answer": r"is (\d)", "temperature": 1, "window": 4}
    result = run("vote", arg=arg, prompt=">", script=voters, seed=0)
    starts = Counter(fork.text[0] for fork in result.forks)
    assert (result.reply, result.result["answer"]) == ("a........ is 0.", "0")
    assert set(result.result["votes"]) == {str(ord(start) - A) for start in starts}

    result = run("vote", arg=arg | {"min_confidence": 20}, prompt=">", script=voters, seed=0)
    assert result.result["dropped"] == starts["c"] > 0 and "2" not in result.result["votes"]
    assert {len(fork.text) for fork in result.forks if fork.text[0] == "c"} == {8}

    result = run("vote", arg=arg | {"min_confidence": 99}, prompt=">", script=voters, seed=0)
    assert result.result["dropped"] == 11 and result.reply.endswith(f"{result.result['answer']}.")


@pytest.mark.parametrize(
    ("name", "arg", "error"),
    [
        ("no-repeat-ngram", {}, "missing required field `n`"),
        ("vote", {"answer": "("}, "`answer` is not a regex"),
        ("vote", {"n": 17}, "--aici-max-forks is 16"),
        ("beam-search", {"width": 129}, "<= 128"),
        ("cfg", {"negative_prompt": "x" * 9000}, "fills the model's context"),
        ("smc", {"regex": "a", "lark": 'start: "a"'}, "at most one constraint"),
    ],
)
def test_a_bad_argument_is_named(name, arg, error):
    assert error in testing.run(name, arg=arg, prompt=">", max_tokens=4).forks[0].error
