"""What the host needs from a source of guests."""

from typing import Protocol

from vllm_aici.protocol import Exit, Forked, GuestMessage, HostMessage, Start
from vllm_aici.sandbox.frames import Replay


class Guest(Protocol):
    """One sequence's process. No method blocks or raises: `Pool.poll` reports every fault."""

    def send(self, message: HostMessage | Replay) -> None: ...

    def fork(self, replies: list[Forked]) -> list["Guest"]:
        """Grant a `Fork`. This guest gets the first reply, and a new guest each of the others."""

    def kill(self) -> None:
        """End the process. `Pool.poll` reports nothing more from it."""


Events = list[tuple[Guest, GuestMessage]]


class Stillborn:
    """A guest that could not be made. It leaves its `Exit` in `unreported`, for the next poll."""

    def __init__(self, unreported: dict[Guest, Exit], end: Exit) -> None:
        self._unreported = unreported
        unreported[self] = end

    def send(self, message: HostMessage | Replay) -> None:
        pass

    def fork(self, replies: list[Forked]) -> list[Guest]:
        raise AssertionError("it cannot have asked to fork")

    def kill(self) -> None:
        self._unreported.pop(self, None)


class Pool(Protocol):
    layers: list[str]  # the parts of the jail that are in force
    modules: list[str]  # what a controller can import

    def spawn(self, start: Start) -> Guest:
        """Start a run's first guest, without waiting for it."""

    def poll(self, timeout_s: float) -> Events:
        """Return what has arrived, in order, waiting up to `timeout_s` if nothing has.

        One call does a bounded amount of work for each guest. A guest that dies, breaks a limit
        or sends a malformed frame ends with an `Exit` that has `killed` set and names the cause.
        If the controller is not to blame, that has `server_fault` set too.
        """

    def close(self) -> None:
        """End every process."""
