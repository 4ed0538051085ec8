"""Reports every number that the API offers, for a test to check against Transformers."""

import json

import pyaici.server as aici

ARG = json.loads(aici.get_arg())


async def main():
    await aici.GetPrompt()
    keep = aici.Label()
    await aici.FixedTokens(ARG["forced"])
    top = await aici.top_logprobs(5)
    scores = await aici.score(ARG["texts"])
    aici.track(logprobs=True, dropped_mass=True)
    aici.set_sampling(logit_bias={int(token): float(bias) for token, bias in ARG["bias"]})
    label = aici.Label()
    (token,) = await aici.gen_tokens(max_tokens=1)
    aici.set_result(
        {
            "top": top,
            "scores": scores,
            "continuations": [aici.tokenize(text) for text in ARG["texts"]],
            "token": token,
            "logprob": label.logprob_since(),
            "dropped_mass": aici.dropped_mass(),
            "length": len(keep.tokens_since()),
        }
    )


aici.start(main())
