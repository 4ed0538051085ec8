"""Going back after a fault, so that the model makes its next choice.

Masking a failed text's last token would have the model glue something to the rest. So the text's
probability is taken off each of its tokens instead, and the model draws again from its start. This
is the idea of ASAp (arXiv 2405.21047). The probabilities are read only after the fault, by going
over the text once more, so a reply with no fault pays nothing.
"""

import math
from array import array
from typing import NamedTuple

from msgspec.structs import replace

from vllm_aici.generation.checks import Fault
from vllm_aici.generation.exclusions import Node
from vllm_aici.generation.writing import Detour, Writing
from vllm_aici.protocol import Bias, Sampling, allows

_TOP = 64  # the likeliest tokens at a place stand for all
# Where no other token has this share of the likeliest one's probability, the model has no second
# thought. Thousands of stray tokens must not add up to one, so only the best of them counts.
_PLAUSIBLE = 0.05
# A failed text has other spellings in tokens, which are weighed as the model comes to them.
_MAX_RESPELLINGS = 32
_NOTHING_LEFT = -1000.0  # a bias. It is finite, since there may be no other token
_NO_TEXT = "no text can be written here, because of {}"


class DeadEnd(RuntimeError):
    """Every way on from the text that must stay has been ruled out."""


class _Left(NamedTuple):
    """What remains of a text's probability, as a share of it."""

    total: float  # of its plausible continuations
    best: float  # of its one likeliest continuation


class Retries:
    def __init__(self, writing: Writing) -> None:
        self._writing = writing
        self.reason = ""  # of the latest fault
        self.count = 0  # of faults
        # One wrong byte is a mask that came late, and nothing is written again.
        self.is_late_mask = False
        self._respellings = 0  # that may still be weighed

    def rule_out(
        self, fault: Fault, last: int | None = None, culprit: int | None = None
    ) -> Detour | None:
        """Go back to the token that the fault starts in, or to the one with the index `culprit`.

        `last` is the token that led to the fault, if that is not the output's last.
        """
        writing = self._writing
        output, exclusions = writing.output, writing.exclusions
        # The tokens after the one that completes the failed text play no part.
        is_doomed = fault.end <= len(output.text)
        count = len(output.tokens) + (last is not None)
        if is_doomed and fault.start < fault.end:
            count = output.tokens_before(fault.end - 1) + 1
        if count <= writing.floor:
            raise RuntimeError(_NO_TEXT.format(fault.reason))
        culprit = min(output.tokens_before(fault.start) if culprit is None else culprit, count - 1)
        first = max(culprit, writing.floor)
        tokens = output.tokens[first:count]
        if last is not None and count > len(output.tokens):
            tokens.append(last)
        nodes, origin = exclusions.trace(first, tokens), output.length_of(first)
        ahead = [node for at in range(first, count) if (node := exclusions.at(at))]  # of each token
        self.reason, self.count = fault.reason, self.count + 1
        self.is_late_mask = fault.end - fault.start == 1

        is_weighed = not fault.avoid and len(tokens) > 1
        if (is_weighed or fault.ways) and fault.start >= origin:
            # The text before the fault is right, and stays as it is.
            ways = (output.between(fault.start, fault.start + 1), *fault.ways)
            right = output.between(origin, fault.start)
            exclusions.confine(nodes[0], [right + way for way in ways] if fault.ways else [right])
        may_avoid = fault.avoid and fault.start >= 0 and culprit == first
        if may_avoid and not ahead[0].avoided >> tokens[0] & 1:
            ahead[0].avoided |= 1 << tokens[0]
        else:
            ahead[-1].excluded |= 1 << tokens[-1]
            if is_doomed:
                exclusions.doom(nodes, output.between(origin, fault.end))
        writing.go_back(first)
        if not is_weighed:
            return None
        for node in (*ahead, *nodes[: min(fault.end - origin, len(nodes) - 1)]):
            node.is_weighed = True
        self._respellings = _MAX_RESPELLINGS
        return self._weigh(tokens[:-1])

    def leave_dead_end(self) -> None:
        """No token can follow the output."""
        if len(self._writing.output.tokens) <= self._writing.floor:
            raise DeadEnd(_NO_TEXT.format(self.reason))
        length = len(self._writing.output.text)
        self.rule_out(Fault(length, length, self.reason))

    def weigh_respelling(self, node: Node) -> Detour | None:
        """The model may have come back to a failed text by other tokens."""
        if not (node.is_weighed and node.odds is None and self._respellings):
            return None
        writing, self._respellings = self._writing, self._respellings - 1
        first = len(writing.output.tokens)
        while first > writing.floor and (n := writing.exclusions.at(first - 1)) and n.is_weighed:
            first -= 1
        tokens = writing.output.tokens[first:]
        writing.go_back(first)
        return self._weigh(tokens)

    def sampling_at(self, node: Node) -> Sampling:
        generate = self._writing.generate
        sampling = generate.sampling
        if generate.retry_temperature is not None and not self.is_late_mask:
            sampling = replace(sampling, temperature=generate.retry_temperature)
        if not node.biases:
            return sampling
        biases, own = dict(node.biases), sampling.bias or Bias(b"", b"")
        for token, value in zip(array("i", own.ids), array("f", own.values), strict=True):
            biases[token] = biases.get(token, 0.0) + value
        ids, values = array("i", biases), array("f", biases.values())
        return replace(sampling, bias=Bias(ids.tobytes(), values.tobytes()))

    def _weigh(self, tokens: list[int]) -> Detour:
        """Read the odds here and after each of `tokens`, and come back."""
        writing = self._writing
        first, root = len(writing.output.tokens), writing.retraced
        for token in (*tokens, None):
            node = writing.retraced
            assert node is not None
            if node.odds is None:
                if forced := writing.forced():
                    node.odds = {forced[0]: 1.0}
                else:
                    mask = writing.mask()
                    sample = writing.private_sample(mask)
                    sampling = writing.generate.sampling
                    sampling = replace(sampling, track=True, top=_TOP, top_of_result=True)
                    sampled = yield replace(sample, sampling=sampling)
                    top = sampled.steps[0].top if sampled.steps else []
                    node.odds = _normalized([pair for pair in top if allows(mask, pair[0])])
            if token is not None:
                node.odds.setdefault(token, 0.0)
                writing.append(token)
                writing.consume(token)
        writing.go_back(first)
        assert root is not None
        self._set_biases(root)

    def _set_biases(self, root: Node) -> None:
        nodes, after = [root], self._writing.exclusions.after
        for node in nodes:
            nodes += (child for child in node.children.values() if child.is_weighed)
        left: dict[Node | None, _Left] = {}
        for node in reversed(nodes):  # each after all that it leads to
            if node.odds is None and not self._respellings:
                left[node] = _Left(0.0, 0.0)
            elif node.odds and any(node.odds.values()):
                ends = {token: after(node, token) for token in node.odds}
                failed = {token: left[end] for token, end in ends.items() if end in left}
                node.biases = {token: _log(max(share)) for token, share in failed.items()}
                left[node] = _left_at(node, node.odds, failed)


def _left_at(node: Node, odds: dict[int, float], failed: dict[int, _Left]) -> _Left:
    """`failed` has what is left after each token that goes on with a failed text."""
    likeliest, least = max(odds.values()), min(filter(None, odds.values()))
    # Where unlikely tokens tie for the last place, the model does not rank them at all.
    is_tie = least < _PLAUSIBLE * likeliest and list(odds.values()).count(least) > 1
    allowed = node.narrow(sum(1 << token for token in odds))
    shares = {token: share for token, share in odds.items() if allowed >> token & 1}
    fresh = [p for token, p in shares.items() if token not in failed and (p > least or not is_tie)]
    best = max(fresh, default=0.0)
    total = sum(fresh) if best >= _PLAUSIBLE * likeliest else 0.0
    for token in shares.keys() & failed.keys():
        total += shares[token] * failed[token].total
        best = max(best, shares[token] * failed[token].best)
    return _Left(total, best)


def _normalized(top: list[tuple[int, float]]) -> dict[int, float]:
    weights = {token: math.exp(value - top[0][1]) for token, value in top if value > -math.inf}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def _log(share: float) -> float:
    return math.log(share) if share else _NOTHING_LEFT
