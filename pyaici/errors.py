"""What the clients raise."""

from vllm_aici.wire import RunResult


class AiciError(RuntimeError):
    pass


class TransportError(AiciError):
    """The server could not be reached, took too long, or sent a broken reply."""


class ShippingError(AiciError):
    """A program refers to something that cannot be sent to the server."""


class APIError(AiciError):
    """The server refused the request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.message = message
        self.status = status

    def __str__(self) -> str:
        return f"{self.message} (HTTP {self.status})"


class ControllerFailed(AiciError):
    """A fork ended with an error. `result` has all that the run produced."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(result)
        self.result = result

    def __repr__(self) -> str:
        return f"ControllerFailed({str(self)!r})"

    def __str__(self) -> str:
        failed = [fork for fork in self.result.forks if fork.error]
        return "\n".join(f"fork {fork.index} failed: {fork.error.strip()}" for fork in failed)
