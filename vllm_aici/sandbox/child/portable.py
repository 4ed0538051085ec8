"""A guest of the portable pool: an ordinary process on pipes, with no jail."""

import os
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from vllm_aici.config import Config
from vllm_aici.protocol import Start
from vllm_aici.runtimes import main as runtimes
from vllm_aici.sandbox import frames
from vllm_aici.sandbox.child.channel import StreamChannel
from vllm_aici.vocabulary import TokenizerSpec, Vocabulary


class PipeChannel(StreamChannel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._input = open(0, "rb", buffering=0)  # noqa: SIM115
        self._output = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
        os.dup2(2, 1)  # what a library prints must not land among the frames

    def read(self) -> bytes:
        return self._input.read(frames.READ_BYTES) or os._exit(0)

    def write(self, data: bytearray) -> int:
        return self._output.write(data)

    def begin(self, start: Start) -> Start:
        if path := start.program.path:
            program = replace(start.program, source=Path(path).read_bytes(), path="")
            return replace(start, program=program)
        return start

    def branch(self) -> None:
        raise AssertionError("a ReplayPool makes the forks")


def main() -> None:
    setup = _read_exactly(int.from_bytes(_read_exactly(4), "little"))
    spec, config = msgspec.msgpack.decode(setup, type=tuple[TokenizerSpec, Config])
    channel = PipeChannel(config)
    vocabulary = Vocabulary(spec)
    runtimes.preload(vocabulary)
    runtimes.serve(channel, vocabulary)
    os._exit(0)


def _read_exactly(size: int) -> bytearray:
    """Unbuffered, because the channel reads what follows."""
    data = bytearray()
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data
