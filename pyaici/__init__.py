"""The client, the `aici` command and the API that controllers import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyaici.client import AsyncClient, Client
    from pyaici.errors import AiciError, APIError, ControllerFailed, ShippingError, TransportError
    from pyaici.results import result_of
    from pyaici.typed.program import Program, program
    from pyaici.typed.rollouts import Rollout
    from pyaici.typed.tools import Tools

__all__ = [
    "APIError",
    "AiciError",
    "AsyncClient",
    "Client",
    "ControllerFailed",
    "Program",
    "Rollout",
    "ShippingError",
    "Tools",
    "TransportError",
    "program",
    "result_of",
]
_HOMES = {
    "AsyncClient": "client",
    "Client": "client",
    "result_of": "results",
    "Program": "typed.program",
    "program": "typed.program",
    "Rollout": "typed.rollouts",
    "Tools": "typed.tools",
}


# On first use, because controllers import this package inside the jail, where httpx must not load.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"pyaici.{_HOMES.get(name, 'errors')}"), name)
