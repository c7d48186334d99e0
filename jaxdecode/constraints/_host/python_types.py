"""Restates the schema of a Python type in keywords that llguidance enforces.

llguidance passes over the keywords that `schemas/python/` adds, and its formats are wider than
Pydantic's, so without this the output could fail the type.
"""

import re
from typing import Any

from jaxdecode.constraints._compile.limits import Effort
from jaxdecode.constraints._compile.patterns.dfa import Dfa
from jaxdecode.constraints._compile.patterns.writing import as_pattern
from jaxdecode.constraints._compile.schemas.formats import FORMATS, PREFERRED
from jaxdecode.constraints._compile.schemas.nodes import KEYS, REFUSAL, SPELLING, Refusal
from jaxdecode.constraints._compile.schemas.reader import read
from jaxdecode.constraints._compile.schemas.references import References
from jaxdecode.constraints._compile.schemas.values import Values

# llguidance takes \w and \d for ASCII, so their opposites hold letters that Pydantic's do not.
_NEGATED_CLASS = re.compile(r"\\[WD]|\[\^(\\.|[^]\\])*\\[wd]")
_MOST_WHOLE, _MOST_PLACES = 18, 9  # The digits that llguidance's bounds and multiples can have.


def restate_rules(root: dict[str, Any]) -> None:
    """Changes it in place, or raises with the name of the type that cannot be enforced."""
    values, schemas = Values(Effort()), References(root, "#", None).schemas
    for node, path, _ in schemas:
        if REFUSAL in node:
            name, why = node[REFUSAL]
            raise Refusal(name, path, why)
        if KEYS in node:
            _restate_keys(node, path, values, root)
    # Only now, since keys may refer to these.
    for node, path, _ in schemas:
        rules: list[dict[str, Any]] = []
        if form := (FORMATS | PREFERRED).get(node.pop("format", None)):
            rules.append({"pattern": f"^({form})$"})
        if SPELLING in node:
            rules.append({"anyOf": _ranges(re.compile(node.pop(SPELLING)))})
        if rules:
            node.setdefault("allOf", []).extend(rules)
        if _NEGATED_CLASS.search(node.get("pattern", "")):
            texts = values.strings.demand(node["pattern"], True, "pattern", path)
            node["pattern"] = _written(texts, "pattern", path)


def _written(texts: Dfa, name: str, path: str) -> str:
    if not texts or not (pattern := as_pattern(texts)):
        raise Refusal(name, path, "no pattern that llguidance reads can stand for its strings")
    return pattern


def _restate_keys(node: dict[str, Any], path: str, values: Values, root: dict[str, Any]) -> None:
    keys = node.pop(KEYS)
    if keys.keys() == {"type", "pattern"} and not _NEGATED_CLASS.search(keys["pattern"]):
        pattern = keys["pattern"]
    else:
        rule = read({"allOf": [keys], "$defs": root.get("$defs", {})}, path)
        pattern = _written(values.names.texts((rule,)), "dict", path)
    node.pop("propertyNames", None)
    item = next(iter(node.get("patternProperties", {}).values()), node.get("additionalProperties"))
    node["patternProperties"], node["additionalProperties"] = {pattern: item or {}}, False


def _ranges(spelling: re.Pattern[str]) -> list[dict[str, Any]]:
    """Bounds and multiples that keep to a pattern which limits a number's digits."""

    def fits(whole: int, places: int) -> bool:
        return bool(spelling.fullmatch(("9" * whole or "0") + "." * bool(places) + "9" * places))

    # For each greatest number of digits after the point, the greatest number before it.
    widest = {}
    for whole in range(_MOST_WHOLE + 1):
        if counts := [places for places in range(_MOST_PLACES + 1) if fits(whole, places)]:
            widest[None if fits(whole, 100) else counts[-1]] = whole
    found = []
    for places, whole in widest.items():
        step = {} if places is None else {"multipleOf": float(f"1e-{places}")}
        sides = [(-(10**whole), 10**whole)] if fits(0, 0) else [(-1, 0), (0, 1)]
        found += [step | {"exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in sides]
    return found
