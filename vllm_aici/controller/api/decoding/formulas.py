"""Logit programs: the inputs of a formula, and putting one in force."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_aici import protocol
from vllm_aici.controller.api.tokens import Token, chat, tokenize
from vllm_aici.controller.checks import as_bytes, check_number, check_tokens
from vllm_aici.controller.programs import Layer
from vllm_aici.controller.session import current
from vllm_aici.logits import expression
from vllm_aici.logits.expression import Expr, Operand
from vllm_aici.logits.lowering import Variable
from vllm_aici.logits.operations import SCALAR
from vllm_aici.protocol import MAX_OBSERVED


def logits(*, raw: bool = False) -> Expr:
    """The next token's logits: after masks, biases and outer programs, and before temperature.

    With `raw`, the model's own.
    """
    return _input("raw" if raw else "logits")


def token_ids() -> Expr:
    """0, 1, 2 and so on, for each logit."""
    return _input("ids")


def context() -> Expr:
    """The tokens so far, prompt included. `[-k:]` has -1 in front where there are fewer."""
    return _input("context")


def position() -> Expr:
    """How many tokens there are so far, prompt included."""
    return _input("length")


def sampled() -> Expr:
    """The token that is drawn. Only `observe` and `State.update` can use it."""
    return _input("sampled")


def uniform() -> Expr:
    """A new number in [0, 1) for each token. The request's `seed` makes it repeatable."""
    stream = next(current().programs.keys)
    return expression.uniform_from(_input("seed"), [position(), stream])


def token_hash(key: str | bytes, *tokens: Operand) -> Expr:
    """A number in [0, 1) that looks random, and depends only on the key and the ids."""
    if not tokens:
        raise TypeError("token_hash needs something to hash, such as token_ids()")
    return expression.keyed_hash(as_bytes("key", key), tokens, logits())


def tensor(value: Operand) -> Expr:
    """A number, a list of numbers or a `TokenSet` as a formula. Operators do this themselves."""
    return expression.symbol(value, logits())


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` where the condition holds, and `b` elsewhere."""
    return expression.where(condition, a, b, logits())


def exp(value: Operand) -> Expr:
    return tensor(value).exp()


def log(value: Operand) -> Expr:
    return tensor(value).log()


def clamp(value: Operand, min: "Operand | None" = None, max: "Operand | None" = None) -> Expr:
    return tensor(value).clamp(min, max)


class State(Expr):
    """A number that changes with each sampled token. It follows backtracks and forks."""

    __slots__ = ()

    def __init__(self, initial: float) -> None:
        session = current()
        value = check_number("initial", initial, -math.inf, math.inf)
        variable = Variable(next(session.programs.keys), value)
        super().__init__("state", session.vocabulary.size, value=variable)

    def update(self, value: Operand) -> None:
        """Say what the number becomes after a token. `value` may use it, and `sampled()`."""
        programs = current().programs
        before, self.value.update = self.value.update, _scalar("a state", value)
        try:
            programs.set_layers(programs.layers)
        except ValueError:
            self.value.update = before
            raise


class Follower:
    """A second sequence, which begins with another prompt and gets every token from here on."""

    def __init__(self, prompt: str | Sequence[Token] | Sequence[Mapping[str, Any]]) -> None:
        session = current()
        if isinstance(prompt, str):
            tokens = session.vocabulary.tokenize_prompt(prompt)
        elif prompt and isinstance(prompt[0], Mapping):
            tokens = tokenize(chat(prompt))  # type: ignore[arg-type]
        else:
            tokens = check_tokens(session.link, prompt)  # type: ignore[arg-type]
        if not tokens:
            raise ValueError("a follower's prompt needs at least one token")
        self._logits = _input("follower", protocol.Follower(tuple(tokens), session.end))

    def logits(self) -> Expr:
        """The model's own logits for the follower's next token."""
        return self._logits


def follower(prompt: str | Sequence[Token] | Sequence[Mapping[str, Any]]) -> Follower:
    """A `Follower` of text, ids or chat messages."""
    return Follower(prompt)


class Scope:
    """Under `with`, a change lasts for the block, and programs set inside come after it."""

    def __init__(self, **changes: Any) -> None:
        self._programs = current().programs
        self._before = self._programs.layers
        self._programs.change(**changes)

    def __enter__(self) -> None:
        self._programs.layers += (Layer(),)

    def __exit__(self, *exception: object) -> None:
        self._programs.set_layers(self._before)


def set_logits(formula: Expr | None) -> Scope:
    """Sample from `formula` in place of `logits()`, from the next token on. `None` ends that.

    It cannot bring back a token that a mask, a bias or an outer program has banned.
    """
    return set_logits_at(_callers_line(), formula)


def observe(**scalars: Operand) -> Scope:
    """Record these numbers in each `Step.observed`, in place of those named before."""
    return observe_at(_callers_line(), scalars)


def set_logits_at(line: str, formula: Expr | None) -> Scope:
    if formula is not None and not isinstance(formula, Expr):
        raise TypeError(f"set_logits takes a formula or None, not {type(formula).__name__}")
    return Scope(output=None if formula is None else formula.float(), line=line)


def observe_at(line: str, scalars: Mapping[str, Operand]) -> Scope:
    if len(scalars) > MAX_OBSERVED or any(len(name) > 64 for name in scalars):
        raise ValueError(f"observe takes {MAX_OBSERVED} names of 64 characters at most")
    layer = current().programs.layers[-1]
    observed = {name: _scalar(name, value) for name, value in scalars.items()}
    return Scope(observed=observed, line=line if layer.output is None else layer.line)


def _input(op: str, value: object = None) -> Expr:
    return Expr(op, current().vocabulary.size, value=value)


def _scalar(name: str, value: Operand) -> Expr:
    scalar = tensor(value).float()
    if scalar.type.length != SCALAR:
        raise TypeError(f"{name} must be one number, not {scalar.type}")
    return scalar


def _callers_line() -> str:
    frame = sys._getframe(2)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
