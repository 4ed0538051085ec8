"""Errors that are someone else's fault. Our own invariants use `assert`."""

# What goes with a 429. The queue moves at the pace of runs, which take seconds.
RETRY_HEADERS = {"Retry-After": "1"}


class ControllerError(Exception):
    """A controller broke a rule or a limit. Its fork fails with this message."""


class Refusal(Exception):
    """A request cannot be served. The client gets `status` and this message."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
