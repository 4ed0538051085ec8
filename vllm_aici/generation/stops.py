"""What ends a generation."""

from typing import Literal

from msgspec import Struct

Reason = Literal[
    "eos",
    "constraint",
    "stop_at",
    "stop_regex",
    "followed_by",
    "max_tokens",
    "max_bytes",
    "max_words",
]


class Stop(Struct, frozen=True):
    """How a generation ended."""

    reason: Reason
    complete: bool  # whether the text satisfies the constraint; with none, whether no limit cut it
    match: str | int | None = None  # the text or the id that stopped it
