"""Carries out a `Generate` for the controller API, here or in a shared worker."""

from collections.abc import Callable, Iterable

import msgspec
from msgspec import structs

from vllm_aici.controller.delegation import GenerationResult, delegate, job_for, open_job
from vllm_aici.controller.link import Channel
from vllm_aici.controller.session import Generated, Position, Session, swap_session
from vllm_aici.controller.watched import Watched
from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import Constraint, JsonConstraint
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.protocol import Sampled, Sampling
from vllm_aici.vocabulary import Vocabulary


def generate(
    session: Session,
    instruction: Generate,
    sampling: Sampling | None = None,
    constraint: Constraint | None = None,
    checks: Iterable[Check] = (),
    passes: Callable[[bytes], bool] | None = None,
) -> GenerationResult:
    """`sampling` is for this generation alone. `constraint` stands in for `instruction.source`.

    A shared worker cannot run `checks`. Where they seldom object, give `passes`, which judges a
    whole text in their place. A text that fails is then shown to them token by token.
    """
    if constraint is not None:
        session.undo_heal()  # it is already made, and knows nothing of the removed bytes
    instruction = session.instruct(instruction)
    if sampling is not None:
        instruction = structs.replace(instruction, sampling=sampling)
    source, start = instruction.source, instruction.start
    if isinstance(constraint, JsonConstraint) and not constraint.appended:
        source = Source("json", ())  # `last_fields` reads JSON from its text alone
    session.last_structured = None
    outcome = _hand_over(session, instruction, checks, passes) if passes or not checks else None
    outcome = outcome or _run(session, instruction, constraint, checks)
    for warning in outcome.warnings:
        session.link.warn(warning, about_request=source is not None and source.kind == "format")
    if source and source.kind in ("json", "lark"):
        logprobs = {at - start: step.logprob for at, step in session.steps_since(start)}
        tracked = logprobs if instruction.sampling.track else None
        session.last_structured = Generated(source, instruction.lead, outcome.tokens, tracked)
    return outcome


def do_job(channel: Channel, vocabulary: Vocabulary, data: bytes) -> bytes:
    """In a shared worker: carry out what a guest has delegated, and return the net change."""
    instruction, session = open_job(channel, vocabulary, data)
    swap_session(session)
    outcome = _run(session, instruction)
    return msgspec.msgpack.encode((outcome, session.change_since(instruction.start)))


def _hand_over(
    session: Session,
    instruction: Generate,
    checks: Iterable[Check],
    passes: Callable[[bytes], bool] | None,
) -> GenerationResult | None:
    """`None` if a shared worker is of no use for it."""
    unchecked, label = instruction, None
    if passes:
        label = session.add_label(Position(instruction.start))  # it holds all of the text back
        if instruction.max_tokens is None or instruction.max_tokens > instruction.room:
            # Out of room, the fork would end before `checks` had seen the text and taken any back.
            unchecked = structs.replace(instruction, max_tokens=instruction.room)
    if (job := job_for(session, unchecked)) is None:
        return None
    # A job that comes back is replayed, so it must run here just as it did there.
    outcome = delegate(session, job) or _run(session, unchecked)
    del label
    is_whole = outcome.stop.complete and outcome.stop.reason != "max_tokens"
    if passes is None or (is_whole and passes(session.vocabulary.detokenize(outcome.result))):
        return outcome
    return _run(session, instruction, None, checks, outcome.tokens)


def _run(
    session: Session,
    instruction: Generate,
    constraint: Constraint | None = None,
    checks: Iterable[Check] = (),
    written: list[int] | None = None,
) -> GenerationResult:
    generation = Generation(session.vocabulary, instruction, constraint, checks)
    if written:
        generation.take(Sampled(0, written, written[-1], retold=True))
    session.run(
        Watched(session, generation, instruction) if session.watches else generation, instruction
    )
    output = generation.output
    assert generation.stop is not None
    return GenerationResult(generation.stop, output.tokens, output.result(), generation.warnings)
