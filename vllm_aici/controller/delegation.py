"""A `Generate` that a shared worker carries out for a guest, which sleeps meanwhile.

The worker speaks to the host in the guest's name, and the guest then takes over its net change.
If the worker gives up, the guest runs the generation itself from its start. Its channel then
replays what the host has already answered.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from vllm_aici import protocol
from vllm_aici.config import MAX_TASK_BYTES
from vllm_aici.controller.link import Channel, Link
from vllm_aici.controller.session import Change, Session
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Count, Sampling, Step
from vllm_aici.vocabulary import Vocabulary


class Job(Struct, frozen=True, array_like=True):
    instruction: Generate
    length: Annotated[int, Meta(ge=0, le=1 << 24)]  # of the sequence
    held: Count | None  # by the guest's labels
    sent_sampling: Sampling
    last_step: Step | None


class GenerationResult(Struct, frozen=True, array_like=True):
    """A finished generation."""

    stop: Stop
    tokens: list[int]  # as they stand in the sequence
    result: list[int]  # the same text, without the bytes that only make up for `heal`
    warnings: list[str]


_encode = msgspec.msgpack.Encoder().encode
_decode_job = msgspec.msgpack.Decoder(Job).decode
_decode_result = msgspec.msgpack.Decoder(tuple[GenerationResult, Change]).decode


def job_for(session: Session, instruction: Generate) -> bytes | None:
    """An encoded `Job`, if handing the generation over pays."""
    source, link = instruction.source, session.link
    # Free text and a list of options need no grammar, so a worker's compiled ones are no help.
    if not link.may_delegate or source is None or source.kind == "options":
        return None
    if instruction.max_tokens == 1:  # handing it over and back takes longer than the one mask
        return None
    if instruction.bans or session.periodics or session.watches:  # they call the program back
        return None
    state = len(session.tokens), session.held_from(), session.sent_sampling, session.last_step
    try:
        data = _encode(Job(instruction, *state))
        if len(data) > MAX_TASK_BYTES or _decode_job(data).instruction.source != source:
            return None
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        return None  # it is no plain data, and the guest's own machine will take it or say why
    return data


def delegate(session: Session, job: bytes) -> GenerationResult | None:
    """`None` if the worker gave up, and the caller is to run it."""
    result = session.link.call(protocol.Delegate(job), protocol.Delegated).result
    if result is None:
        return None
    outcome, change = _decode_result(result)
    session.adopt(change)
    return outcome


def open_job(channel: Channel, vocabulary: Vocabulary, data: bytes) -> tuple[Generate, Session]:
    """In the worker: a session that says what the guest's would. It knows none of its tokens."""
    job = _decode_job(data)
    request = protocol.RequestInfo(job.instruction.room)
    start = protocol.Start(protocol.Program("python", ""), "", b"", request)
    session = Session(Link(channel, vocabulary, start), bytes(4 * job.length))
    session.begin()
    session.sent_sampling, session.last_step = job.sent_sampling, job.last_step
    if job.held is not None:
        session.hold_from(job.held)
    return job.instruction, session
