"""Plain JSON data from each of the forms in which a schema may be given."""

import importlib.util
import json
import typing
from collections.abc import Mapping
from typing import Any

from jaxdecode.constraints._compile.limits import MAX_SCHEMA_NESTING, MAX_SCHEMA_VALUES

Json = Any  # What `json.loads` returns.

_TOO_DEEP = f"it is nested too deeply: more than {MAX_SCHEMA_NESTING} levels"


def _is_type(value: object) -> bool:
    """A class, or what `typing` makes, such as `list[int]`, a `NewType` or an alias."""
    of_typing = type(value).__module__ in ("typing", "typing_extensions")
    return isinstance(value, type) or of_typing or typing.get_origin(value) is not None


def is_pydantics(value: object) -> bool:
    return _is_type(value) or hasattr(value, "model_json_schema") or hasattr(value, "json_schema")


def is_schema(value: object) -> bool:
    """Whether `load_schema` takes its type."""
    return isinstance(value, str | bytes | bytearray | Mapping | bool) or is_pydantics(value)


def load_schema(schema: Any) -> Json:
    """Takes a dict, JSON text, a Pydantic model or `TypeAdapter`, or a type such as `list[int]`."""
    if not is_schema(schema):
        raise TypeError(
            f"expected a dict, JSON text, a Pydantic model or a type, got {schema!r:.60}"
        )
    if is_pydantics(schema):
        if not importlib.util.find_spec("pydantic"):
            raise ImportError(f"the schema of {schema!r:.60} needs Pydantic: pip install pydantic")
        schema = importlib.import_module(f"{__package__}.python.generator").schema_of(schema)
    elif isinstance(schema, str | bytes | bytearray):
        try:
            # Given bytes, `json` reads past a byte order mark.
            schema = json.loads(schema.encode() if isinstance(schema, str) else schema)
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        except ValueError as error:
            raise ValueError(f"not valid JSON: {error}") from None
    _check_size(schema)
    try:
        plain = json.loads(json.dumps(dict(schema) if isinstance(schema, Mapping) else schema))
        _drop_infinite_notes(plain)
        json.dumps(plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    return plain


def _check_size(schema: object) -> None:
    level, count = [schema], 0
    for _ in range(MAX_SCHEMA_NESTING + 1):
        below: list[object] = []
        for node in level:
            if isinstance(node, Mapping | list | tuple):
                if (count := count + len(node)) > MAX_SCHEMA_VALUES:
                    raise ValueError(f"it is too large: more than {MAX_SCHEMA_VALUES:,} values")
                below += node.values() if isinstance(node, Mapping) else node
        if not (level := below):
            return
    raise ValueError(_TOO_DEEP)


def _drop_infinite_notes(schema: Json) -> None:
    """Pydantic writes defaults and examples even if they hold inf or NaN, which JSON cannot."""
    pending = [schema]
    for node in pending:
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            for key, value in node.items():
                if key in ("default", "example", "examples"):
                    node[key] = json.loads(json.dumps(value), parse_constant=lambda _: None)
                elif key in ("properties", "$defs") and isinstance(value, dict):
                    pending += value.values()
                elif key not in ("const", "enum"):
                    pending.append(value)
