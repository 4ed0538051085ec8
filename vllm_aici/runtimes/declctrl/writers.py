"""The state of a step that writes text. Nothing here talks to the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import regex

from vllm_aici.generation import constraints
from vllm_aici.generation.tokenset import TokenSet
from vllm_aici.protocol import Lease, Splice
from vllm_aici.runtimes.declctrl.expressions import elements
from vllm_aici.runtimes.declctrl.syntax import Choose, Expr, Fixed, Gen, TextStep
from vllm_aici.vocabulary import Vocabulary

_WORD_END = regex.compile(rb"[^ \t\n][ \t\n]")


class Writer(ABC):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.output = bytearray()

    @abstractmethod
    def may_end(self) -> bool: ...

    @abstractmethod
    def must_end(self) -> bool: ...

    @abstractmethod
    def allowed(self) -> TokenSet:
        """The tokens that continue this step. Ending it is the next step's business."""

    @abstractmethod
    def take(self, token: int, previous: bytes) -> Splice | None:
        """Add a token, which came after the text `previous`. Return a correction, if any."""

    def forced(self) -> list[int]:
        return []

    def lease(self, most: int) -> Lease | None:
        """How long neither `allowed` nor `may_end` can change, up to `most` tokens."""
        return None

    def _allowed_by(self, constraint: constraints.Constraint) -> TokenSet:
        allowed = TokenSet(self.vocabulary.size)
        constraint.allow_tokens(allowed)
        # Otherwise an EOS in the set is text that an option spells out.
        if constraint.eos_allowed():
            allowed.remove_mask(self.vocabulary.eos_mask)
        return allowed


class Options(Writer):
    """`Choose`, and `Fixed` as a choice of one."""

    def __init__(self, vocabulary: Vocabulary, options: list[bytes]) -> None:
        super().__init__(vocabulary)
        self._choice = constraints.ChooseConstraint(vocabulary, options)

    def may_end(self) -> bool:
        return self._choice.eos_allowed()

    def must_end(self) -> bool:
        return self._choice.eos_forced()

    def allowed(self) -> TokenSet:
        return self._allowed_by(self._choice)

    def take(self, token: int, previous: bytes) -> None:
        self._choice.append_token(token)
        self.output += self.vocabulary.token_bytes(token)

    def forced(self) -> list[int]:
        options = self._choice.options
        return options[0][self._choice.ptr :] if len(options) == 1 else []


class Generation(Writer):
    """`Gen`."""

    def __init__(self, vocabulary: Vocabulary, step: Gen, inner: dict[bytes, list[bytes]]) -> None:
        super().__init__(vocabulary)
        self._step = step
        self._inner = inner
        self._stop_at = (step.stop_at or "").encode()
        self._tokens = self._words = 0
        self._free = step.rx is None and step.yacc is None
        self._stopped = False
        self._choice: Options | None = None  # open since the last `after`
        self._constraint: constraints.Constraint
        if step.rx is not None:
            self._constraint = constraints.RegexConstraint(vocabulary, step.rx)
        elif step.yacc is not None:
            self._constraint = constraints.CfgConstraint(vocabulary, step.yacc)
        else:
            self._constraint = constraints.Constraint(vocabulary)

    def may_end(self) -> bool:
        if self._stop_at or (self._choice and not self._choice.may_end()):
            return False
        return bool(self.output) if self._free else self._constraint.eos_allowed()

    def must_end(self) -> bool:
        limits = (
            (self._tokens, self._step.max_tokens),
            (self._words, self._step.max_words),
            (len(self.output), self._step.max_bytes),
        )
        return (
            self._stopped
            or any(limit is not None and used >= limit for used, limit in limits)
            or self._constraint.eos_forced()
        )

    def allowed(self) -> TokenSet:
        if self._choice and not self._choice.may_end():
            return self._choice.allowed()
        return self._allowed_by(self._constraint)

    def lease(self, most: int) -> Lease | None:
        step = self._step
        counts_text = step.max_words is not None or step.max_bytes is not None
        if not self._free or counts_text or self._choice or not (self.output or self._stop_at):
            return None
        until = TokenSet(self.vocabulary.size)
        for text in filter(None, (self._stop_at, *self._inner)):
            until.add_mask(self.vocabulary.tokens_that_may_complete(text))
        if step.max_tokens is not None:
            most = min(most, step.max_tokens - self._tokens)
        return Lease(most, bytes(until.bits))

    def take(self, token: int, previous: bytes) -> Splice | None:
        text = self.vocabulary.token_bytes(token)
        correction = None
        if self._choice and self._choice.allowed()[token]:
            self._choice.take(token, previous)
            if self._choice.must_end():
                self._choice = None
        else:
            self._choice = None
            self._constraint.append_token(token)
            kept = self._open_choice(text)
            if kept != text:
                # The token runs on past `after`, where only an option may stand.
                text, correction = kept, Splice(1, self.vocabulary.tokenize(kept, special=False))
        self.output += text
        self._tokens += 1
        self._words += bool(_WORD_END.search(previous[-1:] + text))
        if self._stop_at:
            self._stopped = self._stop_at in self.output[-len(self._stop_at) - len(text) :]
        return correction

    def _open_choice(self, text: bytes) -> bytes:
        """If an `after` ends in `text`, open its choice. Return `text` up to there."""
        for end in range(1, len(text) + 1):
            for after, options in self._inner.items():
                if (self.output[-len(after) :] + text[:end]).endswith(after):
                    self._choice = Options(self.vocabulary, options)
                    return text[:end]
        return text


def make_writer(step: TextStep, vocabulary: Vocabulary, value: Callable[[Expr], bytes]) -> Writer:
    if isinstance(step, Fixed):
        return Options(vocabulary, [value(step.text)])
    if isinstance(step, Choose):
        return Options(vocabulary, elements(value(step.options)))
    assert isinstance(step, Gen)
    inner = {rule.after.encode(): elements(value(rule.options)) for rule in step.inner}
    return Generation(vocabulary, step, inner)
