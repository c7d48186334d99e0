"""Checks a schema's keywords and reads them, by the schema's draft, into nodes."""

import json
import re
from collections.abc import Callable
from typing import Any

from jaxdecode.constraints._compile.schemas.formats import FORMATS
from jaxdecode.constraints._compile.schemas.loading import Json
from jaxdecode.constraints._compile.schemas.nodes import (
    ARRAY,
    KEYS,
    KINDS,
    NUMBERS,
    OBJECT,
    REFUSAL,
    SPELLING,
    STRING,
    Choice,
    Node,
    Refusal,
    implied,
    negated,
    never,
)
from jaxdecode.constraints._compile.schemas.numbers import Bound
from jaxdecode.constraints._compile.schemas.references import Place, References

_TYPES = {name: frozenset([name]) for name in ("null", "boolean", "integer", STRING, ARRAY, OBJECT)}
_TYPES["number"] = NUMBERS
_COUNTS = [
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
]
_SCHEMA = ("additionalProperties", "propertyNames", "contains", KEYS)
_SCHEMA_MAPS = ("properties", "patternProperties")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_LEFTOVERS = ("unevaluatedProperties", "unevaluatedItems")
_DRAFT_3 = ("extends", "divisibleBy", "disallow")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_HINTS = {
    **dict.fromkeys((*_BOUNDS, "multipleOf"), NUMBERS),
    **dict.fromkeys(("minLength", "maxLength", "pattern"), _TYPES[STRING]),
    **dict.fromkeys(
        ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"), _TYPES[ARRAY]
    ),
    **dict.fromkeys(
        ("required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"),
        _TYPES[OBJECT],
    ),
    **dict.fromkeys((*_SCHEMA_MAPS, *_DEPENDENCIES), _TYPES[OBJECT]),
}

# The first and last draft of the keywords that not all drafts have.
_DRAFTS = {
    **dict.fromkeys(("const", "contains", "propertyNames"), (6, 2020)),
    **dict.fromkeys(("if", "then", "else"), (7, 2020)),
    **dict.fromkeys((*_DEPENDENCIES[1:], *_LEFTOVERS, "minContains", "maxContains"), (2019, 2020)),
    "dependencies": (3, 7),
    "prefixItems": (2020, 2020),
}


def _is(*types: type) -> Callable[[Json], bool]:
    return lambda value: type(value) in types


def _is_names(value: Json) -> bool:
    return isinstance(value, list) and all(map(_is(str), value))


def _is_type(value: Json) -> bool:
    names = value if _is_names(value) else [value]
    return all(isinstance(name, str) and name in _TYPES for name in names)


def _without_point(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


_is_number = _is(int, float)
_FORMS: dict[str, tuple[str, Callable[[Json], bool]]] = {
    "type": (f"among {', '.join(_TYPES)}", _is_type),
    REFUSAL: ("two strings", lambda v: _is_names(v) and len(v) == 2),
    "enum": ("a list", _is(list)),
    "required": ("a list of names", lambda v: _is_names(v) or isinstance(v, bool)),
    "uniqueItems": ("true or false", _is(bool)),
    "items": ("a schema", _is(dict, bool, list)),
    **dict.fromkeys(
        ("multipleOf", "divisibleBy"), ("a number above 0", lambda v: _is_number(v) and v > 0)
    ),
    **dict.fromkeys(("pattern", "format", "$ref", SPELLING), ("a string", _is(str))),
    **dict.fromkeys((*_SCHEMA_MAPS, *_DEPENDENCIES), ("an object", _is(dict))),
    **dict.fromkeys((*_SCHEMA, "not", "if"), ("a schema", _is(dict, bool))),
    **dict.fromkeys(
        ("allOf", "anyOf", "oneOf", "prefixItems"),
        ("a list of schemas", lambda v: isinstance(v, list) and len(v) > 0),
    ),
    **dict.fromkeys(
        _COUNTS, ("an integer, zero or more", lambda v: _is_number(v) and v >= 0 and v == int(v))
    ),
    **dict.fromkeys(_BOUNDS[:2], ("a number", _is_number)),
    **dict.fromkeys(_BOUNDS[2:], ("a number", _is(int, float, bool))),
}


_RULES = {*_FORMS, *_DRAFTS, *_DRAFT_3, "additionalItems", "$dynamicRef", "$recursiveRef"}
_TEXT_NOTES = ("title", "description", "id")
_NOTES = {
    *_TEXT_NOTES,
    *("default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("definitions", "contentEncoding", "contentMediaType", "contentSchema", "x-guidance"),
}
_HOLDERS = ("parameters", "input_schema", "inputSchema", "schema", "function", "json_schema")


def require_schema(root: Json) -> Json:
    """Unknown keywords are passed over, so other data in a schema's place would allow anything."""
    if not isinstance(root, dict):
        return root
    rules = [key for key in root if key in _RULES and (key != "type" or _is_type(root[key]))]
    holder = next((key for key in _HOLDERS if isinstance(root.get(key), dict)), None)
    if holder and not rules:
        inner = next((f"[{key!r}]" for key in _HOLDERS if key in root[holder]), "")
        raise ValueError(
            f"this is not a schema, but holds one: pass its [{holder!r}]{inner}, "
            "or give tools' definitions to Tools"
        )
    # A map of properties may have one that is named like a note, whose value is then no text.
    notes = _NOTES - {key for key in _TEXT_NOTES if isinstance(root.get(key), dict)}
    unknown = [key for key in root if key not in notes and not key.startswith("$")]
    if unknown and not root.keys() & {*_RULES, "$schema"}:
        raise ValueError(
            f"none of {unknown!r:.80} is a keyword of JSON Schema, so it would allow any JSON. "
            "Pass a schema, such as {'type': 'object', 'properties': {...}}"
        )
    return root


def read(root: Json, path: str = "#") -> Node:
    """Reads the schemas that `root` uses. Unused definitions are not looked at."""
    reader = _Reader(root, path)
    node = reader.node(reader.references.root)
    for pending, place in reader.pending:
        reader.fill(pending, place)
    return node


class _Reader:
    def __init__(self, root: Json, path: str) -> None:
        declared = str(root.get("$schema")) if isinstance(root, dict) else ""
        found = re.search(r"json-schema\.org/draft(?:-0([3467])|/(2019|2020))", declared)
        # A schema that names no draft may use the keywords of all.
        self.draft = int(found[1] or found[2]) if found else None
        self.references = References(root, path, self.draft)
        self.nodes: dict[int, Node] = {}
        self.pending: list[tuple[Node, Place]] = []

    def node(self, place: Place) -> Node:
        data, path, _ = place
        if isinstance(data, bool):
            return Node(path) if data else never(path)
        if not isinstance(data, dict):
            raise ValueError(f"{path} must be a schema (an object or a boolean), got {data!r:.60}")
        if id(data) not in self.nodes:
            self.nodes[id(data)] = Node(path)
            self.pending.append((self.nodes[id(data)], place))
        return self.nodes[id(data)]

    def child(self, place: Place, *keys: str | int) -> Node:
        data, path, base = place
        for key in keys:
            data, path = data[key], f"{path}/{key}"
        return self.node(Place(data, path, base))

    def children(self, place: Place, keyword: str) -> list[Node]:
        return [self.child(place, keyword, i) for i in range(len(place.data[keyword]))]

    def fill(self, node: Node, place: Place) -> None:
        data, path, base = place.data, place.path, self.references.base_of(place)
        if self.draft not in (None, 3):
            data = {key: value for key, value in data.items() if key not in _DRAFT_3}
        for keyword, value in data.items():
            if keyword in _FORMS and not _FORMS[keyword][1](value):
                expected = _FORMS[keyword][0]
                raise ValueError(f"{keyword!r} at {path} must be {expected}, got {value!r:.60}")
        # A keyword that the declared draft passes over is still enforced, as its author meant.
        foreign = {key: data[key] for key in data if not self.in_draft(key, data)}
        if foreign:
            node.disputed.append(Node(path))
            beside = {"contains": data["contains"]} if "contains" in data else {}
            self.apply(node.disputed[0], Place(foreign | beside, path, base))
        own = {key: value for key, value in data.items() if key not in foreign}
        if leftovers := [key for key in _LEFTOVERS if key in own]:
            rests = {key: self.child(Place(own, path, base), key) for key in leftovers}
            node.choices.append(Choice("unevaluated", path, [Node(path)], rests))
            node = node.choices[0].options[0]
        self.apply(node, Place(own, path, base))

    def in_draft(self, keyword: str, data: dict[str, Json]) -> bool:
        if self.draft is None:
            return True
        if "$ref" in data and self.draft <= 7:
            return keyword == "$ref"
        first, last = _DRAFTS.get(keyword, (3, 2020))
        return first <= self.draft <= last

    def apply(self, node: Node, place: Place) -> None:
        data = place.data
        if "type" in data:
            names = [data["type"]] if isinstance(data["type"], str) else data["type"]
            node.kinds = frozenset().union(*(_TYPES[name] for name in names))
        node.values = self.spellings(data["enum"]) if "enum" in data else None
        node.hints = frozenset().union(*(_HINTS[key] for key in data if key in _HINTS))
        if data.get("format") == "password":  # It restricts no string, but shows that one is meant.
            node.hints |= _TYPES[STRING]
        node.hints = KINDS if "type" in data else node.hints
        node.keywords = self.plain_keywords(place) | self.array_keywords(place)
        if self.draft in (3, 4) and node.kinds & NUMBERS == _TYPES["integer"]:
            node.keywords["noPoint"] = True
        if data.get("format") in FORMATS:
            keywords = {"format": data["format"]}
            node.disputed.append(Node(node.path, keywords=keywords, hints=_TYPES[STRING]))
        self.apply_in_place(node, place)
        self.apply_conditions(node, place)

    def spellings(self, values: list[Json]) -> list[Json]:
        """Up to draft 4, a listed 1.0 may have to be written 1 to count as an integer."""
        if self.draft not in (3, 4):
            return values
        plain = json.loads(json.dumps(values), parse_float=_without_point)
        return plain + [value for value in values if isinstance(value, float)]

    def plain_keywords(self, place: Place) -> dict[str, Any]:
        data, path, _ = place
        keywords: dict[str, Any] = {key: int(data[key]) for key in _COUNTS if key in data}
        keywords |= {
            key: data[key] for key in ("pattern", "uniqueItems", SPELLING) if data.get(key)
        }
        keywords |= {key: self.child(place, key) for key in _SCHEMA if key in data}
        if KEYS in data:
            keywords.pop("propertyNames", None)
        for key in _SCHEMA_MAPS:
            if data.get(key) or (key == "properties" and key in data):
                keywords[key] = {name: self.child(place, key, name) for name in data[key]}
        if divisor := data.get("multipleOf", data.get("divisibleBy")):
            keywords["multipleOf"] = divisor
        # Draft 3 marks a required property in the property's own schema.
        listed = data.get("properties", {}).items()
        marked = [k for k, v in listed if isinstance(v, dict) and v.get("required") is True]
        if required := (data["required"] if _is_names(data.get("required")) else []) + marked:
            keywords["required"] = required
        bounds = []
        for sign, closed, exclusive in ((1, *_BOUNDS[::2]), (-1, *_BOUNDS[1::2])):
            if closed in data:
                bounds.append(Bound(data[closed], sign, data.get(exclusive) is True))
            elif data.get(exclusive) is True:
                raise ValueError(f"{exclusive!r} at {path} must be a number, or have a {closed!r}")
            if _is_number(data.get(exclusive)):
                bounds.append(Bound(data[exclusive], sign, True))
        return keywords | ({"bounds": bounds} if bounds else {})

    def array_keywords(self, place: Place) -> dict[str, Any]:
        old = isinstance(place.data.get("items"), list)
        if old and (self.draft == 2020 or "prefixItems" in place.data):
            raise ValueError(f"'items' at {place.path} must be a schema: a list is 'prefixItems'")
        prefix, rest = ("items", "additionalItems") if old else ("prefixItems", "items")
        keywords: dict[str, Any] = {}
        if prefix in place.data:
            keywords["prefixItems"] = self.children(place, prefix)
        if rest in place.data:
            keywords["items"] = self.child(place, rest)
        return keywords

    def apply_in_place(self, node: Node, place: Place) -> None:
        data, path, base = place
        for keyword in ("allOf", "extends"):
            if isinstance(data.get(keyword), list):
                node.all_of += self.children(place, keyword)
            elif isinstance(data.get(keyword), dict):
                node.all_of.append(self.child(place, keyword))
        if "const" in data:
            node.all_of.append(Node(path, values=self.spellings([data["const"]])))
        if "$ref" in data:
            try:
                target = self.references.follow(data["$ref"], base)
            except LookupError:
                raise ValueError(f"'$ref' at {path} points to nothing: {data['$ref']!r}") from None
            if target is None:
                why = f"{data['$ref']!r} must point into this schema, as '#/$defs/name' does"
                node.refusal = Refusal("$ref", path, why)
            else:
                node.all_of.append(self.node(target))
        for keyword in ("$dynamicRef", "$recursiveRef", "disallow"):
            if keyword in data:
                node.refusal = Refusal(keyword, path, "it is not supported")
        if REFUSAL in data:
            node.refusal = Refusal(data[REFUSAL][0], path, data[REFUSAL][1])
        for keyword in ("anyOf", "oneOf"):
            if keyword in data:
                node.choices.append(Choice(keyword, path, self.children(place, keyword)))
        if "not" in data:
            node.choices.append(Choice("not", path, [self.child(place, "not")]))

    def apply_conditions(self, node: Node, place: Place) -> None:
        data, path, _ = place
        if "if" in data and ("then" in data or "else" in data):
            test = self.child(place, "if")
            branches = [
                Node(
                    f"{path}/{key}",
                    all_of=[side] + [self.child(place, key) for _ in range(key in data)],
                )
                for key, side in (("then", test), ("else", negated("if", test)))
            ]
            node.choices.append(Choice("anyOf", path, branches))
        for keyword in _DEPENDENCIES:
            for name, needs in data.get(keyword, {}).items():
                here = f"{path}/{keyword}/{name}"
                needs = [needs] if isinstance(needs, str) else needs
                present = implied(
                    here, OBJECT, required=[name, *needs] if _is_names(needs) else [name]
                )
                if not _is_names(needs):
                    present.all_of.append(self.child(place, keyword, name))
                absent = implied(here, properties={name: never(here)})
                node.choices.append(Choice("anyOf", path, [absent, present]))
