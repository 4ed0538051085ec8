"""Reasoning models: where thinking stands, and how to get past it."""

import re
from typing import Literal

from vllm_aici.controller.api.gen import gen_text
from vllm_aici.controller.api.steps import FixedTokens
from vllm_aici.controller.session import Session, current, ready
from vllm_aici.vocabulary import Reasoning, Vocabulary

Thinking = Literal["no", "due", "open", "closed"]

# A chat template that opens or closes the block does so within this many tokens of its end.
_PROMPT_TAIL = 16


def reasoning() -> Reasoning | None:
    """The markers of the server's reasoning parser, or `None` if it has none."""
    return current().vocabulary.spec.reasoning


def thinking() -> Thinking:
    """Whether the assistant's current turn is `due` to think, is `open` for it, or has `closed`."""
    session, markers = current(), reasoning()
    if markers is None:
        return "no"
    vocabulary = session.vocabulary
    prompt, reply = session.prompt, session.tokens[len(session.prompt) :]
    ends = [i + 1 for i, token in enumerate(reply[:-1]) if token in vocabulary.eos_ids]
    turn = vocabulary.spell(reply[ends[-1] if ends else 0 :])
    opened, closed = turn.rfind(markers.open), turn.rfind(markers.close)
    if opened != closed:
        return "open" if opened > closed else "closed"
    if ends:
        return "no"
    # Only the prompt's very end counts: a user's message may mention the markers.
    tail = vocabulary.spell(prompt[-_PROMPT_TAIL:]).rstrip()
    if tail.endswith(markers.close):
        return "closed"
    if re.search(rf"{re.escape(markers.open)}\w*$", tail):
        return "open"
    if not session.link.chat.thinks:
        return "no"
    if turn:
        return "open" if markers.start == "implied" else "no"
    return "due"


async def think(always: bool = False) -> str:
    """Let the model finish thinking, so that what follows is its answer. Return the thought.

    It does nothing where no thinking is due. With `always` it opens a block even then, as a
    program needs that wrote its own prompt with `chat`.
    """
    session, markers = await ready(), reasoning()
    state = thinking()
    if markers is None or state == "closed" or (state == "no" and not always):
        return ""
    if state != "open":
        if markers.start == "optional" and not always and not _chooses_to_think(session, markers):
            return ""
        await FixedTokens(markers.open)
    stops = [*markers.end_ids, *session.vocabulary.eos_ids]
    thought = await gen_text(
        stop_at=stops if markers.end_ids else [markers.close, *stops],
        keep_stop=False,
        max_tokens=None,
    )
    await FixedTokens(markers.close)
    return thought


def _chooses_to_think(session: Session, markers: Reasoning) -> bool:
    """Draw the reply's first token, and take it back."""
    session.undo_heal()
    first = session.sample(None, hold=len(session.tokens), edit_likely=True).sampled
    session.splice(1, [])
    return first == session.vocabulary.tokenize(markers.open)[0]


def answer_tokens(vocabulary: Vocabulary, reply: list[int]) -> list[int]:
    """What follows the thinking in `reply`, spelled anew."""
    markers, text = vocabulary.spec.reasoning, vocabulary.spell(reply)
    if markers is None or markers.close not in text:
        return reply
    return vocabulary.tokenize(text.rpartition(markers.close)[2].lstrip())
