"""Rewrites a JSON schema, so that llguidance allows the documents that it means."""

import copy
import itertools
import json
import math
import re
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from jaxdecode.constraints._compile.schemas.formats import FORMATS, LONGEST
from jaxdecode.constraints._host.vetting import children, vet

_NO_LEAP_SECOND = "[0-9:]{6}[0-5]"
# What llguidance's own formats leave out.
_OF_FORMATS = {
    "date": {"pattern": f"^({FORMATS['date']})$"},
    "time": {"pattern": f"^{_NO_LEAP_SECOND}"},
    "date-time": {"pattern": f"^({FORMATS['date']})[tT]{_NO_LEAP_SECOND}"},
    "hostname": {"maxLength": LONGEST["hostname"]},
}
_SIDES = {1: ("minimum", "exclusiveMinimum"), -1: ("maximum", "exclusiveMaximum")}
# With \u, llguidance lets a name repeat a listed one, in another spelling. So only a schema that
# mentions a control character keeps that escape.
ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_CONTROL = re.compile(r"\\u00[01]|\\x[01]|\\c")


def tightened(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy with exact formats, bounds and names."""
    vet(schema)
    schema = copy.deepcopy(schema)
    own = schema.get("x-guidance", {})
    if isinstance(own, dict) and not _CONTROL.search(json.dumps(schema)):
        schema["x-guidance"] = ESCAPES | own
    for node in _subschemas(schema):
        if not isinstance(node.get("allOf", []), list):
            continue
        if rule := _OF_FORMATS.get(str(node.get("format"))):
            node.setdefault("allOf", []).append(rule)
        if node.get("type") != "integer":
            for sign in _SIDES:
                _close_inner_bound(node, sign)
            for sign in _SIDES:
                _allow_beginnings(node, sign)
    return schema


def _bound(node: dict[str, Any], sign: int) -> tuple[float, bool] | None:
    """The tightest lower bound of `sign * number`, and whether it is exclusive."""
    closed, opened = (node.get(name) for name in _SIDES[sign])
    # In draft 4, the second keyword is a flag on the first.
    bounds: list[tuple[Any, bool]] = [(closed, opened is True), (opened, True)]
    return max(((sign * x, flag) for x, flag in bounds if type(x) in (int, float)), default=None)


def _close_inner_bound(node: dict[str, Any], sign: int) -> None:
    """llguidance can allow an exclusive bound itself, if it is whole and faces away from zero."""
    value, exclusive = _bound(node, sign) or (0, False)
    if exclusive and 0 <= value < 2**53 and value == int(value):
        del node[_SIDES[sign][1]]
        node[_SIDES[sign][0]] = sign * max(math.nextafter(value, math.inf), 1e-30)


def _allow_beginnings(node: dict[str, Any], sign: int) -> None:
    """Up to 0.25, llguidance bans 0.2, and any other such beginning of the outer bound."""
    value, _ = _bound(node, sign) or (0, False)
    whole, _, decimals = f"{Decimal(repr(-value)):f}".partition(".")
    if value >= 0 or len(decimals) < 2:
        return
    beginnings = {-sign * float(f"{whole}.{decimals[:n]}") for n in range(1, len(decimals))}
    bounds = {name: node.pop(name) for name in _SIDES[sign] if name in node}
    node.setdefault("allOf", []).append({"anyOf": [bounds, {"enum": sorted(beginnings)}]})


def _subschemas(root: dict[str, Any]) -> list[dict[str, Any]]:
    found = [root]
    for node in found:
        found += children(node)
    return found


def open_tagged_unions(root: dict[str, Any]) -> None:
    """Makes an `anyOf` of each `oneOf` whose objects a tag sets apart, and requires the tag.

    llguidance does not look behind a `$ref` to see that the options exclude each other.
    """
    tagged: dict[str, Any] = {}
    for node in _subschemas(root):
        if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
            continue
        options = [_target(root, option) for option in node["oneOf"]]
        if (tag := _tag(root, options)) is None:
            continue
        del node["oneOf"]
        # These add nothing now, and llguidance takes no keyword beside a recursive option.
        node.pop("discriminator", None)
        if node.get("type") == "object":
            del node["type"]
        node["anyOf"] = []
        for option in options:
            name = f"tagged-{len(tagged)}"
            tagged[name] = option, tag
            node["anyOf"].append({"$ref": f"#/$defs/{name}"})
    for name, (option, tag) in tagged.items():
        kept = {k: v for k, v in option.items() if k not in ("$defs", "$id", "x-guidance")}
        required = list(dict.fromkeys([*option.get("required", []), tag]))
        root.setdefault("$defs", {})[name] = kept | {"required": required}


def _target(root: dict[str, Any], node: Any) -> dict[str, Any]:
    """`node`, or what it refers to if that is all it does. Empty if it is no plain schema."""
    if isinstance(node, dict) and node.keys() - {"title", "description", "default"} == {"$ref"}:
        start, *steps = str(node["$ref"]).split("/")
        node = root if start == "#" else None
        for step in steps:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node.get(name) if isinstance(node, dict) else None
    return node if isinstance(node, dict) and "$ref" not in node else {}


def _tag(root: dict[str, Any], options: list[dict[str, Any]]) -> str | None:
    """A property for which the options list values, with none in common."""
    for option in options:
        shape = option.get("type"), type(option.get("properties")), type(option.get("required", []))
        if shape != ("object", dict, list):
            return None
    for name in options[0]["properties"] if options else ():
        schemas = [_target(root, option["properties"].get(name)) for option in options]
        values: list[Any] = [[s["const"]] if "const" in s else s.get("enum") for s in schemas]
        if all(isinstance(listed, list) for listed in values) and not any(
            x in b for a, b in itertools.combinations(values, 2) for x in a
        ):
            return name
    return None
