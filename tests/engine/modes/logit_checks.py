"""What `modes` checks of logit programs, on a real engine. The references are Transformers, and
the plain NumPy rules of `sampler_rules`."""

import functools
import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from vllm import SamplingParams

import pyaici
from tests import sampler_rules as rules
from tests.engine import tiny
from tests.engine.serving import main_of
from vllm_aici.protocol import allows

EOS = [0, 1]
UNUSED = list(range(tiny.NUM_TOKENS, tiny.SIZES["vocab_size"]))


@functools.cache
def reference(engine):
    return transformers.AutoModelForCausalLM.from_pretrained(engine.model, dtype=torch.float32)


def rows_before(engine, prompt, tokens):
    with torch.no_grad():
        rows = reference(engine)(torch.tensor([prompt + tokens[:-1]])).logits[0]
    return rows[len(prompt) - 1 :].double().numpy()


def valid(engine):
    vocabulary = engine.driver.context.vocabulary
    return np.array([allows(vocabulary.valid_mask, token) for token in range(vocabulary.size)])


def hf_generate(engine, prompt, count, **options):
    return reference(engine).generate(
        torch.tensor([prompt]),
        **{"max_new_tokens": count, "do_sample": False, "eos_token_id": EOS, "pad_token_id": 0},
        **{"suppress_tokens": UNUSED, "return_dict_in_generate": True, **options},
    )


def stack(*entries, **sampling):
    """An entry is a name and its argument, or the source of a program."""
    items = [
        {"name": "pyctrl", "arg": e} if isinstance(e, str) else {"name": e[0], "arg": e[1]}
        for e in entries
    ]
    sampling = {"temperature": 0, "max_tokens": 16, **sampling}
    return SamplingParams(**sampling, extra_args={"controllers": json.dumps(items)})


def results(engine, prompts, params):
    replies = [output.outputs[0] for output in engine.generate(prompts, params)]
    assert all(reply.finish_reason != "error" for reply in replies), replies
    return [pyaici.result_of(reply) for reply in replies]


def looping(engine, seed):
    return engine.prompt(seed, 7) * 3 + engine.prompt(seed + 1, 2 + seed)


def samplers(engine):
    """All in one batch, with two constants for a shape, beside a plain request."""
    count = engine.mode.edits
    cases = [
        (("top-n-sigma", {"n": 1}), rules.top_n_sigma(1), 1),
        (("top-n-sigma", {"n": 2.5}), rules.top_n_sigma(2.5), 1),
        (("typical", {"mass": 0.5}), rules.typical(0.5), 1),
        (("xtc", {"threshold": 0.02, "probability": 1}), rules.xtc(0.02), 0),
        (("mirostat", {"tau": 3, "eta": 0.5}), rules.mirostat(3, 0.5), 1),
        (("dry", {"allowed_length": 1, "breakers": []}), rules.dry(0.8, 1.75, 1, ()), 0),
        (("no-repeat-ngram", {"n": 2}), rules.no_repeat_ngram(2), 0),
    ]
    prompts = [looping(engine, seed) for seed in range(len(cases))]
    params = [
        stack(rules.RECORDER, entry, temperature=temperature, seed=1, max_tokens=count)
        for entry, _, temperature in cases
    ]
    plain = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    *got, beside = engine.generate([*prompts, prompts[0]], [*params, plain])
    for (entry, rule, temperature), prompt, output in zip(cases, prompts, got, strict=True):
        steps = pyaici.result_of(output.outputs[0])
        rows = rows_before(engine, prompt, [token for token, _ in steps])
        rules.check_steps(steps, prompt, rows, rule, not temperature, valid(engine))
        if entry[0] == "typical":
            masked = torch.tensor(rules.keeping(rows, valid(engine)))
            theirs = transformers.TypicalLogitsWarper(0.5)(None, masked).isfinite()
            masses = (torch.tensor(rows).softmax(-1) * theirs).sum(-1).log().tolist()
            assert [kept for _, kept in steps] == pytest.approx(masses, abs=2e-3)
    theirs = hf_generate(engine, prompts[-1], count, no_repeat_ngram_size=2).sequences[0].tolist()
    assert prompts[-1] + [token for token, _ in steps] == theirs
    tokens = list(beside.outputs[0].token_ids)
    assert rows_before(engine, prompts[0], tokens).argmax(1).tolist() == tokens


def readouts(engine):
    body = """aici.track(entropy=True, top_k=3)
aici.observe(length=aici.position(), own=aici.logits(raw=True).log_softmax()[aici.sampled()])
start = aici.Label()
await aici.sample_until(max_tokens=6)
steps = start.steps_since()
aici.set_result([[s.token, s.logprob, s.entropy, s.top, s.observed] for s in steps])"""
    prompt = engine.prompt(4, 12)
    (steps,) = results(engine, [prompt], stack(main_of(body), temperature=0.7, seed=3))
    rows = rows_before(engine, prompt, [step[0] for step in steps])
    close = functools.partial(pytest.approx, abs=engine.mode.tolerance)
    for length, (step, row) in enumerate(zip(steps, rows, strict=True), len(prompt)):
        token, logprob, entropy, top, observed = step
        logprobs = rules.log_softmax(row)
        assert logprob == close(logprobs[token])
        assert entropy == close(-(np.exp(logprobs) * logprobs).sum())
        assert top == [[t, close(logprobs[t])] for t in np.argsort(-row)[:3]]
        assert observed == {"length": length, "own": close(logprob)}


def changes_of_sampling(engine):
    """A new bias or temperature for each token holds, and starts no segment."""
    body = """await aici.GetPrompt()
aici.set_sampling(temperature=1)
tokens = await aici.NextToken()
for i in range(8):
    bias = {70 + i: 40.0, 90: 39.0} if i % 2 else {70 + i: 500.0}
    aici.set_sampling(temperature=0 if i % 2 else 0.5 + i / 8, logit_bias=bias)
    tokens += await aici.NextToken()
aici.set_result(tokens)"""
    prompt, add = engine.prompt(5, 9), engine.scheduler.add_request
    driver = engine.driver
    # A late answer would rightly cost a segment, so the engine waits for each.
    with (
        mock.patch.object(engine.scheduler, "add_request", wraps=add) as adding,
        mock.patch.object(driver._clock, "timeout_s", 5),
    ):
        (tokens,) = results(engine, [prompt], stack(main_of(body), seed=0))
    assert adding.call_count == 2  # the carrier, and one segment
    for i, row in enumerate(rows_before(engine, prompt, tokens)[1:]):
        assert tokens[1 + i] == (90 if i % 2 and row[90] - 1 > row[70 + i] else 70 + i)


def small_numbers(engine):
    """A small difference between biases holds, and so does a mass that float32 cannot."""
    body = """import math
x, ids = aici.logits(), aici.token_ids()
aici.set_sampling(logit_bias={70: 20, 71: 20.05})
aici.observe(gap=(x - aici.logits(raw=True))[[70, 71]].std() * 2)
start = aici.Label()
await aici.NextToken()
aici.set_sampling(logit_bias=dict.fromkeys(range(258), -200))
await aici.NextToken()
first, second = start.steps_since()
aici.set_result([first.observed["gap"], second.log_kept_mass])"""
    ((gap, log_kept),) = results(engine, [engine.prompt(0, 9)], stack(main_of(body)))
    assert gap == pytest.approx(0.05, abs=1e-4)
    assert -202 < log_kept < -200


def bad_rows(engine):
    """Each fails its own fork with its line, and the request beside them goes on unchanged."""
    faults = {
        "(x - 100).log()": "gave NaN",
        "x.masked_fill(x < 1e9, float('-inf'))": "left no token",
        "x.abs() * 1e38": "largest logit",
    }
    wild = "x + x[(x * 1e30).long() * 7 % (aici.position() * 0)] * 0 * x[aici.position() - 10**9]"
    programs = [
        main_of(f"x = aici.logits(raw=True)\naici.set_logits({formula})\nawait aici.rest()")
        for formula in (*faults, wild)
    ]
    prompt, plain = engine.prompt(6, 9), SamplingParams(temperature=0, max_tokens=8)
    params = [stack(source, temperature=0.5, top_p=0.9, max_tokens=8) for source in programs]
    *failed, clamped, beside = engine.generate([prompt] * 5, [*params, plain])
    for output, error in zip(failed, faults.values(), strict=True):
        assert "the logit program at controller.py:5" in output.outputs[0].stop_reason
        assert error in output.outputs[0].stop_reason
    assert clamped.outputs[0].finish_reason != "error"
    assert beside.outputs[0].token_ids == engine.generate([prompt], plain)[0].outputs[0].token_ids


# Takes its tokens in pieces, in two forks, and takes some back.
EDITING = """await aici.GetPrompt()
aici.track(dropped_mass=True)
start = aici.Label()
await aici.sample_until(max_tokens=3)
branch = await aici.fork(2)
await aici.sample_until(max_tokens=3 + branch)
await aici.backtrack(2)
await aici.NextToken()
await aici.sample_until(max_tokens=4)
steps = [[step.token, step.log_kept_mass] for step in start.steps_since()]
aici.set_result(list((await aici.gather(steps)).values()))"""


def state_follows_edits(engine):
    prompts = [engine.prompt(seed, 100) for seed in range(engine.mode.runs // 2)]
    params = stack(("mirostat", {"tau": 3, "eta": 0.5}), main_of(EDITING), temperature=1, seed=2)
    for prompt, forks in zip(prompts, results(engine, prompts, params), strict=True):
        assert len(forks) == 2
        for steps in forks:
            rows = rows_before(engine, prompt, [token for token, _ in steps])
            rules.check_steps(steps, prompt, rows, rules.mirostat(3, 0.5), False, valid(engine))


def guidance(engine):
    tokenize, count = engine.driver.context.vocabulary.tokenize, min(12, engine.mode.edits)
    negatives = ["No.", "Something much longer than the prompt, and than a step. " * 2]
    cases = [
        (engine.prompt(i, 90 - 70 * (i % 2)), negatives[i % 2])
        for i in range(min(4, engine.mode.runs))
    ]
    inner = [rules.RECORDER] * 2 + [main_of(EDITING)] * 2
    params = [
        stack(("cfg", {"negative_prompt": text, "scale": 3}), inner[i % 4], max_tokens=count)
        for i, (_, text) in enumerate(cases)
    ]
    for i, got in enumerate(results(engine, [prompt for prompt, _ in cases], params)):
        prompt, text = cases[i]
        negative = torch.tensor([tokenize(text)])
        theirs = hf_generate(engine, prompt, count, guidance_scale=3, negative_prompt_ids=negative)
        expected = theirs.sequences[0, len(prompt) :].tolist()
        assert expected != rows_before(engine, prompt, expected).argmax(1).tolist()
        if i % 4 < 2:
            assert [token for token, _ in got] == expected
        elif len(expected) == count:  # the program goes on past an EOS
            for steps in got:
                assert [token for token, _ in steps] == expected[: len(steps)]


def one_pass_a_token(engine):
    with mock.patch.object(engine.driver.host, "remove", wraps=engine.driver.host.remove) as ended:
        for entry in ("cfg", {"negative_prompt": "No."}), ("mirostat", {}), ("dry", {}):
            params = stack(entry, logit_bias=dict.fromkeys(EOS, -100))
            engine.generate([engine.prompt(7, 9)], params)
            assert ended.call_args.args[0].usage.steps == 16


def beam_search(engine):
    count = engine.mode.edits // 2
    # The bias makes some beams end early. It counts for the score on both sides.
    cases = [(3, 1.0, 0.0, 0), (8, 0.0, 3.0, 0), (4, 2.0, 3.0, 2)][: engine.mode.runs // 2]
    for seed, (width, penalty, bias, ngram) in enumerate(cases):
        prompt = looping(engine, seed) * 2
        entries = [("no-repeat-ngram", {"n": ngram})] * bool(ngram)
        entries += [("beam-search", {"width": width, "length_penalty": penalty})]
        params = stack(*entries, max_tokens=count, logit_bias={1: bias})
        remove = engine.driver.host.remove
        with mock.patch.object(engine.driver.host, "remove", wraps=remove) as ended:
            (got,) = results(engine, [prompt], params)
        theirs = hf_generate(
            engine,
            prompt,
            count,
            **{"num_beams": width, "num_return_sequences": width, "length_penalty": penalty},
            **{"sequence_bias": [[[1], bias]], "no_repeat_ngram_size": ngram},
            output_scores=True,
        )
        for beam, ids in zip(got["beams"], theirs.sequences.tolist(), strict=True):
            end = len(prompt) + len(beam["tokens"])
            assert prompt + beam["tokens"] == ids[:end] and set(ids[end:]) <= set(EOS)
        scores = theirs.sequences_scores.tolist()
        assert [beam["score"] for beam in got["beams"]] == pytest.approx(scores, abs=2e-3)
        # A small cache loses pins, and vLLM pads each new request of one token with drafts.
        if not engine.mode.engine.keys() & {"num_gpu_blocks_override", "speculative_config"}:
            computed = ended.call_args.args[0].usage.computed_tokens
            assert computed <= len(prompt) + width * (count - 1)


def budget(engine):
    """With memory for two rows a step, six runs take turns and lose nothing."""
    from vllm_aici.backends.vllm.engine.decoding import budget
    from vllm_aici.backends.vllm.worker.processor import ProgramProcessor

    prompts = [looping(engine, seed) for seed in range(6)]
    params = stack(rules.RECORDER, ("no-repeat-ngram", {"n": 2}), max_tokens=8)
    expected = [[token for token, _ in steps] for steps in results(engine, prompts, params)]
    half = engine.driver.context.config.logits_memory_bytes // 2
    begin = ProgramProcessor.begin
    with (
        mock.patch.object(budget, "row_cost", return_value=(half - 9999, 0)),
        mock.patch.object(ProgramProcessor, "begin", autospec=True, side_effect=begin) as steps,
    ):
        got = results(engine, prompts, params)
    assert [[token for token, _ in steps] for steps in got] == expected
    assert max(len(call.args[1].instructed) for call in steps.call_args_list) == 2


def drafts_under_formulas(engine):
    """The bias makes the model repeat itself, so drafts are right until the rule steps in."""
    prompt = [70, 71, 72] * 2
    cycle = """x, tokens = aici.logits(), aici.context()
aici.set_logits(x + 50 * (aici.token_ids() == 70 + (tokens[-1] - 69) % 3))
await aici.rest()"""
    params = stack(rules.RECORDER, main_of(cycle), ("no-repeat-ngram", {"n": 12}), max_tokens=12)
    accepted = engine.metric("vllm:spec_decode_num_accepted_tokens")
    (steps,) = results(engine, [prompt], params)
    assert engine.metric("vllm:spec_decode_num_accepted_tokens") > accepted

    def rule(x, tokens):
        wanted = np.arange(len(x)) == 70 + (tokens[-1] - 69) % 3
        return rules.no_repeat_ngram(12)(x + 50 * wanted, tokens)

    tokens = [token for token, _ in steps]
    rules.check_steps(steps, prompt, rows_before(engine, prompt, tokens), rule, True, valid(engine))
    assert tokens[:8] == (prompt * 2)[:8] and tokens[8] != 72


def nothing_compiles(engine):
    """On a fresh engine. A compilation would stall every other request for seconds."""
    compiled = dict(torch._dynamo.utils.counters["stats"])
    params = [
        stack(("classify", {"labels": ["a", "bb", "a longer label"], "end": "."})),
        stack(main_of("await aici.score(['a'])\nawait aici.top_logprobs(2)")),
        stack(("typical", {}), ("dry", {}), temperature=1, min_p=0.1, top_k=5),
    ]
    for one in params:
        assert engine.generate([engine.prompt(8, 20)], one)[0].outputs[0].finish_reason != "error"
    assert torch._dynamo.utils.counters["stats"] == compiled


def weighted_particles(engine):
    """With so few texts allowed, 16 particles estimate their mass closely."""
    prompt, (a, b) = engine.prompt(9, 8), engine.driver.context.vocabulary.tokenize("ab")
    texts = [[first, eos] for first in (a, b) for eos in EOS]
    rows = [map(rules.log_softmax, rows_before(engine, prompt, text)) for text in texts]
    mass = sum(math.exp(x[s] + y[t]) for (x, y), (s, t) in zip(rows, texts, strict=True))
    params = stack(("smc", {"particles": 16, "regex": "[ab]", "interval": 1}), seed=0)
    (got,) = results(engine, [prompt], params)
    assert got["log_evidence"] == pytest.approx(math.log(mass), abs=0.5)
    (got,) = results(engine, [prompt], stack(("vote", {"n": 3}), max_tokens=4, seed=0))
    assert got["answer"] in got["votes"]
