"""The byte strings that a run's forks share."""

from vllm_aici.config import MAX_VARIABLE_BYTES
from vllm_aici.protocol import Refused, Variable, WriteVar, Written

# What an entry counts besides its name and value, so that empty ones are bounded too.
ENTRY_BYTES = 64


class Variables:
    def __init__(self) -> None:
        self._values: dict[str, Variable] = {}
        self._size = 0

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def read(self, name: str) -> Variable:
        return self._values.get(name) or Variable(None, 0)

    def write(self, write: WriteVar) -> Written | Variable | Refused:
        old = self.read(write.name)
        if write.when_version_is not in (None, old.version):
            return old
        value = (old.value or b"") + write.value if write.op == "Append" else write.value
        size = self._size + len(value)
        size += len(write.name.encode()) + ENTRY_BYTES if old.value is None else -len(old.value)
        if size > MAX_VARIABLE_BYTES:
            return Refused(f"a run's variables may take {MAX_VARIABLE_BYTES} bytes, not {size}")
        self._size = size
        self._values[write.name] = Variable(value, old.version + 1)
        return Written(old.version + 1)
