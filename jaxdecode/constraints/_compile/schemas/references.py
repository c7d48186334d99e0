"""Finds what a `$ref` points to, by JSON pointer, `$id` or anchor, within one document."""

from typing import NamedTuple
from urllib.parse import unquote, urljoin

from jaxdecode.constraints._compile.schemas.loading import Json

_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "extends"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_NAME_SCHEMAS = {
    *("properties", "patternProperties", "dependencies", "dependentSchemas"),
    *("$defs", "definitions"),
}


class Place(NamedTuple):
    data: Json
    path: str
    base: str  # The address against which references in it are resolved.


def _join(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    return urljoin(base, address) if address else base, unquote(fragment)


class References:
    """`draft` is 3 to 7, 2019 or 2020, or None where the schema does not say."""

    def __init__(self, root: Json, path: str, draft: int | None) -> None:
        self.draft, self.root = draft, Place(root, path, "")
        self.named: dict[tuple[str, str], Place] = {("", ""): self.root}
        self.bases: dict[int, str] = {}
        self.schemas: list[Place] = []  # All that are objects, used or not.
        pending = [self.root]
        for data, path, base in pending:
            if isinstance(data, list):
                pending += [Place(item, f"{path}/{i}", base) for i, item in enumerate(data)]
            elif isinstance(data, dict):
                self.schemas.append(Place(data, path, base))
                base = self.bases[id(data)] = self.register(Place(data, path, base))
                for key, value in data.items():
                    if key in _HOLD_SCHEMAS:
                        pending.append(Place(value, f"{path}/{key}", base))
                    elif key in _NAME_SCHEMAS and isinstance(value, dict):
                        pending += [Place(v, f"{path}/{key}/{k}", base) for k, v in value.items()]

    def register(self, place: Place) -> str:
        """Notes the names that a schema gives itself, and returns its base."""
        data, path, base = place
        own = "id" if self.draft in (3, 4) else "$id"
        hidden = "$ref" in data and (self.draft or 2020) <= 7 and data is not self.root.data
        for keyword in dict.fromkeys((own, "$id", "id")):
            if isinstance(name := data.get(keyword), str) and not hidden:
                address, anchor = _join(base, name)
                base = address if keyword == own else base
                self.named.setdefault((address, ""), Place(data, path, base))
                self.named.setdefault((address, anchor), Place(data, path, base))
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := data.get(keyword), str):
                self.named.setdefault((base, name), Place(data, path, base))
        return base

    def base_of(self, place: Place) -> str:
        return self.bases.get(id(place.data), place.base)

    def follow(self, reference: str, base: str) -> Place | None:
        """None if it points to another document. Raises `LookupError` if it points to nothing."""
        address, fragment = _join(base, reference)
        if (address, "") not in self.named:
            return None
        if not fragment.startswith("/"):
            return self.named[address, fragment]
        try:
            return self.descend(self.named[address, ""], fragment)
        except LookupError:
            # Generators of draft 4 put an `id` on every part, and still point from the root.
            if self.draft not in (3, 4):
                raise
            return self.descend(self.root, fragment)

    def descend(self, place: Place, pointer: str) -> Place:
        for part in pointer.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(place.data, list) and key.isdecimal():
                data = place.data[int(key)]
            elif isinstance(place.data, dict):
                data = place.data[key]
            else:
                raise KeyError(key)
            place = Place(data, f"{place.path}/{key}", self.base_of(place))
        return place
