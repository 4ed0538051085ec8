"""What a generation has found not to work, so that it never tries the same thing twice."""

from collections import defaultdict

from vllm_aici.vocabulary import Vocabulary


class Exclusions:
    """A place is the bytes that the tokens so far spell. Sets of tokens are bits of an int."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._index = vocabulary.index
        self._doomed: set[bytes] = set()
        self._excluded: defaultdict[bytes, int] = defaultdict(int)
        self._avoided: defaultdict[bytes, int] = defaultdict(int)
        self.reason = ""  # of the latest fault

    def doom(self, text: bytes) -> None:
        """Rule out whatever begins with `text`, in any tokenization."""
        self._doomed.add(text)

    def exclude(self, place: bytes, token: int) -> None:
        self._excluded[place] |= 1 << token

    def avoid(self, place: bytes, token: int) -> bool:
        """Rule a token out for as long as there is another choice. Return whether that is new."""
        before = self._avoided[place]
        self._avoided[place] |= 1 << token
        return self._avoided[place] != before

    def lie_ahead(self, place: bytes) -> bool:
        """Whether anything is ruled out at `place` or after it."""
        return any(
            text.startswith(place) for text in (*self._doomed, *self._excluded, *self._avoided)
        )

    def narrow(self, place: bytes, allowed: int) -> int:
        allowed &= ~self._excluded.get(place, 0)
        for text in self._doomed:
            if text.startswith(place) and len(text) - len(place) <= self._index.longest:
                allowed &= ~self._index.starting_with(text[len(place) :])
        return allowed & ~self._avoided.get(place, 0) or allowed

    def settle(self, place: bytes) -> None:
        """Forget what a text that is sure to begin with `place` cannot reach."""
        self._doomed = {text for text in self._doomed if text.startswith(place)}
        for table in self._excluded, self._avoided:
            for text in [text for text in table if not text.startswith(place)]:
                del table[text]

    def __bool__(self) -> bool:
        return bool(self._doomed or self._excluded or self._avoided)
