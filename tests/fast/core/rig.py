"""Drives a `core.Run` by hand: no sandbox, no model."""

from unittest import mock

from vllm_aici import protocol as p
from vllm_aici.config import Config
from vllm_aici.core.actions import Tell
from vllm_aici.core.context import Context
from vllm_aici.core.events import RunSpec
from vllm_aici.core.run import Run
from vllm_aici.core.sequence import Draw
from vllm_aici.core.transcript import Transcript
from vllm_aici.host.supervisor import Supervisor
from vllm_aici.vocabulary import TokenizerSpec, Vocabulary

# Each byte is a token, and so are two longer pieces. One id has no token.
AB, ABC, EOS, UNUSED = 256, 257, 258, 259
VOCABULARY = Vocabulary(
    TokenizerSpec(
        vocab_size=260,
        eos_ids=(EOS,),
        tokens=(*(bytes([byte]) for byte in range(256)), b"ab", b"abc", b"", b""),
        special_tokens=(("<eos>", EOS),),
    )
)
CONTEXT = 64
PROGRAM = p.Program("python", "main.py")


def new_context(**options):
    return Context(Config(**options).sized_for(8, CONTEXT), VOCABULARY, CONTEXT)


def force(text, backtrack=0, **fields):
    return p.Splice(backtrack, list(text), **fields)


def only(tokens):
    return VOCABULARY.mask_of(tokens)


class Rig:
    def __init__(self, prompt=b"p", max_tokens=CONTEXT, seed=None, reply=False, **options):
        spec = RunSpec(PROGRAM, run_id="run", reply=reply, can_ask=not reply)
        request = p.RequestInfo(max_tokens, seed=seed)
        self.run = Run(new_context(**options), spec, list(prompt), request)
        self.transcript = Transcript("run", list(prompt), VOCABULARY)
        self.forks = self.run.sequences
        self.run.start()

    def send(self, *messages, fork=0):
        """Return what the guests are told in return, by fork."""
        for message in messages:
            self.run.on_message(self.forks[fork], message)
        return self.told()

    def draw(self, tokens, mask=None, fork=0):
        """The model's draws, made under `mask` or else with no mask of a controller's."""
        mask = mask or VOCABULARY.valid_mask
        self.run.on_draws(
            self.forks[fork], [Draw(token, mask, self.forks[fork].sampling) for token in tokens]
        )
        return self.told()

    def told(self):
        actions, self.run.actions = self.run.actions, []
        return {a.sequence.id: a.message for a in actions if isinstance(a, Tell)}

    @property
    def reasons(self):
        return [fork.finish_reason for fork in self.forks]

    @property
    def result(self):
        self.transcript.add(self.run.report())
        return self.transcript.result("model")

    def released(self):
        return VOCABULARY.detokenize(self.run.release())


class IdleGuest:
    told = None

    def send(self, message):
        self.told = message

    def fork(self, replies):
        return [IdleGuest() for _ in replies[1:]]

    def kill(self):
        pass


def supervise(wake=None, **options):
    pool = mock.Mock(**{"poll.return_value": []})
    pool.spawn.side_effect = lambda start: IdleGuest()
    return Supervisor(new_context(**options), pool, wake or mock.Mock())


def submit(supervisor):
    run = Run(supervisor.context, RunSpec(PROGRAM, can_ask=True), [1], p.RequestInfo(9))
    supervisor.submit(run)
    supervisor.admit()
    return run
