"""Awaitables that take one step each."""

import dis
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from vllm_aici.controller import callbacks
from vllm_aici.controller.api.branches import MidProcessResult, lowered
from vllm_aici.controller.api.labels import Label
from vllm_aici.controller.api.tokens import (
    Token,
    all_tokens,
    chat,
    tokenize,
    tokens_repr,
)
from vllm_aici.controller.checks import check_tokens
from vllm_aici.controller.session import Signal, current, is_server_side, logs_steps, ready
from vllm_aici.generation.constraints import Constraint, allowed_by

_POP_TOP = dis.opmap["POP_TOP"]


class GetPrompt:
    """`await GetPrompt()` gives the prompt's tokens."""

    def __await__(self) -> Generator[Signal, None, list[Token]]:
        session = yield from ready()
        return list(session.prompt)


class NextToken:
    """One step. `await` gives the tokens that it appended, or what `post_process` put in `value`.

    Override `mid_process` to say what may come next.
    """

    # Set here because a subclass need not call `__init__`.
    finished = False
    curr_tokens: list[Token] | None = None
    value: Any = None

    def mid_process(self) -> MidProcessResult:
        return MidProcessResult.bias(all_tokens())

    def post_process(self, backtrack: int, tokens: list[Token]) -> None:
        """Called with the step's net change, once the sequence has it."""

    def is_fixed(self) -> bool:
        """True promises a plain splice. No splice takes a forward pass, promised or not."""
        return False

    def __await__(self) -> Generator[Signal, None, Any]:
        session = yield from ready()
        session.undo_heal()
        result = self.mid_process()
        branches = lowered(result)
        if result.skip_me:
            return []
        while not branches:
            yield Signal.STOP
        taken = callbacks.take_step(session, branches, may_idle=not self.is_fixed())
        self.curr_tokens = self.value = taken.tokens
        self.finished = any(eos in taken.tokens for eos in session.vocabulary.eos_ids)
        self.post_process(taken.backtrack, taken.tokens)
        return self.value

    def __del__(self) -> None:
        # Python warns only of coroutines that were never awaited. A step that is kept, perhaps for
        # another fork, is no mistake; one that a statement makes and throws away is.
        frame = sys._getframe().f_back if self.curr_tokens is None else None
        if frame and frame.f_code.co_code[frame.f_lasti] == _POP_TOP and is_server_side():
            where = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            current().link.warn(f"{where}: {type(self).__name__}(...) does nothing without `await`")


class FixedTokens(NextToken):
    """Force text, or a list of ids. With `following`, first remove all after that label.

    Pass `special=False` for untrusted text: the spelling of a marker then stays text.
    """

    def __init__(
        self,
        text: str | bytes | Sequence[Token],
        following: Label | None = None,
        *,
        special: bool = True,
    ) -> None:
        if isinstance(text, list | tuple):
            self.fixed_tokens = check_tokens(current().link, text)
        else:
            self.fixed_tokens = tokenize(text, special)  # type: ignore[arg-type]
        if not (following is None or isinstance(following, Label)):
            raise TypeError(f"following must be a Label, not {type(following).__name__}")
        self.following = following
        if logs_steps():
            print("FIXED", tokens_repr(self.fixed_tokens))

    def is_fixed(self) -> bool:
        return True

    def mid_process(self) -> MidProcessResult:
        if self.following is None:
            return MidProcessResult.splice(0, self.fixed_tokens)
        backtrack = len(current().tokens) - self.following.ptr
        if backtrack < 0:
            raise AssertionError("the label lies past the end of the sequence")
        if logs_steps():
            print("BACKTRACK", backtrack)
        lead = current().vocabulary.tokenize(self.following.lead, special=False)
        return MidProcessResult.splice(backtrack, lead + self.fixed_tokens)


async def turn(
    *messages: str | Mapping[str, Any],
    tools: Sequence[Mapping[str, Any]] | None = None,
    special: bool = False,
) -> None:
    """Add chat messages, and open the assistant's turn. A string is a user's message.

    It begins a conversation if the sequence is empty, and otherwise closes the reply so far.
    The messages stay text, unless `special` lets them spell the template's markers. They are
    prompt, so `max_tokens` does not count them.
    """
    session = await ready()
    session.undo_heal()
    given = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
    tokens = chat(given, tools=tools, append=bool(session.tokens), special=special)
    if logs_steps():
        print("FIXED", tokens_repr(tokens))
    session.add_prompt(tokens)


class StopToken(NextToken):
    """End this fork."""

    def mid_process(self) -> MidProcessResult:
        return MidProcessResult.stop()


class Noop(NextToken):
    """Let the other forks take a step."""

    def mid_process(self) -> MidProcessResult:
        return MidProcessResult.noop()


class ConstrainedToken(NextToken):
    """Each `await` samples one token under the constraint, which is made on first use."""

    def __init__(self, mk_constraint: Callable[[], Constraint]) -> None:
        self.mk_constraint = mk_constraint
        self._constraint: Constraint | None = None

    def mid_process(self) -> MidProcessResult:
        if self._constraint is None:
            self._constraint = self.mk_constraint()
        return MidProcessResult.bias(allowed_by(self._constraint, current().vocabulary))

    def post_process(self, backtrack: int, tokens: list[Token]) -> None:
        assert self._constraint is not None
        for token in tokens:
            self._constraint.append_token(token)
        self.finished = self.finished or self._constraint.eos_forced()
