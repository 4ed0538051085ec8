"""Splitting a reply into its parts while it is written, and as it is taken back."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from vllm_aici.generation.grammars.xml_arguments import STYLES
from vllm_aici.generation.replies.call_formats import HARMONY, CallFormat, format_of
from vllm_aici.generation.replies.calls import RECIPIENT, Call, CallText
from vllm_aici.generation.replies.tools import Tools
from vllm_aici.vocabulary import Vocabulary

Kind = Literal["thinking", "text", "call"]
# A "lead" is what may begin a call: the opening of a section of calls, or a header of Harmony's.
Mode = Literal["thinking", "text", "call", "lead"]

_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_HARMONY_ENDS)
_BUILT_IN = (b"python", b"browser", b"container", b"assistant")  # recipients that are no functions
# Prose may mention a marker. A call goes on with JSON, or with a name and then a tag or JSON.
_LIKE_A_CALL = re.compile(rb'\s*[\w.-]*\s*(?:$|[<>"\[{])')


class Part(NamedTuple):
    kind: Kind
    start: int
    end: int
    body_start: int  # without the markers
    body_end: int
    is_closed: bool = True
    call: Call | None = None


class _State(NamedTuple):
    """Where reading stood after a marker. It holds for as long as the reply has `length` bytes."""

    mode: Mode
    start: int = 0
    body_start: int = 0
    length: int = 0
    num_closed: int = 0


class ReplyReader:
    """Offsets are into `spelled`, where the special tokens of markers are written by their names.

    `thinks` says that the reply begins inside thinking. `tools` gives the request's tools, and is
    called only once a call may have begun. Without any, what looks like a call is text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        thinks: bool = False,
        tools: Callable[[], Sequence[Mapping[str, Any]]] = tuple,
    ) -> None:
        """Raises `ValueError` if the server's tool parser is one that we cannot follow."""
        self.spelled = bytearray()
        self._vocabulary = vocabulary
        self._get_tools = tools
        reasoning = vocabulary.spec.reasoning
        is_harmony = reasoning and reasoning.start == "required"
        self._form = HARMONY if is_harmony else format_of(vocabulary)
        self._markers = _markers(vocabulary, self._form)
        self._ends: list[int] = []  # of each token
        self._closed: list[Part] = []
        first: Mode = "lead" if self._form is HARMONY else "text"
        self._states = [_State("thinking" if thinks else first)]
        self._scanned = 0  # no marker begins between the state's own and this offset
        self._inner: ReplyReader | None = None  # reads the open thinking as if it were an answer

    def extend(self, tokens: Iterable[int]) -> list[Part]:
        """Return the parts that these tokens have closed."""
        texts, names, count = self._vocabulary.token_bytes, self._markers.names, len(self._closed)
        for token in tokens:
            self.spelled += texts(token) or names.get(token, b"")
            self._ends.append(len(self.spelled))
        while found := self._markers.of[self._mode].search(self.spelled, self._scanned):
            self._scanned = found.end()
            self._meet(found[0].decode(), *found.span())
        self._scanned = max(self._scanned, len(self.spelled) - self._markers.longest)
        return self._closed[count:]

    def finish(self) -> list[Part]:
        """The model has ended its reply. Return the parts that this closes."""
        count, end = len(self._closed), len(self.spelled)
        self._close(end, end)
        self._states.append(_State("text", end, end, end + 1, len(self._closed)))
        return self._closed[count:]

    def rewind(self, num_tokens: int) -> None:
        del self.spelled[self.offset_of(num_tokens) :], self._ends[num_tokens:]
        while self._states[-1].length > len(self.spelled):
            self._states.pop()
        del self._closed[self._states[-1].num_closed :]
        self._inner = None
        self._scanned = max(self._states[-1].length, len(self.spelled) - self._markers.longest)

    def offset_of(self, num_tokens: int) -> int:
        return self._ends[min(num_tokens, len(self._ends)) - 1] if num_tokens and self._ends else 0

    def locate(self, offset: int) -> tuple[int, bytes]:
        """How many whole tokens lie before `offset`, and what the next one has before it."""
        count = bisect_right(self._ends, offset)
        return count, bytes(self.spelled[self.offset_of(count) : offset])

    @property
    def parts(self) -> list[Part]:
        mode, start, body_start, *_ = self._states[-1]
        end, kind = len(self.spelled), "call" if mode == "lead" else mode
        is_begun = start < end or mode == "thinking"
        return [*self._closed, *[Part(kind, start, end, body_start, end, False)] * is_begun]

    @property
    def open_from(self) -> int:
        """Where the part begins that has not closed."""
        return self._states[-1].start

    @property
    def is_thinking(self) -> bool:
        return self._mode == "thinking"

    @property
    def thinking(self) -> str:
        return self._joined("thinking")

    @property
    def text(self) -> str:
        return self._joined("text")

    @property
    def calls(self) -> list[Call]:
        return [part.call for part in self._closed if part.call]

    @property
    def held_from(self) -> int:
        """Where an open call begins, or else a tail that may become a marker.

        Calls at the end of open thinking count too, since they may yet be moved out of it.
        """
        if self._mode in ("lead", "call"):
            return self._states[-1].start
        if self.is_thinking and self._form and self._form is not HARMONY:
            return min(self._calls_in_thinking(), self._tail())
        return self._tail()

    def _calls_in_thinking(self) -> int:
        """Where the calls begin that the thinking ends in, or may end in."""
        start = self._states[-1].body_start
        inner = self._inner = self._inner or ReplyReader(self._vocabulary, tools=self._get_tools)
        inner.spelled += self.spelled[start + len(inner.spelled) :]
        inner.extend(())
        first = inner._tail() if inner._mode == "text" else len(inner.spelled)
        for part in reversed(inner.parts):
            body = inner.spelled[part.body_start : min(part.body_end, part.body_start + 200, first)]
            if part.kind == "call" and _LIKE_A_CALL.match(body):
                first = part.start
            elif body.strip():
                break
        return start + first

    def _tail(self) -> int:
        starts = range(self._scanned, end := len(self.spelled))
        beginnings = self._markers.beginnings[self._mode]
        return next((start for start in starts if bytes(self.spelled[start:]) in beginnings), end)

    def wakers(self, on: str = "call") -> int:
        """The tokens, as bits, in which a part of this kind may begin or end."""
        return self._markers.wakers(on != "thinking")

    def stranded_call(self) -> int | None:
        """Where a whole call begins, if it is the end of thinking that the model never closed."""
        if not (self._form and self.parts):
            return None
        thought = self.parts[-1]
        if thought.kind != "thinking" or thought.end > thought.body_end:
            return None
        inner = ReplyReader(self._vocabulary, tools=self._get_tools)
        inner.spelled += self.spelled[thought.body_start :]
        first = None
        for part in [*inner.extend(()), *inner.finish()]:
            if part.call and part.call.name in self._tools and part.call.arguments is not None:
                first = thought.body_start + part.start if first is None else first
            elif inner.spelled[part.body_start : part.body_end].strip():
                first = None
        return first

    @property
    def _mode(self) -> Mode:
        return self._states[-1].mode

    @cached_property
    def _tools(self) -> Tools:
        return Tools(self._get_tools())

    def _joined(self, kind: Kind) -> str:
        bodies = (self.spelled[p.body_start : p.body_end] for p in self.parts if p.kind == kind)
        return b"".join(bodies).decode(errors="replace")

    def _meet(self, marker: str, start: int, end: int) -> None:
        state, form, reasoning = self._states[-1], self._form, self._vocabulary.spec.reasoning

        def begin(mode: Mode, at: int, body_start: int = end, is_read: bool = True) -> None:
            """Unless the marker `is_read`, the next part meets it again."""
            self._states.append(_State(mode, at, body_start, end, len(self._closed)))
            self._scanned, self._inner = end if is_read else start, None

        if form is HARMONY:
            if state.mode == "lead":
                return begin(self._harmony_mode(state.start, start), state.start)
            self._close(start, end)
            return begin("lead", end)
        if reasoning and marker == reasoning.open.strip():
            if not self._closed and not self.spelled[state.body_start : start].strip():
                begin("thinking", state.start)
            return None
        if state.mode == "thinking":
            is_own = reasoning is not None and marker == reasoning.close.strip()
            self._close(start, after := end if is_own else start)
            return begin("text", after, after, is_read=is_own)
        assert form
        if state.mode == "text" and not self._tools:
            return None
        if state.mode == "lead" and marker == form.opener:
            return begin("call", state.start)
        if state.mode == "call" and marker != form.closer:
            self._close(start, start)
            return begin("text", start, start, is_read=False)
        self._close(start, start if state.mode == "text" else end)
        if state.mode == "text" and marker in (form.opener, *form.section[:1]):
            return begin("call" if marker == form.opener else "lead", start)
        return begin("text", end)

    def _harmony_mode(self, start: int, end: int) -> Mode:
        header = bytes(self.spelled[start:end])
        if recipient := RECIPIENT.search(header):
            is_built_in = recipient[0][3:].split(b".")[0] in _BUILT_IN
            return "thinking" if is_built_in else "call"
        return "thinking" if b"<|channel|>analysis" in header else "text"

    def _close(self, body_end: int, end: int) -> None:
        mode, start, body_start, *_ = self._states[-1]
        if mode in ("thinking", "text"):
            if start < end or mode == "thinking":
                self._closed.append(Part(mode, start, end, body_start, body_end))
            return
        assert self._form
        text = CallText(bytes(self.spelled[start:end]), start)
        if mode == "call":
            calls = text.read(self._form, body_start - start, body_end - start, self._tools)
        elif self.spelled[body_start:body_end].lstrip().startswith(b"{"):
            calls = [text.unreadable(body_start - start)]  # a call in another model's format
        else:
            return
        for call in calls:
            body = max(body_start, call.start), min(body_end, call.end)
            self._closed.append(Part("call", call.start, call.end, *body, call=call))
        if not calls:
            self._closed.append(Part("text", start, end, start, end))


class _Markers:
    """The markers that mean something in each mode."""

    def __init__(self, vocabulary: Vocabulary, form: CallFormat | None) -> None:
        self._vocabulary = vocabulary
        reasoning = vocabulary.spec.reasoning
        self._by_mode: dict[Mode, list[str]] = {"thinking": [], "text": [], "call": [], "lead": []}
        if form is HARMONY:
            self._by_mode = {mode: [*_HARMONY_ENDS] for mode in self._by_mode}
            self._by_mode["lead"] = [form.name_end]
        elif form:
            self._by_mode["text"] = [form.opener, *form.section]
            self._by_mode["lead"] = [form.opener, *form.section[1:]]
            # Most parsers take a second opener for the end of a call that was not closed.
            again = [form.opener] if form.style == "qwen_xml" or not form.closer else []
            sections = form.section[1:] if form.style.startswith("deepseek") else ()
            self._by_mode["call"] = [*filter(None, [form.closer]), *again, *sections]
        if reasoning and form is not HARMONY:
            implicit = (vocabulary.spell([token]) for token in reasoning.end_ids)
            self._by_mode["text"].append(reasoning.open.strip())
            self._by_mode["thinking"] = [reasoning.open.strip(), reasoning.close.strip(), *implicit]

        every = {marker for markers in self._by_mode.values() for marker in markers}
        self.longest = max((len(marker.encode()) for marker in every), default=0)
        self.of, self.beginnings = {}, {}
        for mode, markers in self._by_mode.items():
            encoded = [marker.encode() for marker in markers]
            self.of[mode] = re.compile(b"|".join(map(re.escape, encoded)) or b"(?!)")
            self.beginnings[mode] = {text[:i] for text in encoded for i in range(1, len(text))}
        inner = "".join([*every, *_HARMONY_MARKS * (form is HARMONY), *_inner_marks(form)])
        specials = vocabulary.spec.special_tokens
        self.names = {token: name.encode() for name, token in specials if name in inner}
        self.wakers = lru_cache(self._wakers)

    def _wakers(self, with_calls: bool) -> int:
        vocabulary = self._vocabulary
        bits = sum(1 << token for token in self.names if token < vocabulary.size)
        for mode, markers in self._by_mode.items():
            for marker in markers if with_calls or mode == "thinking" else ():
                if (text := marker.encode()) not in self.names.values():
                    bits |= vocabulary.index.containing(text[:1])
                    bits |= int.from_bytes(vocabulary.tokens_that_may_complete(text), "little")
        return bits


def _inner_marks(form: CallFormat | None) -> list[str]:
    """What stands within a call, where a model may have special tokens too."""
    if form is None:
        return []
    return [form.head, form.name_end, *(STYLES[form.style][:4] if form.style else ())]


_markers = lru_cache(4)(_Markers)
