"""AICI's step contract on top of a `Link`.

A controller sees the prompt once. Then it answers each step with branches: none stops the
sequence, and several fork it.
"""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from vllm_aici import protocol
from vllm_aici.controller.link import Link
from vllm_aici.protocol import MAX_TEMPERATURE, Sampling, Splice

MAX_ITEMS = 1024  # the protocol's limit on splices, variable names and the like in one message


class Branch(Struct, frozen=True):
    """Sample under `mask`, then apply the first splice that matches. With no mask, just splice."""

    mask: bytes | None = None
    splices: list[Splice] = []
    temperature: float | None = None  # stays in force until another branch sets one


class Outcome(Struct, frozen=True):
    """The net change that a step made."""

    backtrack: int = 0
    tokens: list[int] = []
    sampled: int | None = None


class Callbacks(Protocol):
    def init_prompt(self, prompt: list[int]) -> list[int] | None:
        """Return the prompt to use, or `None` to keep it."""

    def mid_process(
        self, backtrack: int, tokens: list[int], sampled: int | None, fork_group: list[int]
    ) -> Sequence[Branch]: ...


def drive(link: Link, callbacks: Callbacks) -> None:
    """Run a controller until it stops. It may backtrack anywhere, so all its text is held."""
    prompt = callbacks.init_prompt(list(link.tokens))
    if prompt is not None and prompt != link.tokens:
        link.notify(protocol.SetPrompt(check_tokens(link, prompt)))
        link.tokens[:] = prompt
        link.prompt_len = len(prompt)

    outcome, group = Outcome(), [link.seq_id]
    temperature = sent_temperature = None
    while branches := callbacks.mid_process(
        outcome.backtrack, outcome.tokens, outcome.sampled, group
    ):
        branch, group = take_branch(link, branches)
        if branch.temperature is not None:
            temperature = branch.temperature
        if branch.mask is None:
            splice = branch.splices[0]
            if splice.backtrack or splice.ff_tokens:
                apply_splice(link, splice)
            elif len(branches) == 1:
                link.call(protocol.Idle(), protocol.Resumed)
            outcome = Outcome(splice.backtrack, list(splice.ff_tokens))
        else:
            sampling = None if temperature == sent_temperature else Sampling(temperature)
            sent_temperature = temperature
            sampled = link.sample(
                protocol.Sample(
                    branch.mask,
                    branch.splices,
                    sampling,
                    hold=link.prompt_len,
                    micros=link.take_micros(),
                )
            )
            outcome = Outcome(sampled.backtrack, sampled.tokens, sampled.sampled)


def take_branch(link: Link, branches: Sequence[Branch]) -> tuple[Branch, list[int]]:
    """Fork if there are several branches. Return this process's own, and the fork group."""
    for branch in branches:
        _check_branch(link, branch)
    group = link.fork(len(branches)) if len(branches) > 1 else [link.seq_id]
    return branches[group.index(link.seq_id)], group


def apply_splice(link: Link, splice: Splice) -> None:
    link.splice(splice)
    if len(link.tokens) - link.prompt_len > link.request.max_tokens:
        # A splice gets no reply, so a program that only forces text would never learn of its end.
        link.call(protocol.Idle(), protocol.Resumed)


def check_tokens(link: Link, tokens: Sequence[int]) -> list[int]:
    """Return the ids as a new list, or raise for one that the model does not have."""
    size, valid = link.vocabulary.size, link.vocabulary.valid_mask
    for token in tokens:
        if not isinstance(token, int) or isinstance(token, bool):
            raise TypeError(f"a token id must be an int, not {type(token).__name__}")
        if not (0 <= token < size and protocol.allows(valid, token)):
            raise ValueError(f"token id {token} is not in the model's vocabulary")
    return list(tokens)


def check_mask(mask: bytes) -> None:
    if mask == bytes(len(mask)):
        raise ValueError("the mask allows no token")


def _check_branch(link: Link, branch: Branch) -> None:
    removable = len(link.tokens)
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
