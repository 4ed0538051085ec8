"""Terminals for JSON strings, without their quotation marks.

A terminal matches every spelling of its strings, with whichever escapes. So terminals can be
intersected and complemented like the strings themselves, and no key can pass for another.
"""

import json
from collections.abc import Iterable
from functools import cache
from itertools import chain

from vllm_aici import isolation
from vllm_aici.generation import quotes
from vllm_aici.generation.matcher import run_terminal
from vllm_aici.generation.regexes import syntax
from vllm_aici.generation.regexes.charsets import ANY
from vllm_aici.generation.regexes.terminals import Terminal, terminal
from vllm_aici.generation.schema.escapes import spell, spell_char
from vllm_aici.generation.schema.numbers import MAX_PLACES

# A longer string is out of any model's reach, and llguidance counts in 32 bits.
_LONGEST = 10**9
# Words and signs of the sources to quote, in all their styles. Each takes time to compile.
_MAX_RESPELLED = 100_000

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
DATE = rf"({_YEAR}-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,{MAX_PLACES}}})?"
ZONE = f"([Zz]|[+-]{_CLOCK})"
_TIME = LOCAL_TIME + ZONE
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_HEXTET = _HEX + "{1,4}"
_IPV6 = "|".join(
    [
        f"({_HEXTET}:){{6}}({_HEXTET}:{_HEXTET}|{_IPV4})",
        *(
            (f"({_HEXTET}:){{{before}}}:" if before else "::")
            + (f"(({_HEXTET}:){{0,{6 - before}}}{_HEXTET}" if before < 7 else "(")
            + (f"|({_HEXTET}:){{0,{5 - before}}}{_IPV4})?" if before < 6 else ")?")
            for before in range(8)
        ),
    ]
)
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_POINTER = "(/([^~/]|~[01])*)*"


def _reference(letters: str, scheme: str) -> str:
    def some(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    authority = rf"({some(':')}*@)?(\[[\w:.]+\]|{some('')}*)(:\d*)?"
    path = f"(//{authority}(/{some(':@/')}*)?|/?({some(':@')}{some(':@/')}*)?)"
    return rf"([A-Za-z][A-Za-z0-9+.-]*:){scheme}{path}(\?{some(':@/?')}*)?(#{some(':@/?')}*)?"


# Everything that these match is valid.
_EXACT_FORMATS = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_SPAN}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
# These lead the model most of the way, and the validator judges the rest.
_ROUGH_FORMATS = {
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
    "idn-email": r"[^@\s]+@[^@\s]+",
    "hostname": _HOST,
    "idn-hostname": r"[A-Za-z0-9.\xa1-\U0010ffff-]+",
    "uri": _reference("", ""),
    "uri-reference": _reference("", "?"),
    "iri": _reference(r"\xa0-\U0010ffff", ""),
    "iri-reference": _reference(r"\xa0-\U0010ffff", "?"),
}
PATTERNS = _EXACT_FORMATS | _ROUGH_FORMATS


def of_length(least: int, most: int | None) -> str:
    bounded = most is not None and most < _LONGEST
    return f"/{spell(ANY)}{{{min(least, _LONGEST)},{most if bounded else ''}}}/"


def of_pattern(tree: syntax.Node) -> Terminal:
    return terminal(tree, spell, anywhere=True)


@cache
def of_format(name: str) -> Terminal:
    pattern = PATTERNS.get(name, "(?s).*")
    return Terminal(terminal(syntax.parse(f"(?a){pattern}"), spell).lark, name in _EXACT_FORMATS)


def one_of(texts: Iterable[str]) -> str:
    return f"/(?:{'|'.join(''.join(map(spell_char, text)) for text in texts)})/"


@isolation.salted_cache(2)
def span_of(*sources: str) -> str:
    """Any words and signs that stand together in one of `sources`, and at least one.

    llguidance takes one spelling of a source, so it is given one for each common style of escapes,
    as far as there is room.
    """
    texts = [quotes.words(source) for source in sources if source]
    runs: dict[tuple[str, ...], None] = {}
    for is_ascii, slash in (False, "/"), (True, "/"), (True, r"\/"), (False, r"\/"):
        spellings = {
            word: json.dumps(word, ensure_ascii=is_ascii)[1:-1].replace("/", slash)
            for word in set(chain(*texts))
        }
        more = runs | {tuple(map(spellings.__getitem__, words)): None for words in texts}
        if runs and sum(map(len, more)) + len(more) > _MAX_RESPELLED:
            break
        runs = more
    # No string has a raw control character, so one between two runs keeps a quote to one of them.
    pieces = [piece for run in runs for piece in ("\0", *run)][1:]
    return f"({run_terminal(pieces)} & {of_length(1, None)})"
