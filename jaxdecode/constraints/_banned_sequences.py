"""Token sequences that must not appear."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import require
from jaxdecode._core.placement import split_like
from jaxdecode._core.pytree import pytree, replaced
from jaxdecode._core.types import AnyArray, Sequences
from jaxdecode.constraints._arguments import entry_numbers
from jaxdecode.constraints._bits import any_of
from jaxdecode.constraints._entries import put_entries
from jaxdecode.constraints._protocol import Builtin, State, lookup
from jaxdecode.constraints._sequences import (
    SEQUENCES,
    is_listed,
    last_tokens,
    padded_left,
    push,
    read_sequences,
)


@pytree
class BannedSequences(Builtin):
    """Bans the token that would complete one of `sequences`, which may begin in the prompt.

    This is Transformers' `bad_words_ids`, except that EOS can be banned too.

    Args:
      sequences: lists of token ids, or `[S, L]` padded on the right with -1. A list of those, or
        `[B, S, L]`, gives each entry its own, and None in it bans nothing.
    """

    # [S, L] or [B, S, L], padded on the left as the history is. There -1 matches any token.
    _aligned: AnyArray

    def __init__(self, sequences: Sequences) -> None:
        if is_listed(sequences):
            ids = SEQUENCES.per_entry(sequences)
            self._aligned = padded_left(np.full((1, 1, 1), -1, np.int32) if ids is None else ids)
            return
        tokens, lengths = read_sequences(sequences)
        if not lengths.all():
            raise ValueError(f"sequences must not be empty, but sequence {lengths.argmin()} is")
        longest = lengths.max(initial=1)
        self._aligned = np.full((len(lengths), longest), -1, np.int32)
        self._aligned[np.arange(longest) >= longest - lengths[:, None]] = tokens

    @property
    def _per_entry(self) -> bool:
        return self._aligned.ndim == 3

    def _with_entries(self, slots: Array, other: Self | None) -> Self:
        if not self._per_entry:
            return self
        new = None if other is None else other._aligned
        table = put_entries("BannedSequences", self._aligned, slots, new, -1)
        return replaced(self, _aligned=padded_left(table))

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        """The entry's number, if each has its own sequences, and then the last tokens."""
        require("sequences", self._aligned, lambda ids: ids < logits_width, f"below {logits_width}")
        history = last_tokens(prompt, self._aligned.shape[-1] - 1)
        if not self._per_entry:
            return history
        entries = entry_numbers("sequences", len(self._aligned), len(prompt))
        return jnp.column_stack([split_like(entries, history), history])

    def _split(self, state: State) -> list[Array]:
        return jnp.split(state.rows, [int(self._per_entry)], axis=1)

    def _bitmask(self, state: State) -> Array:
        entries, history = self._split(state)
        aligned = lookup(self._aligned, entries[:, 0]) if self._per_entry else self._aligned
        prefixes, last = aligned[..., :-1], aligned[..., -1]
        begun = ((history[:, None] == prefixes) | (prefixes < 0)).all(-1)
        return ~any_of(jnp.where(begun, last, -1), state.words)

    def _advance(self, state: State, tokens: Array) -> Array:
        entries, history = self._split(state)
        return jnp.concatenate([entries, push(history, tokens)], axis=1)
