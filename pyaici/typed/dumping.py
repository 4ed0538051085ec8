"""Values as JSON, with Pydantic's secrets as what they hold. Its own JSON has asterisks."""

from collections import deque
from typing import Any

import pydantic
import pydantic_core

_MASK = "*" * 10


def dump(adapter: pydantic.TypeAdapter[Any], value: Any) -> Any:
    options: dict[str, Any] = {"by_alias": True, "round_trip": True, "warnings": "error"}
    dumped = adapter.dump_python(value, mode="json", **options)
    try:
        plain = adapter.dump_python(value, **options)  # here a secret stays an object
    except TypeError:  # a set of models, which would be a set of dicts
        if _MASK in str(dumped):
            raise ValueError("a secret beside a set of models cannot be sent; use a list") from None
        return dumped
    return _revealed(dumped, plain)


def _is_secret(value: Any) -> bool:
    return isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret)


def _revealed(dumped: Any, plain: Any) -> Any:
    if _is_secret(plain):  # unless a serializer of the user's has dealt with it
        is_masked = dumped == str(plain) or dumped == _MASK
        return pydantic_core.to_jsonable_python(plain.get_secret_value()) if is_masked else dumped
    if isinstance(dumped, dict) and isinstance(plain, dict):
        if any(map(_is_secret, plain)):
            raise ValueError("a secret cannot be sent as the key of a dict")
        if len(dumped) == len(plain):
            return dict(zip(dumped, map(_revealed, dumped.values(), plain.values()), strict=True))
    is_sequence = isinstance(plain, list | tuple | set | frozenset | deque)
    if isinstance(dumped, list) and is_sequence and len(dumped) == len(plain):
        return list(map(_revealed, dumped, plain))
    return dumped
