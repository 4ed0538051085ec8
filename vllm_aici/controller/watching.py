"""Watches: callbacks that see each part of a reply before it is streamed, and may have it mended.

A watch reads the session's tokens, whoever wrote them, and looks at what is new before each
`Sample`. It has the `Sample` hold back the part that is under way, and ends its lease at the tokens
that may end that part. So an idle watch costs no more than those wakings.

Its verdicts are carried out by the generation machine, which goes back as it does for any check.
Text from before the generation under way, or that a program wrote step by step, cannot be mended.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from os.path import commonprefix

from msgspec import structs

from vllm_aici.controller.session import Session
from vllm_aici.controller.verdicts import (
    Event,
    Finish,
    Hold,
    Repair,
    Replace,
    Reply,
    Retry,
    as_spelled,
    is_calling,
    is_cut,
)
from vllm_aici.controller.watched import Watched
from vllm_aici.errors import ControllerError
from vllm_aici.generation.constraints import Constraint
from vllm_aici.generation.replies import Call, Part, ReplyReader, Span, spell_value
from vllm_aici.generation.stops import Stop
from vllm_aici.generation.writing import union
from vllm_aici.protocol import Lease, Sample


@dataclass(eq=False)
class Watch:
    """Positions count the sequence's tokens, and offsets the bytes of the reader's text."""

    _session: Session
    _new_reader: Callable[[], ReplyReader]
    _callback: Callable[[Reply], object]
    _events: Collection[Event]
    retries_left: int
    _every: int | None
    _holds: Collection[Event]
    _on_repair: Callable[[int], object] | None

    def __post_init__(self) -> None:
        session, events = self._session, self._events
        self.repairs = 0
        self._depth = session.link.depth
        self._hold: int | None = None  # the position that the last `Sample` was told to hold from
        self._temperature: float | None = None
        self._last_replace: tuple[int, bytes] | None = None
        self._begin_at(session.end, session.healed)

        vocabulary, kinds = session.vocabulary, {"thought": "thinking", "call": "call"}
        self._wakers = vocabulary.tokens_containing(b"\n") if "line" in events else None
        for kind in (kinds[event] for event in events if event in kinds):
            wakers = vocabulary.mask_from(self._reader.wakers(kind))
            self._wakers = union(self._wakers or wakers, wakers)

    def _begin_at(self, position: int, healed: list[int]) -> None:
        self._reader = self._new_reader()
        # The text up to this offset only spells again what stood before the watch began.
        self._lead_end = len(self._session.vocabulary.detokenize(healed))
        self._start = self._read = position  # the reader has the tokens between these two
        self._line_start = 0  # the callback has seen the lines before this offset
        self._finished_at = 0  # a `Finish` has accepted the text before this one
        self._parts_end = 0  # the callback has seen the parts that end by this one
        self._kept: int | None = None  # the position from which a `Hold` holds
        self._is_finished = False  # the reader was told that the model has ended its reply
        self._has_ended = False  # the callback has seen that end

    # What the session asks of it.

    def forget_from(self, position: int) -> None:
        if self._hold is not None:
            self._hold = min(self._hold, position)
        if position < self._start:
            self._begin_at(position, self._session.healed[: self._start - position])
        elif position < self._read:
            reader, self._read = self._reader, position
            reader.rewind(position - self._start)
            length = len(reader.spelled)
            self._finished_at = self._finished_at if self._finished_at <= length else 0
            if self._line_start >= length:
                self._line_start = max(reader.spelled.rfind(b"\n") + 1, self._finished_at)
            # A part that the reply's end closed is open again.
            self._parts_end = min(self._parts_end, length - self._is_finished)
            self._kept = None if self._kept is None else min(self._kept, position)
            self._is_finished = self._has_ended = False

    def restrain(self, sample: Sample) -> Sample:
        """Have `sample` hold back the part under way, and wake the guest where that may end."""
        lease, edit_likely = sample.lease, sample.edit_likely
        if not (sample.private or sample.at_limit or self._session.is_repairing):
            self.look(None)
            self._hold = self._held_from()
            if lease and self._wakers:
                # The lease will now most likely end at a part with no fault, and the text go on.
                edit_likely &= lease.max_tokens == 1 or bool(sample.then)
                lease = self._shortened(lease, self._wakers)
        hold = min((at for at in (sample.hold, self._hold) if at is not None), default=None)
        sampling = sample.sampling
        if self._temperature is not None:
            sampling = sampling or self._session.sampling
            sampling = structs.replace(sampling, temperature=self._temperature)
        return structs.replace(
            sample,
            sampling=sampling,
            lease=lease,
            hold=hold,
            edit_likely=edit_likely,
            continues=False,
        )

    def hold_all_from(self, position: int) -> None:
        self._hold = position if self._hold is None else min(self._hold, position)

    def _held_from(self) -> int | None:
        reader, end = self._reader, len(self._reader.spelled)
        offsets = [self._line_start] if "line" in self._holds else []
        if "thought" in self._holds and reader.is_thinking:
            offsets.append(reader.parts[-1].start)
        is_wanted = "call" in self._holds or ("thought" in self._holds and not is_calling(reader))
        if is_wanted and reader.held_from < end:
            offsets.append(reader.held_from)
        held = [self._start + reader.locate(at)[0] for at in offsets]
        return min(held if self._kept is None else [*held, self._kept], default=None)

    def _shortened(self, lease: Lease, wakers: bytes) -> Lease:
        reader, most = self._reader, lease.max_tokens
        if self._every is not None:
            most = min(most, self._every - self._line_tokens())
        # A tail that proves to be no marker is let go at once.
        wants_markers = "call" in self._events or "thought" in self._events
        if wants_markers and reader.held_from < len(reader.spelled) and not is_calling(reader):
            most = 1
        until = union(lease.until, wakers) if lease.until else wakers
        return structs.replace(lease, max_tokens=max(1, most), until=until)

    def _line_tokens(self) -> int:
        return self._read - self._start - self._reader.locate(self._line_start)[0]

    # Calling back.

    def look(self, watched: Watched | None, stop: Stop | None = None, ends: bool = False) -> bool:
        """Call back for each part that has ended. Return whether the machine has gone back.

        With `stop` the text ends here for now, and with `ends` the reply does.
        """
        session, reader, events = self._session, self._reader, self._events
        if new := session.tokens[self._read :]:
            reader.rewind(self._read - self._start)  # it may have been finished
            reader.extend(new)
            self._read, self._is_finished = self._read + len(new), False
            self._has_ended &= set(new) <= set(session.vocabulary.eos_ids)
        if ends and stop and not is_cut(stop) and not self._is_finished:
            reader.finish()
            self._is_finished = True

        end = len(reader.spelled)
        if "line" in events and self._line_start < end:
            is_due = stop or (self._every is not None and self._line_tokens() >= self._every)
            if line_end := end if is_due else reader.spelled.rfind(b"\n", self._line_start) + 1:
                if self._ask(watched, "line", self._line_start, None, stop):
                    return True
                self._line_start = line_end
        for part in self._ended_parts(is_paused=bool(stop and not ends and not is_cut(stop))):
            event: Event = "call" if part.kind == "call" else "thought"
            if event in events and self._ask(watched, event, part.start, part.call, stop):
                return True
            # Thinking that is not closed yet is not shown again when a program forces its marker.
            self._parts_end = part.end if part.is_closed else part.end + self._closer_length
        if ends and "end" in events and not self._has_ended:
            if self._ask(watched, "end", None, None, stop):
                return True
            self._has_ended = True
        return False

    def _ended_parts(self, is_paused: bool) -> list[Part]:
        """`think` takes the model's own marker back, and so pauses in thinking that has ended."""
        ended = []
        for part in reversed(self._reader.parts):
            if part.end <= self._parts_end:
                break
            if part.kind != "text" and (part.is_closed or (is_paused and part.kind == "thinking")):
                ended.append(part)
        return ended[::-1]

    @property
    def _closer_length(self) -> int:
        markers = self._session.vocabulary.spec.reasoning
        return len(markers.close.encode()) if markers else 0

    def _ask(
        self,
        watched: Watched | None,
        event: Event,
        start: int | None,
        call: Call | None,
        stop: Stop | None,
    ) -> bool:
        session, reader = self._session, self._reader
        held = max(self._start, session.settled, self._hold or 0)
        unseen = max(reader.offset_of(held - self._start), min(self._lead_end, len(reader.spelled)))
        reply = Reply(reader, event, unseen, call, stop)
        verdict = session.call_back(self._depth, lambda: self._callback(reply))
        self._temperature, has_gone_back = None, False
        with session.link.calling_back(self._depth):
            if watched and isinstance(verdict, Repair):
                watched.reason = str(verdict.reason)[:200].encode(errors="replace").decode()
            match verdict:
                case None:
                    self._kept = None
                case Hold(at):
                    self._kept = max(held, self._start + reader.locate(reply.offset_of(at))[0])
                    self._kept = min(self._kept, self._before_eos())
                case Retry():
                    has_gone_back = self._retry(watched, verdict, reply, start)
                case Replace():
                    has_gone_back = self._replace(watched, verdict, reply)
                case Finish():
                    has_gone_back = self._finish(watched, reply)
                case _:
                    kinds = "None, Hold, Retry, Replace or Finish"
                    raise TypeError(f"a watch's callback returns {kinds}, not {verdict!r:.80}")
            self.repairs += has_gone_back
            if has_gone_back and self._on_repair:
                self._on_repair(self.repairs)
        return has_gone_back

    # Carrying a verdict out. Each returns whether the machine has gone back.

    def _retry(self, watched: Watched | None, retry: Retry, reply: Reply, at: int | None) -> bool:
        session, reader, closer = self._session, self._reader, b""
        if watched is None or not self.retries_left:
            cause = "no retry is left" if watched else "the text cannot be written again"
            session.link.warn(f"a fault went through, because {cause}")
            return False
        if isinstance(retry.at, str):
            at, closer = _value_of(reader.spelled, reply.call, retry.at)
        elif isinstance(retry.at, int):
            at = reply.offset_of(retry.at)
        elif retry.at is not None:
            at = retry.at.start
        count, leftover = reader.locate(len(reader.spelled) if at is None else at)
        position = min(self._start + count, self._before_eos())
        if position < watched.floor:
            position, leftover = watched.floor, b""
        self.retries_left -= 1
        self._temperature = retry.temperature
        if not (retry.insert or retry.constraint) and (retry.avoid or not retry.temperature):
            watched.refuse(position, retry.avoid, self._give_up)
            return True
        forced = session.vocabulary.tokenize(leftover + as_spelled(retry.insert))
        if (constraint := retry.constraint) is not None:
            forced = forced or _accepted(constraint, session.tokens[position:])
            watched.follow(constraint, closer, retry.temperature)
        watched.revise(position, forced)
        return True

    def _give_up(self) -> None:
        self.retries_left = 0
        with self._session.link.calling_back(self._depth):
            self._session.link.warn("a fault went through, because no other text is allowed there")

    def _replace(self, watched: Watched | None, replace: Replace, reply: Reply) -> bool:
        session, reader = self._session, self._reader
        if replace.at is None:
            if not isinstance(replace.text, str):
                raise TypeError(f"Replace takes a str, not {type(replace.text).__name__}")
            start, end, new = reply.offset_of(0), len(reader.spelled), as_spelled(replace.text)
        else:
            span = _span_of(reply.call, replace.at)
            start, end, new = span.start, span.end, as_spelled(spell_value(span, replace.text))
        old = bytes(reader.spelled[start:end])
        if new == old:
            self._kept = None
            return False
        # The tokens on both sides of what differs stay the model's own.
        head = len(commonprefix([old, new]))  # noqa: RUF071
        tail = len(commonprefix([old[head:][::-1], new[head:][::-1]]))  # noqa: RUF071
        start, end, new = start + head, end - tail, new[head : len(new) - tail]
        limit = self._before_eos() - self._start
        first, before = reader.locate(start)
        last, inside = reader.locate(end)
        last = min(last + bool(inside), limit)
        after = bytes(reader.spelled[end : reader.offset_of(last)])
        position = self._start + min(first, limit)
        attempt = position, old
        if watched is None or position < watched.floor or attempt == self._last_replace:
            raise ControllerError("a watch has to replace text that cannot be changed")
        self._last_replace = attempt
        tokens = session.vocabulary.tokenize(before + new + after)
        tokens += session.tokens[self._start + last : self._before_eos()]
        # A reply that has become too short for `min_tokens` loses its EOS, and goes on.
        if position + len(tokens) - len(session.prompt) >= session.link.stack.options.min_tokens:
            tokens += session.tokens[self._before_eos() :]
        try:
            watched.revise(position, tokens)
        except RuntimeError as error:
            if not watched.is_constrained:
                raise
            link = session.link
            # The client learns nothing of a preset's arguments.
            text = "" if link.private else f" with {new.decode(errors='replace')[:80]!r}"
            raise RuntimeError(
                f"{link.name_of(self._depth)} has to replace text{text}, which the constraint "
                f"in force refuses: {error}"
            ) from None
        return True

    def _finish(self, watched: Watched | None, reply: Reply) -> bool:
        vocabulary, position = self._session.vocabulary, self._before_eos()
        markers, is_over = vocabulary.spec.reasoning, position < len(self._session.tokens)
        if watched is None:
            self._session.link.warn("a fault went through, because the text cannot be ended here")
            return False
        if markers and reply.is_thinking and not reply.is_cut:
            watched.revise(position, vocabulary.tokenize(markers.close))
        elif not (is_over or watched.stop):
            watched.revise(position, [vocabulary.eos_ids[0]])
        else:
            return False
        # The text so far stays, and must not be found at fault a second time.
        self._line_start = self._finished_at = self._reader.offset_of(position - self._start)
        self._hold, self._kept = position, None
        return True

    def _before_eos(self) -> int:
        tokens = self._session.tokens
        is_over = len(tokens) > self._start and tokens[-1] in self._session.vocabulary.eos_ids
        return len(tokens) - is_over


def _span_of(call: Call | None, name: str) -> Span:
    if call is None or name not in call.spans:
        raise ValueError(f"no call with an argument {name!r} has just ended")
    return call.spans[name]


def _value_of(spelled: bytearray, call: Call | None, name: str) -> tuple[int, bytes]:
    """Where an argument's value begins, inside any quotes, and the text that closes it."""
    span = _span_of(call, name)
    if not span.is_json:
        return span.start, bytes(spelled[span.end : spelled.find(b">", span.end) + 1])
    if spelled.startswith(b'"', span.start):
        return span.start + 1, b'"'
    return span.start, bytes(spelled[span.end : span.end + 1])


def _accepted(constraint: Constraint, tokens: list[int]) -> list[int]:
    """Give `constraint` the old tokens up to the first that it refuses, so that those stay."""
    for count, token in enumerate(tokens):
        if token in constraint.vocabulary.eos_ids or not constraint.token_allowed(token):
            return tokens[:count]
        constraint.append_token(token)
    return tokens
