"""The guard against text that goes round in a circle."""

import re

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict
from pyaici.guards.history import text_of

_WINDOW = 12_000  # characters at the end of the text that are looked at
_PROBE = 24  # a period is a distance at which so many of the last ones stood before
_MAX_PERIODS = 12
# The least repeats and characters that make a loop, of prose and of anything else. Data repeats
# by right, as the rows of a matrix of zeros do, so only a run far longer than files have counts.
_PROSE, _DATA = (4, 300), (40, 10_000)
_MAX_ROUND = 120  # so many characters of a known loop are a new round of it
_MAX_UNITS = 8
_BREAKS_IN_THINKING = 2  # the next round closes it
_TEMPERATURE = 1.0

_ITEM_NUMBER = re.compile(r"(?m)^([ \t]*)\d{1,4}(?=[.)] )")
_WORD = re.compile(r"[^\W\d_]{2,}")
_START = re.compile(r"(?<![A-Za-z])\S")
_SIGNS_OF_DATA = re.compile(r'[|{}\[\]<>=\\_\t;]|": |\w\(|\d:\d\d|^ {4}|^ *(?:#|//|@) ?\S', re.M)
_ASKS_FOR_REPEATS = re.compile(r"(?i)\b(?:repeat|times)\b")


class NoLoops(Guard):
    """Nothing is held back until a loop shows. From then on each line is, to see if it goes on."""

    name = "no-loops"
    on = ("line",)
    every = 64
    hold = False
    max_retries = 12

    def __init__(self) -> None:
        self._units: list[str] = []  # of the loops so far
        self._breaks = 0
        self._was_thinking = False

    def __call__(self, reply: aici.Reply) -> Verdict:
        if self._breaks > self.max_retries:
            return None
        if reply.is_thinking != self._was_thinking:
            # The answer may well say what the thinking kept saying.
            self._was_thinking, self._units = reply.is_thinking, []
        unseen = reply.unseen
        starts = [at for unit in self._units if (at := _round_in(unseen, unit)) is not None]
        if starts:
            self._breaks += 1
            if reply.is_thinking and self._breaks > _BREAKS_IN_THINKING:
                return aici.Finish(reason="the thinking keeps looping")
            # A model that one other token did not get out of its loop needs a stronger push.
            heat = _TEMPERATURE if self._breaks > 1 else None
            return aici.Retry(at=min(starts), avoid=True, temperature=heat, reason="a loop")
        loop = find_loop(reply.thinking if reply.is_thinking else reply.text)
        if loop and not _is_asked_for(loop):
            self._units = [*self._units[-_MAX_UNITS:], loop]
            return aici.Hold()  # one line may be too short to show a round
        return aici.Hold(at=len(unseen)) if self._units else None


def _round_in(text: str, unit: str) -> int | None:
    """Where `text` begins to say `unit` again, for long enough to be no chance."""
    length = max(_PROBE, min(len(unit) * 3 // 4, _MAX_ROUND))
    circle = unit * (2 + length // len(unit))
    for match in _START.finditer(text):
        piece = _unnumbered(text[match.start() : match.start() + 2 * length])[:length]
        if len(piece) == length and piece in circle:
            return match.start()
    return None


def _unnumbered(text: str) -> str:
    return _ITEM_NUMBER.sub(r"\g<1>0", text)


def find_loop(text: str) -> str | None:
    """One round of the loop that `text` ends in. The numbers of a list's items do not count."""
    if len(tail := text[-_WINDOW:]) < _PROBE:
        return None
    if _ITEM_NUMBER.search(tail, max(0, len(tail) - 1000)):
        tail = _unnumbered(tail)
    probe, end = tail[-_PROBE:], len(tail) - 1
    for _ in range(_MAX_PERIODS):
        if (found := tail.rfind(probe, 0, end)) < 0:
            return None
        end = found + len(probe) - 1
        unit, repeats = tail[found + len(probe) :], 1
        while tail.endswith(unit, 0, len(tail) - repeats * len(unit)):
            repeats += 1
        if _is_enough(unit, repeats, _DATA):
            return unit
        if _is_enough(unit, repeats, _PROSE):
            return unit if _is_prose(unit) and not _is_fenced(text) else None
    return None


def _is_enough(unit: str, repeats: int, least: tuple[int, int]) -> bool:
    return repeats >= least[0] and repeats * len(unit) >= least[1]


def _is_prose(unit: str) -> bool:
    """Mostly letters, in words or in a script that has no spaces, with no signs of code."""
    letters = sum(map(str.isalpha, unit))
    has_words = " " in unit or not unit.isascii()
    return has_words and 2 * letters > len(unit) and not _SIGNS_OF_DATA.search(unit * 2)


def _is_fenced(text: str) -> bool:
    return text.count("```") % 2 == 1


def _is_asked_for(unit: str) -> bool:
    """The user may have asked for repeats of it, or the model may be copying a text with them."""
    words = set(_WORD.findall(unit.casefold() * 3)[1:-1])  # it may begin inside a word
    for message in aici.conversation().messages:
        if (role := message.get("role")) == "assistant":
            continue
        text = text_of(message)
        if unit * 2 in text:
            return True
        asks = role == "user" and _ASKS_FOR_REPEATS.search(text)
        if asks and words and words <= set(_WORD.findall(text.casefold())):
            return True
    return False
