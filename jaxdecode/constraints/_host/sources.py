"""Turns each form of grammar into llguidance's own, and gives it a name that fits in an array."""

import hashlib
import json
import zlib
from typing import Any, NamedTuple

from jaxdecode.constraints._compile.schemas.loading import is_pydantics, is_schema, load_schema
from jaxdecode.constraints._compile.schemas.reader import require_schema
from jaxdecode.constraints._compile.vocabulary import Vocabulary
from jaxdecode.constraints._host.gbnf import lexemes, syntax
from jaxdecode.constraints._host.lark import mended
from jaxdecode.constraints._host.python_types import restate_rules
from jaxdecode.constraints._host.schemas import open_tagged_unions, tightened

KEY_BYTES = 12
SCHEMA_RULE = "start: %json "

# As in JsonSchema. Given free white space, a model can spend its whole budget on it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# A key may live on in any array on a device, so no source can ever be dropped.
_SOURCES: dict[bytes, bytes] = {}


def register(source: str) -> bytes:
    """The key by which `source_of` finds it. It is the same in every process."""
    key = hashlib.blake2b(source.encode(), digest_size=KEY_BYTES).digest()
    _SOURCES[key] = zlib.compress(source.encode())
    return key


def source_of(key: bytes) -> str:
    if key not in _SOURCES:
        raise ValueError("this Grammar was neither built nor unpickled in this process")
    return zlib.decompress(_SOURCES[key]).decode()


class Readings(NamedTuple):
    """Sources for a grammar. Each is a JSON list of named Lark grammars."""

    tries: list[str]  # The first that compiles is used.
    written: str | None = None  # If none does, its error is the one that quotes the user's text.


def readings(grammar: object, vocabulary: Vocabulary) -> Readings:
    if isinstance(grammar, bytes | bytearray):
        grammar = grammar.decode()
    if isinstance(grammar, str):
        grammar = grammar.removeprefix("\ufeff")
        if not grammar.lstrip().startswith("{"):
            if not syntax.is_gbnf(grammar):
                return _of_lark([{"lark_grammar": grammar}])
            lark = lexemes.to_lark(syntax.read(grammar, vocabulary))
            return Readings([json.dumps([{"lark_grammar": lark}])])
    elif not is_schema(grammar):
        raise TypeError(
            "expected a Lark or GBNF grammar, or a JSON schema (text, a dict or a Pydantic model), "
            f"got {grammar!r:.60}"
        )
    schema = load_schema(grammar)
    if not isinstance(schema, dict):
        schema = {"allOf": [schema]}
    if isinstance(schema.get("grammars"), list):
        return _of_lark(list(map(_as_lark, schema["grammars"])))
    require_schema(schema)
    if is_pydantics(grammar):
        restate_rules(schema)
    own = schema.get("x-guidance", {})
    if isinstance(own, dict) and not (
        own.get("whitespace_flexible") or "whitespace_pattern" in own
    ):
        schema = schema | {"x-guidance": LAYOUT | own}
    schema = tightened(schema)
    plain = json.dumps([_as_lark({"json_schema": schema})])
    open_tagged_unions(schema)
    return Readings(list(dict.fromkeys([plain, json.dumps([_as_lark({"json_schema": schema})])])))


def _of_lark(items: list[dict[str, Any]]) -> Readings:
    fixed = [
        item | {"lark_grammar": mended(item["lark_grammar"], is_outermost=not i)}
        for i, item in enumerate(items)
    ]
    return Readings([json.dumps(fixed)], json.dumps(items))


def _as_lark(item: object) -> dict[str, Any]:
    """One of llguidance's `grammars`."""
    if isinstance(item, dict) and isinstance(item.get("lark_grammar"), str):
        return item
    if not isinstance(item, dict) or item.get("json_schema") is None:
        raise ValueError(
            f"each of 'grammars' needs a lark_grammar or json_schema, got {item!r:.60}"
        )
    lark = SCHEMA_RULE + json.dumps(item["json_schema"])
    return {"name": item.get("name"), "lark_grammar": lark}
