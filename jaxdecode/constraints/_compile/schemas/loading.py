"""Plain JSON data from each of the forms in which a schema may be given."""

import importlib
import json
import math
import typing
from collections.abc import Mapping
from typing import Any

from jaxdecode.constraints._compile.limits import MAX_SCHEMA_NESTING, MAX_SCHEMA_VALUES

Json = Any  # What `json.loads` returns.

_TOO_DEEP = f"it is nested too deeply: more than {MAX_SCHEMA_NESTING} levels"


def is_schema(value: object) -> bool:
    """Whether `load_schema` takes its type."""
    if isinstance(value, str | bytes | bytearray | Mapping | bool) or typing.get_origin(value):
        return True
    return hasattr(value, "model_json_schema") or hasattr(value, "json_schema")


def load_schema(schema: Any) -> Json:
    """Takes a dict, JSON text, a Pydantic model or `TypeAdapter`, or a type such as `list[int]`."""
    if not is_schema(schema):
        raise TypeError(f"expected a dict, JSON text or a Pydantic model, got {schema!r:.60}")
    if typing.get_origin(schema):
        schema = importlib.import_module("pydantic").TypeAdapter(schema)
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif hasattr(schema, "json_schema"):
        schema = schema.json_schema()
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
        _drop_infinite_defaults(plain)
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


def _drop_infinite_defaults(schema: Json) -> None:
    """Pydantic writes a field's default even if it is inf or NaN, which JSON cannot hold."""
    pending = [schema]
    for node in pending:
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if isinstance(node.get("default"), float) and not math.isfinite(node["default"]):
                del node["default"]
            pending += [value for key, value in node.items() if key not in ("const", "enum")]
