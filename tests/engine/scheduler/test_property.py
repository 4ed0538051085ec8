"""Random controllers and plain requests on vLLM's real scheduler, checked against an oracle.

AICI_PROPERTY_EXAMPLES sets how many histories are tried.
"""

import os
from dataclasses import replace

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec.structs import replace as replace_fields
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from tests.engine.scheduler.test_caches import LAYERS
from tests.engine.scripted.engine import EOS, Engine, Mode
from tests.engine.scripted.guests import (
    Branch,
    Foretell,
    Grammar,
    Hang,
    Script,
    banning,
    choose,
    mask_of,
    program,
)
from vllm_aici import protocol as p
from vllm_aici.backends.vllm.compat import IS_0_35
from vllm_aici.backends.vllm.engine.decoding.followers import CANNOT_FIT

one_of = st.sampled_from

SCHEDULING = [
    ("prefill_schedule_interval", 3),
    ("long_prefill_token_threshold", 3),
    ("cache_aware_admission_window", 4),
    ("scheduler_reserve_full_isl", False),
    ("watermark", 0.2),
]
fields_of_modes = dict(
    in_flight=one_of([1, 2, 2, 3]),
    drafts=one_of([0, 0, 2]),
    block_size=one_of([4, 2, 8]),
    spare_blocks=one_of([0, 1, 2, 4, 200]),
    max_model_len=one_of([40, 16, 23]),
    max_num_seqs=one_of([8, 1, 2, 4]),
    token_budget=one_of([64, 4, 9]),
    caching=one_of([True, True, True, False]),
    stages=one_of([1, 1, 1, 2, 3]),
    policy=one_of(["fcfs", "priority"]),
    step_s=one_of([0.01, 0.001, 0.1]),
    max_sequences=one_of([0, 2, 16]),
    own_process=one_of([True, True, False]),
    scheduling=st.lists(one_of(SCHEDULING), max_size=2).map(tuple),
)
attention_modes = st.builds(
    Mode,
    layers=one_of([("full",), ("full",), *LAYERS.values()]),
    offloads=one_of([False] * 5 + [True]),
    **fields_of_modes,
)
CACHE_FLAGS = [
    ("prefix_cache_retention_interval", None),
    ("enable_mamba_shared_prefix_checkpoint", True),
]
HYBRIDS = [("full", "recurrent")] * 3 + [("recurrent",), ("sliding", "recurrent")]
HYBRIDS += [("full", "sliding", "recurrent"), ("full", "sliding-large", "recurrent")]
hybrid_modes = st.builds(
    Mode,
    layers=one_of(HYBRIDS),
    match_unit=one_of([0, 1, 2]),
    # The scripted kernels save such states as 0.36 asks for them.
    checkpoints=st.just(False) if IS_0_35 else st.booleans(),
    cache=st.lists(one_of(CACHE_FLAGS), max_size=2).map(tuple),
    **fields_of_modes,
)


def as_vllm_accepts(mode):
    # The scripted drafter knows nothing of the steps that a pipeline has in flight.
    mode = replace(mode, drafts=0) if mode.stages > 1 else mode
    if "recurrent" in mode.layers:
        # With fewer, vLLM never admits a long request that has a hit inside a block.
        mode = replace(mode, spare_blocks=mode.spare_blocks + 2 + mode.drafts + mode.checkpoints)
    if not mode.caching:
        layers = ("full", "recurrent") if "recurrent" in mode.layers else mode.layers
        mode = replace(mode, layers=layers, checkpoints=False)
    return mode if mode.caching and "full" in mode.layers else replace(mode, match_unit=0)


# Few tokens, so that requests share prefixes.
texts = st.builds(
    lambda n, tail: [1] * n + tail, one_of([0, 1, 3, 8]), st.lists(one_of([1, 2]), max_size=4)
)
masks = one_of([None, None, mask_of(range(8)), mask_of(range(0, 32, 2)), mask_of([1, 2])])
samplings = one_of(
    [None] * 8
    + [p.Sampling(1.0, programs=(program(state=True),)), p.Sampling(2.0), p.Sampling(0.0)]
    + [p.Sampling(programs=(program(True, (1, 1, 2)), program(follower=(1,) * 7)))]
    + [p.Sampling(programs=(program(follower=(2,)),))]
    + [p.Sampling(), p.Sampling(1.0), p.Sampling(track=True), p.Sampling(bias=banning(2))]
)
common = {
    "mask": masks,
    "sampling": samplings,
    "hold": one_of([None, None, 0, 9]),
    "edit_likely": one_of([False, False, True]),
}
conditional = st.builds(p.Splice, one_of([0, 1]), texts, one_of([[], [1], [0, 2, 4, 6]]))
leases = st.builds(p.Lease, one_of([1, 3, 7, 100]), one_of([None, mask_of(range(0, 32, 3))]))
samples = st.builds(p.Sample, **common)
# A draw and the forced text after it, which is mostly what was foreseen.
fields = st.builds(
    lambda sample, lease, text, other: [
        replace_fields(sample, lease=lease, then=text),
        p.Splice(0, text if other is None else other),
    ],
    samples,
    st.none() | leases,
    texts,
    st.one_of(st.none(), st.none(), texts),
)
phrases = st.one_of(
    st.builds(lambda sample, count: [sample] * count, samples, st.integers(1, 6)),
    st.tuples(st.builds(Grammar, one_of([2, 5, 14]))),
    st.tuples(st.builds(Foretell, one_of([100, 7, 3])), st.builds(Grammar, one_of([5, 14]))),
    st.tuples(st.builds(Foretell, one_of([100, 7])), st.builds(p.Sample, lease=leases, **common)),
    st.tuples(st.builds(p.Sample, lease=leases, **common)),
    st.tuples(st.builds(p.Sample, splices=st.lists(conditional, max_size=2), **common)),
    st.tuples(st.builds(p.Splice, one_of([0, 0, 1, 2, 5, 100]), texts), samples),
    st.tuples(st.builds(p.Splice, one_of([0, 1, 3]), texts)),
    st.builds(lambda field, count: field * count, fields, one_of([1, 3])),
    st.tuples(st.builds(Branch, st.integers(2, 5), st.integers(0, 2)), samples),
    st.tuples(st.builds(Branch, st.integers(2, 3), st.integers(0, 2))),
    st.tuples(st.builds(p.Score, st.lists(texts, max_size=3)) | st.just(p.TopLogprobs(2))),
    st.tuples(st.builds(p.Beams, one_of([1, 3, 9]), one_of([0, 2, 6]))),
    st.tuples(
        one_of([p.Idle(), p.Gather(b"0"), p.Ask(b"0"), p.WaitVars(["x"]), p.WriteVar("x", b"")])
    ),
    st.tuples(
        one_of([p.WaitForks([1]), p.ReadVar("x"), p.CancelOthers(), p.Exit(cancelled=True), Hang()])
    ),
)
scripts = st.builds(
    Script,
    st.builds(
        lambda opening, rest: [step for phrase in (opening, *rest) for step in phrase],
        one_of([(), (), (), (p.SetPrompt([]),), (p.SetPrompt([1, 1, 1, 1, 2, 2]),)]),
        st.lists(phrases, min_size=2, max_size=8),
    ),
    st.lists(one_of([0.0, 0.0005, 0.004, 0.015, 0.06]), min_size=1, max_size=3).map(tuple),
)
lengths = one_of([None, None, 1, 6, 12])
priorities = st.integers(0, 2)
turns = one_of([1, 0, 2, 3, 7, 20])

EXPECTED_ERRORS = "killed", "every fork waits", "the run's cost"


class Serving(RuleBasedStateMachine):
    engine = None

    @initialize(mode=attention_modes.map(as_vllm_accepts))
    def start(self, mode):
        self.engine = Engine(mode)
        self.failed = False

    def open_clients(self):
        return [client for client in self.engine.clients.values() if not client.done]

    def turn(self, count):
        # After a failure the engine is in no state for `teardown` to check.
        self.failed = True
        for _ in range(count):
            self.engine.turn()
        self.failed = False

    @rule(script=scripts, prompt=texts, max_tokens=lengths, priority=priorities, count=turns)
    def run(self, script, prompt, max_tokens, priority, count):
        self.engine.run(script, prompt, max_tokens, priority)
        self.turn(count)

    @rule(script=st.none() | scripts, prompt=texts, reply=st.booleans(), count=turns)
    def other_run(self, script, prompt, reply, count):
        self.engine.run(script, prompt, reply=reply)
        self.turn(count)

    @rule(index=st.integers(0, 9), max_tokens=lengths, priority=priorities, count=turns)
    def plain(self, index, max_tokens, priority, count):
        """Repeat what a controller wrote, so as to read the blocks that it left in the cache."""
        known = [guest.context for guest in self.engine.pool.guests.values()] or [[1] * 9]
        prompt = known[index % len(known)][: self.engine.mode.max_model_len - 1] or [1]
        self.engine.plain(prompt, max_tokens, priority)
        self.turn(count)

    @rule(count=turns)
    def answer(self, count):
        for client in self.open_clients():
            self.engine.answer(client)
        self.turn(count)

    @precondition(lambda self: self.open_clients())
    @rule(index=st.integers(0, 9), how=one_of(["between", "during", "kill", "expire"]), count=turns)
    def interrupt(self, index, how, count):
        engine, clients = self.engine, self.open_clients()
        client = clients[index % len(clients)]
        if how == "kill":
            for guest in engine.pool.live[index % 3 :][:1]:
                guest.die()
        elif how == "expire":
            engine.expire_asks()
        else:
            client.aborted = True
            if how == "during":
                engine.aborts_queue.put([client.id])
                self.turn(1)
            engine.abort_requests([client.id])
        self.turn(count)

    @precondition(lambda self: self.open_clients())
    @rule(how=one_of(["keep", "wait", "abort"]), clear=st.booleans(), late=scripts, count=turns)
    def pause(self, how, clear, late, count):
        engine, scheduler = self.engine, self.engine.scheduler
        if how == "abort":
            for request in scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED):
                if request.client_index == 0:
                    engine.clients[request.request_id].aborted = True
            assert not self.open_clients()
        scheduler.set_pause_state(PauseState.PAUSED_ALL if how == "keep" else PauseState.PAUSED_NEW)
        self.failed = True
        engine.settle()
        engine.model_executor.asleep = True
        clear &= not engine.mode.offloads
        assert not clear or scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.run(late, [1])
        self.answer(count)
        scheduler.set_pause_state(PauseState.UNPAUSED)
        engine.model_executor.asleep = False

    @rule(running=st.booleans(), count=turns)
    def reset_prefix_cache(self, running, count):
        running &= not self.engine.mode.offloads  # vLLM raises while a transfer holds blocks
        self.engine.scheduler.reset_prefix_cache(reset_running_requests=running)
        self.turn(count)

    def teardown(self):
        if self.engine is None:
            return
        try:
            if not self.failed:
                self.engine.finish()
                for client in self.engine.clients.values():
                    if client.id.startswith("run") and not client.aborted:
                        check_run(self.engine, client)
        finally:
            self.engine.close()


def check_run(engine, client):
    """The client was told the tokens that the guests have checked."""
    if error := client.last.error:
        assert "internal" not in error.message
    elif engine.pool.scripts[client.id] is None:
        tokens = client.prompt[:]
        while len(tokens) + (not client.prompt) < engine.mode.max_model_len:
            tokens.append(choose(tokens if client.prompt else [0, *tokens]))
        if client.transcript:
            assert client.result.forks[0].token_ids == tokens
        else:
            assert client.tokens == [t for t in tokens[len(client.prompt) :] if t != EOS]
    elif not client.transcript:
        # The reply is the end of one of the forks.
        guests = [guest for (name, _), guest in engine.pool.guests.items() if name == client.id]
        wholes = [bytes(token for token in guest.tokens if token != EOS) for guest in guests]
        cut = client.last.finish_reason == FinishReason.LENGTH
        reply = bytes(client.tokens).removesuffix(bytes([EOS]))
        assert cut or any(whole.endswith(reply) for whole in wholes)
    else:
        for fork in client.result.forks:
            if fork.error == CANNOT_FIT:
                mode = engine.mode
                cramped = mode.max_num_seqs < 3 or mode.spare_blocks < 200
                # With blocks of two sizes, vLLM may never end their prompts in one step.
                uneven = {"recurrent", "sliding-large"} <= set(mode.layers)
                assert cramped or uneven or not mode.caching
            else:
                assert not fork.error or fork.error.startswith(EXPECTED_ERRORS)
            if fork.finish_reason == "aici-stop":
                assert fork.token_ids == engine.pool.guests[client.id, fork.index].tokens


class ServingHybrids(Serving):
    @initialize(mode=hybrid_modes.map(as_vllm_accepts))
    def start(self, mode):
        self.engine = Engine(mode)
        self.failed = False


TestServing, TestServingHybrids = Serving.TestCase, ServingHybrids.TestCase
TestServing.settings = TestServingHybrids.settings = settings(
    max_examples=int(os.environ.get("AICI_PROPERTY_EXAMPLES", 150)),
    stateful_step_count=12,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # Shrinking a history takes minutes.
    phases=[Phase.generate],
)
