"""A `Generate` that a shared worker carries out for a guest, which sleeps meanwhile.

The worker speaks to the host in the guest's name. Afterwards the guest goes through the same
steps in silence, with the replies that the worker got, so that its session is as if it had taken
them itself. If the worker gave up, it does that with a machine of its own, which then goes on.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from vllm_aici import protocol
from vllm_aici.config import MAX_TASK_BYTES
from vllm_aici.controller.link import Channel, Link
from vllm_aici.controller.session import Session
from vllm_aici.generation.constraints import Constraint
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.output import Output
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Count, Lease, Sample, Sampled, Sampling, Splice
from vllm_aici.vocabulary import Vocabulary


class Drawn(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """As much of a `Sample` as a session remembers."""

    hold: int | None
    leased: bool


Step = Splice | Drawn


class Job(Struct, frozen=True, array_like=True):
    instruction: Generate
    sampling: Sampling
    sent_sampling: Sampling
    length: Annotated[int, Meta(ge=0, le=1 << 24)]  # of the sequence
    held: Count | None  # by the guest's labels


class Outcome(Struct, frozen=True, array_like=True):
    steps: list[Step]
    tokens: list[int]
    stop: Stop
    warnings: list[str]


class Recording:
    """Stands in for a `Generation` that a worker has finished."""

    bans = ()

    def __init__(self, vocabulary: Vocabulary, instruction: Generate, outcome: Outcome) -> None:
        self.stop = outcome.stop
        self.warnings = outcome.warnings
        self.output = Output(vocabulary, instruction.lead)
        for token in outcome.tokens:
            self.output.append(token)
        self._vocabulary = vocabulary
        self._instruction = instruction
        self._steps: Iterator[Step] = iter(outcome.steps)

    def next(self) -> Splice | Sample | Stop:
        step = next(self._steps, self.stop)
        if isinstance(step, Drawn):
            lease = Lease(1) if step.leased else None
            return Sample(None, [], self._instruction.sampling, lease, step.hold)
        return step

    def take(self, sampled: Sampled) -> None:
        pass

    @cached_property
    def constraint(self) -> Constraint:
        """As the worker left it. This costs the compilation that the guest was spared."""
        assert self._instruction.source is not None
        constraint = self._instruction.source.make(self._vocabulary, self._instruction.lead)
        for token in self.output.tokens:
            constraint.append_token(token)
        return constraint


_encode = msgspec.msgpack.Encoder().encode
_decode_job = msgspec.msgpack.Decoder(Job).decode
_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


def delegate(session: Session, instruction: Generate, sampling: Sampling) -> Recording | None:
    """Hand a generation over, if that pays. The link is then ready to repeat what was said."""
    source, link = instruction.source, session.link
    # A lease and a list of options need no grammar. A ban counts its rewinds as they happen.
    if not link.may_delegate or source is None or source.kind == "options" or instruction.bans:
        return None
    if instruction.max_tokens == 1:  # handing it over and back takes longer than the one mask
        return None
    if instruction.retry_temperature is not None:  # a recording does not say where it applied
        return None
    if session.watchers:
        return None  # they are called as tokens come
    job = Job(instruction, sampling, session.sent_sampling, len(link.tokens), session.held_from())
    try:
        data = _encode(job)
        if len(data) > MAX_TASK_BYTES or _decode_job(data).instruction.source != source:
            return None
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        return None  # it is no plain data, and the guest's own machine will take it or say why
    delegated = link.call(protocol.Delegate(data), protocol.Delegated)
    link.repeat(delegated.replies, to_the_end=delegated.result is not None)
    if delegated.result is None:
        return None
    return Recording(session.vocabulary, instruction, _decode_outcome(delegated.result))


def open_job(channel: Channel, vocabulary: Vocabulary, data: bytes) -> tuple[Job, Session]:
    """In the worker: a session that says what the guest's would. It knows none of its tokens."""
    job = _decode_job(data)
    request = protocol.RequestInfo(job.instruction.room)
    start = protocol.Start(protocol.Program("python", ""), "", [0] * job.length, request)
    session = Session(Link(channel, vocabulary, start))
    session.begin()
    session.sent_sampling = job.sent_sampling
    if job.held is not None:
        session.hold_from(job.held)
    return job, session
