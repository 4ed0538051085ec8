"""A guest of the portable pool: an ordinary process on pipes, with no jail."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from vllm_aici.protocol import Start
from vllm_aici.runtimes import main as runtimes
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.child.channel import StreamChannel
from vllm_aici.sandbox.handshake import Setup
from vllm_aici.vocabulary import Vocabulary


class PipeChannel(StreamChannel):
    """The first frame that it reads is a `Setup`."""

    def __init__(self) -> None:
        self._input = open(0, "rb", buffering=0)  # noqa: SIM115
        self._output = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
        os.dup2(2, 1)  # what a library prints must not land among the frames
        incoming = frames.Splitter(frames.NO_LIMIT)
        self.setup = msgspec.msgpack.decode(incoming.wait(self.read), type=Setup)
        super().__init__(self.setup.config)
        self.incoming = incoming

    def read(self) -> bytes:
        return self._input.read(frames.READ_BYTES) or os._exit(0)

    def write(self, data: bytearray) -> int:
        return self._output.write(data)

    def begin(self, start: Start) -> Start:
        if path := start.program.path:
            program = replace(start.program, source=Path(path).read_bytes(), path="")
            return replace(start, program=program)
        return start


def main() -> None:
    channel = PipeChannel()
    vocabulary = Vocabulary(channel.setup.spec)
    runtimes.preload(vocabulary)
    runtimes.serve(channel, vocabulary)
    os._exit(0)
