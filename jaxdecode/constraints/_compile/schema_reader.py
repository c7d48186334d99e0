"""Loads a JSON schema, checks its keywords and resolves its references."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

# Keywords that restrict a value and that no pattern here enforces. JSON Schema makes any keyword
# that it does not define an annotation, so those are passed over.
_UNSUPPORTED = {
    *("not", "if", "multipleOf", "contains", "patternProperties", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "additionalItems"),
    *("unevaluatedItems", "unevaluatedProperties", "divisibleBy", "disallow", "extends"),
}
_SCHEMA = ("items", "additionalProperties", "propertyNames")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def _is_list(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(holds, value))


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value == int(value)


_FORMS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"among {', '.join(TYPES)}", lambda v: v in TYPES or _is_list(v, TYPES.__contains__)),
    "enum": ("a list", lambda v: isinstance(v, list)),
    "const": ("a value", lambda v: True),
    "required": ("a list of names", lambda v: _is_list(v, lambda name: isinstance(name, str))),
    "properties": ("an object", lambda v: isinstance(v, dict)),
    "uniqueItems": ("true or false", lambda v: isinstance(v, bool)),
    **dict.fromkeys(("pattern", "format", "$ref"), ("a string", lambda v: isinstance(v, str))),
    **dict.fromkeys(_SCHEMA, ("a schema", lambda v: isinstance(v, dict | bool))),
    **dict.fromkeys(_SCHEMA_LISTS, ("a list of schemas", lambda v: isinstance(v, list) and v > [])),
    **dict.fromkeys(_COUNTS, ("an integer, zero or more", _is_count)),
    **dict.fromkeys(BOUNDS, ("a number", lambda v: type(v) in (int, float))),
}


class Unsatisfiable(ValueError):
    """No value fits. An alternative or an optional part like this is left out."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """The keywords that restrict a value. `type` is a set, `const` an `enum`, `$ref` an `allOf`."""

    path: str
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.keywords.get(keyword, default)

    def child(self, keyword: str) -> "Schema":
        return self.get(keyword) or Schema(f"{self.path}/{keyword}")

    def without(self, keyword: str) -> "Schema":
        return Schema(self.path, {k: v for k, v in self.keywords.items() if k != keyword})

    def refuse(self, keyword: str, why: str = "") -> ValueError:
        return ValueError(f"cannot enforce {keyword!r} at {self.path}{why and ': '}{why}")


def is_schema(value: Any) -> bool:
    """Whether `load_schema` takes its type."""
    plain = isinstance(value, str | bytes | bytearray | Mapping | bool)
    return plain or hasattr(value, "model_json_schema")


def load_schema(schema: Any) -> Any:
    """Plain JSON data from a dict, JSON text or a Pydantic model."""
    if not is_schema(schema):
        raise TypeError(f"expected a dict, JSON text or a Pydantic model, got {schema!r:.60}")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if isinstance(schema, str | bytes | bytearray):
            # Given bytes, `json` reads past a byte order mark.
            schema = json.loads(schema.encode() if isinstance(schema, str) else schema)
        plain = dict(schema) if isinstance(schema, Mapping) else schema
        plain = _without_infinite_defaults(json.loads(json.dumps(plain)))
        json.dumps(plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    return plain


def _without_infinite_defaults(node: Any) -> Any:
    """Pydantic writes a field's default even if it is inf or NaN, which JSON cannot hold."""
    if isinstance(node, list):
        return list(map(_without_infinite_defaults, node))
    if not isinstance(node, dict):
        return node
    return {
        key: value if key in ("const", "enum") else _without_infinite_defaults(value)
        for key, value in node.items()
        if key != "default" or not isinstance(value, float) or math.isfinite(value)
    }


def resolve(root: Any) -> Schema:
    """Reads the schemas that `root` uses; unused definitions are not looked at."""
    targets: dict[str, Schema | None] = {"#": None}  # None while it is being read

    def follow(reference: str, path: str) -> Schema:
        where = f"'$ref' {reference!r} at {path}"
        if reference not in targets:
            if not reference.startswith("#/"):
                raise ValueError(f"{where} must point into this schema, as '#/$defs/name' does")
            node, rebased = root, False
            for part in unquote(reference).split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                try:
                    node = node[int(key) if isinstance(node, list) else key]
                except (LookupError, TypeError, ValueError):
                    raise ValueError(f"{where} points to nothing") from None
                rebased |= _has_base(node)
            targets[reference] = None
            targets[reference] = read(node, reference, rebased)
        if (target := targets[reference]) is None:
            raise ValueError(f"{where} is recursive, which no automaton can follow; use Grammar")
        return target

    def read(node: Any, path: str, rebased: bool) -> Schema:
        if isinstance(node, bool):
            return Schema(path, {} if node else {"enum": []})
        if not isinstance(node, dict):
            raise ValueError(f"{path} must be a schema (an object or a boolean), got {node!r:.60}")
        rebased |= node is not root and _has_base(node)
        schema = Schema(path)
        for keyword, value in node.items():
            if keyword in _UNSUPPORTED:
                raise schema.refuse(keyword)
            if keyword not in _FORMS:
                continue
            expected, holds = _FORMS[keyword]
            if not holds(value):
                raise ValueError(f"{keyword!r} at {path} must be {expected}, got {value!r:.60}")
            here = f"{path}/{keyword}"
            if keyword in _SCHEMA:
                value = read(value, here, rebased)
            elif keyword in _SCHEMA_LISTS:
                value = [read(item, f"{here}/{i}", rebased) for i, item in enumerate(value)]
            elif keyword == "properties":
                value = {k: read(item, f"{here}/{k}", rebased) for k, item in value.items()}
            elif keyword in _COUNTS:
                value = int(value)
            elif keyword == "type":
                value = {value} if isinstance(value, str) else set(value)
                value |= {"integer"} if "number" in value else set()
            schema.keywords[keyword] = value

        parts = schema.keywords.pop("allOf", [])
        if "const" in node:
            parts.append(Schema(path, {"enum": [schema.keywords.pop("const")]}))
        if "$ref" in node:
            if rebased:
                raise schema.refuse("$ref", "it lies under an '$id' of its own")
            parts.append(follow(schema.keywords.pop("$ref"), path))
        if parts:
            schema.keywords["allOf"] = parts
        return schema

    return read(root, "#", False)


def _has_base(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(base := node.get("$id"), str) and base[:1] != "#"


def flatten(schema: Schema, count: Callable[[], None]) -> Schema:
    """Folds `allOf` into the schema's own keywords. `count` is told of each step."""
    count()
    merged = schema.without("allOf")
    for part in schema.get("allOf", []):
        merged = _merge(merged, flatten(part, count))
    return merged


def both(left: Schema, right: Schema) -> Schema:
    return Schema(right.path, {"allOf": [left, right]})


def _merge(left: Schema, right: Schema) -> Schema:
    merged = Schema(right.path if right.keywords else left.path, left.keywords | right.keywords)
    for keyword in left.keywords.keys() & right.keywords.keys():
        a, b = left.get(keyword), right.get(keyword)
        if keyword == "type":
            value = a & b
        elif keyword == "required":
            value = a + b
        elif keyword == "enum":
            value = [item for item in a if any(same(item, other) for other in b)]
        elif keyword in _SCHEMA:
            value = both(a, b)
        elif keyword in (*_COUNTS, *BOUNDS, "uniqueItems"):
            value = min(a, b) if "max" in keyword.lower() else max(a, b)
        elif a == b or keyword in ("properties", "prefixItems"):
            continue
        else:
            raise merged.refuse(keyword, f"it must hold together with the one at {left.path}")
        merged.keywords[keyword] = value

    # What one side lists, the other side's catch-all restricts too.
    sides = (left, right)
    if "properties" in merged.keywords:
        merged.keywords["properties"] = {
            name: both(*(property_schema(side, name) for side in sides))
            for name in left.get("properties", {}) | right.get("properties", {})
        }
    if "prefixItems" in merged.keywords:
        merged.keywords["prefixItems"] = [
            both(*(item_schema(side, i) for side in sides))
            for i in range(max(len(side.get("prefixItems", [])) for side in sides))
        ]
    return merged


def property_schema(schema: Schema, name: str) -> Schema:
    return schema.get("properties", {}).get(name) or schema.child("additionalProperties")


def item_schema(schema: Schema, index: int) -> Schema:
    prefix = schema.get("prefixItems", [])
    return prefix[index] if index < len(prefix) else schema.child("items")


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def same(a: Any, b: Any) -> bool:
    """JSON's equality, in which 1 is 1.0 but not true."""
    if a != b or type_of(a) != type_of(b):
        return False
    if isinstance(a, dict):
        return all(same(a[key], b[key]) for key in a)
    return not isinstance(a, list) or all(map(same, a, b))
