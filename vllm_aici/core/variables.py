"""The byte strings that a run's forks share."""

from vllm_aici.config import MAX_VARIABLE_BYTES
from vllm_aici.protocol import Refused, Variable, WriteVar, Written

# What an entry counts besides its name and value, so that empty ones are bounded too.
ENTRY_BYTES = 64


class Variables:
    def __init__(self) -> None:
        self._values: dict[str, tuple[bytearray, int]] = {}  # with its version
        self._size = 0

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def read(self, name: str) -> Variable:
        if name not in self._values:
            return Variable(None, 0)
        value, version = self._values[name]
        return Variable(bytes(value), version)

    def write(self, write: WriteVar) -> Written | Variable | Refused:
        value, version = self._values.get(write.name) or (bytearray(), 0)
        if write.when_version_is not in (None, version):
            return self.read(write.name)
        kept = len(value) if write.op == "Append" else 0
        size = self._size - len(value) + kept + len(write.value)
        if not version:
            size += len(write.name.encode()) + ENTRY_BYTES
        if size > MAX_VARIABLE_BYTES:
            return Refused(f"a run's variables may take {MAX_VARIABLE_BYTES} bytes, not {size}")
        # In place, or a loop that appends one byte would have the engine copy the whole value.
        value[kept:] = write.value
        self._size = size
        self._values[write.name] = value, version + 1
        return Written(version + 1)
