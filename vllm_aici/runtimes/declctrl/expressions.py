"""The values of expressions. Every value is bytes."""

from collections.abc import Callable

import regex

from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.declctrl.syntax import Concat, Current, Expr, Extract, IfEq, String, Var

_LIST_SEPARATOR = "，".encode()
_GROUP_REFERENCE = regex.compile(r"\$(?:(\$)|\{([^}]+)\}|(\w+))", regex.ASCII)


def evaluate(expr: Expr, read_var: Callable[[str], bytes], current: bytes | None = None) -> bytes:
    def value(expr: Expr) -> bytes:
        match expr.node:
            case String(text):
                return text.encode()
            case Var(name):
                return read_var(name)
            case Current():
                if current is None:
                    raise ControllerError("`Current` has a value only inside `stmts`")
                return current
            case Concat(parts, as_list):
                return (_LIST_SEPARATOR if as_list else b"").join(map(value, parts))
            case IfEq(a, b, eq, neq):
                return value(eq if value(a) == value(b) else neq)
            case node:
                assert isinstance(node, Extract)
                return _extract(node, value(node.source))

    return value(expr)


def elements(value: bytes) -> list[bytes]:
    return value.split(_LIST_SEPARATOR)


def _extract(node: Extract, source: bytes) -> bytes:
    template = "$1" if node.template is None else node.template
    matches = regex.finditer(node.rx, source.decode(errors="surrogateescape"))
    filled = (_fill(template, match).encode(errors="surrogateescape") for match in matches)
    return _LIST_SEPARATOR.join(filled) if node.list else next(filled, b"")


def _fill(template: str, match: regex.Match[str]) -> str:
    """Expand `$1`, `$name`, `${name}` and `$$`. As in Rust, a missing group is empty."""
    groups = {str(number): text for number, text in enumerate((match[0], *match.groups()))}
    groups |= match.groupdict()
    return _GROUP_REFERENCE.sub(lambda ref: ref[1] or groups.get(ref[2] or ref[3]) or "", template)
