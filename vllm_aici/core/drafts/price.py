"""What a draft costs, which decides how long a one is made."""

from typing import NamedTuple

from vllm_aici.protocol import MAX_DRAFTS

# A drafted position costs more than a plain one: on a CPU, 5.8 ms against 4.8 in a batch of 100.
_SURCHARGE = 1.2


class Price(NamedTuple):
    """The back end sets it for the coming passes. By default no draft is made."""

    least_chance: float = 1.0  # that a token is kept, for it to be worth its position
    least_gain: float = 0.0  # in tokens, for a draft to be worth making at all
    most: int = 0  # tokens in one draft

    @classmethod
    def of(cls, batch: int, pass_cost: float, least_gain: float, most: int = MAX_DRAFTS) -> "Price":
        """An empty pass takes as long as `pass_cost` positions, and `batch` sequences share it.

        A token that is kept saves a position and a share of a pass, and one that is not wastes a
        position. So in a full batch only a token that is nearly certain pays, and then none does.
        """
        return cls(_SURCHARGE * batch / (batch + pass_cost), least_gain, min(most, MAX_DRAFTS))

    def rationed(self) -> "Price":
        """Where a token that is not kept takes the position of another sequence's."""
        return self._replace(least_chance=max(self.least_chance, 0.6))
