"""The guard against text that goes round in a circle."""

import re
from typing import NamedTuple

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict
from pyaici.guards.history import text_of

_WINDOW = 12_000  # characters at the end of the text that are looked at
_PROBE = 24  # a period is a distance at which so many of the last ones stood before
_MAX_PERIODS = 12
# The least repeats and characters that make a loop, of prose and of anything else. Data repeats
# by right, as the rows of a matrix of zeros do, so only a run far longer than files have counts.
_PROSE, _DATA = (4, 300), (40, 10_000)
_BREAKS_IN_THINKING = 2  # the next loop closes it

_ITEM_NUMBER = re.compile(r"(?m)^([ \t]*)\d{1,4}(?=[.)] )")
_WORD = re.compile(r"[^\W\d_]{2,}")
_SIGNS_OF_DATA = re.compile(r'[|{}\[\]<>=\\_\t;]|": |\w\(|\d:\d\d|^ {4}|^ *(?:#|//|@) ?\S', re.M)
_ASKS_FOR_REPEATS = re.compile(r"(?i)\b(?:repeat|times)\b")


class Loop(NamedTuple):
    unit: str  # the last period of the text, with which it would go on
    repeats: int


class NoLoops(Guard):
    """Nothing is held back until a loop shows. Then the next line is, to see if it goes on."""

    name = "no-loops"
    on = ("line",)
    every = 64
    hold = False
    max_retries = 8

    def __init__(self) -> None:
        self._is_holding = False
        self._breaks = 0  # in the thinking

    def __call__(self, reply: aici.Reply) -> Verdict:
        was_holding, self._is_holding = self._is_holding, False
        loop = find_loop(reply.thinking if reply.is_thinking else reply.text)
        if loop is None or _is_asked_for(loop):
            return None
        self._is_holding = True
        word = _WORD.search(reply.unseen) or re.search(r"\S", reply.unseen)
        if not (was_holding and word and len(reply.unseen) >= _PROBE):
            return aici.Hold()
        if reply.is_thinking:
            self._breaks += 1
            if self._breaks > _BREAKS_IN_THINKING:
                return aici.Finish()
        return aici.Retry(at=word.start(), avoid=True)


def find_loop(text: str) -> Loop | None:
    """The loop that `text` ends in. Items of a list that differ only in their numbers are one."""
    if len(tail := text[-_WINDOW:]) < _PROBE:
        return None
    if _ITEM_NUMBER.search(tail, max(0, len(tail) - 1000)):
        tail = _ITEM_NUMBER.sub(r"\g<1>0", tail)
    probe, end = tail[-_PROBE:], len(tail) - 1
    for _ in range(_MAX_PERIODS):
        if (found := tail.rfind(probe, 0, end)) < 0:
            return None
        end = found + len(probe) - 1
        unit, repeats = tail[found + len(probe) :], 1
        while tail.endswith(unit, 0, len(tail) - repeats * len(unit)):
            repeats += 1
        if _is_enough(unit, repeats, _DATA):
            return Loop(unit, repeats)
        if _is_enough(unit, repeats, _PROSE):
            return Loop(unit, repeats) if _is_prose(unit) and not _is_fenced(text) else None
    return None


def _is_enough(unit: str, repeats: int, least: tuple[int, int]) -> bool:
    return repeats >= least[0] and repeats * len(unit) >= least[1]


def _is_prose(unit: str) -> bool:
    """Mostly letters, in words or in a script that has no spaces, with no signs of code."""
    letters = sum(map(str.isalpha, unit))
    has_words = " " in unit or not unit.isascii()
    return has_words and letters > 0.6 * len(unit) and not _SIGNS_OF_DATA.search(unit * 2)


def _is_fenced(text: str) -> bool:
    return text.count("```") % 2 == 1


def _is_asked_for(loop: Loop) -> bool:
    """The user may have asked for repeats of it, or the model may be copying a text with them."""
    words = set(_WORD.findall(loop.unit.casefold() * 3)[1:-1])  # it may begin inside a word
    for message in aici.conversation().messages:
        if (role := message.get("role")) == "assistant":
            continue
        text = text_of(message)
        if loop.unit * 2 in text:
            return True
        asks = role == "user" and _ASKS_FOR_REPEATS.search(text)
        if asks and words and words <= set(_WORD.findall(text.casefold())):
            return True
    return False
