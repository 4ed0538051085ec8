"""The ways in which a Lark grammar that llguidance accepts can never end.

Its lexer reads as far as it can, so in `"<r>" /.+/ "</r>"` it never leaves the regex. Such a pair
matches nothing as it stands, and is replaced by a rule that ends at the first `</r>`. Where more
stands between the two, the grammar is read without a lexer. And a rule may need itself in every
alternative, which is refused.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from vllm_aici import isolation
from vllm_aici.generation.grammars import plain_lark
from vllm_aici.generation.matcher import which_match_something

_LEXEME = re.compile(
    r"""
      (?P<comment>(?://|\#).*)
    | ^[ \t]*[?!]?(?P<name>[\w-]+)(?P<options>\[[^]\n]*])?(?:\.-?\d+)?[ \t]*:
    | ^[ \t]*(?P<directive>%(?:import|ignore|llguidance).*)
    | (?P<literal>"(?:[^"\\\n]|\\.)*")i?
    | /(?:[^/\\]|\\.)+/[imslux]*
    | (?P<optional>[?*]|\{\s*(?=[0,])[\d\s,]*}|~\s*0(?:\.\.\d+)?)
    | [\w-]+
    | \S
    """,
    re.VERBOSE | re.MULTILINE,
)


class _Rule(NamedTuple):
    options: str
    body: list[re.Match[str]]


class _Pair(NamedTuple):
    """A terminal, or a rule that is only that, and the literal after it."""

    start: int
    end: int
    terminal: str
    literal: str
    capture: str  # as an option of a rule


@isolation.salted_cache(16)
def mend(lark: str, what: str) -> str:
    """Raises `RuntimeError` for a rule that cannot end."""
    if re.search(r"%lark|^[\w-]+::_", lark, re.M):  # names of its own, or rules with parameters
        return lark
    lexemes = [lexeme for lexeme in _LEXEME.finditer(lark) if not lexeme["comment"]]
    starts = [n for n, lexeme in enumerate(lexemes) if lexeme["name"] or lexeme["directive"]]
    rules, terminals = {}, []
    for first, end in pairwise([*starts, len(lexemes)]):
        head = lexemes[first]
        if _is_terminal(head["name"] or "") or (head["directive"] or "").startswith("%import"):
            terminals.append(lark[head.start() : lexemes[end - 1].end()])
        elif head["name"]:
            rules[head["name"]] = _Rule(head["options"] or "", lexemes[first + 1 : end])
    if endless := _endless(rules):
        cause = f"the rule {endless!r} never ends: give it an alternative without recursion"
        raise RuntimeError(f"bad {what}: {cause}")
    if "%ignore" in lark:  # ignored text can part any two terminals
        return lark

    pairs = list(_pairs(rules))
    exits = {
        pair: f"({pair.terminal} {_opening(pair.literal)}) & ~{pair.terminal}" for pair in pairs
    }
    distinct = list(set(exits.values()))
    exist = dict(zip(distinct, which_match_something(distinct, "\n".join(terminals)), strict=True))
    if False not in exist.values() and plain_lark.has_dead_end(lark):
        return plain_lark.without_lexer(lark) or lark
    for pair in sorted(pairs, reverse=True):
        if exist[exits[pair]] is False:
            name = f"up-to-literal-{pair.start}"
            lark = f"{lark[: pair.start]}{name}{lark[pair.end :]}"
            lark += f"\n{name}[suffix={pair.literal}{pair.capture}]: {pair.terminal}"
    return lark


def _pairs(rules: dict[str, _Rule]) -> Iterator[_Pair]:
    rules = {n: r for n, r in rules.items() if not re.search("lazy|stop|suffix|max_", r.options)}
    for _, body in rules.values():
        for n, (left, right) in enumerate(pairwise(body)):
            options, alias = rules.get(left[0], ("", [left]))
            is_repeated = n + 2 < len(body) and body[n + 2][0][0] in "*+?{~"
            if right[0] != right["literal"] or right[0] == '""' or is_repeated:
                continue
            if len(alias) == 1 and _is_terminal(alias[0][0]):
                named = re.search(r'capture(?:\s*=\s*("[^"]*"))?', options)
                capture = f", capture={named[1] or json.dumps(left[0])}" if named else ""
                yield _Pair(left.start(), right.end(), alias[0][0], right[0], capture)


def _opening(literal: str) -> str:
    return re.match(r'"(\\u....|\\x..|\\.|.)', literal)[0] + '"'  # type: ignore[index]


def _endless(rules: dict[str, _Rule]) -> str | None:
    """A rule that `start` can reach and that no text finishes; the innermost, if there are more."""
    endless, count = dict(reversed(rules.items())), None
    while count != len(endless):
        count = len(endless)
        for name, rule in list(endless.items()):
            if _can_end(iter(rule.body), endless):
                del endless[name]
    reached = dict.fromkeys({"start"} & rules.keys())
    for name in (queue := list(reached)):
        new = dict.fromkeys(x[0] for x in rules[name].body if x[0] in rules and x[0] not in reached)
        reached |= new
        queue += new
    return next((name for name in reversed(reached) if name in endless), None)


def _can_end(body: Iterator[re.Match[str]], endless: dict[str, _Rule]) -> bool:
    groups: list[list[list[bool]]] = [[[]]]  # for each open group, its alternatives' parts
    for lexeme in body:
        parts = groups[-1][-1]
        if lexeme[0] in "([":
            groups.append([[]])
        elif lexeme[0] in ")]" and len(groups) > 1:
            can_end = any(map(all, groups.pop())) or lexeme[0] == "]"
            groups[-1][-1].append(can_end)
        elif lexeme[0] == "|":
            groups[-1].append([])
        elif lexeme["optional"]:
            parts[-1:] = [True]
        else:
            parts.append(lexeme[0] not in endless)
    return any(map(all, groups[0]))


def _is_terminal(text: str) -> bool:
    return text.startswith("/") or text.lstrip("_")[:1].isupper()
