"""The masks near the end of a JSON string that has a `maxLength`, without asking llguidance.

There llguidance reads every long token as far as the limit before it bans it, which takes as long
as a hundred other masks. But if only its length restricts a string, then each character written
just bans the tokens that no longer fit. So one of its masks gives all the later ones.
"""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from jaxdecode.constraints._compile.vocabulary import pack
from jaxdecode.constraints._host.schemas import ESCAPES
from jaxdecode.constraints._host.sources import LAYOUT, SCHEMA_RULE

_NEAR = 32  # With room for this many characters, llguidance's own masks are quick.
_QUOTE, _FILLERS = b'"', "~^|`@"
_CHARACTER = re.compile(rb'\\u[0-9a-fA-F]{0,4}|\\.?|[^"\\][\x80-\xbf]*', re.DOTALL)
_INSIDE = re.compile(rb'(?:\\.?|[^"\\])*', re.DOTALL)
_PLAIN = re.compile(rb'[^"\\]+')
# In a schema without these keywords, only its length can restrict a string.
_OTHER_RULES = {
    *("pattern", "format", "patternProperties", "propertyNames", "oneOf", "not", "if"),
    *("contains", "uniqueItems", "dependencies", "dependentSchemas", "unevaluatedProperties"),
}
_NO_STRINGS = [{"type": name} for name in ("null", "boolean", "integer", "number")]


class Room(NamedTuple):
    """A place between two characters of a string that may end there."""

    mask: np.ndarray  # llguidance's, from here or from earlier in the string
    characters: int


class Lengths:
    """What a vocabulary's tokens add to a JSON string."""

    def __init__(self, pieces: list[bytes | None]) -> None:
        counts = np.array([_count(piece or b"") for piece in pieces])
        self._fitting = [pack(counts <= room) for room in range(_NEAR)]
        # 0 for a token that may end the string, or stop within a character or an escape.
        self._plain = (counts * [_is_plain(piece or b"") for piece in pieces]).tolist()
        self.single = {piece: i for i, piece in enumerate(pieces) if piece and len(piece) == 1}

    def after(self, room: Room, token: int) -> tuple[bytes, Room] | None:
        """The mask and the room after an allowed token, unless llguidance has to tell."""
        if not (count := self._plain[token]):
            return None
        left = room.characters - count
        return (room.mask & self._fitting[left]).tobytes(), Room(room.mask, left)


class Probe(NamedTuple):
    """Finds a string's room by trying a filler: a character that none of the constants has."""

    fillers: list[int]
    quote: int

    def room(self, matcher: Any, mask: bytes) -> Room | None:
        """None outside a string, before its `minLength`, and far from its `maxLength`."""
        filler, quote = self.fillers[0], self.quote
        if not mask[filler >> 3] >> (filler & 7) & mask[quote >> 3] >> (quote & 7) & 1:
            return None
        # Names of properties have no length limit, so they take every filler and give None.
        characters = matcher.validate_tokens(self.fillers)
        return Room(np.frombuffer(mask, np.int32), characters) if characters < _NEAR else None

    @staticmethod
    def of(source: str, lengths: Lengths) -> "Probe | None":
        # A Lark grammar may hold a schema too, whose text need not be as `json` writes it.
        spelled = (char for char in _FILLERS if f"u{ord(char):04x}" not in source.lower())
        unused = (lengths.single.get(char.encode()) for char in spelled if char not in source)
        filler = next((token for token in unused if token is not None), None)
        if filler is None or _QUOTE not in lengths.single:
            return None
        return Probe([filler] * _NEAR, lengths.single[_QUOTE])


def has_plain_strings(source: str) -> bool:
    """Whether a source is a schema that limits some string's length, and no string otherwise."""
    first, *others = json.loads(source)
    if others or not first["lark_grammar"].startswith(SCHEMA_RULE):
        return False
    try:
        nodes = [json.loads(first["lark_grammar"].removeprefix(SCHEMA_RULE))]
    except ValueError:
        return False
    limited = False
    for node in nodes:
        if isinstance(node, dict):
            options = node["anyOf"] if isinstance(node.get("anyOf"), list) else []
            is_union = sum(option not in _NO_STRINGS for option in options) > 1
            is_usual = node.get("x-guidance", LAYOUT) in (LAYOUT, LAYOUT | ESCAPES)
            if is_union or node.keys() & _OTHER_RULES or not is_usual:
                return False
            limited |= "maxLength" in node
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return limited


def _count(piece: bytes) -> int:
    """The characters that a token begins before it ends the string."""
    inside = _INSIDE.match(piece)
    return len(_CHARACTER.findall(inside[0])) if inside else 0


def _is_plain(piece: bytes) -> bool:
    return bool(_PLAIN.fullmatch(piece)) and piece.decode(errors="ignore").encode() == piece
