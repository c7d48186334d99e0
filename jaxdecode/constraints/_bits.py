"""Builds packed masks from token ids, with nothing as large as rows x tokens on the way."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Up to this many ids, comparing each with each word in one kernel beats a sort and a scatter.
_FUSED_IDS = 256


def _bit(tokens: Array | np.ndarray) -> Array:
    return jnp.left_shift(np.int32(1), tokens & 31)


def find(word: Array, number: Array | np.ndarray) -> tuple[Array, Array]:
    """Whether bit `number % 32` of `word` is set, and how many lower bits are."""
    bit = _bit(number)
    return word & bit != 0, lax.population_count(word & (bit - 1))


def only(tokens: Array, words: int) -> Array:
    """int32 `[..., words]` with the bit of each of `tokens [...]` set; none for a negative id."""
    word = np.arange(words, dtype=np.int32)[(None,) * tokens.ndim]
    return jnp.where(tokens[..., None] >> 5 == word, _bit(tokens[..., None]), 0)


def any_of(tokens: Array, words: int) -> Array:
    """int32 `[rows, words]` with the bits of `tokens [rows, N]` set. Ids may repeat."""
    if tokens.shape[1] <= _FUSED_IDS:
        return lax.reduce(only(tokens, words), np.int32(0), lax.bitwise_or, (1,))

    def scatter(ids: Array) -> Array:
        # A scatter can add but not OR, so each id must count once.
        ids = jnp.sort(ids)
        bits = jnp.where(ids != jnp.pad(ids[:-1], (1, 0), constant_values=-1), _bit(ids), 0)
        zeros = jnp.zeros(words, jnp.int32)
        return zeros.at[ids >> 5].add(bits, mode="drop", wrap_negative_indices=False)

    return jax.vmap(scatter)(tokens)


def is_among(tokens: Array, ids: tuple[int, ...]) -> Array:
    return (tokens[..., None] == np.array(ids, np.int32, ndmin=tokens.ndim + 1)).any(-1)
