"""A `Pool` in memory, on a virtual clock, whose guests check every reply against an oracle."""

import copy
import math
import zlib
from array import array
from typing import NamedTuple

from vllm_aici import protocol as p

VOCAB_SIZE = 32
PAD = 0


def choose(prefix, mask=None, temperature=0.0, banned=None):
    """The scripted model. It depends on every token, so one wrong position changes its choice."""
    allowed = [t for t in range(VOCAB_SIZE) if (mask is None or p.allows(mask, t)) and t != banned]
    return allowed[zlib.crc32(bytes([*prefix, int(temperature)])) % len(allowed)]


def logprob(prefix, token):
    # Sums of these are exact in float32.
    return -(zlib.crc32(bytes([*prefix, token])) % 1024) / 8


def mask_of(tokens):
    return sum(1 << token for token in set(tokens)).to_bytes(VOCAB_SIZE // 8, "little")


def banning(token):
    return p.Bias(array("i", [token]).tobytes(), array("f", [-math.inf]).tobytes())


def program(state=False, follower=()):
    """The scripted model reads no formula. It mixes a state or a follower into its choice."""
    nodes = [p.Node("logits"), *[p.Node("state")] * state, *[p.Node("follower")] * bool(follower)]
    return p.LogitProgram(
        p.Formula(tuple(nodes), 0, updates=(1,) * state),
        states=((0, 5.0),) * state,
        followers=(p.Follower(follower, 0),) * bool(follower),
    )


def next_state(state, token):
    return (3 * state + token) % 251


class Clock:
    """Stands in for the `time` module."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now


class Branch(NamedTuple):
    """A `Fork`, after which branch `i` leaves out the next `i * skip` steps."""

    count: int
    skip: int = 0


class Hang(NamedTuple):
    """No answer, until the sandbox ends the guest."""

    seconds: float = 0.1


class Grammar(NamedTuple):
    """Draws under a mask that depends on the token before, and masks the engine's drafts."""

    count: int

    @staticmethod
    def mask_after(token):
        return mask_of(range(1, VOCAB_SIZE, 2)) if token % 3 == 0 else None

    def sample(self, last, drafts):
        path = tuple(p.Draft(token, self.mask_after(token)) for token in drafts)
        lease = p.Lease(self.count, steers=True, drafts=path) if drafts else None
        return p.Sample(self.mask_after(last), lease=lease, reads_drafts=True)


class Foretell(NamedTuple):
    """A `Predict` of what the next step will draw, with every so many tokens wrong."""

    wrong_every: int = 100


class Script(NamedTuple):
    steps: list  # messages, `Branch`, `Foretell`, `Grammar` and `Hang`
    delays: tuple[float, ...] = (0.0,)  # of the answers, in rotation


class ScriptedGuest:
    def __init__(self, pool, name, prompt):
        self.pool = pool
        self.name = name
        self.id = 0
        self.tokens = list(prompt)
        self.pad = []
        self.states = []  # by the length that each holds from
        self.steps, self.delays = pool.scripts[name]
        self.sampling = p.Sampling()
        self.call = None
        self.outbox = []
        self.answers = 0
        self.due = 0.0

    def send(self, reply):
        assert self in self.pool.live and self.call is not None, f"unasked reply {reply}"
        call, self.call = self.call, None
        if isinstance(reply, p.Sampled):
            self._check_sampled(call, reply)
            if call.reads_drafts and (left := self.grammar.count - len(reply.tokens)):
                self.steps = [Grammar(left), *self.steps]
        elif isinstance(reply, p.Scores):
            assert reply.logprobs == [self._score(tokens) for tokens in call.continuations]
        elif isinstance(reply, p.Likeliest):
            assert reply.tokens == [(t, logprob(self.context, t)) for t in range(call.k)]
        elif isinstance(reply, p.Continuations):
            assert all(beam.logprob == self._score(beam.tokens) for beam in reply.beams)
        self.answer(getattr(reply, "drafts", ()))

    def fork(self, replies):
        steps, skip = self.steps, self.call.skip
        guests = [self, *(copy.copy(self) for _ in replies[1:])]
        for branch, (guest, reply) in enumerate(zip(guests, replies, strict=True)):
            guest.id, guest.steps, guest.call = reply.seq_id, steps[branch * skip :], None
            guest.answers += branch
            self.pool.adopt(guest)
            guest.answer()
        return guests[1:]

    def kill(self):
        self.pool.live.remove(self)

    def die(self):
        self.outbox, self.due = [p.Exit("killed", killed=True)], self.pool.clock.now
        self.pool.wake()

    @property
    def context(self):
        return self.pad + self.tokens

    def answer(self, drafts=()):
        """Go on to the next call."""
        self.due = self.pool.clock.now + self.delays[self.answers % len(self.delays)]
        self.answers += 1
        self.outbox = []
        while True:
            step, *self.steps = self.steps or [p.Exit()]
            if isinstance(step, Grammar):
                self.grammar, step = step, step.sample([PAD, *self.tokens][-1], drafts)
            if isinstance(step, Foretell):
                step = p.Predict(self._foretold(step.wrong_every))
            if isinstance(step, Hang):
                self.due += step.seconds
                step = p.Exit("killed", killed=True)
            if isinstance(step, p.SetPrompt):
                self.tokens = step.tokens
            if isinstance(step, p.Splice):
                step = p.Splice(min(step.backtrack, len(self.tokens)), step.ff_tokens)
                self._splice(step)
            self.outbox.append(p.Fork(step.count) if isinstance(step, Branch) else step)
            if isinstance(step, p.Sample | p.Score | p.TopLogprobs | p.Beams) and not self.context:
                self.pad = [PAD]
            if isinstance(step, p.Sample) and step.sampling:
                self.sampling = step.sampling
            if isinstance(step, p.Call | Branch | p.Exit):
                self.call = step
                return

    def _foretold(self, wrong_every):
        step, tokens, text = (self.steps or [None])[0], self.context or [PAD], b""
        for index in range(1, 61):
            is_grammar = isinstance(step, Grammar)
            mask = step.mask_after(tokens[-1]) if is_grammar else getattr(step, "mask", None)
            tokens = [*tokens, choose(tokens, mask, self.sampling.temperature or 0)]
            text += bytes([ord(" ") + (tokens[-1] + (index % wrong_every == 0)) % (VOCAB_SIZE - 1)])
        return text

    def _splice(self, splice):
        kept = self.tokens[: len(self.tokens) - splice.backtrack]
        if not kept and (splice.backtrack or splice.ff_tokens):
            self.pad = []
        self.tokens = kept + splice.ff_tokens
        self.states = [entry for entry in self.states if entry[0] <= len(kept)]

    def _check_sampled(self, sample, reply):
        told = self.tokens[: len(self.tokens) - reply.backtrack] + reply.tokens
        bias, temperature = self.sampling.bias, self.sampling.temperature or 0
        banned = bias and array("i", bias.ids)[0]
        lease, mask, logprobs = sample.lease, sample.mask, []
        # A lease may end early, at the sequence's limit.
        for index in range(min(lease.max_tokens, len(reply.tokens)) if lease else 1):
            state = []
            if any(program.states for program in self.sampling.programs):
                state = (self.states and self.states[-1][1]) or [5]
            followed = [t for f in self.sampling.followers for t in (*f.prompt, *self.tokens)]
            token = choose(self.context + followed + state, mask, temperature, banned)
            after = len(self.tokens) + 1, [next_state(value, token) for value in state]
            self.states = [*self.states, after]
            logprobs.append(logprob(self.context, token))
            self.tokens = [*self.tokens, token]
            if lease and lease.until and p.allows(lease.until, token):
                break
            if lease and lease.drafts is not None:
                if [token] != [draft.token for draft in lease.drafts[index : index + 1]]:
                    break
                mask = lease.drafts[index].mask
        for splice in sample.splices:
            if not splice.when_sampled or token in splice.when_sampled:
                self._splice(splice)
                break
        assert (told, reply.sampled) == (self.tokens, token), "wrong token"
        assert [step.logprob for step in reply.steps] == (logprobs if self.sampling.track else [])

    def _score(self, tokens):
        return sum(logprob(self.context + tokens[:i], token) for i, token in enumerate(tokens))


class ScriptedPool:
    def __init__(self, clock, wake):
        self.clock = clock
        self.wake = wake
        self.scripts = {}  # by a run's argument
        self.live = []
        self.guests = {}  # every guest there has been, by run and fork
        self.waited_s = 0.0

    def spawn(self, start):
        guest = ScriptedGuest(self, start.arg, array("i", start.prompt))
        self.adopt(guest)
        guest.answer()
        return guest

    def adopt(self, guest):
        if guest not in self.live:
            self.live.append(guest)
        self.guests[guest.name, guest.id] = guest

    def poll(self, timeout_s):
        first = min((guest.due for guest in self.live if guest.outbox), default=math.inf)
        # Even a look takes time, or a wait could never reach its deadline.
        wait_s = max(1e-6, min(timeout_s, first - self.clock.now))
        self.clock.now += wait_s
        self.waited_s += wait_s
        messages = []
        for guest in self.live:
            if guest.due <= self.clock.now:
                messages += [(guest, message) for message in guest.outbox]
                guest.outbox = []
        return messages

    def close(self):
        self.live.clear()
