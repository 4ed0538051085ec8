"""Don't repeat yourself: penalise a token the more, the longer the repeat that it would extend.

    {"multiplier": 0.8, "base": 1.75, "allowed_length": 2}

The prompt counts. No repeat reaches back over a token in which a breaker ends, and a token that
holds a whole breaker is never penalised, so that lists and chat turns can keep their form.
"""

from typing import Annotated

from msgspec import Meta, Struct

import pyaici.server as aici

LONGEST = 50
BREAKER_BYTES = 40  # a longer breaker is known by its end
MAX_STEPS = 1 << 16

Text = Annotated[str, Meta(min_length=1)]
Window = Annotated[int, Meta(ge=1, le=1 << 16)]


class Arg(Struct, forbid_unknown_fields=True):
    multiplier: Annotated[
        float, Meta(ge=0, le=1e4, description="The penalty for a repeat of the allowed length")
    ] = 0.8
    base: Annotated[
        float, Meta(ge=1, le=100, description="How much the penalty grows with each further token")
    ] = 1.75
    allowed_length: Annotated[
        int, Meta(ge=1, le=LONGEST, description="The longest repeat that costs nothing")
    ] = 2
    breakers: Annotated[
        tuple[Text, ...], Meta(max_length=64, description="Texts at which a repeat ends")
    ] = ("\n", ":", '"', "*")
    window: Annotated[
        Window | None, Meta(description="How many of the last tokens count; by default all")
    ] = None


def ends_of(breakers: list[bytes], count: int) -> aici.Expr:
    """For each of the last `count` tokens, whether a breaker ends in it, wherever it began.

    A state is the beginning of a breaker that a text ends in. Two tables say, for each state and
    each kind of token, which state follows, and whether a breaker ends on the way.
    """
    states = sorted({breaker[:i] for breaker in breakers for i in range(len(breaker))})
    numbers = {state: number for number, state in enumerate(states)}
    longest = max(map(len, breakers))

    def state_after(text: bytes) -> int:
        tails = (text[start:] for start in range(max(0, len(text) - longest), len(text) + 1))
        return next(numbers[tail] for tail in tails if tail in numbers)

    # Only a token that begins, continues or ends a breaker leads to any state but the first.
    middles = {b[i:j] for b in breakers for j in range(len(b)) for i in range(1, j)}
    ends = {breaker[i:] for breaker in breakers for i in range(1, len(breaker))}
    tokens = {*aici.tokens_completing(breakers).ids()}
    tokens |= {*aici.tokens_containing({breaker[:1] for breaker in breakers}).ids()}
    tokens |= {token for middle in middles for token in aici.tokenize(middle)[:1]}
    kinds, kind_of = {b"\xff": 0}, [0] * len(aici.TokenSet())
    for token in sorted(tokens):
        text = aici.detokenize([token]) or b"\xff"
        if text not in middles:  # then only its two edges matter
            heads = [text[:i] for i in range(1, longest) if text[:i] in ends] or [b""]
            text = heads[-1] + b"\xff" + states[state_after(text)]
        kind_of[token] = kinds.setdefault(text, len(kinds)) * len(states)
    if len(kinds) * len(states) > MAX_STEPS:
        raise ValueError("`breakers` has too many long texts; use fewer, or shorter ones")

    texts = [state + kind for kind in kinds for state in states]
    follows = aici.tensor([state_after(text) for text in texts])
    has_end = aici.tensor([int(any(breaker in text for breaker in breakers)) for text in texts])
    size = count + longest
    kind = aici.tensor(kind_of)[aici.context()[-size:]]
    step, before = kind, aici.tensor([0, *range(size - 1)])
    for _ in range(longest - 1):  # each round carries a state over one more token
        step = follows[step[before]] + kind
    return has_end[step[-count:]] == 1


async def main() -> None:
    arg = aici.get_arg(Arg)
    x, tokens = aici.logits(), aici.context()[-arg.window :] if arg.window else aici.context()
    whole = aici.tokens_containing(arg.breakers)
    for spelled in map(aici.tokenize, arg.breakers):
        if len(spelled) == 1:  # which may be a special token
            whole[spelled[0]] = True
    is_plain = ~aici.tensor(whole)
    goes_on = is_plain[aici.context()[-LONGEST:]]
    if longer := [text[-BREAKER_BYTES:] for b in arg.breakers if len(text := b.encode()) > 1]:
        goes_on &= ~ends_of(longer, LONGEST)
    length = tokens.repeat_lengths(LONGEST).minimum(goes_on.flip().cumprod().sum())

    penalty = arg.multiplier * (arg.base ** (length - arg.allowed_length)).clamp(max=1e24)
    lowered = x[tokens] - aici.where((length >= arg.allowed_length) & is_plain[tokens], penalty, 0)
    # A token that stands in several places gets the penalty of its longest repeat.
    with aici.set_logits(x.scatter_reduce(tokens, lowered, "amin")):
        await aici.rest()


aici.log_level = 0
aici.start(main())
