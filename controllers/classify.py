"""Reply with the likeliest label, and give the probability of each as the result.

    {"labels": ["positive", "negative", "neutral"]}

Each label is scored together with the end of the reply. Without that, "no" would collect the
probability of "not sure" too. A label that an outer controller bans has none.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

Text = Annotated[str, Meta(min_length=1)]


class Arg(Struct, forbid_unknown_fields=True):
    labels: Annotated[list[Text], Meta(min_length=1, description="The possible replies")]
    prefill: Annotated[str, Meta(description="Forced ahead of the label")] = ""
    end: Annotated[Text | None, Meta(description="What follows a label; by default, any EOS")] = (
        None
    )

    def __post_init__(self) -> None:
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("`labels` has a duplicate")


async def main() -> None:
    arg = aici.get_arg(Arg)
    gap = []
    if await aici.think() and not arg.prefill:
        # Many models leave a blank line after thinking, and would find every label unlikely there.
        gap = [
            token for token, _ in await aici.top_logprobs(1) if aici.detokenize([token]).isspace()
        ]
    await aici.FixedTokens(arg.prefill, special=False)
    if not (allowed := [label for label in arg.labels if not aici.is_banned(label)]):
        raise RuntimeError("every label is banned")
    labels = [gap + aici.tokenize(label, special=False) for label in allowed]
    endings = [aici.tokenize(arg.end)] if arg.end else [[eos] for eos in aici.eos_tokens()]
    scores = await aici.score([label + ending for label in labels for ending in endings])

    top = max(scores)
    weights = dict.fromkeys(arg.labels, 0.0)
    for index, logprob in enumerate(scores):
        weights[allowed[index // len(endings)]] += math.exp(logprob - top)
    total = sum(weights.values())
    best = max(weights, key=weights.__getitem__)
    probabilities = {label: weight / total for label, weight in weights.items()}
    aici.set_result({"label": best, "probabilities": probabilities})
    await aici.FixedTokens(best, special=False)


aici.log_level = 0
aici.start(main())
