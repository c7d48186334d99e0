"""Arrays of every dtype, and comparison by bits, for the operations that only move elements."""

import jax
import jax.numpy as jnp
import numpy as np

# One of each element size, and the narrow kinds that caches use.
DTYPES = [bool, jnp.int8, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float32, jnp.complex64]


def noise(shape, dtype=np.int32, seed=0):
    """Random finite values. XLA's CPU backend does not keep the payloads of narrow NaNs."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        return rng.integers(info.min, info.max, shape, np.int64).astype(dtype)
    values = rng.normal(0, 20, shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype)


def assert_same(actual, expected):
    """Equal in structure, shape, dtype and every bit."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(*(x.flatten().view(np.uint8) for x in (got, want)))


def both_ways(fn, x, *args):
    """`fn(x, *args)` with `x` donated, and again with `x` kept, which must stay intact."""
    donated = jax.jit(fn, donate_argnums=0)(jax.tree.map(jnp.array, x), *args)
    kept = jax.tree.map(jnp.array, x)
    result = fn(kept, *args)
    assert_same(kept, x)
    assert_same(donated, result)
    return result
