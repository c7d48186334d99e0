"""Turns a schema into a pattern, every match of which is valid under it.

outlines-core has such a translation, but its matches need not be valid: it passes over numeric
bounds and keywords beside `enum` or `$ref`, concatenates `allOf`, reads `oneOf` as `anyOf`, and
escapes neither property names nor patterns for JSON.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sized
from typing import Any

from jaxdecode.constraints._compile.dfa import too_large
from jaxdecode.constraints._compile.number_pattern import number_pattern, within_bounds
from jaxdecode.constraints._compile.pattern import (
    JSON_CHARACTER,
    either,
    literal,
    repeat,
    translate_in_json,
)
from jaxdecode.constraints._compile.schema_reader import (
    BOUNDS,
    TYPES,
    Schema,
    Unsatisfiable,
    both,
    flatten,
    item_schema,
    property_schema,
    same,
    type_of,
)

_FREE_DEPTH = 2  # How deep arrays and objects nest where the schema allows any value.
_MAX_STEPS = 200_000
_MAX_PATTERN = 4_000_000

_SPACE = r"\x20?"
_COMMA, _COLON, _QUOTE = literal(",") + _SPACE, literal(":") + _SPACE, literal('"')

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_LEAP}|{_LEAP}00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d{1,4}D|(\d{1,4}D)?T(\d{1,4}H(\d\d?M(\d\d?S)?)?|\d{1,4}M(\d\d?S)?|\d{1,4}S))",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "uuid4": "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(:[1-9]\d{{0,3}})?(/[\w.~+-]*)*(\?[\w.~+=&-]*)?(#[\w.~-]*)?",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}

# With no `type`, the keywords show which types the author has in mind.
_HINTS = {
    "number": BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "object": (
        *("properties", "required", "additionalProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
}


def schema_pattern(schema: Schema) -> str:
    return _Writer().value(schema, _FREE_DEPTH)


def _constant(value: Any) -> str:
    if isinstance(value, list):
        return _enclose("[]", _COMMA.join(map(_constant, value)))
    if isinstance(value, dict):
        members = (_constant(key) + _COLON + _constant(item) for key, item in value.items())
        return _enclose("{}", _COMMA.join(members))
    return literal(_spell(value))


def _spell(value: Any) -> str:
    # A lone surrogate has no UTF-8 form, and Python's escape for it is JSON's.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _enclose(brackets: str, body: str) -> str:
    return literal(brackets[0]) + body + literal(brackets[1])


def _listing(item: str, low: int, high: int | None) -> str:
    """`low` to `high` items, with commas between."""
    if high == 0:
        return ""
    items = item + repeat(_COMMA + item, max(low - 1, 0), high and high - 1)
    return items if low else repeat(items, 0, 1)


def _following(members: list[tuple[str, bool]]) -> str:
    return "".join(repeat(_COMMA + member, int(required), 1) for member, required in members)


def _some(members: list[tuple[str, bool]]) -> str:
    """At least one member, and every required one. Halving keeps the size to n log n."""
    if len(members) == 1:
        return members[0][0]
    head, tail = members[: len(members) // 2], members[len(members) // 2 :]
    from_head = _some(head) + _following(tail)
    return from_head if any(required for _, required in head) else either([from_head, _some(tail)])


def _counts(schema: Schema, what: str) -> tuple[int, int | None]:
    low, high = schema.get(f"min{what}", 0), schema.get(f"max{what}")
    if high is not None and low > high:
        raise Unsatisfiable(f"'min{what}' is above 'max{what}' at {schema.path}")
    return low, high


def _has_count(value: Sized, schema: Schema, what: str) -> bool:
    return schema.get(f"min{what}", 0) <= len(value) <= schema.get(f"max{what}", len(value))


def _types(schema: Schema) -> set[str]:
    types = schema.get("type", set(TYPES))
    return types & set(map(type_of, schema.get("enum"))) if "enum" in schema.keywords else types


def _exclusive(a: Schema, b: Schema) -> bool:
    """Whether their types or their listed values show that no value fits both."""
    if not _types(a) & _types(b):
        return True
    listed = "enum" in a.keywords and "enum" in b.keywords
    return listed and not any(same(x, y) for x in a.get("enum") for y in b.get("enum"))


def _pairs_to_compare(options: list[Schema]) -> Iterator[tuple[Schema, Schema]]:
    """Every pair but those of distinct scalar constants, of which a list may have thousands."""
    constants: list[Schema] = []
    others: list[Schema] = []
    for option in options:
        values = option.get("enum")
        scalars = values is not None and not any(isinstance(v, list | dict) for v in values)
        (constants if scalars else others).append(option)
    listed = [(type_of(value), value) for option in constants for value in option.get("enum")]
    if len(set(listed)) < len(listed):
        return itertools.combinations(options, 2)
    return itertools.chain(itertools.combinations(others, 2), itertools.product(others, constants))


class _Writer:
    """`depth` is how many more levels may open inside a value that has no schema."""

    def __init__(self) -> None:
        self.steps = self.written = 0

    def count(self) -> None:
        self.steps += 1
        if self.steps > _MAX_STEPS or self.written > 25 * _MAX_PATTERN:
            raise too_large("the schema has too many parts once its references are expanded")

    def value(self, schema: Schema, depth: int) -> str:
        schema = flatten(schema, self.count)
        if "anyOf" in schema.keywords:
            rest = schema.without("anyOf")
            pattern = self.any_of([both(rest, option) for option in schema.get("anyOf")], depth)
        elif "oneOf" in schema.keywords:
            pattern = self.any_of(self.set_apart(schema), depth)
        elif "enum" in schema.keywords:
            pattern = self.enum(schema)
        else:
            pattern = self.typed(schema, depth)
        self.written += len(pattern)
        if len(pattern) > _MAX_PATTERN:
            raise too_large(f"the pattern for {schema.path} is over {_MAX_PATTERN:,} characters")
        return pattern

    def any_of(self, options: list[Schema], depth: int) -> str:
        patterns, errors = [], []
        for option in options:
            try:
                patterns.append(self.value(option, depth))
            except Unsatisfiable as error:
                errors.append(error)
        if not patterns:
            raise errors[0]
        return either(patterns)

    def set_apart(self, schema: Schema) -> list[Schema]:
        """The options of `oneOf`, each made to write a property that rules out the others."""
        rest = schema.without("oneOf")
        options = [flatten(both(rest, option), self.count) for option in schema.get("oneOf")]
        demanded = {option: set(option.get("required", [])) for option in options}
        for a, b in _pairs_to_compare(options):
            self.count()
            if _exclusive(a, b):
                continue
            tags = [
                name
                for name in a.get("properties", {}) | b.get("properties", {})
                if _exclusive(*(flatten(property_schema(s, name), self.count) for s in (a, b)))
            ]
            if _types(a) & _types(b) != {"object"} or not tags:
                raise schema.refuse(
                    "oneOf", f"a value might fit both {a.path} and {b.path}; 'anyOf' allows that"
                )
            if demanded[a] & {*tags} or demanded[b] & {*tags}:
                continue
            for option in (a, b):
                # A tag that the option itself forbids would leave it with no value.
                own = [t for t in tags if _types(flatten(property_schema(option, t), self.count))]
                if not own:
                    raise schema.refuse("oneOf", f"nothing sets {option.path} apart")
                option.keywords["required"] = [*option.get("required", []), own[0]]
        return options

    def enum(self, schema: Schema) -> str:
        types = _types(schema)
        values = [v for v in schema.get("enum") if type_of(v) in types and self.fits(v, schema)]
        if "string" in types and schema.keywords.keys() & set(_HINTS["string"]):
            matches = re.compile(self.string(schema)).fullmatch
            values = [v for v in values if not isinstance(v, str) or matches(_spell(v)[1:-1])]
        if not values:
            raise Unsatisfiable(f"no value fits the schema at {schema.path}")
        return either([_constant(value) for value in values])

    def fits(self, value: Any, schema: Schema) -> bool:
        """Whether a listed value keeps to the keywords for numbers, arrays and objects.

        Their patterns cannot say: they leave out valid spellings, such as 1e-05.
        """
        if isinstance(value, list):
            pairs = itertools.combinations(value, 2) if schema.get("uniqueItems") else ()
            return (
                _has_count(value, schema, "Items")
                and not any(same(a, b) for a, b in pairs)
                and all(self.allows(item_schema(schema, i), item) for i, item in enumerate(value))
            )
        if isinstance(value, dict):
            return (
                _has_count(value, schema, "Properties")
                and all(name in value for name in schema.get("required", []))
                and all(self.allows(schema.child("propertyNames"), name) for name in value)
                and all(self.allows(property_schema(schema, name), value[name]) for name in value)
            )
        return type_of(value) not in ("integer", "number") or within_bounds(value, schema)

    def allows(self, schema: Schema, value: Any) -> bool:
        try:
            if schema.keywords:
                self.value(both(Schema(schema.path, {"enum": [value]}), schema), 0)
        except Unsatisfiable:
            return False
        return True

    def typed(self, schema: Schema, depth: int) -> str:
        types = schema.get("type")
        if types is None:
            types = {kind for kind, keys in _HINTS.items() if schema.keywords.keys() & set(keys)}
            if not types:
                types, depth = set(TYPES if depth else TYPES[:-2]), depth - 1
        if "number" in types:
            types = types - {"integer"}
        kinds = [kind for kind in TYPES if kind in types]
        if not kinds:
            raise Unsatisfiable(f"no 'type' fits the schema at {schema.path}")
        if len(kinds) == 1:
            return self.of_type(schema, kinds[0], depth)
        options = [Schema(schema.path, schema.keywords | {"type": {kind}}) for kind in kinds]
        return self.any_of(options, depth)

    def of_type(self, schema: Schema, kind: str, depth: int) -> str:
        match kind:
            case "null":
                return "null"
            case "boolean":
                return "(?:true|false)"
            case "string":
                return _QUOTE + self.string(schema) + _QUOTE
            case "array":
                return _enclose("[]", self.items(schema, depth))
            case "object":
                listed = schema.get("properties") or schema.get("required")
                return _enclose("{}", (self.properties if listed else self.mapping)(schema, depth))
        return number_pattern(schema, integer=kind == "integer")

    def string(self, schema: Schema) -> str:
        low, high = _counts(schema, "Length")
        keyword, pattern = "pattern", schema.get("pattern")
        if (name := schema.get("format", "password")) != "password":
            if name not in _FORMATS:
                raise schema.refuse("format", f"{name!r} is not among {', '.join(_FORMATS)}")
            if pattern is not None:
                raise schema.refuse("format", "it must hold together with 'pattern'")
            keyword, pattern = "format", f"^({_FORMATS[name]})$"
        try:
            if pattern is None:
                keyword = "minLength" if high is None else "maxLength"
                return repeat(JSON_CHARACTER, low, high)
            return translate_in_json(pattern, low, high)
        except ValueError as error:
            raise schema.refuse(keyword, str(error)) from None

    def items(self, schema: Schema, depth: int) -> str:
        low, high = _counts(schema, "Items")
        listed = len(schema.get("prefixItems", []))
        # A tuple gets items past its listed ones only if the schema describes or demands them.
        if listed and "items" not in schema.keywords:
            high = max(low, listed if high is None else min(high, listed))
        patterns = []
        for i in range(listed + 1 if high is None else min(listed + 1, high)):
            try:
                patterns.append(self.value(item_schema(schema, i), depth))
            except Unsatisfiable:
                if i < low:
                    raise
                high = i
                break
        if schema.get("uniqueItems") and (high is None or high > 1):
            raise schema.refuse("uniqueItems")
        if not listed:
            return _listing("".join(patterns), low, high)
        body = ""
        if len(patterns) > listed:
            body = repeat(_COMMA + patterns.pop(), max(low - listed, 0), high and high - listed)
        for i, pattern in reversed(list(enumerate(patterns))):
            body = (_COMMA if i else "") + pattern + body
            body = body if i < low else repeat(body, 0, 1)
        return body

    def properties(self, schema: Schema, depth: int) -> str:
        if "propertyNames" in schema.keywords:
            raise schema.refuse("propertyNames", "the object also lists its properties")
        required = dict.fromkeys(schema.get("required", []))
        members = []
        for name in schema.get("properties", {}) | required:
            with contextlib.suppress(*[] if name in required else [Unsatisfiable]):
                value = self.value(property_schema(schema, name), depth)
                members.append((_constant(name) + _COLON + value, name in required))
        low, high = _counts(schema, "Properties")
        if low > max(len(required), bool(members)):
            raise schema.refuse("minProperties", "it is above the number of required properties")
        if high is not None and high < len(members):
            raise schema.refuse("maxProperties", "it is below the number of listed properties")
        if not members:
            return ""
        return _some(members) if required or low else repeat(_some(members), 0, 1)

    def mapping(self, schema: Schema, depth: int) -> str:
        low, high = _counts(schema, "Properties")
        if low > 1:
            raise schema.refuse("minProperties", "names might repeat")
        names = both(Schema(schema.path, {"type": {"string"}}), schema.child("propertyNames"))
        try:
            value = self.value(schema.child("additionalProperties"), depth)
            return _listing(self.value(names, depth) + _COLON + value, low, high)
        except Unsatisfiable:
            if low:
                raise
            return ""
