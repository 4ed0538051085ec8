"""The part of WASI that a language's runtime needs to start and to print."""

import codecs
import struct
import sys
from collections.abc import Callable

from vllm_aici.errors import ControllerError
from vllm_aici.runtimes.wasm.memory import Memory

_OK, _BAD_DESCRIPTOR, _NOT_SUPPORTED = 0, 8, 58
_MONOTONIC = 1
_CHARACTER_DEVICE = 2
_FDSTAT = struct.Struct("<B23x")


class Wasi:
    def __init__(self) -> None:
        # A character may be split between two writes.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def function(self, name: str) -> Callable[..., int]:
        match name:
            case "fd_write":
                return self._write
            case "fd_fdstat_get":
                return _describe
            case "args_sizes_get" | "environ_sizes_get":
                return _no_entries
            case "clock_time_get":
                return _frozen_clock
            case "proc_exit":
                return _exit
            case "args_get" | "environ_get" | "random_get" | "sched_yield" | "fd_sync":
                return lambda *_: _OK
            case _:
                return lambda *_: _BAD_DESCRIPTOR

    def _write(self, memory: Memory, fd: int, vectors: int, count: int, written: int) -> int:
        if fd not in (1, 2):
            return _BAD_DESCRIPTOR
        spans = struct.iter_unpack("<II", memory.read(vectors, 8 * count))
        data = b"".join(memory.read(*span) for span in spans)
        sys.stdout.write(self._decoder.decode(data))
        memory.write_u32(written, len(data))
        return _OK


def _describe(memory: Memory, fd: int, stat: int) -> int:
    if fd > 2:
        return _BAD_DESCRIPTOR
    memory.write(stat, _FDSTAT.pack(_CHARACTER_DEVICE))
    return _OK


def _no_entries(memory: Memory, count: int, size: int) -> int:
    memory.write_u32(count, 0)
    memory.write_u32(size, 0)
    return _OK


def _frozen_clock(memory: Memory, clock: int, precision: int, time: int) -> int:
    if clock != _MONOTONIC:
        return _NOT_SUPPORTED
    memory.write(time, bytes(8))
    return _OK


def _exit(memory: Memory, status: int) -> int:
    raise ControllerError(f"the module exited with status {status}")
