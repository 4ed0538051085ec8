"""What a generation has found not to work, so that it never tries the same thing twice.

Failed texts are kept in tries of bytes, so what is known of a text holds for all of its spellings
in tokens. A trie begins where the generation went back to, and follows the output only for as long
as that retraces a failed text. Sets of tokens are bits of an int.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from vllm_aici.vocabulary import Vocabulary


@dataclass(eq=False, slots=True)
class Node:
    """A text that a failed one begins with."""

    children: dict[int, "Node"] = field(default_factory=dict)  # by the next step
    excluded: int = 0  # the tokens that cannot follow
    avoided: int = 0  # those that may follow only if no other can
    is_weighed: bool = False  # the failed text's probability is to be taken off the tokens here
    odds: dict[int, float] | None = None  # of the likeliest next tokens, once they are known
    biases: dict[int, float] = field(default_factory=dict)  # by which that is done

    def narrow(self, allowed: int) -> int:
        allowed &= ~self.excluded
        return allowed & ~self.avoided or allowed


class Exclusions:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._path: dict[int, Node] = {}  # the output's own nodes, by the count of its tokens

    def at(self, count: int) -> Node | None:
        """What is known of the output's first `count` tokens, if a failed text begins so."""
        return self._path.get(count)

    def after(self, node: Node | None, token: int) -> Node | None:
        for step in self._steps(token):
            node = node and node.children.get(step)
        return node

    def follow(self, count: int, token: int) -> None:
        """The output has added `token` to its first `count`."""
        if count in self._path and (node := self.after(self._path[count], token)):
            self._path[count + 1] = node

    def forget(self, counts: Iterable[int]) -> None:
        """The output no longer reaches so far, or can never come back there."""
        for count in counts if self._path else ():
            self._path.pop(count, None)

    def trace(self, first: int, tokens: list[int]) -> list[Node]:
        """Enter the output's `tokens`, which follow its `first`. Return the node at each byte."""
        nodes = [self._path.setdefault(first, Node())]
        for count, token in enumerate(tokens, first + 1):
            steps = self._steps(token)
            for index, step in enumerate(steps, 1):
                # An earlier trie that begins at the token's end becomes a branch of this one.
                known = self._path.get(count) if index == len(steps) else None
                node = nodes[-1].children.setdefault(step, known or Node())
                nodes[len(nodes) - (step < 0) :] = [node]
            self._path[count] = nodes[-1]
        return nodes

    def doom(self, nodes: list[Node], text: bytes) -> None:
        """Rule out whatever goes on with `text`, whose bytes lead through `nodes`."""
        index = self._vocabulary.index
        for offset in range(max(0, len(text) - index.longest), len(text)):
            nodes[offset].excluded |= index.starting_with(text[offset:])

    def confine(self, root: Node, ways: list[bytes]) -> None:
        """Avoid whatever does not go on from `root` with one of `ways`."""
        index = self._vocabulary.index
        allowed: defaultdict[Node, int] = defaultdict(int)
        for way in ways:
            if any(way != other and way.startswith(other) for other in ways):
                continue  # the shorter allows more
            node = root
            for offset, byte in enumerate(way):
                allowed[node] |= index.prefixes_of(way[offset:]) | index.starting_with(way[offset:])
                if offset + 1 < len(way):
                    node = node.children.setdefault(byte, Node())
        for node, tokens in allowed.items():
            node.avoided |= ~tokens

    def _steps(self, token: int) -> Sequence[int]:
        """Its bytes. A special token has none, and is a step of its own."""
        return self._vocabulary.token_bytes(token) or (-1 - token,)
