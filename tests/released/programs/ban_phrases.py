"""Keep phrases out of the reply, however the model spells them in tokens.

    {"phrases": ["delve", "As an AI"], "regexes": ["\\\\d{3}-\\\\d{4}"], "ignore_case": true}

When one appears, go back to the token that it starts in, and have the model choose another. Text
is streamed as soon as it cannot be the start of a match. Regexes are over bytes.
"""

from bisect import bisect_right
from typing import Annotated

import regex
from msgspec import Meta, Struct

import pyaici.server as aici

Text = Annotated[str, Meta(min_length=1)]
BURST_TOKENS = 16  # the most that are sampled between two looks at the text


class Arg(Struct, forbid_unknown_fields=True):
    phrases: list[Text] = []
    regexes: list[Text] = []
    ignore_case: bool = False

    def __post_init__(self) -> None:
        if not self.phrases and not self.regexes:
            raise ValueError("give `phrases` or `regexes`")
        for source in self.regexes:
            try:
                if regex.match(aici.byte_pattern(source), b""):
                    raise ValueError(f"`regexes` has {source!r}, which matches the empty string")
            except regex.error as error:
                raise ValueError(f"`regexes` has {source!r}: {error}") from None


def any_case(phrase: str) -> str:
    """`(?i)` knows only ASCII in a pattern over bytes."""
    cases = (sorted({char, char.lower(), char.upper()}) for char in phrase)
    return "".join(f"(?:{'|'.join(map(regex.escape, case))})" for case in cases)


async def main() -> None:
    arg = aici.get_arg(Arg)
    literals, sources = arg.phrases, arg.regexes
    if arg.ignore_case:
        literals, sources = [], [f"(?i){s}" for s in sources] + [any_case(p) for p in literals]
    patterns = [regex.compile(aici.byte_pattern(source)) for source in sources]
    suspects = aici.tokens_completing(literals, [pattern.pattern for pattern in patterns])
    if literals:
        patterns.append(regex.compile("|".join(map(regex.escape, literals)).encode()))

    text, ends = bytearray(), [0]  # the reply, and the offset after each number of its tokens
    settled = 0  # tokens that may have been streamed
    scan_from = 0  # no match starts before this offset, whatever follows the settled tokens
    banned: dict[int, set[int]] = {}  # by position
    rewinds = 0
    aici.set_result({"rewinds": rewinds})
    await aici.GetPrompt()
    start = aici.Label()

    while True:
        if tried := banned.get(len(ends) - 1):
            mask = aici.all_tokens()
            for token in tried:
                mask[token] = False
            tokens = await aici.sample_until(mask=mask, max_tokens=1)
        else:
            tokens = await aici.sample_until(suspects, max_tokens=BURST_TOKENS)
        for token in tokens:
            text += aici.detokenize([token])
            ends.append(len(text))

        if hits := [m.start() for p in patterns if (m := p.search(text, scan_from))]:
            position = max(settled, bisect_right(ends, min(hits), hi=len(ends) - 1) - 1)
            banned = {at: ids for at, ids in banned.items() if settled <= at <= position}
            banned.setdefault(position, set()).add(aici.get_tokens()[start.ptr + position])
            await aici.backtrack(len(ends) - 1 - position)
            del text[ends[position] :], ends[position + 1 :]
            rewinds += 1
            aici.set_result({"rewinds": rewinds})
        elif tokens[-1] in aici.eos_tokens():
            return
        else:
            open_from = pending(patterns, text, scan_from, len(text))
            settled = max(settled, bisect_right(ends, open_from) - 1)
            scan_from = pending(patterns, text, scan_from, ends[settled])
            aici.commit(keep=len(ends) - 1 - settled)


def pending(patterns: "list[regex.Pattern[bytes]]", text: bytearray, start: int, end: int) -> int:
    """Where the first match that more text could complete would start."""
    partial = (pattern.search(text, start, end, partial=True) for pattern in patterns)
    return min((match.start() for match in partial if match), default=end)


aici.log_level = 0
aici.start(main())
