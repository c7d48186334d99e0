"""Token sequences that must not appear."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import require
from jaxdecode._core.pytree import pytree
from jaxdecode._core.types import AnyArray
from jaxdecode.constraints._bits import any_of
from jaxdecode.constraints._protocol import Builtin, State
from jaxdecode.constraints._sequences import last_tokens, push, read_sequences


@pytree
class BannedSequences(Builtin):
    """Bans the token that would complete one of `sequences`, which may begin in the prompt.

    This is Transformers' `bad_words_ids`, except that EOS can be banned too.

    Args:
      sequences: lists of token ids, or `[S, L]` padded on the right with -1.
    """

    _aligned: AnyArray

    def __init__(self, sequences: Any) -> None:
        tokens, lengths = read_sequences(sequences)
        if not lengths.all():
            raise ValueError(f"sequences must not be empty, but sequence {lengths.argmin()} is")
        longest = lengths.max(initial=1)
        # Padded on the left, as the history is. There -1 matches any token.
        self._aligned = np.full((len(lengths), longest), -1, np.int32)
        self._aligned[np.arange(longest) >= longest - lengths[:, None]] = tokens

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        require("sequences", self._aligned, lambda ids: ids < logits_width, f"below {logits_width}")
        return last_tokens(prompt, self._aligned.shape[1] - 1)

    def _bitmask(self, state: State) -> Array:
        prefixes, last = self._aligned[:, :-1], self._aligned[:, -1]
        begun = ((state.rows[:, None] == prefixes) | (prefixes < 0)).all(-1)
        return ~any_of(jnp.where(begun, last, -1), state.words)

    def _advance(self, state: State, tokens: Array) -> Array:
        return push(state.rows, tokens)
