"""What code inside the jail needs to know, given that its process may be a shared worker."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

#: Whether this process serves many runs.
is_shared = False
#: In a shared worker, the `cache_salt` of the run whose turn it is.
cache_salt: str | None = None


class NeedsPrivateSandbox(BaseException):
    """Unwinds a run in a shared worker. The host starts it again in a process of its own."""


def require_private() -> None:
    """Go on in a process that no other run shares. A user's own program is always in one.

    Call it before work that has no bound, such as matching a request's backtracking regex.
    """
    if is_shared:
        raise NeedsPrivateSandbox


def salted_cache(
    maxsize: int,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Like `lru_cache`, but a hit never tells one `cache_salt` what another has asked for."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @lru_cache(maxsize)
        def cached(salt: str | None, /, *args: Any, **kwargs: Any) -> Result:
            return function(*args, **kwargs)

        @wraps(function)
        def salted(*args: Any, **kwargs: Any) -> Result:
            return cached(cache_salt, *args, **kwargs)

        return salted

    return decorate
