"""Runs the generation machine on the session's sequence."""

from collections.abc import Iterable

from msgspec import structs

from vllm_aici.controller.session import Session
from vllm_aici.generation.checks import Check
from vllm_aici.generation.constraints import Constraint
from vllm_aici.generation.instruction import Generate
from vllm_aici.generation.machine import Generation
from vllm_aici.generation.stops import Stop
from vllm_aici.protocol import Sampling, Splice


def generate(
    session: Session,
    instruction: Generate,
    sampling: Sampling | None = None,
    constraint: Constraint | None = None,
    checks: Iterable[Check] = (),
) -> Generation:
    """Carry `instruction` out under the bans in scope, and return the finished machine."""
    if constraint is not None:
        session.undo_heal()  # it is already made, and knows nothing of the removed bytes
    vocabulary, start = session.vocabulary, len(session.tokens)
    bans = tuple(
        structs.replace(scope.ban, before=vocabulary.detokenize(session.tokens[scope.start :]))
        for scope in session.bans
    )
    lead = vocabulary.detokenize(session.healed)
    instruction = structs.replace(instruction, lead=lead, room=session.tokens_left(), bans=bans)
    generation = Generation(vocabulary, instruction, constraint, checks)
    session.healed = []
    while not isinstance(action := generation.next(), Stop):
        for scope, check in zip(session.bans, generation.bans, strict=True):
            if check.faults:
                scope.count(check.faults)
                check.faults = 0
        if isinstance(action, Splice):
            session.splice(action.backtrack, action.ff_tokens)
        else:
            sampled = session.sample(
                None if action.mask is vocabulary.valid_mask else action.mask,
                sampling=sampling,
                lease=action.lease,
                hold=None if action.hold is None else start + action.hold,
                edit_likely=action.edit_likely,
            )
            generation.take(sampled.tokens)
    return generation
