"""A module's linear memory, with every access checked."""

import struct

import wasmtime

from vllm_aici.errors import ControllerError


class Memory:
    def __init__(self, caller: wasmtime.Caller) -> None:
        memory = caller["memory"]
        assert isinstance(memory, wasmtime.Memory)
        # Memory grows, so this view is good for one host call only.
        buffer = memory.get_buffer_ptr(caller) if memory.size(caller) else bytearray()
        self._view = memoryview(buffer).cast("B")

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._span(address, size))

    def write(self, address: int, data: bytes) -> None:
        self._span(address, len(data))[:] = data

    def write_u32(self, address: int, value: int) -> None:
        self.write(address, struct.pack("<I", value))

    def _span(self, address: int, size: int) -> memoryview:
        if address + size > len(self._view):
            raise ControllerError(
                f"{size} bytes at {address:#x} are outside the module's {len(self._view)} bytes"
            )
        return self._view[address : address + size]
