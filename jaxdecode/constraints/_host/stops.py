"""Finds the use of Lark's `stop=` that llguidance gets wrong.

Where the next lexeme begins with the stop, llguidance hands those bytes on to it. If there are
several, filling a mask then damages its parser, and the row would fail in the middle of its text.
"""

import re
import warnings

from jaxdecode.constraints._host.graph import Order, walk
from jaxdecode.constraints._host.rules import Rules


def check_stops(rules: Rules) -> None:
    """Raises if the grammar has such a use."""
    order = Order.of(rules["start"])
    for name, stop in rules.stops.items():
        ends = [leaf.lark for leaf in walk(rules.item(stop)) if leaf.is_leaf]
        for leaf in order.members(order.after.get(rules[name], 0)):
            if any(_begins_with(leaf.lark, end) for end in ends):
                raise ValueError(
                    f"the rule {name} has stop={stop} and is followed by {leaf.lark:.40}, which "
                    f"llguidance cannot do. Write suffix={stop}, and leave it out of what follows"
                )


def _begins_with(lexeme: str, stop: str) -> bool:
    """Whether a string or a pattern opens with at least two bytes that match `stop`."""
    text = _plain(lexeme)
    try:
        pattern = stop[1 : stop.rindex("/")] if stop.startswith("/") else re.escape(_plain(stop))
        with warnings.catch_warnings(action="ignore"):
            found = re.match(pattern, text)
    except re.error:  # Rust's syntax is wider than Python's.
        return False
    return bool(found and len(found[0].encode(errors="replace")) > 1)


def _plain(lexeme: str) -> str:
    """A string's text, or the text with which all matches of a pattern begin."""
    body = lexeme[1 : lexeme.rfind(lexeme[:1])] if lexeme.startswith(('"', "/")) else ""
    if lexeme.startswith("/"):
        body = "".join(re.findall(r"^(?:(?:\\[^\w]|\\[nrtxu]|[^\\.|()[{*+?])(?![*?{]))*", body))
    return re.sub(r"\\(x\w\w|u\w{4}|.)", _unescaped, body)


def _unescaped(escape: re.Match[str]) -> str:
    if re.fullmatch("[xu][0-9a-fA-F]+", escape[1]):
        return chr(int(escape[1][1:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])
