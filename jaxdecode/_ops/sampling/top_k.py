"""The best k of each row."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxdecode._core.checks import as_logits, static_int
from jaxdecode._core.rounding import as_stored
from jaxdecode._core.types import (
    Logits,
)
from jaxdecode._ffi import Implementation, Kernel
from jaxdecode._ops.sampling import ranking

MAX_K = 8192


def _gather(results: Sequence[Array], x: Array, k: int) -> tuple[Array, Array]:
    return jnp.take_along_axis(x, results[-1], -1, mode="clip"), results[-1]


_kernel = Kernel(
    "top_k",
    results=lambda x, k: (ShapeDtypeStruct((k,), x.dtype), ShapeDtypeStruct((k,), jnp.int32)),
    twin=lambda x, k: _gather(ranking.best(as_stored(x).astype(jnp.float32), k), x, k),
    smooth=_gather,
)


def top_k(x: Logits, k: int, *, implementation: Implementation = None) -> tuple[Array, Array]:
    """The `k` largest elements along the last axis, like `jax.lax.top_k` but with no full sort.

    The order is by value, descending, then by index. NaN comes first, and `-0.0` equals `0.0`.

    Args:
        x: `[..., V]` in float32, bfloat16 or float16.
        k: A static int, at most `V` and at most 8192.
        implementation: `"cuda"`, `"xla"`, or None for the kernel wherever it can run.

    Returns:
        The values, `[..., k]` in `x`'s dtype, and their int32 indices.

    Example:
        >>> values, ids = jd.top_k([1.0, 5.0, 3.0, 5.0], 3)
        >>> values.tolist(), ids.tolist()
        ([5.0, 5.0, 3.0], [1, 3, 2])
    """
    x = as_logits(x, "x")
    k = static_int("k", k, 0, min(x.shape[-1], MAX_K))
    values, indices = _kernel({"x": x}, x.ndim - 1, implementation, k=k)
    return values, indices
