"""Refuses a JSON schema that would crash llguidance, or get an invalid document past it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from jaxdecode.constraints._compile.schemas.nodes import Refusal
from jaxdecode.constraints._compile.schemas.references import References
from jaxdecode.constraints._host.graph import depth_first

Schema: TypeAlias = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_DATA = ("const", "enum", "default", "examples")
_UNIONS = ("anyOf", "oneOf")
_DEEPEST = 1000  # llguidance recurses through references, and crashes not far past this.


def children(node: Schema, skipped: tuple[str, ...] = ()) -> Iterator[Schema]:
    for key, value in node.items():
        if key not in (*_DATA, *skipped):
            is_map = key in _BY_NAME and isinstance(value, dict)
            members = value.values() if is_map else value if isinstance(value, list) else [value]
            yield from (member for member in members if isinstance(member, dict))


def vet(root: Schema) -> None:
    references, targets = References(root, "#", None), {}
    paths = {id(node): path for node, path, _ in references.schemas}

    def below(node: Schema) -> Iterator[Schema]:
        yield from children(node, _DEFINITIONS)
        if isinstance(reference := node.get("$ref"), str):
            with contextlib.suppress(LookupError):  # llguidance names that mistake.
                target = references.follow(reference, references.bases.get(id(node), ""))
                if target and isinstance(target.data, dict):
                    targets[id(node)], paths[id(target.data)] = target.data, target.path
                    yield target.data

    used = depth_first(root, below, _DEEPEST, f"{_DEEPEST} schemas and references")
    if (node := _open_to_repeats(used, targets)) is not None:
        why = "it needs two or more properties that are not required, whose names might repeat"
        raise Refusal("minProperties", paths.get(id(node), "#"), why)


def _listed(node: Schema, keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _least(node: Schema) -> int:
    least = node.get("minProperties")
    return least if isinstance(least, int) else 0


def _open_to_repeats(used: list[Schema], targets: dict[int, Schema]) -> Schema | None:
    """A schema whose `minProperties` llguidance would meet by counting one name twice.

    Each of `used` comes after its parts. A count is safe once some schema of the same value
    requires all but one of its names.
    """
    names: dict[int, set[str]] = {}
    sure: dict[int, float] = {}
    unsafe: dict[int, Schema] = {}
    for node in used:
        parts = [id(part) for part in (*_listed(node, "allOf"), targets.get(id(node)))]
        unions = [list(map(id, _listed(node, keyword))) for keyword in _UNIONS]
        own = set(map(str, _listed(node, "required")))
        names[id(node)] = own.union(*(names.get(part, ()) for part in parts))
        is_listed = "enum" in node or "const" in node
        sure[id(node)] = max(
            math.inf if is_listed or "object" not in str(node.get("type", "object")) else 0,
            len(names[id(node)]),
            *(sure.get(part, 0) for part in parts),
            *(min((sure.get(option, 0) for option in union), default=0) for union in unions),
        )
        inner = [unsafe[part] for group in (parts, *unions) for part in group if part in unsafe]
        if _least(worst := max([node, *inner], key=_least)) > sure[id(node)] + 1:
            unsafe[id(node)] = worst

    others = ("allOf", *_UNIONS, *_DEFINITIONS)
    values = [used[-1], *(value for node in used for value in children(node, others))]
    return next((unsafe[id(value)] for value in values if id(value) in unsafe), None)
