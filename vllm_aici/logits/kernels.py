"""The operations that take more than one array function."""

import math

from vllm_aici.logits.arrays import Array, Arrays

# Odd 64-bit multipliers, as signed numbers. Changing one makes every watermark undetectable.
_MULTIPLIERS = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_SCATTER_IDENTITY = {"sum": 0.0, "prod": 1.0, "amin": math.inf, "amax": -math.inf}


def mix(key: Array, value: Array) -> Array:
    """A hash of two integers. It is quick and even, and not cryptographic."""
    hashed = key + value * _MULTIPLIERS[0]
    for multiplier in _MULTIPLIERS[1:]:
        hashed ^= (hashed >> 31) & 0x1FFFFFFFF
        hashed *= multiplier
    return hashed


def unit(xp: Arrays, hashed: Array) -> Array:
    # The top 24 bits, which a float32 holds exactly.
    return (xp.cast(hashed >> 40, "float32") + 2.0**23) * 2.0**-24


def to_int(xp: Arrays, a: Array) -> Array:
    """Libraries and devices disagree about NaN and about what is out of range."""
    floats = xp.lib.nan_to_num(xp.cast(a, "float32"))
    return xp.cast(xp.lib.clip(floats, -(2.0**62), 2.0**62), "int64")


def mod(xp: Arrays, a: Array, b: Array) -> Array:
    """Dividing by 0, or the least integer by -1, would raise or trap."""
    return a % xp.where((b == 0) | (b == -1), 1, b)


def reduce(xp: Arrays, op: str, a: Array, is_spare: bool) -> Array:
    """A number for each row, from its elements other than -inf."""
    lib = xp.lib
    match op:
        case "max":
            return lib.amax(a, 1)[:, None]
        case "min":
            return lib.amin(xp.replace_banned(a, math.inf, is_spare), 1)[:, None]
        case "logsumexp":
            return xp.logsumexp(a)
        case "entropy":
            return entropy(xp, xp.log_softmax(a))
    kept = xp.replace_banned(a, 0.0)
    total = kept.sum(1)[:, None]
    if op == "sum":
        return total
    present = xp.cast(a != -math.inf, "float32")
    count = present.sum(1)[:, None]
    if op == "mean":
        return total / count
    kept -= total / count
    kept *= present
    return xp.norm(kept) / lib.sqrt(count)


def entropy(xp: Arrays, logprobs: Array) -> Array:
    terms = xp.lib.exp(logprobs)
    terms *= xp.replace_banned(logprobs, 0.0)
    return -terms.sum(1)[:, None]


def scatter(xp: Arrays, a: Array, indices: Array, values: Array, how: str) -> Array:
    """Reduce `values` into `a`, in place. One whose index is out of range has no effect."""
    clamped = xp.lib.clip(indices, 0, a.shape[1] - 1)
    xp.scatter(a, clamped, xp.where(clamped == indices, values, _SCATTER_IDENTITY[how]), how)
    return a


def repeat_lengths(xp: Arrays, context: Array, limit: int) -> Array:
    """For each token, how many of those before it equal the last ones of the context."""
    lib = xp.lib
    before_start = lib.broadcast_to(xp.arange(limit) * 0 - 1, (len(context), limit))
    padded = xp.cast(lib.concatenate([before_start, context], 1), "int32")
    differs = xp.windows(padded[:, :-1], limit) != padded[:, None, -limit:]
    ranks = differs.view(lib.uint8)
    ranks *= xp.cast(xp.arange(limit) + 1, "uint8")
    return limit - xp.cast(lib.amax(ranks, 2), "int64")


def unpack(xp: Arrays, packed: Array, length: int) -> Array:
    """The booleans of masks in the protocol's layout."""
    bits = packed[:, :, None] & xp.cast(1 << xp.arange(8), "uint8")
    return bits.reshape(len(packed), -1)[:, :length] != 0
