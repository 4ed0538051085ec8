"""Sequential Monte Carlo: sample from the model given a constraint, or from a sharper model.

    {"particles": 8, "regex": "[a-z ]+\\\\.", "power": 1}

Masks alone bend the distribution: they lead into texts that the model finds ever less likely.
Here each particle carries a weight that corrects for that, and the light ones give way to copies
of the heavy. With more particles, a reply's probability tends to the model's raised to `power`,
among the texts that fit. Without a constraint, the particles write the rest of the stack.
"""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct

import pyaici.server as aici

CONSTRAINTS = "regex", "json", "lark", "gbnf", "yacc", "substring", "options", "one_of"


class Arg(Struct, forbid_unknown_fields=True):
    particles: Annotated[int, Meta(ge=1, description="How many forks write at once")] = 8
    power: Annotated[float, Meta(gt=0, le=100, description="Above 1 favours likelier texts")] = 1
    temperature: Annotated[
        float, Meta(ge=0.01, le=2, description="Particles draw at this; weights correct for it")
    ] = 1
    interval: Annotated[int, Meta(ge=1, description="Tokens between two looks at the weights")] = 4
    regex: Annotated[str | None, Meta(description="A regex that the reply must match")] = None
    json: Annotated[dict[str, Any] | None, Meta(description="A JSON schema")] = None
    lark: Annotated[str | None, Meta(description="A Lark grammar")] = None
    gbnf: Annotated[str | None, Meta(description="A grammar in llama.cpp's notation")] = None
    yacc: Annotated[str | None, Meta(description="A Yacc grammar")] = None
    substring: Annotated[str | None, Meta(description="A text to quote from")] = None
    options: Annotated[list[str] | None, Meta(description="Texts, each tokenized one way")] = None
    one_of: Annotated[list[str] | None, Meta(description="Texts, tokenized in any way")] = None


class Particle:
    def __init__(self, power: float) -> None:
        self.start, self.power = aici.Label(), power
        self.offset = 0.0  # what resampling has made of the weight

    def log_weight(self) -> float:
        """The probability that is wanted, over the one that the tokens were drawn with."""
        steps = self.start.steps_since()
        return self.offset + sum(self.power * s.logprob - s.observed["proposal"] for s in steps)

    async def compare(self, done: bool = False) -> bool:
        """Resample once a few particles have most of the weight. Return whether all are done."""
        own = self.log_weight()
        everyone = (await aici.gather([own, done])).values()
        top = max(log_weight for log_weight, _ in everyone)
        weights = [math.exp(log_weight - top) for log_weight, _ in everyone]
        if all(is_done for _, is_done in everyone):
            return True
        if sum(weights) ** 2 < sum(w * w for w in weights) * len(weights) / 2:
            self.offset += await aici.resample(own) - own
        return False


async def write(constraint: dict[str, Any]) -> bool:
    """Return whether the text fits. Every token is sampled, since each counts for the weight."""
    if not constraint:
        await aici.rest(fast_forward=False)
        stop = aici.last_stop()
        return not aici.get_request().inner or stop is None or stop.complete
    left = aici.get_request().tokens_left
    await aici.gen_tokens(**constraint, max_tokens=left, fast_forward=False)
    stop = aici.last_stop()
    if stop and stop.reason == "constraint" and aici.get_request().tokens_left:
        eos = aici.TokenSet()
        for token in aici.eos_tokens():
            eos[token] = True
        await aici.sample_until(mask=eos)
    return bool(stop and stop.complete)


async def main() -> None:
    arg = aici.get_arg(Arg)
    constraint = {name: value for name in CONSTRAINTS if (value := getattr(arg, name)) is not None}
    await aici.GetPrompt()
    aici.set_sampling(temperature=arg.temperature, top_p=1, top_k=0, min_p=0)
    proposal = (aici.logits() / arg.temperature).log_softmax()[aici.sampled()]
    particle = Particle(arg.power)
    await aici.fork(arg.particles)
    with aici.observe(proposal=proposal), aici.every(arg.interval, particle.compare):
        fits = await write(constraint)
    while not await particle.compare(done=True):
        pass

    any_fits = any((await aici.gather(fits)).values())
    counts = fits or not any_fits
    total = await aici.resample(particle.log_weight() if counts else -math.inf, population=1)
    aici.set_result({"log_evidence": total - math.log(arg.particles)})
    if constraint and not fits:
        await aici.NextToken()  # out of tokens: this ends the run with `length`


aici.log_level = 0
aici.start(main())
