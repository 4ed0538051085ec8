"""Finds out which keys a request shows, for the code that admits its controller.

vLLM's own `--api-key` check goes by the path, and leaves some routes that generate open.
"""

import secrets
from contextvars import ContextVar

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_aici.config import key_digest
from vllm_aici.errors import Refusal
from vllm_aici.registry.access import ADMIN, ANONYMOUS, Caller

# Anonymous by default, so that work which has lost track of its request is refused.
current_caller = ContextVar("aici_caller", default=ANONYMOUS)


def require_key() -> None:
    """On a server with keys, refuse unless the request being served showed one."""
    if current_caller.get() == ANONYMOUS:
        raise Refusal("a controller needs the API key (--api-key), on every route", 401)


class KeyMiddleware:
    """Sits outside vLLM's middleware, which knows neither `api-key` nor the admin key."""

    def __init__(self, app: ASGIApp, admin_digest: str, api_keys: list[str]) -> None:
        self._app = app
        self._admin_digest = admin_digest
        self._api_keys = api_keys
        self._api_digests = [key_digest(key) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] in ("http", "websocket"):
            headers = MutableHeaders(scope=scope)
            if "api-key" in headers and "authorization" not in headers:
                headers["authorization"] = f"Bearer {headers['api-key']}"
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                bearer = ""
            admin = any(
                _matches(key, self._admin_digest)
                for key in (bearer, headers.get("x-aici-admin-key", ""))
            )
            # AICI's client can send one key only, so the admin key has to open the door as well.
            if admin and self._api_keys:
                headers["authorization"] = f"Bearer {self._api_keys[0]}"
            shown = (digest for digest in self._api_digests if _matches(bearer, digest))
            current_caller.set(ADMIN if admin else next(map(Caller, shown), ANONYMOUS))
        await self._app(scope, receive, send)


def _matches(key: str, digest: str) -> bool:
    return bool(key) and secrets.compare_digest(key_digest(key), digest)
