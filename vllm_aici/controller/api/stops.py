"""What ends a generation."""

from collections.abc import Sequence

import regex
from msgspec import Struct

from vllm_aici.controller.api.leases import byte_pattern, tokens_completing
from vllm_aici.controller.api.tokens import Token
from vllm_aici.controller.callbacks import check_tokens
from vllm_aici.controller.checks import as_bytes
from vllm_aici.controller.session import current
from vllm_aici.generation.stops import Reason, Stop

StopAt = str | bytes | Token | Sequence[str | bytes | Token]


def last_stop() -> Stop | None:
    """What ended this fork's last `gen_tokens` or `gen_text`."""
    return current().last_stop


class Match(Struct, frozen=True):
    start: int
    text: bytes
    reason: Reason


class Stops:
    """Searches a growing text. It never looks again where no match can start."""

    def __init__(self, stop_at: StopAt | None, stop_regex: str | None, closer: bytes) -> None:
        items = (
            stop_at
            if isinstance(stop_at, list | tuple)
            else [stop_at]
            if stop_at not in (None, "")
            else []
        )
        self.ids = set(check_tokens(current().link, [i for i in items if isinstance(i, int)]))
        self._texts: dict[bytes, Reason] = {
            as_bytes("stop_at", item): "stop_at" for item in items if not isinstance(item, int)
        }
        if b"" in self._texts:
            raise ValueError("stop_at cannot hold an empty string")
        if closer:
            self._texts[closer] = "followed_by"
        self._pattern = None if stop_regex is None else _compile(stop_regex)
        self._text_from = self._regex_from = 0

    @property
    def watches_text(self) -> bool:
        return bool(self._texts or self._pattern)

    @property
    def spans_tokens(self) -> bool:
        """Whether a match can begin in one token and end in another."""
        return self._pattern is not None or any(len(text) > 1 for text in self._texts)

    @property
    def pending_from(self) -> int:
        """No future match starts before this offset."""
        return min(self._text_from, self._regex_from)

    def until(self) -> bytes:
        """The tokens after which the text must be looked at."""
        tokens = tokens_completing(self._texts, [self._pattern.pattern] if self._pattern else [])
        tokens.add_mask(current().vocabulary.eos_mask)
        for token in self.ids:
            tokens[token] = True
        return bytes(tokens.bits)

    def search(self, text: bytearray) -> Match | None:
        """The match that starts first."""
        matches = [
            Match(start, stop, reason)
            for stop, reason in self._texts.items()
            if (start := text.find(stop, self._text_from)) >= 0
        ]
        if self._pattern and (found := self._pattern.search(text, self._regex_from)):
            matches.append(Match(found.start(), bytes(found[0]), "stop_regex"))
        if matches:
            return min(matches, key=lambda match: match.start)

        longest = max(map(len, self._texts), default=0)
        self._text_from = max(self._text_from, len(text) - longest)
        while (tail := text[self._text_from :]) and not any(
            s.startswith(tail) for s in self._texts
        ):
            self._text_from += 1
        partial = self._pattern and self._pattern.search(text, self._regex_from, partial=True)
        self._regex_from = partial.start() if partial else len(text)
        return None


def _compile(source: str) -> "regex.Pattern[bytes]":
    data = byte_pattern(source) if isinstance(source, str) else as_bytes("stop_regex", source)
    try:
        pattern = regex.compile(data)
    except regex.error as error:
        raise RuntimeError(f"invalid stop_regex: {error}") from None
    if pattern.match(b""):
        raise ValueError("stop_regex matches the empty string")
    return pattern
