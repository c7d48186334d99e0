"""The bytes that each token of a tokenizer stands for."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from jaxdecode.constraints._arguments import eos_ids

_EOS_NAMES = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
)

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """Each token's bytes, by id; None for EOS, other special tokens and unused ids."""

    pieces: list[bytes | None]
    # SentencePiece decoders drop the space that opens a text, so its first token reads differently.
    first_pieces: list[bytes | None]
    eos: tuple[int, ...]
    special: dict[int, str]

    @functools.cached_property
    def largest_id(self) -> int:
        """The largest id that a constraint can allow."""
        return max(*self.eos, *(i for i, piece in enumerate(self.pieces) if piece is not None), 0)


def read_vocabulary(tokenizer: Any, eos_id: Any) -> Vocabulary:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise TypeError(
            "tokenizer must be a tokenizers.Tokenizer or a Transformers tokenizer backed by one, "
            f"got {type(tokenizer).__module__}.{type(tokenizer).__name__}"
        )
    if eos_id is None:
        eos_id = getattr(tokenizer, "eos_token_id", None)
    return _parse(backend.to_str(), None if eos_id is None else eos_ids(eos_id))


@functools.lru_cache(maxsize=4)
def _parse(text: str, eos: tuple[int, ...] | None) -> Vocabulary:
    spec = json.loads(text)
    model, added = spec["model"], spec.get("added_tokens") or []
    if isinstance(model["vocab"], dict):
        names = {i: name for name, i in model["vocab"].items()}
    else:
        names = {i: name for i, (name, _) in enumerate(model["vocab"])}
    names |= {token["id"]: token["content"] for token in added}
    special = {token["id"]: token["content"] for token in added if token["special"]}

    eos = eos or tuple(sorted(i for i in special if names[i] in _EOS_NAMES))
    if not eos:
        raise ValueError("eos_id must be given: the tokenizer has no known end-of-text token")
    size = max(names) + 1
    if eos[-1] >= size:
        raise ValueError(f"eos_id must be below the tokenizer's {size} tokens, got {eos[-1]}")
    for i in (*special, *eos, model.get("unk_id")):
        names.pop(i, None)
    names = {i: name for i, name in names.items() if name and name != model.get("unk_token")}

    spell = _speller(spec.get("decoder"))
    pieces, first_pieces = (
        [spell(names[i], first) if i in names else None for i in range(size)]
        for first in (False, True)
    )
    return Vocabulary(pieces, first_pieces, eos, special)


def _steps(decoder: dict[str, Any] | None) -> list[dict[str, Any]]:
    if decoder is None:
        return [{"type": "no decoder"}]
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    return [decoder]


def _speller(decoder: dict[str, Any] | None) -> Callable[[str, bool], bytes]:
    """A function from a token's name, and whether it opens the text, to its bytes."""
    steps = _steps(decoder)

    def spell(name: str, first: bool) -> bytes:
        piece, fused = name.encode(), False
        for step in steps:
            match step:
                case {"type": "ByteLevel"}:
                    if all(char in _BYTE_OF for char in piece.decode()):
                        piece = bytes(_BYTE_OF[char] for char in piece.decode())
                    fused = True
                case {"type": "Metaspace", "replacement": mark}:
                    dropped = first and step.get("prepend_scheme") != "never"
                    piece = piece.replace(mark.encode(), b"" if dropped else b" ")
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    piece = piece.replace(old.encode(), new.encode())
                case {"type": "ByteFallback"}:
                    if re.fullmatch(rb"<0x[0-9A-Fa-f]{2}>", piece):
                        piece = bytes([int(piece[3:5], 16)])
                case {"type": "Fuse"}:
                    fused = True
                case {"type": "Strip", "content": mark, "start": 0 | 1 as count, "stop": 0}:
                    if first or not fused:
                        piece = piece.removeprefix(mark.encode() * count)
                case _:
                    raise ValueError(
                        "tokenizer must have a byte-level or SentencePiece decoder, "
                        f"got {step['type']}"
                    )
        return piece

    return spell
