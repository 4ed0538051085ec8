"""The request, and the client that sent it."""

import json
from typing import Any, TypeVar, overload

import msgspec

from vllm_aici import protocol
from vllm_aici.controller.checks import as_json
from vllm_aici.controller.session import current, ready
from vllm_aici.errors import ControllerError
from vllm_aici.text import check_keys

Arg = TypeVar("Arg")


class Request(msgspec.Struct, frozen=True):
    """The request's own values, whatever `set_sampling` has changed since."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    tokens_left: int  # how many more this fork may append
    inner: list[str] = []  # what `rest` would run or obey: controllers, then the reply's format


def get_request() -> Request:
    session = current()
    values = msgspec.structs.asdict(session.link.request)
    del values["cache_salt"]
    return Request(
        **values,
        tokens_left=session.tokens_left(),
        inner=session.link.names(session.link.depth + 1),
    )


@overload
def get_arg() -> str: ...
@overload
def get_arg(schema: type[Arg]) -> Arg: ...
def get_arg(schema: Any = None) -> Any:
    """The controller's argument: as text, or as JSON decoded into `schema`.

    `schema` is a `msgspec.Struct`, a dataclass or any other type that msgspec reads. An empty
    argument counts as `{}`. One that does not fit fails the run with the name of the field.
    """
    text = current().link.arg
    if schema is None:
        return text
    try:
        check_keys(text)
        return msgspec.json.decode(text.strip() or "{}", type=schema)
    except (msgspec.DecodeError, ValueError) as error:
        raise ControllerError(f"invalid controller argument: {error}") from None


def set_result(value: Any) -> None:
    """Set this fork's JSON result. The client gets the first among the forks not cancelled."""
    link = current().link
    link.notify(protocol.SetResult(as_json(value), link.depth))


def warn(text: str) -> None:
    """Tell the client of something that did not fail the run: in `warnings`, and in the logs."""
    current().link.warn(str(text))


async def ask(value: Any) -> Any:
    """Send a JSON value to the client, and wait for the one that it posts back."""
    session = await ready()
    return json.loads(session.link.call(protocol.Ask(as_json(value)), protocol.Answered).json)


def get_config(name: str) -> int:
    """1 if the host has this feature of AICI's, else 0."""
    current()
    return int(name in ("fork", "backtrack", "ff_tokens"))


def fork_supported() -> bool:
    return bool(get_config("fork"))


def backtrack_supported() -> bool:
    return bool(get_config("backtrack"))
