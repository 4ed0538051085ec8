"""A ban that is in force, and the part of the sequence that it covers."""

from collections.abc import Callable

from msgspec import structs

from vllm_aici.controller.link import Link
from vllm_aici.generation.bans import BanCheck
from vllm_aici.generation.instruction import Ban

#: The bytes of the sequence's tokens between two positions.
Spell = Callable[[int, int], bytes]


class BanScope:
    """After `heal` a place may lie inside a token. It is then a position, and a `lead` of bytes."""

    def __init__(self, ban: Ban, on_rewind: Callable[[int], object] | None) -> None:
        self.ban = ban
        self.depth = 0  # the entry of the stack that opened it
        self.rewinds = 0
        self._on_rewind = on_rewind
        self.open_at(0)
        self.hand_over_at(0)

    def open_at(self, position: int, lead: bytes = b"") -> None:
        self._start, self._lead = position, lead
        # The text from the start up to the position `_read`. Each step adds only its own tokens.
        self._text, self._read = b"", position

    def hand_over_at(self, position: int, lead: bytes = b"") -> None:
        """The next entry of the stack begins here. What it writes is the inner text."""
        self.inner_start, self._inner_lead = position, lead
        self.cleared = 0  # the inner text up to this position has passed as a whole reply

    def count(self, rewinds: int, link: Link) -> None:
        self.rewinds += rewinds
        if self._on_rewind:
            with link.calling_back(self.depth):
                self._on_rewind(self.rewinds)

    def ban_at(self, spell: Spell, position: int, lead: bytes) -> Ban:
        """The ban, for text that begins `lead` bytes past `position`."""
        if position < self._read:
            before = spell(self._start, position)
        else:
            before = self._text + spell(self._read, position)
            self._text, self._read = before, position
        return structs.replace(self.ban, before=(before + lead).removeprefix(self._lead))

    def breach(self, spell: Spell, start: int, lead: bytes, text: bytes) -> str | None:
        """Why the ban would object if the reply ended in `text`, `lead` bytes past `start`."""
        fault = BanCheck(self.ban_at(spell, start, lead)).inspect(text, final=True)
        return fault.reason if fault else None

    def inner_breach(self, spell: Spell, kept: int, forced: bytes) -> str | None:
        """Why the ban would object to the inner text, if `forced` followed `kept` tokens."""
        start = min(self.inner_start, kept)
        if start < self.cleared <= kept:
            start = self.cleared
        text = spell(start, kept) + forced
        has_lead = start == self.inner_start and text.startswith(self._inner_lead)
        lead = self._inner_lead if has_lead else b""
        return self.breach(spell, start, lead, text[len(lead) :])

    def heal_from(self, spell: Spell, position: int) -> None:
        """The tokens from `position` on are about to be removed, and their bytes spelled again."""
        if position < self._start:
            self.open_at(position, spell(position, self._start) + self._lead)
        if position < self.inner_start:
            self.hand_over_at(position, spell(position, self.inner_start) + self._inner_lead)

    def forget_from(self, position: int) -> None:
        """The tokens from `position` on were removed."""
        if position < self._start:
            self.open_at(position)
        elif position < self._read:
            self.open_at(self._start, self._lead)
        if position < self.inner_start:
            self.hand_over_at(position)
        elif position < self.cleared:
            self.cleared = 0
