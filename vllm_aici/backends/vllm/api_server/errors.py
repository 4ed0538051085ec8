"""Gets a controller's errors to the client whole, through vLLM's own endpoints."""

from http import HTTPStatus

from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import RequestError

from vllm_aici.backends.vllm.engine.carriers import ERROR_CODE
from vllm_aici.errors import Refusal


def to_exception(refusal: Refusal) -> Exception:
    """What vLLM turns into a reply with the refusal's status and message."""
    if refusal.status == HTTPStatus.BAD_REQUEST:
        return VLLMValidationError(str(refusal))
    return GracefulHTTPError(str(refusal), HTTPStatus(refusal.status))


class RunError(RequestError):
    """An error that a carrier reports."""

    def to_exception(self) -> Exception:
        return to_exception(Refusal(self.message, int(self.code.removeprefix(ERROR_CODE))))
