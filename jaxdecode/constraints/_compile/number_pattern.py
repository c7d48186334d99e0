"""Patterns for JSON numbers between bounds."""

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from jaxdecode.constraints._compile.pattern import either
from jaxdecode.constraints._compile.schema_reader import BOUNDS, Schema, Unsatisfiable

_INTEGER = r"\x2d?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\x2e[0-9]+)?(?:[eE][\x2b\x2d]?[0-9]{{1,2}})?"
_DECIMALS = 6  # A bounded number may have this many more than its bounds do.
_MAX_DIGITS = 40


def number_pattern(schema: Schema, integer: bool) -> str:
    bounds = {key: schema.get(key) for key in BOUNDS if key in schema.keywords}
    if not bounds:
        return _INTEGER if integer else _NUMBER
    decimals = 0
    for key, bound in bounds.items():
        places = -int(Decimal(repr(bound)).normalize().as_tuple().exponent)
        if abs(bound) >= 10**_MAX_DIGITS or places > _MAX_DIGITS:
            raise schema.refuse(key, f"{bound} has more than {_MAX_DIGITS} digits")
        decimals = max(decimals, places)

    options: list[str] = []
    for places in range(1 if integer else decimals + _DECIMALS + 1):
        low, high = (_scaled_bound(bounds, sign, places) for sign in (1, -1))
        options += _magnitudes(0 if low is None else max(low, 0), high, places)
        negative = _magnitudes(1 if high is None else max(-high, 1), low and -low, places)
        options += [rf"\x2d{magnitude}" for magnitude in negative]
    if not options:
        raise Unsatisfiable(f"no value at {schema.path} fits {bounds}")
    return either(options)


def within_bounds(value: float, schema: Schema) -> bool:
    closed = schema.get("minimum", -math.inf) <= value <= schema.get("maximum", math.inf)
    low, high = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
    return closed and low < value < high


def _scaled_bound(bounds: dict[str, float], sign: int, places: int) -> int | None:
    """The lowest (`sign` 1) or highest (-1) allowed value, in units of `10 ** -places`."""
    limits = []
    for key, bound in bounds.items():
        if ("min" in key.lower()) != (sign == 1):
            continue
        bound, exclusive = sign * bound, key.startswith("exclusive")
        if not places:
            limits.append(math.floor(bound) + 1 if exclusive else math.ceil(bound))
            continue
        # A reader rounds the text to a float, and it is the float that must keep to the bound.
        nearest = float(bound)
        if nearest < bound or (exclusive and nearest == bound):
            nearest = math.nextafter(nearest, math.inf)
        limits.append(math.ceil(Fraction(repr(nearest)) * 10**places))
    return sign * max(limits) if limits else None


def _magnitudes(low: int, high: int | None, places: int) -> Iterator[str]:
    """`low` to `high`, with a point before the last `places` digits."""
    if high is None:
        digits = max(len(str(low)), places + 1)
        high = 10**digits - 1
        yield f"[1-9][0-9]{{{digits - places},}}" + (rf"\x2e[0-9]{{{places}}}" if places else "")
    while low <= high:
        # The longest run from `low` in which one digit ranges and those after it are free.
        text = str(low).zfill(places + 1)
        free = 0
        while (
            free + 1 < len(text) and text[-1 - free] == "0" and low + 10 ** (free + 1) <= high + 1
        ):
            free += 1
        digit = int(text[-1 - free])
        count = min(10 - digit, (high + 1 - low) // 10**free)
        parts = [*text[: -1 - free], f"[{digit}-{digit + count - 1}]", *["[0-9]"] * free]
        if places:
            parts.insert(-places, r"\x2e")
        yield "".join(parts)
        low += count * 10**free
