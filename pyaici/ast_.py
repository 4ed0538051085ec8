"""Builders for DeclCtrl programs. Send `{"steps": [...]}` to the controller `declctrl`."""

import json
import re
from collections.abc import Iterator
from typing import Any

Expr = dict[str, Any]
Step = dict[str, Any]
Stmt = dict[str, Any]

_STEP_KINDS = {"Fixed", "Choose", "Gen", "Fork", "Wait", "Stop"}
_JSON_STRING_BODY = r'([^"\\\x00-\x1f\x7f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+'
_JSON_INTEGER = r"(0|[1-9]\d{0,9})"  # JSON forbids leading zeros
_REGEX_MARKS = frozenset("[.\\{}()*+")


def e_str(s: str) -> Expr:
    return {"String": {"str": s}}


def e_var(name: str, special: bool = False) -> Expr:
    """The variable's value; empty while it is unset. With `special` it may spell special tokens."""
    return {"Var": {"var": name} | ({"special": True} if special else {})}


def e_current() -> Expr:
    """The step's own output. Only inside its statements."""
    return {"Current": {}}


def e_concat(*parts: Expr) -> Expr:
    return {"Concat": {"parts": list(parts)}}


def e_list(*parts: Expr) -> Expr:
    return {"Concat": {"parts": list(parts), "list": True}}


def e_ifeq(a: Expr, b: Expr, eq: Expr, neq: Expr) -> Expr:
    return {"IfEq": {"a": a, "b": b, "eq": eq, "neq": neq}}


def e_extract_one(rx: str, src: Expr, template: str = "$1") -> Expr:
    """`template`, filled from the first match of `rx` in `src`."""
    return {"Extract": {"from": src, "rx": rx, "template": template, "list": False}}


def e_extract_all(rx: str, src: Expr, template: str = "$1") -> Expr:
    """A list with `template` filled from each match of `rx` in `src`."""
    return {"Extract": {"from": src, "rx": rx, "template": template, "list": True}}


def compile_pattern(text: str) -> Expr:
    """`text`, with each `{{name}}` standing for that variable."""
    pieces = re.split(r"\{\{(.*?)\}\}", text, flags=re.DOTALL)
    return e_concat(*(e_var(p) if i % 2 else e_str(p) for i, p in enumerate(pieces) if p or i % 2))


def stmt_set(var: str, expr: Expr) -> Stmt:
    return {"Set": {"var": var, "expr": expr}}


def fixed(
    text: str | Expr,
    expand_vars: bool = False,
    following: str | None = None,
    tag: str | None = None,
) -> Step:
    """Force `text`. With `following`, first go back to where the step of that label began."""
    if isinstance(text, str):
        text = compile_pattern(text) if expand_vars else e_str(text)
    return {"Fixed": {"text": text, "tag": tag, "following": following}}


def choose(options: list[str] | Expr) -> Step:
    if not isinstance(options, dict):
        options = e_list(*map(e_str, options))
    return {"Choose": {"options": options}}


def gen(
    *,
    rx: str | None = None,
    yacc: str | None = None,
    inner: dict[str, Expr] | None = None,
    stop_at: str | None = None,
    max_tokens: int | None = None,
    max_words: int | None = None,
    max_bytes: int | None = None,
    mask_tags: list[str] | None = None,
    stmts: list[Stmt] | None = None,
    append_to_var: str | None = None,
    set_var: str | None = None,
    set: dict[str, Expr] | None = None,
) -> Step:
    """Let the model write. `inner` maps a text to the options that must follow it."""
    stmts = list(stmts or [])
    if set_var is not None:
        stmts.append(stmt_set(set_var, e_current()))
    if append_to_var is not None:
        stmts.append(stmt_set(append_to_var, e_concat(e_var(append_to_var), e_current())))
    stmts += [stmt_set(*assignment) for assignment in (set or {}).items()]
    return {
        "Gen": {
            "rx": rx,
            "yacc": yacc,
            "inner": [{"after": text, "options": expr} for text, expr in (inner or {}).items()],
            "stop_at": stop_at,
            "max_tokens": max_tokens,
            "max_words": max_words,
            "max_bytes": max_bytes,
            "mask_tags": mask_tags,
            "stmts": stmts,
        }
    }


def fork(*branches: list[Step]) -> Step:
    return {"Fork": {"branches": list(branches)}}


def wait_vars(*vars: str) -> Step:
    return {"Wait": {"vars": list(vars)}}


def stop() -> Step:
    return {"Stop": {}}


def label(label: str, step: Step) -> Step:
    """Name `step`, in place, so that `fixed(following=...)` can return to its start."""
    (fields,) = step.values()
    fields["label"] = label
    return step


def is_step(d: dict[str, Any]) -> bool:
    return len(d) == 1 and all(k in _STEP_KINDS and isinstance(v, dict) for k, v in d.items())


def clear_none(obj: Any) -> None:
    """Drop the keys whose value is `None`, in place and at any depth."""
    if isinstance(obj, dict):
        for key in [key for key, value in obj.items() if value is None]:
            del obj[key]
        obj = list(obj.values())
    if isinstance(obj, list):
        for item in obj:
            clear_none(item)


def json_to_steps(json_value: Any) -> list[Step]:
    """Steps that write JSON shaped like the example `json_value`.

    A bool or a number stands for any of its type. `""` is any text, `"a|b"` a choice, and a string
    with regex punctuation a regex. A list gets one element. A step stands for itself.
    """
    pieces: list[str | Step] = []
    for piece in _json_pieces(json_value):
        if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return [fixed(piece) if isinstance(piece, str) else piece for piece in pieces]


def _json_pieces(example: Any) -> Iterator[str | Step]:
    match example:
        case None:
            yield "null"
        case bool():
            yield choose(["true", "false"])
        case int():
            yield gen(rx=_JSON_INTEGER)
        case float():
            yield gen(rx=_JSON_INTEGER + r"(\.\d{1,10})?")
        case str():
            yield from ('"', _string_step(example), '"')
        case list():
            yield "["
            if example:
                yield from _json_pieces(example[0])
            yield "]"
        case dict() if is_step(example):
            yield example
        case dict():
            yield "{\n"
            for index, (key, value) in enumerate(example.items()):
                yield (",\n" if index else "") + json.dumps(str(key), ensure_ascii=False) + ":"
                yield from _json_pieces(value)
            yield "\n}"
        case _:
            raise TypeError(f"a JSON example cannot hold a {type(example).__name__}")


def _string_step(example: str) -> Step:
    if not example:
        return gen(rx=_JSON_STRING_BODY, max_words=20)
    if _REGEX_MARKS.intersection(example):
        return gen(rx=f"({example})")
    return choose(example.split("|"))
