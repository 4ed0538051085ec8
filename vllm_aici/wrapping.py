"""Replaces a function of someone else's with one that can call it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`. It stays the same kind of method."""
    found = inspect.getattr_static(owner, name)
    is_descriptor = isinstance(found, staticmethod | classmethod)
    original = found.__func__ if is_descriptor else found

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(found)(wrapped) if is_descriptor else wrapped)
