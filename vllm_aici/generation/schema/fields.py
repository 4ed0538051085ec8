"""Holding single fields of a JSON text to regexes."""

import json
from collections import Counter
from collections.abc import Mapping

import regex

from vllm_aici import isolation
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.regexes import searcher
from vllm_aici.generation.schema.check import fault_in, held_from
from vllm_aici.generation.schema.scanner import Path, Scanner, pointer
from vllm_aici.generation.schema.shapes import Shape


def compile_patterns(patterns: Mapping[str, str], root: Shape) -> dict[str, "regex.Pattern[str]"]:
    """Raises `ValueError` for a bad regex, and for a misspelt path, which would check nothing."""
    compiled = {}
    for path, pattern in patterns.items():
        isolation.require_private()  # these regexes backtrack
        if not _may_hold(root, path):
            raise ValueError(f"the schema has no field {path} to check")
        try:
            compiled[path] = searcher(pattern).whole
        except ValueError as error:
            raise ValueError(f"the check for {path} is not a regex: {error}") from None
    return compiled


def _may_hold(root: Shape, path: str) -> bool:
    (lead, *steps), shapes = path.split("/"), {root}
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        around, shapes = shapes, set()
        for shape in around:
            for parts in shape.objects:
                shapes.update([parts.named[key]] if key in parts.named else parts.others)
            for parts in shape.arrays if step == "*" else ():
                shapes.update(parts.named.values(), parts.others)
    return bool(shapes) and not lead


class FieldCheck:
    """A `Check`. `patterns` are by JSON Pointer, with `*` for any item of an array."""

    def __init__(
        self, patterns: Mapping[str, "regex.Pattern[str]"], max_retries: int, retries: Counter[str]
    ) -> None:
        self._patterns = patterns
        self._max_retries = max_retries
        self._retries = retries
        self._failures: Counter[Path] = Counter()
        self._scanner = Scanner()
        self._length = 0

    @property
    def pending_from(self) -> int:
        is_checked = _general(self._scanner.next_path()) in self._patterns
        return held_from(self._scanner) if is_checked else self._length

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        self._length = len(text)
        for value in self._scanner.scan(text, final):
            path = _general(value.path)
            if value.is_key or text[value.start] in b"[{" or path not in self._patterns:
                continue
            own = text[value.start : value.end].decode()
            own = json.loads(own) if own[0] == '"' else own
            if not self._patterns[path].fullmatch(own):
                earlier = self._failures[value.path]
                if earlier == self._max_retries:
                    raise RuntimeError(f"{path} still fails its check: {own!r}")
                self._failures[value.path] += 1
                self._retries[path] += 1
                return fault_in(value, text, f"the check for {path}", earlier > 0)
        return None

    def rewind(self, length: int) -> None:
        self._length = length
        self._scanner.rewind(length)


def _general(path: Path) -> str:
    return pointer("*" if isinstance(step, int) else step for step in path)
