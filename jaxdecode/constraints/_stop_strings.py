"""Ends a row at a string, whichever tokens spell it."""

from collections.abc import Collection, Sequence
from typing import Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.pytree import pytree, replaced, static
from jaxdecode.constraints._arguments import (
    TokenizerLike,
    blaming,
    capacity,
    entry_numbers,
    read_tokens,
)
from jaxdecode.constraints._bits import find
from jaxdecode.constraints._compile.stop_strings import holders, spellings_of
from jaxdecode.constraints._entries import put_entries
from jaxdecode.constraints._protocol import Builtin, State, lookup

Strings: TypeAlias = str | Collection[str]

MAX_BYTES = 1024
# Room for this many strings of this many bytes, so that new ones seldom recompile.
_ROOM, _ROOM_PER_ENTRY = (4, 16), (8, 32)
# The columns of the state. The text's last bytes follow.
_ENTRY, _BEGUN, _FOUND, _TAIL = range(4)
_NO_BYTE = 256


@pytree
class StopStrings(Builtin):
    """Ends a row as `STOP` at the token that completes any of `strings` in the generated text.

    The string may span tokens, lie inside one, or be the name of a special token. The row keeps
    that token whole. In `AllOf`, a string that ends where another part may not stop is forgotten.

    Args:
      strings: a string or a list of strings. A list of lists gives each entry its own, and None in
        it gives that entry none.
      tokenizer: a `tokenizers.Tokenizer` or a Transformers tokenizer.

    Example:
      >>> from tokenizers import Tokenizer, decoders, models
      >>> vocab = {token: i for i, token in enumerate(["xE", "N", "D!"])}
      >>> tokenizer = Tokenizer(models.BPE(vocab, []))
      >>> tokenizer.decoder = decoders.Fuse()
      >>> stop = jd.constraints.StopStrings(["END"], tokenizer)
      >>> state = stop.init(1, 1, 3, None, 8)
      >>> for token in range(3):
      ...     state = stop.advance(state, jnp.array([token]))
      ...     print(stop.done(state))
      [False]
      [False]
      [ True]
    """

    # If each entry has its own strings, these two lead with the entries.
    _strings: Array  # [S, W]: their bytes, padded with -1
    _holders: Array  # A packed mask of the spellings that hold one whole.
    _text: Array  # These three are the `Spellings`.
    _starts: Array
    _spellings: int = static()
    _tokenizer: bytes = static()

    def __init__(
        self, strings: Strings | Sequence[Strings | None], tokenizer: TokenizerLike
    ) -> None:
        vocabulary = read_tokens(tokenizer)
        listed = isinstance(strings, list | tuple) and not all(isinstance(s, str) for s in strings)
        with blaming("strings"):
            entries = list(map(_encoded, strings if listed else [strings]))
        count, length = _ROOM_PER_ENTRY if listed else _ROOM
        count = capacity(max(map(len, entries)), count)
        length = capacity(max((len(s) for entry in entries for s in entry), default=0), length)
        table = np.full((len(entries), count, length), -1, np.int16)
        for rows, entry in zip(table, entries, strict=True):
            for row, string in zip(rows, entry, strict=False):
                row[: len(string)] = list(string)
        spellings = spellings_of(vocabulary)
        masks = {entry: holders(spellings, entry) for entry in set(entries)}
        inside = np.stack([masks[entry] for entry in entries])

        self._strings, self._holders = (jnp.asarray(x if listed else x[0]) for x in (table, inside))
        self._text = jnp.asarray(np.frombuffer(spellings.text, np.uint8))
        self._starts = jnp.asarray(spellings.starts)
        self._spellings, self._tokenizer = spellings.run, vocabulary.digest

    @property
    def _per_entry(self) -> bool:
        return self._strings.ndim == 3

    def _with_entries(self, slots: Array, other: Self | None) -> Self:
        if not self._per_entry:
            return self
        if other is not None and other._tokenizer != self._tokenizer:
            raise ValueError("StopStrings must have the tokenizer that the sampler's has")
        strings, inside = (None, None) if other is None else (other._strings, other._holders)
        return replaced(
            self,
            _strings=put_entries("StopStrings (strings, bytes)", self._strings, slots, strings, -1),
            _holders=put_entries("StopStrings", self._holders, slots, inside, 0),
        )

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        count = len(self._strings) if self._per_entry else 1
        rest = np.array([0, 0, *[_NO_BYTE] * self._strings.shape[-1]], np.int32)
        entries = entry_numbers("strings", count, len(prompt))
        return jnp.column_stack([entries, jnp.broadcast_to(rest, (len(prompt), len(rest)))])

    def _bitmask(self, state: State) -> Array:
        return jnp.full((len(state.rows), state.words), -1, jnp.int32)

    def _advance(self, state: State, tokens: Array) -> Array:
        """A string lies within the token, or starts in the tail and ends in the token's head."""
        entries, tail = state.rows[:, _ENTRY], state.rows[:, _TAIL:]
        own = (entries,) if self._per_entry else ()
        spelling = jnp.clip(tokens, 0, self._spellings - 1)
        if len(self._starts) > self._spellings + 1:
            spelling = jnp.where(state.rows[:, _BEGUN] != 0, spelling, spelling + self._spellings)
        within, _ = find(lookup(self._holders, *own, spelling >> 5), spelling)

        start = lookup(self._starts, spelling)[:, None]
        length = lookup(self._starts, spelling + 1)[:, None] - start - 1
        width = tail.shape[1]
        places = np.arange(width, dtype=np.int32)[None]

        def read(place: Array | np.ndarray) -> Array:
            return lookup(self._text, start + place).astype(jnp.int32)

        window = jnp.concatenate([tail, jnp.where(places < length, read(places), _NO_BYTE)], 1)
        # [rows, strings, starts in the tail, bytes]
        strings = lookup(self._strings, *own) if own else self._strings[None]
        strings = strings[:, :, None].astype(jnp.int32)
        equal = (window[:, None, places.T + places] == strings) | (strings < 0)
        is_new = places[None] + (strings >= 0).sum(3, dtype=jnp.int32) > width
        found = within | (equal.all(3) & is_new).any((1, 2))

        shifted = places + length
        kept = jnp.take_along_axis(tail, shifted, 1, mode="clip")
        tail = jnp.where(shifted < width, kept, read(shifted - width))
        moved = jnp.column_stack([entries, jnp.ones_like(entries), found, tail])
        return jnp.where(tokens[:, None] < 0, state.rows, moved)

    def _done(self, state: State) -> Array:
        """Only the last token counts, so a string that did not end the row is forgotten."""
        return state.rows[:, _FOUND] != 0


def _encoded(strings: object) -> tuple[bytes, ...]:
    items = () if strings is None else [strings] if isinstance(strings, str) else strings
    if not isinstance(items, Collection) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"expected a str, a list of str or a list of those, got {strings!r:.60}")
    encoded = tuple(sorted({item.encode() for item in items}))
    for item in encoded:
        if not 0 < len(item) <= MAX_BYTES:
            raise ValueError(f"each must have 1 to {MAX_BYTES} bytes, got one of {len(item)}")
    return encoded
