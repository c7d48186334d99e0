"""A type's schema, with the rules that Pydantic checks and leaves out of its own.

Whatever fits the schema then passes the type, unless a validator of the user's own refuses it.
"""

import functools
import inspect
import json
import re
import zoneinfo
from collections.abc import Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import PydanticOmit, SchemaValidator, ValidationError, to_jsonable_python

from jaxdecode.constraints._compile.patterns.agreement import only_for
from jaxdecode.constraints._compile.patterns.engines import Engine
from jaxdecode.constraints._compile.patterns.syntax import FLAGS
from jaxdecode.constraints._compile.schemas.loading import Json
from jaxdecode.constraints._compile.schemas.nodes import KEYS, as_name
from jaxdecode.constraints._compile.schemas.python import numbers, texts
from jaxdecode.constraints._compile.schemas.python.texts import Core, matching, refused

_FILES = "it depends on the file system"
# By the name of the function of Pydantic's that checks each.
_REFUSED = {
    "PathType.validate_file": ("FilePath", _FILES),
    "PathType.validate_directory": ("DirectoryPath", _FILES),
    "PathType.validate_new": ("NewPath", _FILES),
    "PathType.validate_socket": ("SocketPath", _FILES),
    "PaymentCardNumber.validate": ("PaymentCardNumber", "it has a check digit"),
    "pattern_bytes_validator": ("Pattern[bytes]", "Pydantic reads none from JSON"),
    "import_string": ("ImportString", "it depends on what is installed"),
}
_ENCODED = ("EncodedBytes.decode", "EncodedStr.decode_str")
_TIGHTER: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("gt", "ge", "min_length"), max),
    **dict.fromkeys(("lt", "le", "max_length", "max_digits", "decimal_places"), min),
}
_INNER = ("schema", "lax_schema", "strict_schema", "json_schema")
_SCALAR = {"type": ["null", "boolean", "number", "string"]}
_BYTE_SIZE = matching(r"\d{1,15}(\.\d{1,6})? ?([kKMGTP]i?B|B)?")
_LONGEST_KEY = 200  # States count the length of a name, so HttpUrl's 2083 would take too many.
_NO_CAPITALS = matching("[^A-Z]*")
_ONE_TEXT = ("int", "float", "none", "bool", "bytes", "date")  # For each value, in a set.


def _own_function(schema: Core) -> Any:
    """The validator that a schema calls, if it is Pydantic's."""
    function = schema["function"]["function"] if schema["type"].startswith("function-") else None
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return function if module.startswith("pydantic.") else None


def _name(schema: Core) -> str:
    return getattr(_own_function(schema), "__qualname__", "")


def _choices(union: Core) -> list[Core]:
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def _limited(schema: Core, limits: dict[str, Any]) -> Core:
    """Moves limits that Pydantic checks after a union or a function onto the types inside."""
    if schema["type"] == "union":
        return schema | {"choices": [_limited(choice, limits) for choice in _choices(schema)]}
    if schema["type"] == "chain":
        return schema | {"steps": [_limited(schema["steps"][0], limits), *schema["steps"][1:]]}
    inner = {key: _limited(schema[key], limits) for key in _INNER if key in schema}
    if inner and _name(schema) not in (*_ENCODED, "ByteSize._validate"):
        return schema | inner
    twice = limits.keys() & schema.keys() & _TIGHTER.keys()
    tighter = {key: _TIGHTER[key](limits[key], schema[key]) for key in twice}
    return schema | limits | tighter | {texts.CHECKED_LATER: True}


def _is_valid(validator: SchemaValidator, value: Json) -> bool:
    try:
        validator.validate_json(json.dumps(value, allow_nan=False))
    except (ValidationError, ValueError):
        return False
    return True


class _Generator(GenerateJsonSchema):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.key = False  # Whether the type is that of a dict's keys.
        self.named: dict[str, Core] = {}

    @property
    def mode(self) -> JsonSchemaMode:
        """A model's config may ask for the schema of what it writes, which it need not read."""
        return "validation"

    def field_is_present(self, field: Core) -> bool:
        return field.get("init") is not False

    def setting(self, schema: Core, name: str, in_config: str | None = None) -> Any:
        return schema.get(name, getattr(self._config, in_config or name, None))

    def generate_inner(self, schema: Core) -> Json:
        if isinstance(function := _own_function(schema), functools.partial):
            limits = {k: v for k, v in function.keywords.items() if k in (*_TIGHTER, "multiple_of")}
            schema = schema | {"schema": _limited(schema["schema"], limits)} if limits else schema
        if "ref" in schema:
            self.named[schema["ref"]] = schema
        try:
            found = super().generate_inner(schema)
        except PydanticOmit:
            if not (schema["type"].endswith("-field") and self.field_is_required(schema, True)):
                raise
            return refused("SkipJsonSchema", "it hides a field that has no default")
        # The rules of a key go beside its reference, since values may share the definition.
        target = self.named.get(schema.get("schema_ref"), schema) if self.key else schema
        if rules := self.rules(target):
            own = self.resolve_ref_schema(found) if "ref" in schema and not self.key else found
            own["allOf"] = [*own.get("allOf", ()), rules]
        return found

    def rules(self, schema: Core) -> Json:
        """What to add to Pydantic's schema, once the type's own hooks have made it."""
        kind, name = schema["type"], _name(schema)
        if name in _REFUSED:
            return refused(*_REFUSED[name])
        if name in ("EmailStr._validate", "NameEmail._validate"):
            return texts.email(name.startswith("Name"))
        if name in _ENCODED:
            encoding = _own_function(schema).__self__.encoder.get_json_format()
            known = encoding in ("base64", "base64url")
            return known and texts.encoded(encoding, schema, name == _ENCODED[1])
        if name == "ByteSize._validate":
            limits = {key: schema[key] for key in (*texts.BOUNDS, "multiple_of") if key in schema}
            number = self.int_schema({"type": "int", **limits})  # type: ignore[typeddict-item]
            return number if limits else {"anyOf": [number, _BYTE_SIZE]}
        if name == "validate_str_is_valid_iana_tz":
            return {"enum": sorted(zoneinfo.available_timezones())}
        if kind == "lax-or-strict":  # SecretBytes makes its schema without the limits.
            inner = schema["strict_schema"].get("json_schema", {}).get("schema", {})
            return inner.get("type") == "bytes" and "max_length" in inner and matching(texts.ASCII)
        if kind == "float":
            return numbers.floating(schema, self.setting(schema, "allow_inf_nan") is False)
        if kind in ("literal", "enum"):
            return self.listed(schema)
        if kind == "json":
            return refused("Json", "it is JSON inside a string. Use the type that it holds")
        if kind == "is-subclass":
            return refused("type", "JSON cannot hold a class")
        if kind == "complex":
            return matching(texts.COMPLEX)
        if schema.get("custom_error_type") == "is_hashable":
            return _SCALAR
        return self.alias(schema) if kind.endswith("-field") else None

    def listed(self, schema: Core) -> Json:
        """Pydantic lists the JSON of each member, but does not read all of those back."""
        own = {key: value for key, value in schema.items() if key not in ("ref", "metadata")}
        members = schema.get("expected") or schema["members"]
        values = [to_jsonable_python(member) for member in members]
        if all(isinstance(member, str) for member in members):
            return None
        validator = SchemaValidator({"type": "dict", "keys_schema": own} if self.key else own)
        kept = [
            value
            for value in values
            if _is_valid(validator, {as_name(value): 0} if self.key else value)
        ]
        if not kept:
            name = schema["cls"].__name__ if "cls" in schema else "Literal"
            return refused(name, f"Pydantic reads none of {members!r:.60} from JSON here")
        return {"enum": kept} if len(kept) < len(values) else None

    def alias(self, schema: Core) -> Json:
        paths = schema.get("validation_alias")
        by_name = any(self.setting({}, key) for key in ("populate_by_name", "validate_by_name"))
        if not isinstance(paths, list) or by_name:
            return None
        if any(isinstance(path, list) and len(path) == 1 for path in paths):
            return None
        return refused("AliasPath", "its schema does not follow the path")

    def str_schema(self, schema: Core) -> Json:
        found, pattern = super().str_schema(schema), schema.get("pattern")
        if isinstance(pattern, re.Pattern):
            flags = "".join(name for name, flag in FLAGS.items() if pattern.flags & flag & ~re.U)
            found["pattern"] = only_for(
                Engine.PYTHON, f"(?{flags})" * bool(flags) + pattern.pattern
            )
        elif pattern:
            python = self.setting(schema, "regex_engine") == "python-re"
            found["pattern"] = only_for(Engine.PYTHON if python else Engine.RUST, pattern)
        rules = [matching(texts.ASCII)] if schema.get("ascii_only") else []
        strips = self.setting(schema, "strip_whitespace", "str_strip_whitespace")
        if strips and (pattern or found.get("minLength")):
            rules.append(matching(texts.STRIPPED))
        return found | ({"allOf": rules} if rules else {})

    def chain_schema(self, schema: Core) -> Json:
        """After a function, a string's rules become steps of their own."""
        steps = [step["schema"] for step in schema["steps"][1:] if _own_function(step)]
        rules = {k: v for step in steps if step["type"] == "str" for k, v in step.items()}
        found = super().chain_schema(schema)
        return {"allOf": [found, self.str_schema(rules)]} if rules else found

    def bytes_schema(self, schema: Core) -> Json:
        if (encoding := self.setting({}, "val_json_bytes")) in ("base64", "hex"):
            return texts.encoded(encoding.replace("64", "64url"), schema)
        found = super().bytes_schema(schema)
        return found | matching(texts.ASCII) if "max_length" in schema else found

    def decimal_schema(self, schema: Core) -> Json:
        return numbers.decimal(schema)

    def fraction_schema(self, schema: Core) -> Json:
        return numbers.fraction(schema)

    def timedelta_schema(self, schema: Core) -> Json:
        return numbers.duration(schema, bool(self.setting(schema, "strict")))

    def date_schema(self, schema: Core) -> Json:
        return texts.moment(schema)

    time_schema = datetime_schema = date_schema

    def url_schema(self, schema: Core) -> Json:
        if self.key and schema.get("max_length", 0) > _LONGEST_KEY:
            schema = schema | {"max_length": _LONGEST_KEY}
        return texts.url(schema)

    multi_host_url_schema = url_schema

    def counted(self, schema: Core, part: str, found: Json) -> Json:
        """`min_length` counts a set's items, or a dict's keys, once they are parsed."""
        if schema.get("min_length", 0) < 2:
            return found
        if (rules := self.distinct(schema.get(part, {"type": "any"}))) is None:
            why = "under its min_length, two different texts could be one value once parsed"
            return refused("dict" if self.key else "set", why)
        return {"allOf": [found, rules]} if rules else found

    def distinct(self, schema: Core) -> Json:
        """Rules under which different texts are different values, or None if none are known."""
        schema = self.named.get(schema.get("schema_ref"), schema)
        kind = schema["type"]
        if kind == "uuid" or _name(schema) == "EmailStr._validate":
            return _NO_CAPITALS
        if kind == "nullable" or ("schema" in schema and not _own_function(schema)):
            rules = self.distinct(schema["schema"])
            return rules and {"anyOf": [rules, {"type": "null"}]}
        if kind == "str":
            if any(self.setting(schema, f"to_{x}", f"str_to_{x}") for x in ("lower", "upper")):
                return None
            strips = self.setting(schema, "strip_whitespace", "str_strip_whitespace")
            return matching(texts.STRIPPED) if strips else {}
        if kind in ("literal", "enum"):
            members = schema.get("expected") or schema["members"]
            return {} if len(set(members)) == len(members) else None
        if kind == "union":
            return {} if all(map(self.is_plain, _choices(schema))) else None
        if self.key:  # A name may spell a number with a point in several ways.
            return {} if kind in ("int", "bool", "date", "any") else None
        if kind in ("decimal", "fraction"):
            return {"type": "number"}
        if kind == "any":
            return {"type": ["null", "number", "string"]}  # True would equal 1.
        return {} if kind in _ONE_TEXT else None

    def is_plain(self, schema: Core) -> bool:
        """Whether its values are equal just where JSON's are, which True and 1 are not."""
        has_flags = any(isinstance(value, bool) for value in schema.get("expected", ()))
        is_known = schema["type"] in ("int", "float", "str", "literal") and not has_flags
        return is_known and self.distinct(schema) == {}

    def set_schema(self, schema: Core) -> Json:
        found = super().set_schema(schema)
        found["items"] = self.counted(schema, "items_schema", found["items"] or _SCALAR)
        return found

    frozenset_schema = set_schema

    def dict_schema(self, schema: Core) -> Json:
        found = super().dict_schema(schema)
        if "patternProperties" in found:
            found["additionalProperties"] = False
        self.key = True
        keys = self.generate_inner(schema.get("keys_schema", {"type": "any"}))
        keys = self.counted(schema, "keys_schema", keys)
        self.key = False
        return found | ({} if keys in ({}, {"type": "string"}) else {KEYS: keys})

    frozendict_schema = ordered_dict_schema = counter_schema = dict_schema


def schema_of(source: Any) -> Json:
    """Takes a model, a `TypeAdapter` or a type."""
    try:
        if hasattr(source, "model_json_schema"):
            make = source.model_json_schema
        else:
            make = getattr(source, "json_schema", None) or pydantic.TypeAdapter(source).json_schema
        # A class may have a method of its own, which takes no generator.
        taken = inspect.signature(make).parameters.values()
        if any(p.name == "schema_generator" or p.kind is p.VAR_KEYWORD for p in taken):
            return make(schema_generator=_Generator)
        return make()
    except pydantic.PydanticUserError as error:
        raise TypeError(f"Pydantic has no schema for {source!r:.60}: {error.message}") from None
