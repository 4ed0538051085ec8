"""Finding the one span of a text that a quotation of it almost is."""

import os

_CHARS_PER_SLIP = 12
_MAX_SLIPS = 3
_MAX_PLACES = 64  # with more to compare, a text is too uniform for any one to be certain


def nearest_span(text: str, quote: str) -> str | None:
    """The span that is `quote` apart from whitespace and a few characters, if there is just one."""
    solid, wanted = "".join(text.split()), "".join(quote.split())
    if not wanted:
        return None
    spans = _spans(solid, wanted, 0) or _spans(
        solid, wanted, min(_MAX_SLIPS, len(wanted) // _CHARS_PER_SLIP)
    )
    if not spans or max(start for *_, start, _ in spans) >= min(end for *_, end in spans):
        return None  # those that overlap are one place
    *_, first, after = min(spans)
    places = [i for i, char in enumerate(text) if not char.isspace()]
    start, end = places[first], places[after - 1] + 1
    if _splits_a_word(text, start) or _splits_a_word(text, end):
        return None
    # The quote's edges take in as much of the layout as they did.
    lead, trail = quote[: -len(quote.lstrip())], quote[len(quote.rstrip()) :]
    before, following = text[len(text[:start].rstrip()) : start], text[end:]
    following = following[: len(following) - len(following.lstrip())]
    return _edge(before[::-1], lead[::-1])[::-1] + text[start:end] + _edge(following, trail)


def _spans(text: str, wanted: str, slips: int) -> list[tuple[int, int, int, int]]:
    """For each, its slips, how far its length is off, its start and its end."""
    # With one piece more than slips, some piece is intact.
    size, starts = len(wanted) // (slips + 1), set()
    for offset in range(0, size * (slips + 1), size):
        found = -1
        while (found := text.find(wanted[offset : offset + size], found + 1)) >= 0:
            starts.add(found - offset)
            if len(starts) > _MAX_PLACES:
                return [(0, 0, 0, 0)] * 2  # as if there were two places
    spans = []
    for start in {max(0, each + shift) for each in starts for shift in range(-slips, slips + 1)}:
        for left, rest in _ends(wanted, text[start : start + len(wanted) + slips], slips):
            length = min(len(wanted) + slips, len(text) - start) - rest
            spans.append((slips - left, abs(length - len(wanted)), start, start + length))
    return spans


def _ends(wanted: str, text: str, slips: int) -> set[tuple[int, int]]:
    """The ways in which `text` begins with `wanted`: the slips and the characters left over."""
    same = len(os.path.commonprefix([wanted, text]))  # noqa: RUF071 - these are no paths
    if same == len(wanted):
        return {(slips, len(text) - same)}
    steps = ((1, 1), (1, 0), (0, 1)) if slips else ()
    ways = (_ends(wanted[same + i :], text[same + j :], slips - 1) for i, j in steps)
    return set().union(*ways)


def _splits_a_word(text: str, index: int) -> bool:
    return 0 < index < len(text) and text[index - 1 : index + 1].isalnum()


def _edge(blank: str, quoted: str) -> str:
    """As much of `blank` as has the line breaks of `quoted`, and any spaces that it has beyond."""
    if not quoted:
        return ""
    lines, breaks = blank.split("\n"), quoted.count("\n")
    kept = "\n".join(lines[: breaks + 1])
    return kept[: kept.rfind("\n") + 1] if breaks and quoted.endswith("\n") else kept
