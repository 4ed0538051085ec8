"""Terminals for JSON numbers. Each number that one matches is finite and within its bounds, also
after it has been rounded to a double. Its digits are bounded, as a model may never tire of them.
"""

import json
import math
import re
import sys
from collections.abc import Callable
from decimal import Decimal, localcontext
from fractions import Fraction
from typing import Any, NamedTuple

from vllm_aici import isolation

# Multiples are listed where there are no more than this.
_MAX_LISTED = 2000

# Digits after the point, unless a bound or a step has more.
MAX_PLACES = 40

_WHOLE = "(?:0|[1-9][0-9]{0,199})"
_FRACTION = rf"(?:\.[0-9]{{1,{MAX_PLACES}}})?"
_ZEROS = f"0{{0,{MAX_PLACES - 1}}}"
_MANTISSA = f"[1-9]{_FRACTION}"
_FINITE = (
    rf"/-?(?:{_WHOLE}{_FRACTION}(?:[eE](?:-[0-9]{{1,3}}|\+?0?[0-9]{{1,2}}))?"
    rf"|{_MANTISSA}[eE]\+?(?:[12][0-9][0-9]|30[0-7])"
    rf"|1(?:\.(?:[0-6][0-9]{{0,{MAX_PLACES - 1}}}|7|7976931348623157))?[eE]\+?308)/"
)
_LARGEST = Fraction(repr(sys.float_info.max))
_ZERO = Fraction(0)
_TINY = Fraction("1e-323")


class Range(NamedTuple):
    """The multiples of `step` from `low` to `high`, inclusive."""

    low: Fraction | None
    high: Fraction | None
    step: Fraction | None
    is_integer: bool


def range_of(schemas: list[dict[str, Any]], is_integer: bool) -> Range:
    step = Fraction(1) if is_integer else None
    for more in (Fraction(repr(s["multipleOf"])) for s in schemas if "multipleOf" in s):
        both = step or more
        step = Fraction(
            math.lcm(both.numerator, more.numerator), math.gcd(both.denominator, more.denominator)
        )
    low = _bound(schemas, "minimum", "exclusiveMinimum", 1, step)
    high = _bound(schemas, "maximum", "exclusiveMaximum", -1, step)
    return Range(low, high, step, is_integer)


def _bound(
    schemas: list[dict[str, Any]], closed: str, opened: str, inward: int, step: Fraction | None
) -> Fraction | None:
    """The tightest bound on one side. It is found on the lower side, by mirroring the upper."""
    bounds = []
    for schema in schemas:
        for keyword in schema.keys() & {closed, opened}:
            value = schema[keyword] * inward
            bound = Fraction(repr(value))
            if step:
                count = math.floor(bound / step) + 1 if keyword == opened else -(-bound // step)
                bound = count * step
            elif keyword == opened:
                is_double = abs(bound) < _LARGEST
                bound = Fraction(repr(math.nextafter(value, math.inf))) if is_double else bound + 1
            bounds.append(bound)
    return max(bounds) * inward if bounds else None


@isolation.salted_cache(256)
def terminal(numbers: Range) -> str | None:
    """None if there is no such number. It matches more than that unless the step `is_said`."""
    low, high, step, is_integer = numbers
    if low is not None and high is not None and low > high:
        return None
    if low is None and high is None and step is None:
        return _FINITE
    return _signed(numbers, lambda least, most: _unsigned(least, most, step, is_integer))


@isolation.salted_cache(256)
def is_said(numbers: Range) -> bool:
    """Whether `terminal` enforces the step."""
    low, high, step, _ = numbers
    if step is None or _endings(step) is not None:
        return True
    return low is not None and high is not None and (high - low) / step <= _MAX_LISTED


def remainder_rule(numbers: Range) -> str | None:
    """A rule for the multiples of a whole step, such as 7.

    Only llguidance's own compiler can ask its lexer for a remainder, and only without a sign.
    """
    low, high, step, is_integer = numbers
    bounds = [bound for bound in (low, high) if bound is not None]
    if not step or step.denominator > 1 or step > 2**20 or any(abs(b) > 2**53 for b in bounds):
        return None

    def unsigned(least: Fraction, most: Fraction | None) -> str:
        schema = {"type": "integer", "multipleOf": int(step), "minimum": int(least)}
        schema |= {} if most is None else {"maximum": int(most)}
        return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"

    return f"({_signed(numbers, unsigned)})" + ("" if is_integer else rf" /\.0{_ZEROS}/?")


def _signed(numbers: Range, unsigned: Callable[[Fraction, Fraction | None], str]) -> str:
    low, high, step, _ = numbers
    signs = []
    if high is None or high >= 0:
        signs.append(unsigned(max(low or _ZERO, _ZERO), high))
    if low is None or low < 0:
        least = max(-high if high else _ZERO, step or _ZERO)
        signs.append(f'"-" ({unsigned(least, None if low is None else -low)})')
    return " | ".join(signs)


def _unsigned(low: Fraction, high: Fraction | None, step: Fraction | None, is_integer: bool) -> str:
    places = max(MAX_PLACES, *(len(_digits(number or _ZERO)[1]) for number in (high, step)))
    shape = f"/{_WHOLE}/" if is_integer else rf"/{_WHOLE}(?:\.[0-9]{{1,{places}}})?/"
    if step is None:
        return " | ".join([_sized(low, high, shape), *_scientific(low, high)])
    if (endings := _endings(step)) is None:
        if high is not None and (high - low) / step <= _MAX_LISTED:
            listed = (low + n * step for n in range((high - low) // step + 1))
            return f"/{'|'.join(_exactly(number, is_integer) for number in listed)}/"
        endings = _endings(Fraction(1, 10 ** len(_digits(step)[1])))
    return _sized(low, high, shape if is_integer and step == 1 else f"{shape} & /{endings}/")


def _endings(step: Fraction) -> str | None:
    """A regex for the multiples of `step`, if their last few digits tell them."""
    whole, fraction = _digits(step)
    if not whole.strip("0") and fraction.strip("0") == "1":
        return rf"[0-9]+(?:\.[0-9]{{1,{len(fraction)}}}0*)?"
    for places in range(len(whole) + 4):
        count = 10**places / step
        if count.denominator == 1 and count <= _MAX_LISTED:
            multiples = [_exactly(n * step, False) for n in range(count.numerator)]
            if places == 0:
                return f"[0-9]+(?:{'|'.join(multiple[1:] for multiple in multiples)})"
            zeros = (places - len(_digits(n * step)[0]) for n in range(count.numerator))
            padded = ("0" * n + multiple for n, multiple in zip(zeros, multiples, strict=True))
            return f"{'|'.join(multiples)}|[0-9]+(?:{'|'.join(padded)})"
    return None


def _sized(low: Fraction, high: Fraction | None, shape: str) -> str:
    """The plain decimals of `shape` from `low` to `high`, which are not negative."""
    parts = [shape]
    if low:
        parts.append(f"/{_at_least(low)}/")
    if high is not None:
        parts.append(f"(~/{_at_least(high)}/ | /{_exactly(high, False)}/)")
    return f"({' & '.join(parts)})"


def _at_least(bound: Fraction) -> str:
    """Among plain decimals, those that are not less than `bound`."""
    whole, fraction = _digits(bound)
    options = [f"[0-9]{{{len(whole) + 1}}}"]
    significant = whole if fraction else whole.rstrip("0")
    for n, digit in enumerate(significant):
        if digit != "9":
            options.append(f"{whole[:n]}[{int(digit) + 1}-9][0-9]{{{len(whole) - n - 1}}}")
    if fraction:
        rest = fraction.lstrip("0")
        lead = rf"{whole}\.0{{{len(fraction) - len(rest)}}}"
        if rest != fraction:
            options.append(rf"{whole}\.0{{0,{len(fraction) - len(rest) - 1}}}[1-9]")
        options += [f"{lead}{rest[:n]}[{int(d) + 1}-9]" for n, d in enumerate(rest) if d != "9"]
        options.append(lead + rest)
    else:
        options.append(f"{significant}[0-9]{{{len(whole) - len(significant)}}}")
    return f"(?:{'|'.join(options)})[0-9.]*"


def _scientific(low: Fraction, high: Fraction | None) -> list[str]:
    """Numbers with an exponent, from the decades that lie wholly within the bounds.

    The mantissa is within them too, unless they are plainly for small numbers. Otherwise a model
    that begins 85, where 1 is the most, would be led on to 8.5e-7.
    """
    high = _LARGEST if high is None else min(high, _LARGEST)
    is_small = high <= Fraction(1, 10)
    if low >= 10 or (high < 1 and not is_small):
        return []
    first, last = _decimal(max(low, _TINY)).adjusted(), _decimal(high).adjusted() - 1
    first += Fraction(10) ** first < low
    mantissa = f"/{_MANTISSA}/" if is_small else _sized(low, high, f"/{_MANTISSA}/")
    return [_exponents(mantissa, first, last)] if high and first <= last else []


def _exponents(mantissa: str, first: int, last: int) -> str:
    def digits(low: int, high: int) -> str:
        return '"0"? ' + _sized(Fraction(low), Fraction(high), f"/{_WHOLE}/")

    signs = [f'"-" {digits(max(1, -last), -first)}'] if first < 0 else []
    signs += [f'"+"? {digits(max(0, first), last)}'] if last >= 0 else []
    return f"{mantissa} /[eE]/ ({' | '.join(signs)})"


def _exactly(number: Fraction, is_integer: bool) -> str:
    whole, fraction = _digits(number)
    if fraction:
        return re.escape(f"{whole}.{fraction}") + _ZEROS
    return whole if is_integer else rf"{whole}(?:\.0{_ZEROS})?"


def _digits(number: Fraction) -> tuple[str, str]:
    whole, _, fraction = f"{_decimal(number):f}".partition(".")
    return whole, fraction.rstrip("0")


def _decimal(number: Fraction) -> Decimal:
    with localcontext(prec=1000):
        return Decimal(number.numerator) / number.denominator
