"""Byte strings that the forks of a run share."""

from collections.abc import Mapping
from typing import Literal

from vllm_aici import protocol
from vllm_aici.config import MAX_VARIABLE_BYTES, MIB
from vllm_aici.controller.checks import MAX_ITEMS, as_bytes
from vllm_aici.controller.session import current, ready

MAX_NAME_BYTES = 4096


def get_var(name: str) -> bytes | None:
    return current().link.call(protocol.ReadVar(check_name(name)), protocol.Variable).value


def set_var(name: str, value: str | bytes) -> None:
    _write(name, value, "Set")


def append_var(name: str, value: str | bytes) -> None:
    """Append to a variable, or create it."""
    _write(name, value, "Append")


async def wait_vars(*names: str) -> list[bytes]:
    """The values, once all are set."""
    session = await ready()
    if len(names) > MAX_ITEMS:
        raise ValueError(f"wait_vars takes at most {MAX_ITEMS} names")
    session.link.call(protocol.WaitVars([check_name(name) for name in names]), protocol.Resumed)
    return [get_var(name) or b"" for name in names]


def check_var(name: str, value: str) -> None:
    """Raise `AssertionError` unless the variable holds this text."""
    found = get_var(name)
    if found is None:
        raise AssertionError(f"variable {name!r} is not set")
    if (text := found.decode(errors="replace")) != value:
        raise AssertionError(f"variable {name!r} is {text!r}, not {value!r}")


def check_vars(expected: Mapping[str, str]) -> None:
    for name, value in expected.items():
        check_var(name, value)


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a variable's name must be str, not {type(name).__name__}")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a variable's name takes at most {MAX_NAME_BYTES} bytes")
    return name


def _write(name: str, value: str | bytes, op: Literal["Set", "Append"]) -> None:
    data = as_bytes("a variable's value", value)
    if len(data) > MAX_VARIABLE_BYTES:
        raise ValueError(f"a run's variables take at most {MAX_VARIABLE_BYTES // MIB} MiB")
    current().link.call(protocol.WriteVar(check_name(name), data, op), protocol.Written)
