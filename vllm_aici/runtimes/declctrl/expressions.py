"""The values of expressions. Every value is bytes."""

from collections.abc import Callable

import regex

from vllm_aici.errors import ControllerError
from vllm_aici.generation.regexes import searcher
from vllm_aici.runtimes.declctrl.syntax import Concat, Current, Expr, Extract, IfEq, String, Var
from vllm_aici.vocabulary import Part

_LIST_SEPARATOR = "，".encode()
_GROUP_REFERENCE = regex.compile(r"\$(?:(\$)|\{([^}]+)\}|(\w+))", regex.ASCII)


def evaluate(
    expr: Expr, read_var: Callable[[str], bytes], current: bytes | None = None
) -> list[Part]:
    """The value, in parts that say whether they are the program's own text or someone else's."""

    def parts(expr: Expr) -> list[Part]:
        match expr.node:
            case String(text):
                return [_part(text.encode(), False)]
            case Var(name, special):
                return [_part(read_var(name), not special)]
            case Current():
                if current is None:
                    raise ControllerError("`Current` has a value only inside `stmts`")
                return [_part(current, True)]
            case Concat(items, as_list):
                separator = [_part(_LIST_SEPARATOR, False)] if as_list else []
                return [p for item in items for p in (*separator, *parts(item))][len(separator) :]
            case IfEq(a, b, eq, neq):
                return parts(eq if joined(parts(a)) == joined(parts(b)) else neq)
            case node:
                assert isinstance(node, Extract)
                source = parts(node.source)
                return [_part(_extract(node, joined(source)), not _is_own(source))]

    return parts(expr)


def joined(value: list[Part]) -> bytes:
    return "".join(part.text for part in value).encode(errors="surrogateescape")


def options(value: list[Part]) -> tuple[list[bytes], bool]:
    """A list's elements, and whether they may spell special tokens."""
    return joined(value).split(_LIST_SEPARATOR), _is_own(value)


def _is_own(value: list[Part]) -> bool:
    return not any(part.is_users for part in value)


def _part(data: bytes, is_users: bool) -> Part:
    return Part(data.decode(errors="surrogateescape"), is_users)


def _extract(node: Extract, source: bytes) -> bytes:
    template = "$1" if node.template is None else node.template
    matches = searcher(node.rx).whole.finditer(source.decode(errors="surrogateescape"))
    filled = (_fill(template, match).encode(errors="surrogateescape") for match in matches)
    return _LIST_SEPARATOR.join(filled) if node.list else next(filled, b"")


def _fill(template: str, match: regex.Match[str]) -> str:
    """Expand `$1`, `$name`, `${name}` and `$$`. As in Rust, a missing group is empty."""
    groups = {str(number): text for number, text in enumerate((match[0], *match.groups()))}
    groups |= match.groupdict()
    return _GROUP_REFERENCE.sub(lambda ref: ref[1] or groups.get(ref[2] or ref[3]) or "", template)
