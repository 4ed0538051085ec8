"""What `modes` checks, on a real engine in this process. The reference is always an uncached plain
request on the same ids, or Transformers."""

import contextlib
import functools
import json
import math
import random
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

import pyaici
from tests import conformance
from tests.engine import tiny
from tests.engine.serving import main_of
from vllm_aici.backends.vllm.engine.timing import Backoff
from vllm_aici.backends.vllm.worker import warmup
from vllm_aici.protocol import allows

PROGRAMS = Path(__file__).parents[1] / "programs"


class Engine:
    def __init__(self, mode, folder, real_model):
        self.mode, self.folder = mode, folder
        real = mode.model == "real"
        self.model = real_model
        if not real:
            self.model = tiny.build_model(mode.model, folder / "model", bool(mode.drafter))
        self.ids = (100, 20_000) if real else (2, tiny.NARROW_LOGITS)
        options = {
            "dtype": "float32",
            "enforce_eager": True,
            **({"max_num_seqs": 8} if mode.drafter else {}),
            "max_model_len": 384,
            "block_size": 32,
            "kv_cache_memory_bytes": 500_000_000 if real else 50_000_000,
            "distributed_executor_backend": "uni",
            "disable_log_stats": False,
            "additional_config": {"aici": {"store": str(folder / "store")}},
            **mode.engine,
        }
        if mode.drafter:
            drafter = tiny.build_drafter(mode.drafter, folder / "model", folder / "drafter")
            options["speculative_config"] = drafter
        copy = warmup.copy_kv_cache_blocks_inplace
        with mock.patch.object(warmup, "copy_kv_cache_blocks_inplace", wraps=copy) as copying:
            self.llm = LLM(self.model, **options)
        self.warmed_sizes = [len(call.args[2]) for call in copying.call_args_list]
        self.scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        self.driver = self.scheduler.aici
        self.computed = 0
        self.scheduler.schedule = functools.partial(self._watch, self.scheduler.schedule)
        is_async = type(self.scheduler).__name__ == "AiciAsyncScheduler"
        assert is_async == ("CPU_ASYNC_SCHEDULING" in mode.env)

    def _watch(self, schedule, *args):
        output = schedule(*args)
        self.computed += output.total_num_scheduled_tokens
        # vLLM copies blocks all at once on CUDA, and checks this only there.
        copies = output.kv_cache_block_copies or ()
        assert not {source for source, _ in copies} & {target for _, target in copies}
        return output

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()

    def prompt(self, seed, length):
        # It ends on a whole character, or vLLM's detokenizer repeats the prompt in the reply.
        return [*random.Random(seed).choices(range(*self.ids), k=length - 1), 30]

    def generate(self, prompts, params, salt=None, **options):
        salted = {"cache_salt": salt} if salt else {}
        inputs = [{"prompt_token_ids": prompt, **salted} for prompt in prompts]
        return self.llm.generate(inputs, params, use_tqdm=False, **options)

    def run(self, body, prompt=None, **sampling):
        """The reply to a program whose `main` is `body`."""
        params = controlled(main_of(body), **sampling)
        return self.generate([prompt or self.prompt(0, 10)], [params])[0].outputs[0]

    def metric(self, name):
        return sum(m.value for m in self.llm.get_metrics() if m.name == name)

    def assert_nothing_is_held(self):
        assert not self.driver.carriers
        assert not self.driver.sequences.by_sequence
        assert not self.driver.sequences.by_segment
        assert not self.scheduler.requests
        assert self.driver.context.num_sequences == 0
        assert self.scheduler.get_kv_cache_usage() == 0


def controlled(source, arg=None, **sampling):
    extra = {"controller": "pyctrl", "controller_arg": source, "controller_input": json.dumps(arg)}
    return SamplingParams(**{"temperature": 0, "max_tokens": None, **sampling}, extra_args=extra)


def result(output):
    reply = output.outputs[0]
    assert reply.finish_reason == "stop", reply.stop_reason
    return pyaici.result_of(reply)


def edit_at_random(engine, seeds, **options):
    source = conformance.SOURCE
    args = [conformance.argument(seed, engine.ids, engine.mode.edits) for seed in seeds]
    prompts = [engine.prompt(seed, engine.mode.prompt + 13 * (seed % 4)) for seed in seeds]
    if engine.mode.engine.get("scheduling_policy") == "priority":
        options["priority"] = [seed % 3 for seed in seeds]
    outputs = engine.generate(prompts, [controlled(source, arg) for arg in args], **options)
    return [result(output) for output in outputs]


def plain_logprobs(engine, samples, cached, **options):
    """For each sample: what a plain request picks under its mask, and the cache hit's length."""
    text = engine.driver.context.vocabulary.text_mask
    banned = {t: -100 for t in range(engine.driver.context.vocabulary.size) if not allows(text, t)}
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=1,
            ignore_eos=True,
            allowed_token_ids=allowed,
            logit_bias=None if allowed else banned,
            logprob_token_ids=[token],
            skip_reading_prefix_cache=not cached,
            detokenize=False,
        )
        for _, allowed, token, _ in samples
    ]
    outputs = engine.generate([context for context, *_ in samples], params, **options)
    return [
        (o.outputs[0].token_ids[0], o.outputs[0].logprobs[0], o.num_cached_tokens) for o in outputs
    ]


def compare_with_plain_requests(engine, runs, **options):
    samples = conformance.samples_of(runs)
    tolerance = engine.mode.tolerance
    # The cached ones go first, so that they read what the runs left there.
    from_cache = plain_logprobs(engine, samples, cached=True, **options)
    fresh = plain_logprobs(engine, samples, cached=False, **options)
    assert not any(hit for _, _, hit in fresh)
    answers = []
    for (*_, token, _), (best, expected, _), (_, cached, _) in zip(
        samples, fresh, from_cache, strict=True
    ):
        answers.append(conformance.Fresh(best, expected[best].logprob, expected[token].logprob))
        assert cached[token].logprob == pytest.approx(expected[token].logprob, abs=tolerance)
    exact = engine.mode.engine.get("dtype", "float32") == "float32"
    conformance.compare(samples, answers, tolerance, exact)
    return sum(hit for _, _, hit in from_cache)


def tokens_of(run):
    return [[sample[2] for sample in fork] for fork in run]


def random_edits(engine):
    runs = edit_at_random(engine, range(engine.mode.runs))
    assert any(len(forks) > 1 for forks in runs)
    hits = compare_with_plain_requests(engine, runs)
    assert (hits > 0) == engine.mode.engine.get("enable_prefix_caching", True)
    if "dtype" not in engine.mode.engine:
        assert tokens_of(edit_at_random(engine, [1])[0]) == tokens_of(runs[1])


def far_backtrack(engine):
    """A splice, a fork and a return to a label that the window has left, all from the cache."""
    body = """await aici.gen_tokens(regex="[a-z]+", max_tokens=2)
label = aici.Label()
for _ in range(2):
    await aici.FixedTokens("long enough to push the label out of any layer's window")
    await aici.gen_tokens(regex="[a-z]+", max_tokens=2)
await aici.FixedTokens("!", following=label)
await aici.FixedTokens("?" * await aici.fork(2))
before = list(aici.get_tokens())
(token,) = await aici.gen_tokens(max_tokens=1)
aici.set_result(list((await aici.gather([[before, None, token, None]])).values()))"""
    before = engine.computed
    reply = engine.run(body, engine.prompt(5, 90))
    # The prompt, two texts of 55 and six samples; and a few positions for logits and wrong guesses.
    assert 0 <= engine.computed - before - (90 + 110 + 6) <= 10, engine.computed - before
    compare_with_plain_requests(engine, [pyaici.result_of(reply)])


@contextlib.contextmanager
def foresights(engine):
    """Counts them. However busy the machine, no controller is late meanwhile."""
    extensions = engine.driver.sequences.extensions
    with (
        mock.patch.object(engine.driver._clock, "timeout_s", 10),
        mock.patch.object(Backoff, "on_late"),
        mock.patch.object(extensions, "on_draw", wraps=extensions.on_draw) as spy,
    ):
        yield spy


def foreseen_text(engine):
    """Forced text is computed after a token that the engine has yet to see."""
    body = """samples = []
aici.track(logprobs=True)
for index in range(6):
    before, label = list(aici.get_tokens()), aici.Label()
    options, text = list("abcdefgh"), ", and then"[: 1 + 3 * index]
    (token,) = await aici.gen_tokens(options=options, max_tokens=1, followed_by=text)
    samples.append([before, aici.tokenize("".join(options)), token, label.logprob_since()])
aici.set_result([samples])"""
    plain = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    params = [controlled(main_of(body))] * 2 + [plain] * 3
    with foresights(engine) as foreseen:
        outputs = engine.generate([engine.prompt(i, 25 + i) for i in range(5)], params)
    assert foreseen.call_count >= 8  # of 12; a recurrent state is saved at the end of a block
    compare_with_plain_requests(engine, [result(output) for output in outputs[:2]])

    # A penalty counts that token too, and so the bias decides among the letters that are left.
    body = """for _ in range(4):
    await aici.gen_tokens(options=list("abcd"), max_tokens=1, followed_by=",")"""
    letters = engine.driver.context.vocabulary.tokenize("abcd")
    bias = dict(zip(letters, (100, 80, 60, 40), strict=True))
    penalised = controlled(main_of(body), logit_bias=bias, repetition_penalty=100)
    with foresights(engine) as foreseen:
        assert engine.generate([[200] * 9], penalised)[0].outputs[0].text.endswith("a,b,c,d,")
    assert foreseen.called


def forced_text_in_place(engine):
    """Across the ends of several blocks, no position is computed twice."""
    body = """samples = []
aici.track(logprobs=True)
for index in range(12):
    before, label = list(aici.get_tokens()), aici.Label()
    (token,) = await aici.gen_tokens(options=list("abcdefgh"))
    samples.append([before, aici.tokenize("abcdefgh"), token, label.logprob_since()])
    await aici.FixedTokens("some text between the fields "[: 1 + 5 * index % 29] * (1 + index % 2))
aici.set_result([samples])"""
    before = engine.computed
    (samples,) = run = pyaici.result_of(engine.run(body, engine.prompt(77, 50)))
    assert engine.computed - before == len(samples[-1][0]) > 3 * 64
    compare_with_plain_requests(engine, [run])


LETTERS = 'await aici.gen_tokens(regex="[a-z]+", max_tokens={})\n'
FORCED = 'await aici.FixedTokens("x" * {})\n'
# After a prompt of 100 tokens: each program, and the positions that it needs with full attention.
EDITS = {
    "backtrack": (
        FORCED.format(110)
        + "label = aici.Label()\n"
        + FORCED.format(100)
        + LETTERS.format(2)
        + "await aici.FixedTokens('!', following=label)\n"
        + LETTERS.format(1),
        312,
    ),
    "fork": (FORCED.format(170) + "await aici.fork(4)\n" + LETTERS.format(1), 273),
    "fork after a draw": (
        FORCED.format(170) + LETTERS.format(2) + "await aici.fork(4)\n" + LETTERS.format(1),
        275,
    ),
    "ban": (
        FORCED.format(150)
        + 'with aici.ban(["ab"]) as ban:\n    await aici.gen_text(regex="[ac][bd]")\n'
        + "assert ban.rewinds == 1",
        253,
    ),
    "beams": (FORCED.format(150) + "await aici.beams(3, max_tokens=12)", 283),
}


def edit_costs(engine):
    """With recurrent layers, an edit computes at most a block more than with full attention."""
    is_recurrent = engine.driver.sequences.pins.recurrent
    letters = engine.driver.context.vocabulary.tokenize("ab")
    for seed, (name, (body, needed)) in enumerate(EDITS.items(), 40):
        before = engine.computed
        bias = dict.fromkeys(letters, 30) if name == "ban" else None
        reply = engine.run(body, engine.prompt(seed, 100), logit_bias=bias)
        assert reply.finish_reason == "stop", reply.stop_reason
        extra = engine.computed - before - needed
        print(f"{name}: {needed} + {extra} positions, in blocks of {engine.scheduler.block_size}")
        # A few positions are wrong guesses of the asynchronous scheduler.
        assert -4 <= extra <= 8 + is_recurrent * engine.scheduler.block_size, (name, extra)


def beside_a_drafter(engine):
    """A controller that lets the model write gets its reply, and the drafter saves it passes."""
    prompts = [engine.prompt(seed, 20 + 70 * seed) for seed in range(2)]
    body = """label = aici.Label()
before = list(aici.get_tokens())
tokens = await aici.gen_tokens(max_tokens=14)
samples = [[before + tokens[:i], None, t, None] for i, t in enumerate(tokens)]
await aici.backtrack(len(tokens) // 3)
await aici.fork(2)
before = list(aici.get_tokens())
tokens = await aici.gen_tokens(max_tokens=4)
samples += [[before + tokens[:i], None, t, None] for i, t in enumerate(tokens)]
aici.set_result([(await aici.gather(samples))[0]])"""
    accepted = engine.metric("vllm:spec_decode_num_accepted_tokens")
    runs = [result(output) for output in engine.generate(prompts, controlled(main_of(body)))]
    assert engine.metric("vllm:spec_decode_num_accepted_tokens") > accepted
    compare_with_plain_requests(engine, runs)


def preemption(engine):
    """Eight long prompts in a cache that holds two, a few tokens a step."""
    source = main_of(
        r'aici.set_result(await aici.gen_text(regex=r"[A-Z]{4}-\d{40}", max_tokens=50))'
    )
    before = engine.metric("vllm:num_preemptions")
    outputs = engine.generate([engine.prompt(i, 120) for i in range(8)], controlled(source))
    assert all(re.fullmatch(r"[A-Z]{4}-\d{40}", result(output)) for output in outputs)
    assert all(output.outputs[0].text == result(output) for output in outputs)
    assert engine.metric("vllm:num_preemptions") > before


def warm_up(engine):
    assert engine.warmed_sizes == [1, 2, 4, engine.mode.engine["max_num_seqs"]]


def numbers(engine):
    model = transformers.AutoModelForCausalLM.from_pretrained(engine.model, dtype=torch.float32)

    def logprobs_after(tokens):
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    prompt, forced = engine.prompt(1, 37), engine.prompt(2, 6)
    raw = logprobs_after(prompt + forced)[-1]
    text = engine.driver.context.vocabulary.text_mask
    allowed = torch.tensor([allows(text, token) for token in range(len(raw))])
    first, second = raw.masked_fill(~allowed, -math.inf).topk(2).indices.tolist()
    # On the real model, more entries than vLLM's own logit_bias can hold.
    bias = {token: -0.25 for token in range(engine.ids[0], min(engine.ids[1], 3000))}
    bias |= {first: -math.inf, second: -1.5}
    arg = {"forced": forced, "texts": [" yes", " no thanks", "!"]}
    arg["bias"] = [[token, str(value)] for token, value in bias.items()]
    source = (PROGRAMS / "numbers.py").read_text()
    got = result(engine.generate([prompt], controlled(source, arg))[0])

    def close(value):
        return pytest.approx(float(value), abs=engine.mode.tolerance)

    top = raw.topk(5)
    assert got["top"] == [[int(t), close(v)] for v, t in zip(*top, strict=True)]
    for tokens, score in zip(got["continuations"], got["scores"], strict=True):
        rows = logprobs_after(prompt + forced + tokens)[-len(tokens) - 1 : -1]
        assert score == close(rows[range(len(tokens)), tokens].sum())
    biased = raw.masked_fill(~allowed, -math.inf)
    biased[list(bias)] += torch.tensor(list(bias.values()))
    assert got["token"] == int(biased.argmax())
    assert got["logprob"] == close(raw[got["token"]])
    assert got["dropped_mass"] == close(1 - biased.exp().sum())
    assert got["length"] == len(forced) + 1


def forced_logprobs(engine):
    """Forced text is scored by a request of its own, once a window has left the prompt behind."""
    body = """for _ in range(2):
    await aici.gen_tokens(regex="[a-z]+", max_tokens=2)
    await aici.FixedTokens("long enough to push the prompt out of any layer's window")"""
    prompt = engine.prompt(6, 70)
    reply = engine.run(body, prompt, logprobs=0)
    tokens = list(reply.token_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(engine.model, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    expected = rows.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    got = [step[token].logprob for step, token in zip(reply.logprobs, tokens, strict=True)]
    assert len(got) > 100 and got == pytest.approx(expected, abs=engine.mode.tolerance)


def structured_neighbours(engine):
    """vLLM's own masks and ours share one bitmask."""
    prompts = [engine.prompt(i, 20) for i in range(4)]
    regex = StructuredOutputsParams(regex="[a-f]{12}")
    theirs = SamplingParams(temperature=0, max_tokens=20, structured_outputs=regex)
    plain = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    ours = controlled(main_of('await aici.gen_text(regex="[0-9]{12}")'))
    params = [ours, theirs, plain, ours]
    mixed = [output.outputs[0] for output in engine.generate(prompts, params)]
    for prompt, alone, output in zip(prompts, params, mixed, strict=True):
        assert engine.generate([prompt], [alone])[0].outputs[0].token_ids == output.token_ids
    assert re.fullmatch("[0-9]{12}", mixed[0].text)
    assert re.fullmatch("[a-f]{12}", mixed[1].text)


def seeds(engine):
    """Forks and retries differ from each other, and repeat exactly whatever the timing."""
    body = """import random, time
label = aici.Label()
await aici.fork(3)
tries = []
for _ in range(2):
    tries.append([])
    for _ in range(6):
        until = time.monotonic() + random.SystemRandom().choice([0, 0, 0.04])
        while time.monotonic() < until:
            pass
        tries[-1] += await aici.gen_tokens(regex="[a-z]", max_tokens=1)
    await aici.FixedTokens("", following=label)
aici.set_result(sorted(sum((await aici.gather(tries)).values(), [])))"""
    params = [controlled(main_of(body), temperature=1.5, seed=seed) for seed in (7, 7, 8)]
    first, again, other = map(result, engine.generate([engine.prompt(0, 10)] * 3, params))
    assert first == again != other
    assert len(set(map(tuple, first))) == 6


def vocabulary_edges(engine):
    """The logits are wider than the tokenizer, and the model has two EOS ids."""
    reply = engine.run(
        "tokens = []\nfor _ in range(150):\n    tokens += await aici.NextToken()\n"
        "aici.set_result(tokens)",
        temperature=2,
        seed=0,
    )
    assert max(pyaici.result_of(reply)) < tiny.NUM_TOKENS
    for eos in 0, 1:
        bias = {eos: 100}
        reply = engine.run(r'await aici.gen_text(regex=r"\[[a-z]{12}\]")', logit_bias=bias)
        assert re.fullmatch(r"\[[a-z]{12}\]", reply.text)
        reply = engine.run('await aici.gen_text(regex="[a-z ]+", max_tokens=200)', logit_bias=bias)
        assert len(reply.text) == 1
    for narrow in {"top_k": 1}, {"top_p": 0.01}:
        choice = 'await aici.gen_text(options=["Q", "Z"])'
        assert engine.run(choice, temperature=1, **narrow).text == engine.run(choice).text
    banned = "aici.set_sampling(logit_bias={t: float('-inf') for t in aici.tokenize('QZ')})\n"
    assert "allow no token" in engine.run(banned + choice).stop_reason
    # Sampling up to the very end of the context, and a splice beyond it.
    for ending in (
        "await aici.gen_text(regex='[a-z]{99}', max_tokens=99)",
        "await aici.FixedTokens('x' * 99)",
    ):
        reply = engine.run(ending, engine.prompt(0, 370))
        assert (reply.finish_reason, len(reply.token_ids)) == ("length", 14)


def tokens_in_flight(engine):
    """A controller whose every mask depends on the token before sees real ids, all of them."""
    body = """seen = []
class NotAgain(aici.NextToken):
    def mid_process(self):
        mask = aici.TokenSet()
        for token in {70, 71, 72} - set(seen[-1:]):
            mask[token] = True
        return aici.MidProcessResult.bias(mask)
for _ in range(20):
    seen += await NotAgain()
aici.set_result(seen)"""
    reply = engine.run(body, logit_bias={70: 50})
    assert pyaici.result_of(reply) == list(reply.token_ids)
    assert list(reply.token_ids[::2]) == [70] * 10
    assert 70 not in reply.token_ids[1::2]


def narrow_logits(engine):
    """The tokenizer has ids that the model lacks."""
    body = "aici.set_result([(await aici.NextToken())[0] for _ in range(100)])"
    assert max(pyaici.result_of(engine.run(body, temperature=2))) < tiny.NARROW_LOGITS
    assert engine.run(f"await aici.FixedTokens([{tiny.NARROW_LOGITS}])").finish_reason == "error"


def penalties(engine):
    """Tokens from before an edit still count."""
    prompt, sampling = (
        engine.prompt(3, 10),
        {"frequency_penalty": 2.0, "logit_bias": {70: 9, 71: 9}},
    )
    allowed = SamplingParams(temperature=0, max_tokens=16, allowed_token_ids=[70, 71], **sampling)
    expected = engine.generate([prompt], allowed)[0].outputs[0]
    assert len(set(expected.token_ids)) == 2
    letters = "".join(set(expected.text))
    body = f"""for _ in range(16):
    await aici.gen_text(regex="[{letters}]", max_tokens=1)
    await aici.FixedTokens("x")
    await aici.backtrack(1)"""
    assert engine.run(body, prompt, **sampling).text == expected.text


def low_temperatures(engine):
    choice = 'await aici.gen_text(options=["north", "south"], temperature={})'
    greedy = engine.run(choice.format(0)).text
    assert greedy in ("north", "south")
    for temperature in 1e-7, 2e-5, 2e-4, 0.009:
        assert engine.run(choice.format(temperature)).text == greedy
    assert engine.run(choice.format(0.01)).text in ("north", "south")


def greedy_truncation(engine):
    """vLLM resets these in a greedy request."""
    body = "await aici.gen_text(max_tokens=8, temperature={})"
    greedy = engine.run(body.format(0)).token_ids
    assert engine.run(body.format(2), seed=1).token_ids != greedy
    for truncation in {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}:
        assert engine.run(body.format(2), seed=1, **truncation).token_ids == greedy


def cached_prompt_tokens(engine, **options):
    body = "label = aici.Label()\nawait aici.fork(2)\nawait aici.gen_text(max_tokens=2)\n"
    body += "await aici.FixedTokens('x', following=label)\nawait aici.gen_text(max_tokens=1)"
    params = controlled(main_of(body))
    return engine.generate([engine.prompt(99, 70)], params, **options)[0].num_cached_tokens


def salts(engine):
    hits = [cached_prompt_tokens(engine, salt=salt) for salt in ("red", None, "blue", "red")]
    assert hits == [0, 0, 0, 64]


def adapters(engine):
    red, blue = (
        LoRARequest(name, i, tiny.build_adapter(i, engine.folder / name))
        for i, name in enumerate(["red", "blue"], 1)
    )
    variants = [{"lora_request": red}, {"lora_request": blue}, {"salt": "red"}]
    assert [cached_prompt_tokens(engine, **variant) for variant in variants * 2] == [0] * 3 + [
        64
    ] * 3
    tokens = []
    for variant in variants:
        runs = edit_at_random(engine, [0, 1], **variant)
        compare_with_plain_requests(engine, runs, **variant)
        tokens.append(json.dumps([tokens_of(run) for run in runs]))
    assert len(set(tokens)) == 3


def other_plugins(engine):
    """Another plugin's logits processor gets its own arguments, before an edit and after it."""

    class Favourite(LogitsProcessor):
        def __init__(self):
            self.tokens = {}

        def add_request(self, req_idx, sampling_params):
            self.tokens[req_idx] = (sampling_params.extra_args or {}).get("favourite")
            return self.tokens[req_idx] is not None

        def apply(self, logits, ctx):
            for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
                if self.tokens[slot] is not None:
                    logits[row, self.tokens[slot]] += 100
            return logits

    (processors,) = engine.llm.collective_rpc(lambda w: w.model_runner.sampler.logits_processors)
    processors.append(Favourite())
    draws = "await aici.gen_tokens(max_tokens=3)\n"
    params = controlled(main_of(f"label = aici.Label()\n{draws}await aici.backtrack(2)\n{draws}"))
    params.extra_args["favourite"] = 77
    assert list(engine.generate([engine.prompt(0, 9)], params)[0].outputs[0].token_ids) == [77] * 4
    processors.pop()


def scored_rows(engine):
    """`score` runs the model's head on its own positions, and not on a neighbour's prompt."""
    (model,) = engine.llm.collective_rpc(lambda worker: worker.model_runner.model)
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
    prompts = [engine.prompt(60, 200), engine.prompt(61, 9)]
    with mock.patch.object(model, "compute_logits", wraps=model.compute_logits) as head:
        _, beside = engine.generate(prompts, [SamplingParams(max_tokens=1), scoring])
    assert max(len(call.args[0]) for call in head.call_args_list) == 9
    (alone,) = engine.generate(prompts[1:], scoring)
    for token, *rows in zip(prompts[1], beside.prompt_logprobs, alone.prompt_logprobs, strict=True):
        if rows[0] is not None:
            assert rows[0][token].logprob == pytest.approx(rows[1][token].logprob, abs=1e-4)


def logprobs_of_neighbours(engine):
    """vLLM finds a request's log probabilities by its place in a batch of outputs."""
    plain = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2)
    ours = controlled(main_of("await aici.gen_text(regex='[a-z]{8}')"), logprobs=5)
    prompts, params = [engine.prompt(70 + i, 12) for i in range(4)], [ours, plain] * 2
    for prompt, each, mixed in zip(prompts, params, engine.generate(prompts, params), strict=True):
        alone = engine.generate([prompt], each)[0].outputs[0]
        assert len(alone.logprobs) >= 8
        for got, expected in zip(mixed.outputs[0].logprobs, alone.logprobs, strict=True):
            values = {token: entry.logprob for token, entry in expected.items()}
            assert {t: e.logprob for t, e in got.items()} == pytest.approx(values, abs=1e-3)


def offline_errors(engine):
    """A failure costs the batch nothing but that one reply."""
    params = [controlled(main_of(body)) for body in ("1 / 0", "await aici.FixedTokens('fine')")]
    failed, fine = (o.outputs[0] for o in engine.generate([engine.prompt(0, 5)] * 2, params))
    assert failed.finish_reason == "error"
    assert "line 4, in main\n    1 / 0" in failed.stop_reason
    assert "ZeroDivisionError" in failed.stop_reason
    assert fine.text == "fine"


def unresolved_names(engine):
    """As from a front end that is not vLLM's Python one."""
    processor = engine.llm.llm_engine.input_processor
    with mock.patch.object(processor, "process_inputs", processor.aici._process_inputs):
        assert "cannot run controllers" in engine.run("pass").stop_reason
    plain = SamplingParams(max_tokens=3, ignore_eos=True, extra_args={"controller": "none"})
    assert len(engine.generate([engine.prompt(0, 5)], plain)[0].outputs[0].token_ids) == 3


def speculation(engine):
    """Drafts that would break a mask are rejected, and plain requests go on speculating."""
    tokenize = engine.driver.context.vocabulary.tokenize
    prompt, letter = tokenize("id: none\n" * 5 + "i"), tokenize("a")[0]
    body = r'await aici.FixedTokens("d:")' + "\n" + r'await aici.gen_text(regex=r" \d{3}")'
    repeating = {"max_tokens": 12, "logit_bias": {letter: 100}}
    plain = SamplingParams(temperature=0, **repeating)
    leased = controlled(main_of("await aici.gen_text(max_tokens=11)"), **repeating)
    accepted = engine.metric("vllm:spec_decode_num_accepted_tokens")
    masked, free = engine.generate([prompt, [letter] * 8], [controlled(main_of(body)), plain])
    assert re.fullmatch(r"d: \d{3}", masked.outputs[0].text)
    assert free.outputs[0].text == "a" * 12
    assert accepted < (accepted := engine.metric("vllm:spec_decode_num_accepted_tokens"))
    assert engine.generate([[letter] * 8], leased)[0].outputs[0].text == "a" * 11
    assert accepted < (accepted := engine.metric("vllm:spec_decode_num_accepted_tokens"))
    # The drafts are more letters, also where the grammar has gone on to digits. No two of its
    # masks are alike, and a draw under the wrong one would cost a segment.
    regex = "".join(f"[a{other}]" for other in "bcdefghijk") + "[0-9]{2}"
    body = f"await aici.gen_text(regex={regex!r})"
    first = next(engine.driver.sequences.factory._ids)
    (ours,) = engine.generate([[letter] * 8], controlled(main_of(body), **repeating))
    assert accepted + 5 <= engine.metric("vllm:spec_decode_num_accepted_tokens")
    assert next(engine.driver.sequences.factory._ids) == first + 2
    assert re.fullmatch(r"a{10}\d\d", ours.outputs[0].text)
