"""Rewrites a pattern of Python's `re` so that outlines-core reads it the same way.

The two dialects disagree on `\\w`, `\\s`, case folding, nested sets and more. So Python parses the
pattern and says which characters each set holds, and the result uses only what they agree on:
literals, explicit ranges, groups, alternatives and greedy repeats.
"""

import functools
import json
import re
import sys
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from jaxdecode.constraints._compile.dfa import MAX_STATES, too_large

Ranges = tuple[tuple[int, int], ...]

# All that UTF-8 can write, but for the noncharacter U+10FFFF, which `_dfa_worker` keeps for itself.
_SCALARS: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode - 1))
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, sys.maxunicode))
# A schema's patterns are ECMAScript's, where more characters end a line and U+FEFF is a space.
_ECMA_DOT: Ranges = ((0, 0x09), (0x0B, 0x0C), (0x0E, 0x2027), (0x202A, sys.maxunicode))
_NOT_FEFF: Ranges = ((0, 0xFEFE), (0xFF00, sys.maxunicode))
_CATEGORIES = {
    items[0][1]: escape for escape, (op, items) in _parser.CATEGORIES.items() if op is _parser.IN
}
_UNSUPPORTED = {
    "ASSERT": "look-around, (?=...) or (?<=...),",
    "ASSERT_NOT": "look-around, (?!...) or (?<!...),",
    "FAILURE": "look-around, (?!),",
    "GROUPREF": r"a back-reference, \1 or (?P=name),",
    "GROUPREF_EXISTS": "a conditional group, (?(1)...),",
    "ATOMIC_GROUP": "an atomic group, (?>...),",
    "POSSESSIVE_REPEAT": "a possessive repeat, such as *+,",
    "AT_BOUNDARY": r"a word boundary, \b,",
    "AT_NON_BOUNDARY": r"a word boundary, \B,",
    "AT_BEGINNING": "^ inside the pattern",
    "AT_BEGINNING_STRING": r"\A inside the pattern",
    "AT_END": "$ inside the pattern",
    "AT_END_STRING": r"\Z inside the pattern",
}
_STARTS = [(_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING)]
_ENDS = [(_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING)]
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)
_SETS = (_parser.LITERAL, _parser.NOT_LITERAL, _parser.ANY, _parser.IN)


def literal(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)


def either(options: list[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(options))})"


def repeat(pattern: str, low: int, high: int | None) -> str:
    if max(low, high or 0) > MAX_STATES:
        raise too_large(f"a count of {max(low, high or 0):,} needs more than {MAX_STATES:,} states")
    return f"(?:{pattern}){{{low},{'' if high is None else high}}}"


def _intersect(left: Ranges, right: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in left for c, d in right)
    return tuple((low, high) for low, high in pairs if low <= high)


def _one_of(ranges: Ranges) -> str:
    if not ranges:
        raise ValueError("a character set matches no character")
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return literal(chr(ranges[0][0]))
    return f"[{''.join(f'{literal(chr(a))}-{literal(chr(b))}' for a, b in ranges)}]"


def _one_of_in_json(ranges: Ranges) -> str:
    """One of these characters, as a JSON string writes it."""
    plain = _intersect(ranges, _UNESCAPED)
    # Control characters with no short escape are written only where nothing else will do.
    escaped = '"\\\b\f\n\r\t' if plain else [*map(chr, range(0x20)), '"', "\\"]
    options = [
        literal(json.dumps(char)[1:-1])
        for char in escaped
        if any(low <= ord(char) <= high for low, high in ranges)
    ]
    return either([_one_of(plain), *options] if plain or not options else options)


JSON_CHARACTER = _one_of_in_json(_SCALARS)


@functools.cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.lru_cache(maxsize=1024)
def _members(source: str, flags: int) -> Ranges:
    runs = re.finditer(f"{source}+", _all_characters(), flags)
    return _intersect(tuple((run.start(), run.end() - 1) for run in runs), _SCALARS)


def _members_to_all_validators(source: str, flags: int) -> Ranges:
    # They disagree on whether \d and \w are ASCII: suit both.
    ranges = _intersect(_members(source, flags), _members(source, flags | re.ASCII))
    if source == "." and not flags & re.DOTALL:
        return _intersect(ranges, _ECMA_DOT)
    return _intersect(ranges, _NOT_FEFF) if r"\s" in source.lower() else ranges


def _source(op: Any, value: Any) -> str:
    """A parsed character set, or an item of one, as a pattern again."""
    match op.name:
        case "LITERAL":
            return f"\\U{value:08x}"
        case "NOT_LITERAL":
            return f"[^\\U{value:08x}]"
        case "RANGE":
            return "\\U{:08x}-\\U{:08x}".format(*value)
        case "CATEGORY":
            return _CATEGORIES[value]
        case "NEGATE":
            return "^"
        case "ANY":
            return "."
    return f"[{''.join(_source(*item) for item in value)}]"


def _has_anchor(item: Any) -> bool:
    op, value = item
    if op is _parser.SUBPATTERN:
        return any(map(_has_anchor, value[3]))
    if op is _parser.BRANCH:
        return any(_has_anchor(inner) for branch in value[1] for inner in branch)
    return op is _parser.AT


class _Writer:
    """`before` and `after` are what an unanchored edge may hold; None away from the edges."""

    def __init__(self, in_json: bool) -> None:
        self.in_json = in_json

    def sequence(self, parsed: Any, flags: int, before: str | None, after: str | None) -> str:
        items = list(parsed)
        while before is not None and items and items[0] in _STARTS:
            items, before = items[1:], ""
        while after is not None and items and items[-1] in _ENDS:
            items, after = items[:-1], ""
        parts: list[str | None] = []
        for i, (op, value) in enumerate(items):
            left, right = before if i == 0 else None, after if i == len(items) - 1 else None
            if _has_anchor((op, value)):
                parts.append(self.item(op, value, flags, left, right))
            else:
                parts += [left, self.item(op, value, flags, None, None), right]
        return "".join(filter(None, parts if items else [before, after]))

    def item(self, op: Any, value: Any, flags: int, before: str | None, after: str | None) -> str:
        if op in _SETS:
            return self.character(op, value, flags)
        if op is _parser.BRANCH:
            return either([self.sequence(branch, flags, before, after) for branch in value[1]])
        if op is _parser.SUBPATTERN:
            _, on, off, inner = value
            flags = flags & ~re.ASCII if on & re.UNICODE else flags
            return self.sequence(inner, (flags | on) & ~off, before, after)
        if op in _REPEATS:
            low, high, inner = value
            high = None if high == _parser.MAXREPEAT else high
            return repeat(self.sequence(inner, flags, None, None), low, high)
        name = (value if op is _parser.AT else op).name
        raise ValueError(f"{_UNSUPPORTED.get(name, name)} is not supported")

    def character(self, op: Any, value: Any, flags: int) -> str:
        flags &= re.IGNORECASE | re.DOTALL | re.ASCII
        if op is _parser.LITERAL and not flags & re.IGNORECASE:
            ranges = _intersect(((value, value),), _SCALARS)
        else:
            members = _members_to_all_validators if self.in_json else _members
            ranges = members(_source(op, value), flags)
        return _one_of_in_json(ranges) if self.in_json else _one_of(ranges)


def _parse(pattern: str, flags: int = 0) -> Any:
    try:
        return _parser.parse(pattern, flags)
    except re.error as error:
        raise ValueError(f"{error}, at {pattern[error.pos or 0 :][:20]!r}") from None
    except OverflowError as error:
        raise ValueError(str(error)) from None


def translate(pattern: str, flags: int = 0) -> str:
    """The texts that `re.fullmatch` accepts."""
    parsed = _parse(pattern, flags)
    return _Writer(in_json=False).sequence(parsed, parsed.state.flags, "", "")


def translate_in_json(pattern: str, low: int, high: int | None) -> str:
    """What stands between the quotes of a JSON string that `re.search` accepts.

    The string has `low` to `high` characters.
    """
    parsed = _parse(pattern)
    items = list(parsed)

    def write(around: str) -> str:
        return _Writer(in_json=True).sequence(items, parsed.state.flags, around, around)

    anything = repeat(JSON_CHARACTER, 0, None)
    shortest, longest = parsed.getwidth()
    # An edge with no anchor, in any alternative, takes text of any length.
    if shortest < low or (high is not None and (longest > high or write("") != write(anything))):
        # A pattern cannot express an intersection, but one repeated set can take the bounds.
        one_item = len(items) == 3 and items[0] in _STARTS and items[2] in _ENDS
        op, value = items[1] if one_item else _STARTS[0]
        if op not in _REPEATS or value[2].getwidth() != (1, 1):
            raise ValueError(
                "with minLength or maxLength it must keep to them by itself or have the form "
                "^[...]+$; Grammar takes any"
            )
        low, high = max(low, value[0]), value[1] if high is None else min(high, value[1])
        if low > high:
            raise ValueError("no match has a length from minLength to maxLength")
        items[1] = (op, (low, high, value[2]))
    return write(anything)
