"""Sets of characters, as sorted ranges of code points with both ends included."""

import bisect
import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from jaxdecode.constraints._compile.limits import Effort

Ranges = tuple[tuple[int, int], ...]
_Item = TypeVar("_Item")

EVERYTHING: Ranges = ((0, sys.maxunicode),)
SCALARS: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # All that UTF-8 can write.

# Unicode's long names for its general categories.
_CATEGORY_NAMES = {
    **{"Letter": "L", "Uppercase_Letter": "Lu", "Lowercase_Letter": "Ll", "Other_Letter": "Lo"},
    **{"Titlecase_Letter": "Lt", "Modifier_Letter": "Lm", "Mark": "M", "Nonspacing_Mark": "Mn"},
    **{"Number": "N", "Decimal_Number": "Nd", "digit": "Nd", "Letter_Number": "Nl"},
    **{"Punctuation": "P", "punct": "P", "Symbol": "S", "Currency_Symbol": "Sc"},
    **{"Math_Symbol": "Sm", "Separator": "Z", "Space_Separator": "Zs", "Other": "C"},
    **{"Control": "Cc", "cntrl": "Cc", "Format": "Cf"},
}


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    fenced = ((-1, -1), *ranges, (sys.maxunicode + 1, 0))
    gaps = ((before + 1, after - 1) for (_, before), (after, _) in itertools.pairwise(fenced))
    return tuple((low, high) for low, high in gaps if low <= high)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(union(complement(ranges) + removed))


def intersect(left: Ranges, right: Ranges) -> Ranges:
    return without(left, complement(right))


def of(characters: Iterable[str]) -> Ranges:
    return union((code, code) for code in map(ord, characters))


def overlay(
    spans: Sequence[tuple[int, int, _Item]], effort: Effort | None = None
) -> list[tuple[int, int, frozenset[_Item]]]:
    """Cuts overlapping ranges into disjoint ones, each with the items of all that cover it."""
    cuts = sorted({span[0] for span in spans} | {span[1] + 1 for span in spans})
    if effort and len(cuts) > 4:  # Before the work, which may be quadratic.
        place = {cut: i for i, cut in enumerate(cuts)}
        effort.spend(sum(place[high + 1] - place[low] for low, high, _ in spans) // 4)
    covering: list[list[_Item]] = [[] for _ in cuts]
    for low, high, item in spans:
        i = bisect.bisect_left(cuts, low)
        while cuts[i] <= high:
            covering[i].append(item)
            i += 1
    return [(cuts[i], cuts[i + 1] - 1, frozenset(x)) for i, x in enumerate(covering) if x]


@functools.cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def shorthand(letter: str, ascii_only: bool) -> Ranges:
    """What Python means by `\\d`, `\\s` or `\\w`."""
    if ascii_only:
        return of(re.findall(f"\\{letter}", "".join(map(chr, range(128))), re.ASCII))
    runs = re.finditer(f"\\{letter}+", _all_characters())
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.cache
def _cased() -> str:
    planes = _all_characters()[:0x20000]  # No later plane has a script with cases.
    return "".join(c for c in planes if c.lower() != c or c.upper() != c)


@functools.lru_cache(maxsize=1024)
def ignoring_case(ranges: Ranges, ascii_only: bool) -> Ranges:
    """Adds the characters that Python takes for other cases of these."""
    if not ranges:
        return ranges
    source = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
    flags = re.IGNORECASE | (re.ASCII if ascii_only else 0)
    return union(ranges + of(re.findall(f"[{source}]", _cased(), flags)))


@functools.cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for name, run in itertools.groupby(map(unicodedata.category, _all_characters())):
        stop = start + len(list(run))
        found.setdefault(name, []).append((start, stop - 1))
        start = stop
    return found


def with_property(name: str) -> Ranges:
    """What `\\p{name}` holds: a general category, `ASCII` or `Any`."""
    if name in ("ASCII", "Any"):
        return ((0, 127),) if name == "ASCII" else EVERYTHING
    short = name.removeprefix("General_Category=").removeprefix("gc=")
    short = _CATEGORY_NAMES.get(short, short)
    runs = [run for key, runs in _categories().items() if short in (key, key[0]) for run in runs]
    if not runs:
        raise ValueError(rf"\p{{{name}}} is not supported: only general categories, such as L, are")
    return union(runs)
