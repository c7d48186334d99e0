"""The Gumbel noise of `jax.random.categorical`, computed for chosen tokens alone."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode._core.checks import as_array
from jaxdecode._core.types import AnyArray
from jaxdecode._ops.sampling.ranking import pad_last

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def key_words(key: Any) -> AnyArray:
    """A typed or raw key, or an array of them, as uint32 `[..., 2]` threefry keys."""
    words = as_array("key", key)
    if jnp.issubdtype(words.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(words)
    elif words.dtype != np.uint32 or words.ndim == 0 or not _is_key_size(words.shape[-1]):
        raise TypeError(
            "key must come from jax.random.key or jax.random.PRNGKey, "
            f"got dtype {words.dtype} and shape {words.shape}"
        )
    if words.shape[-1] == 2:
        return words
    # A key of another size, such as rbg's, is hashed to a threefry key, two words at a time.
    size = words.shape[-1]
    padded = pad_last(jnp.asarray(words), max(size + size % 2, 4), 0)
    key = padded[..., 0], padded[..., 1]
    for i in range(2, padded.shape[-1], 2):
        key = _threefry(key[0], key[1], padded[..., i], padded[..., i + 1])
    return jnp.stack(key, -1)


def _is_key_size(size: int) -> bool:
    """Whether a raw key may have so many words: the usual ones, or the default generator's."""
    return size in (2, 4) or (size,) == jax.eval_shape(jax.random.PRNGKey, 0).shape


def row_counters(rows: tuple[int, ...], width: int) -> np.ndarray | None:
    """Each row's flat index in the logits, as uint32 `[..., 2]`, high word first.

    It is an operand because a kernel on one shard cannot tell where its rows lie in the whole.
    """
    if math.prod(rows) <= 1:
        return None
    start = np.arange(math.prod(rows), dtype=np.uint64).reshape(rows) * np.uint64(width)
    return np.stack([start >> np.uint64(32), start], -1).astype(np.uint32)


def _threefry(k0: Array, k1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    keys = (k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> (32 - bits))) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + np.uint32(group))
    return x0, x1


def gumbel(key: Array, counter: Array | None, ids: Array, fine: bool) -> Array:
    """The noise of tokens `ids` `[..., n]`. `fine` uses all 64 bits of the hash, not 23."""
    low = ids.astype(jnp.uint32)
    high = jnp.zeros_like(low)
    if counter is not None:
        low = low + counter[..., 1:]
        high = counter[..., :1] + (low < counter[..., 1:]).astype(jnp.uint32)
    x0, x1 = _threefry(key[..., :1], key[..., 1:], high, low)
    if fine:
        tail = (x0.astype(jnp.float32) + (x1.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
        return -jnp.log(-jnp.log1p(-jnp.minimum(tail, 1 - 2.0**-24)))
    uniform = lax.bitcast_convert_type(((x0 ^ x1) >> 9) | np.uint32(0x3F800000), jnp.float32) - 1
    return -jnp.log(-jnp.log(jnp.maximum(uniform, np.finfo(np.float32).tiny)))
