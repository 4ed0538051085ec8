"""Logit programs and readouts as a controller sees them."""

import math

import numpy as np
import pytest

from pyaici import testing
from tests.fast.logits.toy import model, program, run
from tests.sampler_rules import log_softmax
from vllm_aici.protocol import Program

ROW = model(list(b"ab"))
KEPT = ROW[[97, 98, 100]]
OPERATIONS = {
    "kept.max()": KEPT.max(),
    "kept.min()": KEPT.min(),
    "kept.sum()": KEPT.sum(),
    "kept.mean()": KEPT.mean(),
    "kept.std()": KEPT.std(),
    "kept.logsumexp()": np.log(np.exp(KEPT).sum()),
    "kept.entropy()": -(np.exp(log_softmax(KEPT)) * log_softmax(KEPT)).sum(),
    "kept.softmax(-1)[98]": np.exp(log_softmax(KEPT))[1],
    "x.argmax()": ROW.argmax(),
    "x.topk(3).values[-1]": np.sort(ROW)[-3],
    "x.topk(3).indices[1]": np.argsort(ROW)[-2],
    "x.sort(descending=True).values[2:5].cumsum()[1]": np.sort(ROW)[-4:-2].sum(),
    "x[[1, 2, 3]].cumprod().flip()[0]": ROW[1:4].prod(),
    "(2 - abs(x[5]) / 4) ** 2 + 3 ** -x[6]": (2 - abs(ROW[5]) / 4) ** 2 + 3 ** -ROW[6],
    "aici.exp(x[7]).log().tanh() + x.clamp(0, 1)[8]": np.tanh(ROW[7]) + ROW[8].clip(0, 1),
    "((x > 1) & ~(x >= 2) | (aici.token_ids() % 100 == 0)).sum()": (
        (ROW > 1) & (ROW < 2) | (np.arange(len(ROW)) % 100 == 0)
    ).sum(),
    "(x * 0).scatter_reduce(0, [3, 3, -1, 999], [1, 2, 4, 8], reduce='sum').sum()": 3,
    "x[aici.position() * 1000] + x[-aici.position()]": ROW[-1] + ROW[0],
    "aici.context()[-1] - aici.context()[-3:][0] + aici.context().mean()": 98 + 1 + 97.5,
    "x[aici.sampled()]": ROW.max(),
}


def test_each_operation_gives_what_numpy_does():
    scalars = ", ".join(f"n{i}={source}" for i, source in enumerate(OPERATIONS))
    body = f"""kept = aici.where(aici.tokens_containing(["a", "b", "d"]), x, -math.inf)
aici.observe({scalars})
start = aici.Label()
await aici.NextToken()
aici.set_result(list(start.steps_since()[0].observed.values()))"""
    got = dict(zip(OPERATIONS, run(program(body)).result, strict=True))
    assert got == pytest.approx(OPERATIONS, abs=1e-4)


def test_readouts_in_a_lease_follow_a_backtrack():
    body = """aici.track(entropy=True, top_k=2)
start = aici.Label()
await aici.gen_text(max_tokens=5)
await aici.backtrack(2)
await aici.FixedTokens("!")
await aici.gen_text(regex="[x-z]")
steps = start.steps_since()
aici.set_result([[s.token, s.logprob, s.entropy, s.top, s.dropped_mass] for s in steps])"""
    result = run(program(body))
    tokens = result.forks[0].token_ids
    for position, (token, logprob, entropy, top, _) in zip(
        (2, 3, 4, 6), result.result, strict=True
    ):
        logprobs = log_softmax(model(tokens[:position]))
        assert (token, logprob) == (tokens[position], pytest.approx(logprobs[token], abs=1e-5))
        assert entropy == pytest.approx(-(np.exp(logprobs) * logprobs).sum(), abs=1e-5)
        assert [t for t, _ in top] == np.argsort(-logprobs)[:2].tolist()
    assert result.result[-1][-1] == pytest.approx(1 - np.exp(logprobs[120:123]).sum(), abs=1e-6)


def test_programs_nest_and_end_with_their_blocks():
    body = """def favour(letter, bias):
    return aici.set_logits(x + bias * (aici.token_ids() == ord(letter)))
favour("p", 50)
await aici.NextToken()
with favour("q", 100):
    await aici.NextToken()
    favour("r", 70)
    await aici.NextToken()
    with favour("r", 140):
        await aici.NextToken()
await aici.NextToken()
aici.set_logits(None)
await aici.NextToken()"""
    assert run(program(body)).reply == "pqqrp" + chr(model(list(b"abpqqrp")).argmax())


def test_a_program_cannot_lift_a_mask_or_a_ban():
    body = """aici.set_sampling(logit_bias={ord("z"): -math.inf})
with aici.set_logits(x.masked_fill(aici.token_ids() == ord("y"), -math.inf)):
    aici.set_logits(aici.token_ids())
    await aici.gen_text(regex="[w-z]{3}")"""
    assert run(program(body)).reply == "xxx"


def test_state_follows_backtracks_forks_and_other_programs():
    body = """total = aici.State(0.1)
aici.observe(total=total)
total.update(total + aici.sampled())
start = aici.Label()
await aici.gen_text(max_tokens=3)
await aici.backtrack(1 + await aici.fork(2))
with aici.set_logits(-x):
    await aici.gen_text(regex="[a-z]{2}")
steps = [(step.token, step.observed["total"]) for step in start.steps_since()]
aici.set_result(list((await aici.gather(steps)).values()))"""
    forks = run(program(body), temperature=1).result
    assert [len(steps) for steps in forks] == [4, 3]
    for tokens, totals in (zip(*steps, strict=True) for steps in forks):
        assert totals == pytest.approx(0.1 + np.cumsum([0, *tokens[:-1]]))


def test_a_follower_gets_forced_text_and_goes_back_with_its_leader():
    body = """await aici.FixedTokens("12")
aici.set_logits(aici.follower("other").logits())
await aici.FixedTokens("3")
first = await aici.NextToken()
await aici.backtrack(3)
aici.set_result(first + await aici.NextToken() + await aici.NextToken())"""
    first, second, third = run(program(body)).result
    assert [first, second] == [model(list(b"other3")).argmax(), model(list(b"other")).argmax()]
    assert third == model([*b"other", second]).argmax()


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("aici.set_logits(x.log())", "main.py:6 gave NaN"),
        ("aici.set_logits(x - math.inf)", "main.py:6 left no token"),
        ("aici.set_logits(x.abs() / 0)", "main.py:6 gave a largest logit of inf"),
        ("s = aici.State(0); s.update(s / s); aici.observe(s=s)", "main.py:6 made a state NaN"),
        ("aici.set_logits(x.max())", "main.py:6: the logits must be 258 floats, not one float"),
        ("aici.set_logits(x + x[aici.sampled()])", "cannot depend on the token that is sampled"),
        ("aici.set_logits(sum([x] * 5000))", "may have 256 operations"),
        ("aici.set_logits(sum(aici.State(i) for i in range(17)) + x)", "may have 16 states"),
        ("aici.set_logits(x + aici.context())", "lengths differ"),
        ("aici.set_logits(aici.where(x, x, x))", "where cannot take 258 floats"),
        ("aici.set_logits(x if x > 0 else -x)", "a formula has no value yet"),
        ("aici.set_logits(x + 'a')", "a formula takes numbers"),
        ("aici.set_logits(x[x])", "index cannot take 258 floats and 258 floats"),
        ("aici.set_logits(3)", "takes a formula or None"),
        ("x.topk(259)", "k must be from 1 to 258"),
        ("aici.observe(row=x)", "row must be one number"),
        ("aici.context()[0]", "from its end"),
        ("aici.follower([])", "at least one token"),
        ("aici.observe(s=aici.State(0)); await aici.beams(2)", "state or a follower"),
        ("await aici.resample(-math.inf)", "every fork has a weight of 0"),
        ("await aici.resample(math.nan)", "log_weight must be"),
    ],
)
def test_a_fault_names_its_line(line, error):
    (fork,) = testing.run(program(f"{line}\nawait aici.NextToken()"), script=model).forks
    assert error in fork.error and ("main.py:6" in fork.error or "line 6" in fork.error)
    assert fork.text == ""


def test_a_program_beyond_the_memory_of_a_step_is_refused():
    body = "aici.observe(n=aici.context().repeat_lengths(255).max())\nawait aici.NextToken()"
    (fork,) = testing.run(program(body), logits_memory_mb=1).forks
    assert "main.py:6 needs 5 MiB, and --aici-logits-memory-mb is 1" in fork.error


def test_resample_at_the_limit_on_forks():
    body = """branch = await aici.fork(16)
weight = await aici.resample({3: math.log(6), 9: math.log(2)}.get(branch, -math.inf))
aici.set_result([weight, sorted((await aici.gather(branch)).values())])"""
    assert run(program(body)).result == [pytest.approx(math.log(0.5)), [3] * 12 + [9] * 4]


def test_every_calls_back_inside_leases_and_constraints():
    body = """lengths = []
with aici.every(3, lambda: lengths.append(len(aici.get_tokens()) - 2)):
    await aici.gen_text(max_tokens=7)
    await aici.gen_text(regex="[a-z]{6}")
aici.set_result(lengths)"""
    assert run(program(body)).result == [3, 6, 9, 12]


JAVASCRIPT = """import * as aici from "aici";
aici.start(async () => {
  await aici.getPrompt();
  const x = aici.logits(), count = new aici.State(0), start = new aici.Label();
  count.update(count.add(1));
  aici.track({ entropy: true, topK: 1 });
  aici.observe({ my_count: count, last: aici.context().slice(-2).at(1) });
  await aici.withLogits(aici.where(x.lt(x.topk(2).values.at(1)), x, -Infinity), () =>
    aici.gen({ maxTokens: 2 }));
  aici.observe();
  aici.setResult([start.stepsSince(), await aici.beams(2, { maxTokens: 1 })]);
  aici.setLogits(x.log());
  await aici.gen();
});"""


def test_javascript():
    source = Program("javascript", "main.js", JAVASCRIPT.encode())
    result = testing.run(source, prompt="ab", script=model)
    assert "the logit program at main.js:12 gave NaN" in result.forks[0].error
    (first, second), beams = result.result
    assert first["token"] == np.argsort(ROW)[-3] and first["top"][0][0] == ROW.argmax()
    assert first["droppedMass"] == pytest.approx(np.exp(np.sort(log_softmax(ROW))[-2:]).sum())
    assert second["observed"] == {"my_count": 1, "last": first["token"]}
    row = log_softmax(model(result.forks[0].token_ids))
    assert beams[0]["tokens"] == [row.argmax()] and math.isclose(
        beams[0]["score"], row.max(), abs_tol=1e-5
    )
