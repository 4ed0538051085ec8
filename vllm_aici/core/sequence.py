"""One fork of a run.

The tokens here are the truth; an engine only offers `Draw`s. A draw is labelled with the mask,
sampling and state that it was made under, and is accepted only if the controller turns out to ask
for the same at that position.
So an engine may sample ahead of a controller, under any guess, and can lose nothing but
work. Whenever draws made so far no longer continue the sequence, `edits` goes up and the engine
starts again from `context`.
"""

import copy
import hashlib
from array import array
from collections import abc, deque
from dataclasses import dataclass, field

from vllm_aici.core.drafts.drafter import Drafter
from vllm_aici.core.events import FinishReason
from vllm_aici.core.states import States, cut_to, values_for
from vllm_aici.logits.readouts import Readout
from vllm_aici.protocol import Call, Draft, Sampling, Step, Value
from vllm_aici.protocol.given import Given

Tokens = abc.Sequence[int]

_UNCHANGED, NOTHING_READ = Sampling(), Readout()


class Draw(Value, frozen=True):
    token: int
    mask: bytes | None
    sampling: Sampling = _UNCHANGED
    readout: Readout = NOTHING_READ
    drafted: bool = False  # a draft had guessed it, so its pass went on to the next position


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    # What the model sees. It needs at least one token, so an empty sequence is given one, `pad`,
    # which nobody else sees. Positions elsewhere in `core` don't count it.
    context: "array[int]"
    prompt_len: int
    seed: int | None
    pad: int = 0
    given: Given = field(default_factory=Given)

    call: Call | None = None  # what the guest waits for; `None` until the guest answers
    mask: bytes | None = None  # of the next token, or of the last until the guest answers
    path: tuple[Draft, ...] = ()  # the drafts of its lease that are still to come
    then: list[int] = field(default_factory=list)  # likely to be forced after its latest `Sample`
    overrun: int = 0  # how far its latest `Sample` may go past the request's limit
    private_from: int | None = None  # if that was private, where such `Sample`s began
    leased: bool = False  # whether its latest `Sample` had a lease
    reads_drafts: bool = False  # whether that asked for them
    steered: bool = True  # whether the next mask may well depend on the latest token
    mask_repeats: int = 0  # how many `Sample`s in a row before that had the same mask
    sampling: Sampling = field(default_factory=Sampling)
    states: States | None = None  # of its logit programs
    edits: int = 0
    ahead: deque[Draw] = field(default_factory=deque)  # offered before they were asked for
    drawn: list[Draw] = field(default_factory=list)  # accepted for `call`, not yet delivered
    drafts: list[int] = field(default_factory=list)  # what the engine expects after its last draw
    guess: list[int] = field(default_factory=list)  # its controller is to give masks for this draft
    heeds_guesses: bool = False  # it gave all the masks for the last one, and forced no text first
    drafter: Drafter = field(default_factory=Drafter)

    settled: int = 0  # the controller has promised to keep this many tokens
    prompt_kept: int = 0  # how much of the prompt has never been removed
    unfed: int = 0  # tokens that `usage.ff_tokens` has yet to count
    spliced: bool = False  # whether the latest step was a splice
    messages: int = 0  # since the latest step
    results: dict[int, bytes] = field(default_factory=dict)  # by the entry of the stack
    logs: list[str] = field(default_factory=list)  # kept for a linear reply only
    steps: dict[int, Step] = field(default_factory=dict)  # by position, if the reply lists them
    # Positions of the text that its controller forced, if the request has stops to keep from it.
    own: set[int] = field(default_factory=set)
    predicted: set[int] = field(default_factory=set)  # those that the request's prediction had
    veiled: set[int] = field(default_factory=set)  # where the reply lists no other tokens
    has_searched: bool = False  # its next splice is what a beam search found
    unfit: str = ""  # why it cannot be the reply
    finish_reason: FinishReason | None = None

    def __len__(self) -> int:
        return len(self.context) - self.pad

    def __bool__(self) -> bool:
        return True

    @property
    def owes_answer(self) -> bool:
        return self.call is None and self.finish_reason is None

    def tokens(self, start: int, stop: int) -> list[int]:
        return self.context[self.pad + start : self.pad + stop].tolist()

    def follower_contexts(self) -> "list[array[int]]":
        return [
            array("i", follower.prompt) + self.context[self.pad + follower.start :]
            for follower in self.sampling.followers
        ]

    def continued_by(self, draw: Draw) -> bool:
        sampling = self.sampling
        return (
            draw.mask == self.mask
            and (draw.sampling is sampling or draw.sampling == sampling)
            and (
                not draw.readout.states or draw.readout.states == values_for(sampling, self.states)
            )
        )

    def set_prompt(self, prompt: Tokens) -> None:
        self.context, self.pad = array("i", prompt), 0
        self.given = Given()
        self.drafter.rewind(0)
        self.prompt_len = self.settled = self.prompt_kept = self.unfed = len(prompt)

    def splice(self, backtrack: int, tokens: list[int], keeps_seed: bool = False) -> None:
        kept = len(self) - backtrack
        self.heeds_guesses &= not self.guess
        if not kept:
            self.pad = 0
        del self.context[self.pad + kept :]
        self.drafter.rewind(len(self.context))
        self.context.fromlist(tokens)
        self.settled = min(self.settled, kept)
        for position in range(kept, kept + backtrack) if self.steps else ():
            self.steps.pop(position, None)
        for positions in filter(None, [self.own, self.predicted]):
            positions.difference_update(range(kept, kept + backtrack))
        self.states = cut_to(self.states, kept)
        self.prompt_kept = min(self.prompt_kept, kept)
        self.given = self.given.after(kept, 0)
        if backtrack and not keeps_seed:
            # Noise depends on seed and position, so the same seed would repeat the same mistake.
            self.reseed("backtrack")
        self.discard_draws()

    def discard_draws(self) -> None:
        self.ahead.clear()
        self.drafts, self.guess, self.path = [], [], ()
        self.edits += 1

    def child(self, seq_id: int, branch: int) -> "Sequence":
        child = copy.copy(self)
        child.id = seq_id
        child.context, child.drafter = self.context[:], self.drafter.fork()
        child.ahead, child.drawn = deque(), []
        child.results, child.logs = dict(self.results), self.logs[:]
        child.steps, child.own = dict(self.steps), set(self.own)
        child.predicted, child.veiled = set(self.predicted), set(self.veiled)
        child.unfed = 0
        # The branch, not the id: ids depend on the order in which forks happen to arrive.
        child.reseed(f"branch {branch}")
        return child

    def reseed(self, reason: str) -> None:
        if self.seed is not None:
            digest = hashlib.blake2b(f"{self.seed} {reason}".encode(), digest_size=7).digest()
            self.seed = int.from_bytes(digest)
            self.discard_draws()
