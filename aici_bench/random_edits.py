"""A controller that forces, masks, backtracks and forks at random, and lists what it sampled."""

import json
import random

import pyaici.server as aici

aici.log_level = 0
ARG = json.loads(aici.get_arg())
IDS = range(*ARG["ids"])


class Masked(aici.NextToken):
    def __init__(self, allowed: list[int]) -> None:
        self.allowed = allowed

    def mid_process(self) -> aici.MidProcessResult:
        mask = aici.TokenSet()
        for token in self.allowed:
            mask[token] = True
        return aici.MidProcessResult.bias(mask)


async def main() -> None:
    await aici.GetPrompt()
    rng = random.Random(ARG["seed"])
    samples: list[list] = []
    aici.track(logprobs=ARG["track"])
    keep = aici.Label()  # holds the reply back, so that any backtrack is allowed
    forks_left = 2
    for _ in range(ARG["edits"]):
        edit = rng.choice(
            ["force", "force", "mask", "mask", "mask", "free", "back", "back", "fork"]
        )
        before = list(aici.get_tokens())
        if edit == "force":
            await aici.FixedTokens(rng.choices(IDS, k=rng.choice([1, 2, 7, 20, 33])))
        elif edit == "back":
            await aici.backtrack(min(rng.choice([1, 1, 3, 17, 40]), len(keep.tokens_since())))
        elif edit == "fork" and forks_left:
            forks_left -= 1
            if branch := await aici.fork(ARG["fork"]):
                rng, samples, forks_left = random.Random(rng.random() + branch), [], 0
        elif edit == "mask":
            allowed = rng.sample(IDS, 40)
            label = aici.Label()
            (token,) = await Masked(allowed)
            samples.append(
                [before, allowed, token, label.logprob_since() if ARG["track"] else None]
            )
        elif edit == "free":
            tokens = await aici.gen_tokens(max_tokens=3)
            samples += [[before + tokens[:i], None, t, None] for i, t in enumerate(tokens)]
    aici.set_result(sorted((await aici.gather(samples)).values(), key=json.dumps))


aici.start(main())
