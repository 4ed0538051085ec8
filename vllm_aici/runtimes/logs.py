"""What a controller prints, gathered into few `Log` notices."""

import io

from vllm_aici import protocol
from vllm_aici.controller.link import Channel, Link

BUFFER_CHARS = 1 << 16
NOTICE_CHARS = 1 << 20  # at four bytes each, still within the size of a program
# AICI's client parses such a line as JSON, so it must not be split between events.
JSON_LINE = "JSON-OUT: "


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class LoggingChannel:
    """A channel that sends what was printed ahead of each message."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._printed: list[str] = []
        self._chars = 0
        self._private = False  # whether a preset's entry printed those

    def log(self, text: str, private: bool = False) -> None:
        if private != self._private:
            self._send_logs(final=True)
            self._private = private
        self._printed.append(text)
        self._chars += len(text)
        if self._chars >= BUFFER_CHARS:
            self._send_logs(final=False)
            self._channel.flush()

    def send(self, message: protocol.GuestMessage) -> None:
        if self._printed:
            self._send_logs(final=isinstance(message, protocol.Fork | protocol.Exit))
        self._channel.send(message)

    def flush(self) -> None:
        self._channel.flush()

    def receive(self) -> protocol.HostMessage:
        return self._channel.receive()

    def _send_logs(self, final: bool) -> None:
        text = "".join(self._printed)
        self._printed, self._chars = [], 0
        last_line = text.rfind("\n") + 1
        if not final and text.startswith(JSON_LINE, last_line):
            self._printed.append(text[last_line:])
            text = text[:last_line]
        text = encodable(text)
        for start in range(0, len(text), NOTICE_CHARS):
            self._channel.send(protocol.Log(text[start : start + NOTICE_CHARS], self._private))


class LogStream(io.TextIOBase):
    """Stands in for `sys.stdout` and `sys.stderr`."""

    encoding = "utf-8"

    def __init__(self, channel: LoggingChannel, link: Link) -> None:
        self._channel = channel
        self._link = link

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._channel.log(text, self._link.private)
        return len(text)
