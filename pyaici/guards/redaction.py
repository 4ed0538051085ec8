"""The guard that replaces secrets with a placeholder before they are streamed."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, get_args

import regex

import pyaici.server as aici
from pyaici.guards.base import Guard, Verdict
from vllm_aici.generation.regexes import searcher

Kind = Literal["email", "phone", "card", "key"]
Span = tuple[int, int]
PLACEHOLDER = "[REDACTED]"

# Each repetition is bounded, so that these may run in a shared worker.
_KINDS: dict[str, str] = {
    "email": r"(?<![\w.%+-])[\w.%+-]{1,64}+@(?:[\w-]{1,63}+\.){1,8}\p{L}{2,24}(?!\w)",
    "phone": (
        r"(?<![\w.+/-])(?:\+[1-9](?:[ .-]?\(?\d\)?){7,14}"
        r"|(?:1[ .-])?(?:\([2-9]\d\d\) ?\d{3}[ .-]|[2-9]\d\d([ .-])\d{3}\1)\d{4})(?![\w-]|\.\d)"
    ),
    "card": r"(?<![\w.-])[2-6]\d{3}([ -]?)(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{5})(?![\w-]|\.\d)",
    "key": (
        r"(?<![A-Za-z0-9_-])(?:sk-[\w-]{16,512}|[sr]k_(?:live|test)_\w{16,256}|gh[opsur]_\w{20,256}"
        r"|github_pat_\w{20,256}|glpat-[\w-]{20,256}|hf_[A-Za-z0-9]{30,256}|xox[abprs]-[\w-]{10,256}"
        r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,4096}+\.[\w-]{8,8192}+\.[\w-]{8,4096})"
        r"|-----BEGIN [A-Z ]{0,24}PRIVATE KEY-----[\w\s+/=:,-]{16}(?s:.){0,16384}?"
        r"(?:-----END [A-Z ]{0,24}PRIVATE KEY-----|(?=[^\w\s+/=:,\\-])|\Z)"
    ),
}
_ESCAPE = regex.compile(
    r'\\(?:ud[89ab]\p{AHex}{2}\\ud[c-f]\p{AHex}{2}|u\p{AHex}{4}|(?-i:["\\/bfnrt]))', regex.I
)
_UNFINISHED = regex.compile(
    r"(?i:\\ud[89ab]\p{AHex}{2})?(?:\\(?:u\p{AHex}{0,3})?)?[\udc80-\udcff]*\Z"
)
_AFTER_KEY = regex.compile(r'(?r)": ?\Z')
_LONGEST_ESCAPE = 12
_MAX_HELD = 2000  # characters. A longer line is not waited for
_MIN_FRAGMENT = 6  # a shorter beginning of a secret gives nothing away


class Redact(Guard):
    """It works on the text as it is written, so thinking, text and arguments are all alike."""

    name = "redact"
    on = ("line", "thought", "call", "end")
    every = 8

    def __init__(
        self,
        regexes: Iterable[str] = (),
        phrases: Iterable[str] = (),
        kinds: Iterable[Kind] = (),
        placeholder: str = PLACEHOLDER,
    ) -> None:
        """With nothing named, every kind is redacted."""
        if json.dumps(placeholder, ensure_ascii=False)[1:-1] != placeholder:
            raise ValueError("`placeholder` may stand in JSON, so it must need no escapes")
        self._placeholder = placeholder
        self._patterns = [_compile(source) for source in regexes]
        forms = {unicodedata.normalize(form, text) for text in phrases for form in ("NFC", "NFD")}
        if "" in forms:
            raise ValueError("`phrases` has an empty string")
        if forms:
            longest_first = sorted(forms, key=lambda text: (-len(text), text))
            self._patterns.append(regex.compile("|".join(map(regex.escape, longest_first))))
        kinds = kinds or (() if self._patterns else get_args(Kind))
        self._patterns += (regex.compile(_KINDS[kind]) for kind in kinds)

    def __call__(self, reply: aici.Reply) -> Verdict:
        is_line, is_over = reply.event == "line", reply.event == "end"
        if is_line and reply.is_calling:
            return aici.Hold()
        start, text = len(reply.just_seen), reply.just_seen + reply.unseen
        spans, open_from = self.find(text, start, is_cut=is_over and reply.is_cut)
        # The model ends its line as it would have, rather than going on from a placeholder.
        ready = text.rfind("\n") + 1 if is_line and len(text) < _MAX_HELD else len(text)
        if due := [span for span in spans if is_over or span[1] <= min(ready, open_from)]:
            return aici.Replace(self.replaced(text, due)[start:], reason="a secret")
        # An open secret stays held when a generation ends, as the program may begin another.
        held = min([open_from, *(first for first, _ in spans)])
        return None if held == len(text) else aici.Hold(at=held - start)

    def find(self, text: str, start: int = 0, is_cut: bool = False) -> tuple[list[Span], int]:
        """The secrets from `start` on, and where one may have begun that is not finished.

        If the text `is_cut`, the beginning of a secret counts as one.
        """
        unfinished = _UNFINISHED.search(text, max(start, len(text) - _LONGEST_ESCAPE))
        assert unfinished is not None
        open_from = unfinished.start()
        whole, spans = text[:open_from], []
        # In JSON, a reader sees what the escapes stand for. Each view has its characters' offsets.
        views: list[tuple[str, Sequence[int]]] = [(whole, range(len(whole) + 1))]
        inside = {i for m in _ESCAPE.finditer(whole, start) for i in range(m.start() + 1, m.end())}
        if inside:
            decoded = _ESCAPE.sub(lambda m: json.loads(f'"{m[0]}"'), whole[start:])
            places = [i for i in range(len(whole) + 1) if i not in inside]
            views.append((whole[:start] + decoded, places))
        for view, offsets in views:
            for first, end, is_whole in self._matches(view, start):
                if offsets[first] in inside or offsets[end] in inside:
                    continue
                if end == len(view):
                    open_from = min(open_from, offsets[first])
                if is_whole or (is_cut and _is_telling(view[first:end])):
                    spans.append((offsets[first], offsets[end]))
        return _merged(spans), open_from

    def replaced(self, text: str, spans: list[Span]) -> str:
        for start, end in reversed(spans):
            is_number = text[start:end].isdigit() and _AFTER_KEY.search(
                text, max(0, start - 3), start
            )
            quote = '"' * bool(is_number)  # or the JSON around it would break
            text = f"{text[:start]}{quote}{self._placeholder}{quote}{text[end:]}"
        return text

    def _matches(self, text: str, start: int) -> Iterator[tuple[int, int, bool]]:
        """Each match, and whether it is whole. What lies within a placeholder is none."""
        for pattern in self._patterns:
            for match in pattern.finditer(text, start, partial=True):
                first, end = match.span()
                around = max(0, end - len(self._placeholder)), first + len(self._placeholder)
                if first == end or (
                    self._placeholder and text.find(self._placeholder, *around) >= 0
                ):
                    continue
                if match.partial or pattern.pattern != _KINDS["card"] or _passes_luhn(match[0]):
                    yield first, end, not match.partial


def _compile(source: str) -> "regex.Pattern[str]":
    try:
        pattern = searcher(source).whole
    except ValueError as error:
        raise ValueError(f"`regexes` has {source!r}: {error}") from None
    if pattern.match(""):
        raise ValueError(f"`regexes` has {source!r}, which matches the empty string")
    return pattern


def _is_telling(fragment: str) -> bool:
    """A lone word could begin an address, but so could any."""
    return len(fragment) >= _MIN_FRAGMENT and not regex.fullmatch(r"[\p{L}_.]+\d{0,3}", fragment)


def _passes_luhn(number: str) -> bool:
    digits = [int(char) for char in reversed(number) if char.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged
