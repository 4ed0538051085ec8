"""Gets a controller's errors to the client whole, through vLLM's own endpoints."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

import pydantic
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.exception_handling import error_response
from vllm.exceptions import GracefulHTTPError, VLLMError, VLLMValidationError
from vllm.outputs import RequestError

from vllm_aici.backends.vllm.engine.carriers import ERROR_CODE
from vllm_aici.errors import Refusal
from vllm_aici.wrapping import wrap


def install() -> None:
    wrap(error_response, "sanitize_message", _keep_verbatim)
    wrap(OpenAIServingResponses, "responses_stream_generator", _end_with_error_events)
    wrap(OpenAIServingResponses, "responses_background_stream_generator", _stop_at_failure)
    wrap(OpenAIServingResponses, "_run_background_request", _store_failure)


def to_exception(refusal: Refusal) -> Exception:
    """What vLLM turns into a reply with the refusal's status and message."""
    message = _Verbatim(refusal)
    if refusal.status == HTTPStatus.BAD_REQUEST:
        return VLLMValidationError(message)
    return GracefulHTTPError(message, HTTPStatus(refusal.status))


class RunError(RequestError):
    """An error that a carrier reports."""

    def to_exception(self) -> Exception:
        return to_exception(Refusal(self.message, int(self.code.removeprefix(ERROR_CODE))))


class _Verbatim(str):
    """vLLM strips what looks like a traceback or a path. A controller's are its author's own."""

    def __str__(self) -> str:
        return self


def _keep_verbatim(sanitize: Any, message: str) -> str:
    return message if isinstance(message, _Verbatim) else sanitize(message)


class _ErrorEvent(pydantic.BaseModel):
    sequence_number: int
    code: str
    message: str
    # OpenAI documents the fields above, and its clients raise only for this one.
    error: dict[str, str]
    param: None = None
    type: str = "error"


class _FailedEvent(pydantic.BaseModel):
    sequence_number: int
    response: dict[str, Any]
    type: str = "response.failed"


async def _end_with_error_events(
    stream: Any, serving: Any, request: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """On `/v1/responses` vLLM lets the exception drop the connection."""
    response, count = {}, 0
    try:
        async with aclosing(stream(serving, request, *args, **kwargs)) as events:
            async for event in events:
                if not count:
                    response = event.model_dump(mode="json", by_alias=True)["response"]
                count += 1
                yield event
    except VLLMError as exception:
        error = await _record_failure(serving, request, exception)
        yield _ErrorEvent(sequence_number=count, error=error, **error)
        response |= {"status": "failed", "error": error}
        yield _FailedEvent(sequence_number=count + 1, response=response)


async def _stop_at_failure(stream: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    async with aclosing(stream(*args, **kwargs)) as events:
        async for event in events:
            yield event
            if event.type == "response.failed":
                return


async def _store_failure(run: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    try:
        await run(serving, request, *args, **kwargs)
    except VLLMError as exception:
        await _record_failure(serving, request, exception)


async def _record_failure(serving: Any, request: Any, exception: Exception) -> dict[str, Any]:
    """Return the error in the shape of the Responses API, and put it on a stored response."""
    info = error_response.create_error_response(exception).error
    if info.code == HTTPStatus.TOO_MANY_REQUESTS:
        code = "rate_limit_exceeded"
    else:
        code = "server_error" if info.code >= 500 else "invalid_prompt"
    error = {"code": code, "message": info.message}
    async with serving.response_store_lock:
        if (stored := serving.response_store.get(request.request_id)) is not None:
            stored.status, stored.error = "failed", error
    return error
