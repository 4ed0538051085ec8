"""`gen(Type)`: a value of any type that Pydantic can describe, written under one grammar."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, overload

from msgspec import structs

from vllm_aici.controller.api.decoding.sampling import overrides_of
from vllm_aici.controller.api.thoughts import think
from vllm_aici.controller.api.typed.quotes import Sources
from vllm_aici.controller.api.typed.schemas import Rewriter, schema_of
from vllm_aici.controller.api.variables import set_var
from vllm_aici.controller.checks import check_count
from vllm_aici.controller.generating import generate
from vllm_aici.controller.session import ready
from vllm_aici.generation.checks import Fault
from vllm_aici.generation.instruction import Generate, Source
from vllm_aici.generation.schema.scanner import Path, Scanner, Value, pointer

if TYPE_CHECKING:
    import pydantic

T = TypeVar("T")
Documents = str | Mapping[str, str]
#: In a typed program, the variable that says at which byte of fork 0's text the result begins.
RESULT_OFFSET = "pyaici.result_offset"
# Past this many bytes, validators run only each time that the text has grown by a 64th.
_ALWAYS_VALIDATED = 4096


@overload
async def gen(kind: type[T], source: Documents | None = None, **options: Any) -> T: ...
@overload
async def gen(kind: object, source: Documents | None = None, **options: Any) -> Any: ...
async def gen(
    kind: Any,
    source: Documents | None = None,
    *,
    max_tokens: int | None = None,
    max_retries: int = 8,
    whitespace: str = "flexible",
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    **unknown: Any,
) -> Any:
    """Have the model write a value as JSON, and return it validated.

    `source` is the text that `Quote` and `Span` fields are copied from, or several by name.
    A field that fails a validator is written again, at most `max_retries` times.
    """
    import pydantic  # most controllers do without it

    session = await ready()
    if unknown:
        raise TypeError(f"gen() got an unexpected keyword argument {min(unknown)!r}")
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    overrides = overrides_of(temperature=temperature, top_p=top_p, top_k=top_k)
    adapter = pydantic.TypeAdapter(kind)
    sources = Sources(source)
    schema = schema_of(adapter, sources)
    rewriter = Rewriter(schema, sources)
    validators = _Validators(adapter, rewriter, check_count("max_retries", max_retries))
    await think()
    if kind == session.result_type and session.link.seq_id == 0:
        before = session.tokens[len(session.prompt) :] + session.healed
        set_var(RESULT_OFFSET, str(len(session.vocabulary.detokenize(before))))
    # Only the token after a number tells whether it is whole.
    limit = None if max_tokens is None else max_tokens + 1
    instruction = Generate(Source("json", (schema, whitespace)), max_tokens=limit)
    sampling = structs.replace(session.sampling, **overrides, track=True)
    # Without validators of its own, a type asks for little that its schema does not. A grammar
    # that holds a source is of no use to other runs.
    is_plain = not sources.are_given and "'function-" not in repr(adapter.core_schema)
    passes = validators.passes if is_plain else None
    outcome = generate(session, instruction, sampling, checks=[validators], passes=passes)
    session.last_stop = stop = outcome.stop
    if not stop.complete or (len(outcome.result) == limit and stop.reason != "eos"):
        raise RuntimeError(f"the value was cut off by max_tokens={max_tokens}")
    text = session.vocabulary.detokenize(outcome.result)
    if (exact := rewriter.edited(text, exact_decimals=True)) != rewriter.edited(text):
        with suppress(Exception):  # a validator may have been written for numbers alone
            return adapter.validate_json(exact)
    return validators.value


def summarize(error: "pydantic.ValidationError") -> str:
    details = error.errors(include_url=False)
    return "; ".join(f"{pointer(e['loc']) or 'the value'}: {e['msg']}" for e in details[:5])


class _Validators:
    """A `Check`. As each value closes, it validates the text so far, with its brackets closed."""

    pending_from = 0

    def __init__(
        self, adapter: "pydantic.TypeAdapter[Any]", rewriter: Rewriter, max_retries: int
    ) -> None:
        self._rewriter = rewriter
        self.value: Any = None
        self._adapter = adapter
        self._max_retries = max_retries
        self._scanner = Scanner()
        self._closed: dict[Path, Value] = {}
        self._retries: Counter[Path] = Counter()
        self._validated = 0  # the length of the text that last passed

    def inspect(self, text: bytes | bytearray, final: bool) -> Fault | None:
        closed = [value for value in self._scanner.scan(text, final) if not value.is_key]
        for value in closed:
            self._closed[value.path] = value
            self._rewriter.read(value, text)
        is_due = len(text) < _ALWAYS_VALIDATED or len(text) > self._validated * 65 // 64
        if not (final or (closed and is_due)):
            return None
        end = len(text) if final else closed[-1].end
        around = [container for container in self._scanner.open if container.start < end]
        brackets = bytes(b"]}"[container.is_object] for container in reversed(around))
        try:
            self.value = self._adapter.validate_json(self._rewriter.edited(text[:end]) + brackets)
        except Exception as error:
            if hasattr(error, "error_count"):
                if fault := self._fault(error.errors(include_url=False), text, final):  # type: ignore[attr-defined]
                    return fault
            elif not brackets:  # else a validator was not written for an unfinished value
                raise
        self._validated = end
        return None

    def passes(self, text: bytes) -> bool:
        """Validate a whole text that has no quotes. A failure counts as no retry."""
        try:
            self.value = self._adapter.validate_json(text)
        except Exception:
            return False
        return True

    def rewind(self, length: int) -> None:
        self._scanner.rewind(length)
        self._rewriter.rewind(length)
        while self._closed and next(reversed(self._closed.values())).known_at > length:
            self._closed.popitem()
        # What is written again is validated as soon as it closes.
        self._validated = 0

    def _fault(self, errors: list[Any], text: bytes | bytearray, final: bool) -> Fault | None:
        for error in errors:
            if value := self._closed.get(self._path_of(error["loc"], errors)):
                break
        else:
            return None
        reason = f"{value.pointer or 'the value'}: {error['msg']}"
        if self._retries[value.path] == self._max_retries:
            raise RuntimeError(f"no valid value after {self._max_retries} retries; {reason}")
        # Where several fields fail together, try each in turn, from the last.
        inside = (v for v in self._closed.values() if value.start <= v.start < value.end)
        fields = [v for v in inside if text[v.start] not in b"[{"] or [value]
        field = fields[-1 - self._retries[value.path] // 2 % len(fields)]
        self._retries[value.path] += 1
        # Another opening quote would only be another way to spell the same string.
        start = field.start + (text[field.start] in b'"[{')
        return Fault(start, value.known_at, reason, avoid=True)

    def _path_of(self, place: Path, errors: list[Any]) -> Path:
        """The JSON path of an error's place, which also names the members of unions."""
        path: Path = ()
        begun = {container.path for container in self._scanner.open}
        for depth, step in enumerate(place):
            if (*path, step) in self._closed or (*path, step) in begun:
                path = (*path, step)
                continue
            others = (e["loc"] for e in errors if e["loc"][:depth] == place[:depth])
            if any(other[depth : depth + 1] != (step,) for other in others):
                break  # every member of a union fails, so no one of them says where
        return path
