"""Lets AICI's `api-key` header and the admin key through vLLM's own `--api-key` check."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_aici.config import key_digest


class KeyMiddleware:
    """Sits outside vLLM's middleware, which knows only `Authorization: Bearer`."""

    def __init__(self, app: ASGIApp, admin_digest: str, api_keys: list[str]) -> None:
        self._app = app
        self._admin_digest = admin_digest
        self._api_keys = api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = MutableHeaders(scope=scope)
            if "api-key" in headers and "authorization" not in headers:
                headers["authorization"] = f"Bearer {headers['api-key']}"
            bearer = headers.get("authorization", "").partition(" ")[2]
            admin = any(map(self._is_admin, (bearer, headers.get("x-aici-admin-key", ""))))
            # AICI's client can send one key only, so the admin key has to open the door as well.
            if admin and self._api_keys:
                headers["authorization"] = f"Bearer {self._api_keys[0]}"
            scope["state"] = {**scope.get("state", {}), "aici_admin": admin}
        await self._app(scope, receive, send)

    def _is_admin(self, key: str) -> bool:
        return bool(key) and secrets.compare_digest(key_digest(key), self._admin_digest)
