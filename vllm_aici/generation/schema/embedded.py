"""The check on JSON that stands within other text, as a tool call's arguments do."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.schema import compile_schema


class EmbeddedCheck:
    """A `Check`. The grammar tells where the values are only once the text is complete."""

    def __init__(
        self,
        captures: Callable[[], list[tuple[str, bytes]]],
        schemas: Mapping[str, Any],
        may_retry: bool,
    ) -> None:
        """`schemas` are by the name of a capture. To retry, it holds back the whole text."""
        self._captures = captures
        self._schemas = schemas
        self._may_retry = may_retry
        self._check = cache(lambda name: compile_schema(schemas[name], "flexible").check())
        self.pending_from = 0

    def inspect(self, text: bytes, final: bool) -> Fault | None:
        self.rewind(len(text))
        names: defaultdict[bytes, list[str]] = defaultdict(list)
        for name, value in self._captures() if final else ():
            if name in self._schemas:
                names[value].append(name)
        for value, options in names.items():
            # Where the grammar offers a choice, a value may have been read under several schemas.
            faults = [self._fault_in(value, name) for name in options]
            if all(faults) and (fault := faults[0]):
                if not self._may_retry:
                    raise RuntimeError(f"the finished JSON is not valid: {fault.reason}")
                offset = text.rindex(value)
                return fault._replace(start=offset + fault.start, end=offset + fault.end)
        return None

    def rewind(self, length: int) -> None:
        self.pending_from = 0 if self._may_retry else length

    def _fault_in(self, value: bytes, name: str) -> Fault | None:
        check = self._check(name)
        check.rewind(0)
        return check.inspect(value, final=True)
