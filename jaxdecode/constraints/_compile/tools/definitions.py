"""Each tool's name and schema, from the forms in which the usual APIs define them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdecode.constraints._compile.limits import MAX_TOOLS, MAX_TOOLS_TEXT
from jaxdecode.constraints._compile.schemas.loading import Json, load_schema
from jaxdecode.constraints._compile.schemas.reader import require_schema

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# With any other key beside its name, a definition that has no schema has likely misnamed it.
_OTHER_KEYS = {"name", "type", "title", "description", "strict", "annotations", "cache_control"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def read_definitions(definitions: Sequence[object]) -> dict[str, Json]:
    """The schema of each tool's arguments, by its name."""
    if not isinstance(definitions, list | tuple):
        raise TypeError(f"expected a list with an item for each tool, got {definitions!r:.60}")
    if not 1 <= len(definitions) <= MAX_TOOLS:
        raise ValueError(f"expected 1 to {MAX_TOOLS} tools, got {len(definitions):,}")
    schemas: dict[str, Json] = {}
    size = 0
    for definition in definitions:
        name, schema = _name_and_schema(definition)
        if name in schemas:
            raise ValueError(f"two tools are named {name!r:.60}")
        try:
            loaded = _NO_ARGUMENTS if schema in (None, {}) else load_schema(schema)
            schemas[name] = require_schema(loaded)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the schema of {name!r:.60}: {error}") from None
        if (size := size + len(name) + len(json.dumps(schemas[name]))) > MAX_TOOLS_TEXT:
            raise ValueError(f"their schemas take more than {MAX_TOOLS_TEXT:,} characters of JSON")
    return schemas


def _name_and_schema(definition: Any) -> tuple[str, object]:
    if isinstance(definition, type) and hasattr(definition, "model_json_schema"):
        return definition.__name__, definition
    if hasattr(definition, "model_dump"):  # As the MCP client's `Tool` is.
        definition = definition.model_dump(by_alias=True, exclude_none=True)
    if isinstance(definition, Mapping):
        definition = definition.get("function", definition)
    if not isinstance(definition, Mapping):
        raise TypeError(f"each tool must be a dict or a Pydantic model, got {definition!r:.60}")
    if not isinstance(name := definition.get("name"), str) or not name:
        raise ValueError(f"each tool must have a 'name', got {definition!r:.100}")
    if given := [definition[key] for key in _SCHEMA_KEYS if key in definition]:
        return name, next((schema for schema in given if schema is not None), None)
    if definition.keys() - _OTHER_KEYS or definition.get("type", "function") != "function":
        raise ValueError(
            f"{name!r:.60} must have its schema under one of {', '.join(map(repr, _SCHEMA_KEYS))}, "
            f"got {definition!r:.100}"
        )
    return name, None
