"""Runs the generation machine on the session's sequence."""

import itertools
from collections.abc import Iterable

import msgspec
from msgspec import structs

from vllm_aici.controller.delegation import Drawn, Outcome, Recording, Step, delegate, open_job
from vllm_aici.controller.link import Channel
from vllm_aici.controller.session import Generated, Session, swap_session
from vllm_aici.errors import ControllerError
from vllm_aici.generation.bans import BanCheck
from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import Constraint, JsonConstraint
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Sampling, Splice
from vllm_aici.vocabulary import Vocabulary


def generate(
    session: Session,
    instruction: Generate,
    sampling: Sampling | None = None,
    constraint: Constraint | None = None,
    checks: Iterable[Check] = (),
) -> Generation | Recording:
    """Carry `instruction` out under the bans in scope, and return the finished machine."""
    if constraint is not None:
        session.undo_heal()  # it is already made, and knows nothing of the removed bytes
    vocabulary, sampling = session.vocabulary, sampling or session.sampling
    bans = tuple(
        structs.replace(scope.ban, before=vocabulary.detokenize(session.tokens[scope.start :]))
        for scope in session.bans
    )
    lead, start = vocabulary.detokenize(session.healed), len(session.tokens)
    room = session.tokens_left()
    instruction = structs.replace(
        instruction, lead=lead, start=start, room=room, sampling=sampling, bans=bans
    )
    source = instruction.source
    if isinstance(constraint, JsonConstraint) and not constraint.appended:
        source = Source("json", ())  # `last_fields` reads JSON from its text alone
    try:
        recording = None if checks else delegate(session, instruction, sampling)
        generation = recording or Generation(vocabulary, instruction, constraint, checks)
        session.healed = []
        _drive(session, generation)
    finally:
        session.link.repeat()
    for warning in generation.warnings:
        session.link.warn(warning, about_request=source is not None and source.kind == "format")
    if source and source.kind in ("json", "lark"):
        tracked = itertools.takewhile(lambda entry: entry[0] >= start, reversed(session.steps))
        logprobs = {at - start: step.logprob for at, step in tracked} if sampling.track else None
        session.last_structured = Generated(source, lead, generation.output.tokens, logprobs)
    return generation


def check_outer_bans(session: Session, position: int, tokens: list[int], final: bool) -> None:
    """A program may write what it bans itself, but not what an entry around it bans."""
    link, detokenize = session.link, session.vocabulary.detokenize
    for scope in session.bans:
        if scope.depth < link.depth:
            before = detokenize(session.tokens[scope.start : position])
            check = BanCheck(structs.replace(scope.ban, before=before))
            if fault := check.inspect(detokenize(tokens), final):
                owner = link.name_of(scope.depth)
                raise ControllerError(f"its own text breaks {fault.reason}, in {owner}")


def do_job(channel: Channel, vocabulary: Vocabulary, data: bytes) -> bytes:
    """In a shared worker: carry out what a guest has delegated, and return the outcome."""
    job, session = open_job(channel, vocabulary, data)
    swap_session(session)
    generation = Generation(vocabulary, job.instruction)
    steps = _drive(session, generation)
    assert generation.stop is not None
    outcome = Outcome(steps, generation.output.tokens, generation.stop, generation.warnings)
    return msgspec.msgpack.encode(outcome)


def _drive(session: Session, generation: Generation | Recording) -> list[Step]:
    steps: list[Step] = []
    while not isinstance(action := generation.next(), Stop):
        for scope, check in zip(session.bans, generation.bans, strict=True):
            if check.faults:
                scope.count(check.faults, session.link)
                check.faults = 0
        if isinstance(action, Splice):
            steps.append(action)
            session.splice(action.backtrack, action.ff_tokens)
        else:
            steps.append(Drawn(action.hold, action.lease is not None))
            generation.take(session.send_sample(action))
    return steps
