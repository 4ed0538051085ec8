"""Refuses controllers where the plugin is installed but not switched on.

vLLM ignores the keys of `vllm_xargs` that it does not know, so the client would otherwise get a
plain reply and take it for a controlled one.
"""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_aici.api.bodies import inspecting
from vllm_aici.api.exchange import names_controller
from vllm_aici.registry.stacks import FIELDS


class SwitchedOffMiddleware:
    """It refuses before the route runs, so that a stream gets the status too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            receive = inspecting(receive, _refuse_controllers)
        await self._app(scope, receive, send)


def _refuse_controllers(body: bytes) -> None:
    if names_controller(body):
        raise HTTPException(400, "a controller needs a server that was started with --plugin aici")


def refuse_controllers(processor: Any) -> None:
    """The same for callers of this `InputProcessor` that have no HTTP request."""
    from vllm.exceptions import VLLMValidationError

    process_inputs = processor.process_inputs

    def checked(request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        if any(name in (getattr(params, "extra_args", None) or ()) for name in FIELDS):
            raise VLLMValidationError(
                'a controller needs --plugin aici, or offline additional_config={"aici": {}}'
            )
        return process_inputs(request_id, prompt, params, *args, **kwargs)

    processor.process_inputs = checked
