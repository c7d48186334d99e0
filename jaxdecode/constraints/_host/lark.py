"""Mends, or refuses, what llguidance would get wrong in a grammar in Lark's syntax."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxdecode.constraints._host.rules import Rules
from jaxdecode.constraints._host.schemas import tightened
from jaxdecode.constraints._host.stops import check_stops

_WORD = re.compile(
    r'"(?:\\.|[^"\\])*"i?|(?P<comment>(?://|#).*)|/(?:\\.|[^/\\])+/[imslux]*|<[^<>\s]+>'
    r"|%?[\w-]+|::|\n|\S"
)
_BLOCKS = ("%json", "%lark", "%regex", "%llguidance")
_MOST_LEVELS = 32  # llguidance takes fewer.
# llguidance skips text only before a lexeme, so one that never comes is put after the last.
_PADDING = r"""
start: {start} {NEVER}?
{NEVER}: /[^\s\S]/
%llguidance {{"allow_initial_skip": true}}
"""


class _Word(NamedTuple):
    text: str
    start: int
    block: str = ""  # What follows a keyword in braces, those included.
    block_start: int = 0


def mended(lark: str, *, is_outermost: bool, level: int = 0) -> str:
    """The grammar to give llguidance. It leaves mistakes for llguidance to name."""
    if level > _MOST_LEVELS:
        raise ValueError(f"it is nested too deeply: more than {_MOST_LEVELS} levels of %lark")
    words = list(_words(lark))
    texts = [word.text for word in words]
    rules = Rules(texts)
    rules.check_depth()
    if rules.stops:
        check_stops(rules)
    pads = is_outermost and "%ignore" in texts and "allow_initial_skip" not in lark
    # No name in the grammar has this many underscores in a row.
    start = "start" + "_" * (1 + max(map(len, re.findall("_+", lark)), default=0))
    pieces, done = [], 0
    for word in words:
        at, old, new = word.block_start, word.block, word.block
        if word.text == "%json":
            new = _tightened_text(old)
        elif word.text == "%lark":
            new = mended(old[1:-1], is_outermost=False, level=level + 1).join("{}") if old else old
        elif word.text == "start" and pads:
            at, old, new = word.start, word.text, start
        if new != old:
            pieces += [lark[done:at], new]
            done = at + len(old)
    padding = _PADDING.format(start=start, NEVER=start.upper()) if pads else ""
    return "".join([*pieces, lark[done:], padding])


def _words(lark: str) -> Iterator[_Word]:
    found = (match for match in _WORD.finditer(lark) if not match["comment"])
    for word in found:
        if word[0] not in _BLOCKS:
            yield _Word(word[0], word.start())
            continue
        depth, start = 0, 0
        for inner in found:
            start = start or (inner.start() if inner[0] == "{" else 0)
            depth += (inner[0] == "{") - (inner[0] == "}")
            if not depth and inner[0] != "\n":
                yield _Word(
                    word[0], word.start(), lark[start : inner.end()] if start else "", start
                )
                break


def _tightened_text(text: str) -> str:
    try:
        schema = json.loads(text)
    except ValueError:
        return text
    return json.dumps(tightened(schema))
