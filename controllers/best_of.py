"""A beam search over sentences.

    {"n": 4, "keep": 2, "temperature": 0.8}

`n` forks write a sentence each. The `keep` with the best mean log probability go on and fork
again, sharing their KV cache. When those have all finished, the best is the reply.

With further controllers inside it, or a `response_format`, each fork writes a whole reply.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

SENTENCE_ENDS = [".", "!", "?", "\n"]


class Arg(Struct, forbid_unknown_fields=True):
    n: Annotated[int, Meta(ge=1, description="How many forks write a sentence")] = 4
    keep: Annotated[int, Meta(ge=1, description="How many of them go on")] = 1
    temperature: Annotated[float, Meta(gt=0, le=2, description="That of each fork")] = 0.8
    sentence_tokens: Annotated[
        int, Meta(ge=1, le=1 << 30, description="The most tokens in a sentence")
    ] = 64

    def __post_init__(self) -> None:
        if self.keep > self.n:
            raise ValueError("`keep` is above `n`")


async def main() -> None:
    arg = aici.get_arg(Arg)
    await aici.GetPrompt()
    aici.set_sampling(temperature=arg.temperature)
    aici.track(logprobs=True)
    start = aici.Label()
    width, rounds, ended, done = arg.n, 0, False, False

    while True:
        if not done and aici.get_request().inner:
            await aici.fork(width)
            await aici.rest()
            ended = done = True
        elif not done:
            await aici.fork(width)
            limit = min(arg.sentence_tokens, aici.get_request().tokens_left)
            tokens = await aici.gen_tokens(stop_at=SENTENCE_ENDS, max_tokens=limit)
            ended = tokens[-1] in aici.eos_tokens()
            done = ended or not aici.get_request().tokens_left
        rounds += 1
        score = start.logprob_since() / max(1, len(aici.get_tokens()) - start.ptr)

        beams = await aici.gather({"score": score, "done": done})
        ranked = sorted(beams, key=lambda seq_id: -beams[seq_id]["score"])
        kept, me = ranked[: arg.keep], aici.self_seq_id()
        writing = [seq_id for seq_id in kept if not beams[seq_id]["done"]]
        if not writing:
            kept = kept[:1]
        if me not in kept:
            aici.cancel()
        await aici.wait_forks(*ranked[len(kept) :])  # until then they count as live forks
        if not writing:
            break
        width = (arg.n - len(kept)) // len(writing) + 1

    aici.set_result({"mean_logprob": score, "rounds": rounds})
    if not ended:
        await aici.NextToken()  # out of tokens: this ends the run with `length`


aici.log_level = 0
aici.start(main())
