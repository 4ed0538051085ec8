"""The constraint for a structural tag, such as a parser's grammar for tool calls."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

from vllm_aici.generation.checks import Check, Fault
from vllm_aici.generation.constraints import MatcherConstraint
from vllm_aici.generation.grammars.structural_tags import Translation
from vllm_aici.generation.grammars.xml_arguments import Arguments
from vllm_aici.generation.schema import Compiled, compile_schema, decoys
from vllm_aici.generation.schema.compiler import Style
from vllm_aici.vocabulary import Vocabulary

MAX_RETRIES = 64
_PATIENCE = 4  # retries at one place, after which the model must begin in another way
_MAX_EXAMPLE_BYTES = 3500


class TaggedConstraint(MatcherConstraint):
    def __init__(
        self,
        vocabulary: Vocabulary,
        source: str,
        style: Style,
        *,
        extra_keys: bool = False,
        has_decoys: bool = False,
        prefix: bytes = b"",
        canonical: bool = False,
    ) -> None:
        self._has_decoys = has_decoys and decoys.are_possible(vocabulary)
        examples: list[bytes] = []

        def compile_json(schema: Any) -> tuple[Compiled, str]:
            compiled = compile_schema(schema, style, extra_keys)
            if sum(map(len, examples)) + len(compiled.examples) < _MAX_EXAMPLE_BYTES:
                examples.append(compiled.examples[1:-1])
            return compiled, compiled.lark_with_decoys if self._has_decoys else compiled.lark

        self._tag = Translation(vocabulary, source, compile_json)
        self.examples = b"[%b]" % b",".join(filter(None, examples))
        super().__init__(vocabulary, "structural tag", self._tag.lark, prefix, True, canonical)

    def _make_checks(self) -> list[Check]:
        check = _ValuesCheck(self.vocabulary, self._tag, self._matcher.captures)
        return [decoys.DecoyCheck(), check] if self._has_decoys else [check]


class _ValuesCheck:
    """A `Check`. The grammar tells where the values are only once the text is complete.

    So the text waits from the first tag whose values the grammar alone does not keep valid.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        tag: Translation,
        captures: Callable[[], list[tuple[str, bytes]]],
    ) -> None:
        # A capture spells a special token by its name, while the text has nothing for it.
        names = (
            name for name, token in vocabulary.spec.special_tokens if f"<[{token}]>" in tag.lark
        )
        specials = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        self._as_text = partial(re.compile((specials or "(?!)").encode()).sub, b"")
        self._values = tag.values
        self._captures = captures
        self._openers = {self._as_text(opener.encode()) for opener in tag.openers}
        self._json_check = cache(lambda name: cast(Compiled, self._values[name]).check())
        self._retries: Counter[int] = Counter()
        self._length = 0
        self._waits_from: int | None = None

    @property
    def pending_from(self) -> int:
        return self._length if self._waits_from is None else self._waits_from

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        if self._waits_from is None:
            places = ((text.find(o, max(0, self._length - len(o))), len(o)) for o in self._openers)
            self._waits_from = min((at + size for at, size in places if at >= 0), default=None)
        self._length = len(text)
        names: defaultdict[bytes, list[str]] = defaultdict(list)
        for name, value in self._captures() if final else ():
            if name in self._values:
                names[value].append(name)
        for value, options in names.items():
            # Where the grammar offers a choice, a value may have been read under several schemas.
            faults = [self._fault_in(value, name) for name in options]
            if all(faults) and (fault := faults[0]):
                return self._placed(fault, text.rfind(self._as_text(value)))
        return None

    def rewind(self, length: int) -> None:
        self._length = length
        if self._waits_from is not None and length < self._waits_from:
            self._waits_from = None

    def _placed(self, fault: Fault, offset: int) -> Fault:
        start, count = offset + fault.start, self._retries.total()
        if offset < self.pending_from or count == MAX_RETRIES:
            raise RuntimeError(f"a value is not valid after {count} retries: {fault.reason}")
        self._retries[start] += 1
        avoid = fault.avoid or self._retries[start] > _PATIENCE
        return fault._replace(start=start, end=offset + fault.end, avoid=avoid)

    def _fault_in(self, value: bytes, name: str) -> Fault | None:
        if isinstance(arguments := self._values[name], Arguments):
            return self._fault_in_arguments(value, arguments)
        check = self._json_check(name)
        check.rewind(0)
        return check.inspect(value, final=True)

    def _fault_in_arguments(self, text: bytes, arguments: Arguments) -> Fault | None:
        def fault(start: int, end: int, reason: str) -> Fault:
            start, end = (len(self._as_text(text[:offset])) for offset in (start, end))
            return Fault(start, end, reason)

        found, before = {}, 0
        for argument in arguments.read(text):
            if argument.key in found:
                return fault(before, argument.start, f"{argument.key!r} is given twice")
            found[argument.key], before = argument, argument.after
        values = {key: argument.value for key, argument in found.items()}
        for error in arguments.validator.iter_errors(values):
            reason = f"the arguments fail {error.kind.name!r}: {error.message[:200]}"
            # Each fault ends at the first byte that shows it, or the model would misspell a tag.
            if error.instance_path:
                culprit = found[str(error.instance_path[0])]
                return fault(culprit.start, culprit.end + 1, reason)
            ending, opener = text[before:].lstrip(), arguments.style.before_key.encode()
            shared = next(n for n in range(len(opener), -1, -1) if ending.startswith(opener[:n]))
            return fault(0, len(text) - len(ending) + shared + 1, reason)
        return None
