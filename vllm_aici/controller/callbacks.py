"""AICI's contract of steps and branches, for Wasm modules, `register` and `NextToken`.

A controller sees the prompt once. Then it answers each step with branches: none stops the
sequence, and several fork it.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct

from vllm_aici import protocol
from vllm_aici.controller.checks import MAX_ITEMS, check_mask, check_tokens
from vllm_aici.controller.session import Position, Session
from vllm_aici.protocol import MAX_TEMPERATURE, Splice


class Branch(Struct, frozen=True):
    """Sample under `mask`, then apply the first splice that matches. With no mask, just splice."""

    mask: bytes | None = None
    splices: list[Splice] = []
    temperature: float | None = None  # stays in force until another branch sets one


class Taken(Struct, frozen=True):
    """The net change that a step made."""

    backtrack: int = 0
    tokens: list[int] = []
    sampled: int | None = None


def drive(session: Session, mid_process: Callable[[Taken, list[int]], Sequence[Branch]]) -> None:
    """Run a controller that has seen the prompt. It is given each step and its fork group."""
    # It has no labels to say how far it may backtrack, so all its text is held until it stops.
    label = session.add_label(Position(len(session.prompt)))
    taken, session.fork_group = Taken(), [session.link.seq_id]
    while branches := mid_process(taken, session.fork_group):
        taken = take_step(session, branches)
    del label


def take_step(session: Session, branches: Sequence[Branch], may_idle: bool = True) -> Taken:
    """Fork if there are several branches, and then follow this fork's own."""
    link = session.link
    for branch in branches:
        _check_branch(session, branch)
    session.fork_group = link.fork(len(branches)) if len(branches) > 1 else [link.seq_id]
    branch = branches[session.fork_group.index(link.seq_id)]
    if branch.temperature is not None:
        session.update_sampling(temperature=branch.temperature)
    if branch.mask is not None:
        sampled = session.sample(branch.mask, branch.splices)
        return Taken(sampled.backtrack, sampled.tokens, sampled.sampled)
    (splice,) = branch.splices
    if splice.backtrack or splice.ff_tokens:
        session.splice(splice.backtrack, splice.ff_tokens)
    elif may_idle and len(branches) == 1:
        link.call(protocol.Idle(), protocol.Resumed)
    return Taken(splice.backtrack, list(splice.ff_tokens))


def _check_branch(session: Session, branch: Branch) -> None:
    link, removable = session.link, len(session.tokens)
    if branch.mask is not None:
        check_mask(branch.mask)
        removable += 1  # the sampled token
    elif len(branch.splices) != 1 or branch.splices[0].when_sampled:
        raise ValueError("a branch without a mask needs exactly one splice, with no when_sampled")
    if len(branch.splices) > MAX_ITEMS:
        raise ValueError(f"a branch takes at most {MAX_ITEMS} splices")
    if branch.temperature is not None and not 0 <= branch.temperature <= MAX_TEMPERATURE:
        raise ValueError(f"temperature must be from 0 to {MAX_TEMPERATURE}: {branch.temperature}")
    for splice in branch.splices:
        if type(splice.backtrack) is not int or not 0 <= splice.backtrack <= removable:
            raise ValueError(f"cannot backtrack {splice.backtrack!r} of {removable} tokens")
        check_tokens(link, splice.ff_tokens)
        check_tokens(link, splice.when_sampled)
