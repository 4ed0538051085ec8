"""The values that answer one step."""

from collections.abc import Sequence

from vllm_aici import protocol
from vllm_aici.controller import callbacks
from vllm_aici.controller.api.tokens import Token
from vllm_aici.generation.tokenset import TokenSet


class Splice:
    """Remove `backtrack` tokens, then append `ff_tokens`.

    Under a mask it applies if `when_sampled` is empty or has the sampled token, which counts as
    appended.
    """

    def __init__(
        self, *, when_sampled: Sequence[Token] = (), backtrack: int = 0, ff_tokens: Sequence[Token]
    ) -> None:
        self.when_sampled = list(when_sampled)
        self.backtrack = backtrack
        self.ff_tokens = list(ff_tokens)

    def add_splice(self, other: "Splice") -> None:
        """Fold in an unconditional splice that comes after this one."""
        if other.when_sampled:
            raise ValueError("only an unconditional splice can be added")
        kept = len(self.ff_tokens) - other.backtrack
        self.backtrack += max(0, -kept)
        self.ff_tokens = self.ff_tokens[: max(0, kept)] + other.ff_tokens


class Branch:
    """Sample from `sample_mask`, if there is one, then apply the first splice that matches."""

    def __init__(
        self, *, splices: Sequence[Splice] = (), sample_mask: TokenSet | None = None
    ) -> None:
        self.splices = list(splices)
        self.sample_mask = sample_mask

    def is_splice(self) -> bool:
        return (
            self.sample_mask is None and len(self.splices) == 1 and not self.splices[0].when_sampled
        )

    @classmethod
    def noop(cls) -> "Branch":
        return cls(splices=[Splice(ff_tokens=[])])


class MidProcessResult:
    """The branches of a step. None stops the sequence, and several fork it."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        self.branches = list(branches)
        self.skip_me = False

    def is_splice(self) -> bool:
        return len(self.branches) == 1 and self.branches[0].is_splice()

    @classmethod
    def bias(cls, bias: TokenSet) -> "MidProcessResult":
        return cls([Branch(sample_mask=bias)])

    @classmethod
    def splice(cls, backtrack: int, ff_tokens: Sequence[Token]) -> "MidProcessResult":
        return cls([Branch(splices=[Splice(backtrack=backtrack, ff_tokens=ff_tokens)])])

    @classmethod
    def stop(cls) -> "MidProcessResult":
        return cls([])

    @classmethod
    def noop(cls) -> "MidProcessResult":
        return cls([Branch.noop()])

    @classmethod
    def skip(cls) -> "MidProcessResult":
        """Complete the `await` with no tokens, and use no step."""
        result = cls([])
        result.skip_me = True
        return result


def lowered(result: MidProcessResult) -> list[callbacks.Branch]:
    """A program's answer, in the values that all languages share."""
    if not isinstance(result, MidProcessResult):
        raise TypeError(f"mid_process must return a MidProcessResult, not {type(result).__name__}")
    return [_lowered_branch(branch) for branch in result.branches]


def _lowered_branch(branch: Branch) -> callbacks.Branch:
    if not isinstance(branch, Branch):
        raise TypeError(f"a branch must be a Branch, not {type(branch).__name__}")
    mask = branch.sample_mask
    return callbacks.Branch(
        None if mask is None else mask_of("sample_mask", mask),
        [
            protocol.Splice(s.backtrack, list(s.ff_tokens), list(s.when_sampled))
            for s in branch.splices
        ],
    )


def mask_of(name: str, tokens: TokenSet) -> bytes:
    if not isinstance(tokens, TokenSet):
        raise TypeError(f"{name} must be a TokenSet, not {type(tokens).__name__}")
    return bytes(tokens.bits)
