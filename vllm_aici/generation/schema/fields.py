"""Holding single fields of a JSON text to regexes."""

import json
import re
from collections import Counter
from collections.abc import Mapping

from vllm_aici import isolation
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.schema.check import fault_in
from vllm_aici.generation.schema.scanner import Path, Scanner


class FieldCheck:
    """A `Check`. `patterns` are by path, with `*` for any item of an array."""

    def __init__(
        self, patterns: Mapping[str, str], max_retries: int, retries: Counter[str]
    ) -> None:
        isolation.require_private()
        self._patterns = {path: re.compile(pattern) for path, pattern in patterns.items()}
        self._max_retries = max_retries
        self._retries = retries
        self._failures: Counter[Path] = Counter()
        self._scanner = Scanner()
        self._length = 0

    @property
    def pending_from(self) -> int:
        is_checked = _general(self._scanner.next_path()) in self._patterns
        return min(self._scanner.position, self._length) if is_checked else self._length

    def inspect(self, text: bytes, final: bool) -> Fault | None:
        self._length = len(text)
        for value in self._scanner.scan(text, final):
            path, own = _general(value.path), text[value.start : value.end].decode()
            if value.is_key or own[0] in "[{" or path not in self._patterns:
                continue
            own = json.loads(own) if own[0] == '"' else own
            if not self._patterns[path].fullmatch(own):
                earlier = self._failures[value.path]
                if earlier == self._max_retries:
                    raise RuntimeError(f"{path} still fails its check: {own!r}")
                self._failures[value.path] += 1
                self._retries[path] += 1
                return fault_in(value, text, f"the check for {path}", earlier)
        return None

    def rewind(self, length: int) -> None:
        self._length = length
        self._scanner.rewind(length)


def _general(path: Path) -> str:
    return "".join("/*" if isinstance(step, int) else f"/{step}" for step in path)
