"""The tokens that a controller has added as prompt, which `max_tokens` does not count."""

from typing import NamedTuple


class Given(NamedTuple):
    spans: tuple[range, ...] = ()  # of positions
    total: int = 0

    def after(self, kept: int, added: int) -> "Given":
        """After a splice that keeps `kept` tokens, and adds `added` as prompt."""
        if not added and not (self.spans and self.spans[-1].stop > kept):
            return self
        spans = [range(span.start, min(span.stop, kept)) for span in self.spans]
        spans.append(range(kept, kept + added))
        return Given(tuple(filter(None, spans)), sum(map(len, spans)))
