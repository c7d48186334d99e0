"""What the operations that only move elements share: they take any dtype."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import as_array, require
from jaxdecode._core.types import AnyArray
from jaxdecode._ffi import Implementation

# For `Kernel(from_bytes=...)`. A kernel gains under 1 µs a megabyte, and its launch costs about 2.
LARGE, NEVER = 2**23, float("inf")


def is_key(x: AnyArray) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def plain(x: Array) -> Array:
    """`x` in a dtype that a kernel can take. Typed keys gain a last axis."""
    return jax.random.key_data(x) if is_key(x) else x


def typed_as(original: Array, x: Array) -> Array:
    """Undoes `plain`."""
    if is_key(original):
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(original))
    return x


def for_dtype(x: AnyArray, implementation: Implementation) -> Implementation:
    """XLA packs elements narrower than a byte, so it alone can move them."""
    packed = not is_key(x) and x.dtype != bool and jax.dtypes.itemsize_bits(x.dtype) < 8
    return "xla" if packed else implementation


def as_element(name: str, value: Any, like: AnyArray) -> AnyArray:
    """`value` in the dtype of `plain(like)`. A host value must survive the cast to an integer."""
    dtype = np.dtype(np.uint32) if is_key(like) else jax.dtypes.canonicalize_dtype(like.dtype)
    array = as_array(name, value)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
        if not jnp.issubdtype(dtype, jnp.inexact):
            require(name, array, lambda x: cast == x, f"a value that {dtype} can hold")
    return cast
