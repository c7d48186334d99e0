"""Turns each form of grammar into llguidance's own, and gives it a name that fits in an array."""

import hashlib
import itertools
import json
import zlib
from typing import Any
from urllib.parse import unquote

from jaxdecode.constraints._compile.schemas.loading import is_schema, load_schema
from jaxdecode.constraints._host.gbnf import from_gbnf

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


def readings(grammar: object) -> list[str]:
    """Sources for `grammar` to try in turn. Each is a JSON list of named Lark grammars."""
    if isinstance(grammar, bytes | bytearray):
        grammar = grammar.decode()
    if isinstance(grammar, str):
        grammar = grammar.removeprefix("\ufeff")
        if not grammar.lstrip().startswith("{"):
            return [json.dumps([{"lark_grammar": from_gbnf(grammar)}])]
    elif not is_schema(grammar):
        raise TypeError(
            "expected a Lark or GBNF grammar, or a JSON schema (text, a dict or a Pydantic model), "
            f"got {grammar!r:.60}"
        )
    schema = load_schema(grammar)
    if not isinstance(schema, dict):
        schema = {"allOf": [schema]}
    if isinstance(schema.get("grammars"), list):
        return [json.dumps(list(map(_as_lark, schema["grammars"])))]
    own = schema.get("x-guidance", {})
    if isinstance(own, dict) and not (
        own.get("whitespace_flexible") or "whitespace_pattern" in own
    ):
        schema = schema | {"x-guidance": LAYOUT | own}
    plain = json.dumps([_as_lark({"json_schema": schema})])
    _open_tagged_unions(schema)
    return list(dict.fromkeys([plain, json.dumps([_as_lark({"json_schema": schema})])]))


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


def _open_tagged_unions(root: dict[str, Any]) -> None:
    """Makes an `anyOf` of each `oneOf` whose objects a tag sets apart, and requires the tag.

    llguidance does not look behind a `$ref` to see that the options exclude each other.
    """
    tagged: dict[str, Any] = {}
    for node in _dicts(root):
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


def _dicts(node: object) -> list[dict[str, Any]]:
    """Every object in a schema, but for those in its constants."""
    if isinstance(node, list):
        return [found for item in node for found in _dicts(item)]
    if not isinstance(node, dict):
        return []
    return [node, *_dicts([v for k, v in node.items() if k not in ("const", "enum")])]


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
