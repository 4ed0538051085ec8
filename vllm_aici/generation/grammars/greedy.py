"""Mending Lark grammars in which a terminal swallows the text that should end it.

llguidance's lexer reads as far as it can, so in `"<r>" /.+/ "</r>"` it never leaves the regex. Such
a pair can match nothing as it stands, and is replaced by a rule that ends at the first `</r>`.
"""

import json
import re
from contextlib import suppress
from itertools import pairwise

from vllm_aici import isolation
from vllm_aici.generation.matcher import which_match_something

_LEXEME = re.compile(
    r"""
      (?P<comment>(?://|\#).*)
    | ^[ \t]*[?!]?(?P<head>[\w-]+)(?P<options>\[[^]\n]*])?(?:\.-?\d+)?[ \t]*:
    | (?P<literal>"(?:[^"\\\n]|\\.)*"i?)
    | (?P<atom>/(?:[^/\\]|\\.)+/[imslux]*|[\w-]+)
    | ^[ \t]*(?P<directive>%(?:import|ignore|llguidance).*)
    | \S
    """,
    re.VERBOSE | re.MULTILINE,
)
_QUANTIFIERS = "*+?{~"


@isolation.salted_cache(16)
def mend(lark: str) -> str:
    if "%ignore" in lark:  # ignored text can part any two terminals
        return lark
    lexemes = [lexeme for lexeme in _LEXEME.finditer(lark) if not lexeme["comment"]]
    starts = [n for n, lexeme in enumerate(lexemes) if lexeme["head"] or lexeme["directive"]]
    definitions, rules = [], []
    aliases = {}  # the rules that are one terminal and no more
    for first, end in pairwise([*starts, len(lexemes)]):
        head, body = lexemes[first], lexemes[first + 1 : end]
        if _is_terminal(head["head"] or "") or (head["directive"] or "").startswith("%import"):
            definitions.append(lark[head.start() : lexemes[end - 1].end()])
        elif head["head"] and not re.search("lazy|stop|suffix|max_tokens", head["options"] or ""):
            rules.append(body)
            if len(body) == 1 and _is_terminal(body[0][0]):
                is_captured = "capture" in (head["options"] or "")
                aliases[head["head"]] = body[0][0], head["options"] if is_captured else ""

    pairs = []
    for body in rules:
        for n, (left, right) in enumerate(pairwise(body)):
            terminal, options = aliases.get(left[0], (left[0], ""))
            is_repeated = n + 2 < len(body) and body[n + 2][0] in _QUANTIFIERS
            if left["atom"] and _is_terminal(terminal) and right["literal"] and not is_repeated:
                with suppress(ValueError, IndexError):
                    opening = json.dumps(json.loads(right[0])[0])
                    pairs.append(
                        (left, right, terminal, options, f"({terminal} {opening}) & ~{terminal}")
                    )
    escapes = list(dict.fromkeys(pair[-1] for pair in pairs))
    can_end = dict(
        zip(escapes, which_match_something(escapes, "\n".join(definitions)), strict=True)
    )

    for n, (left, right, terminal, options, escape) in reversed(list(enumerate(pairs))):
        if can_end[escape] is False:
            name = f"up-to-literal-{n}"
            capture = re.search(r'capture\s*=\s*("[^"]*")', options)
            captures = f", capture={capture[1] if capture else json.dumps(left[0])}" * bool(options)
            lark = f"{lark[: left.start()]}{name}{lark[right.end() :]}"
            lark += f"\n{name}[suffix={right[0]}{captures}]: {terminal}"
    return lark


def _is_terminal(text: str) -> bool:
    return text.startswith("/") or text.lstrip("_")[:1].isupper()
