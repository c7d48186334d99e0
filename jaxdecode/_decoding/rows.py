"""Helpers for arrays that lead with the batch entries, or with their rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this many elements, a pass over a whole buffer is cheaper than a kernel of its own.
_FUSED_SIZE = 2**16


def per_row(value: Any, width: int, core_ndim: int = 0) -> Any:
    """Repeats each entry's value for its `width` rows. A value shared by all stays shared."""
    if value is None or value.ndim == core_ndim:
        return value
    return value[0] if len(value) == 1 else jnp.repeat(value, width, axis=0)


def select_rows(mask: Array, new: Any, old: Any) -> Any:
    """For each leaf, the rows of `new` where `mask` holds and those of `old` elsewhere."""
    return jax.tree.map(
        lambda x, y: jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - 1)), x, y), new, old
    )


def take(x: Array, index: Array) -> Array:
    """`x[b, index[b, ...]]` for each entry `b`. The indices must be in range."""
    return jax.vmap(
        lambda row, i: row.at[i].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )(x, index)


def take_rows(tree: Any, index: Array, width: int) -> Any:
    """From leaves of `B * width` rows, the rows `b * width + index[b, n]`."""

    def gather(x: Array) -> Array:
        rest = x.shape[1:]
        return take(x.reshape(len(index), width, *rest), index).reshape(index.size, *rest)

    return jax.tree.map(gather, tree)


def write_column(buffer: Array, column: Array, value: Array) -> Array:
    """Sets `buffer[r, column[r]] = value[r]`, and drops a write past the end."""
    if buffer.size <= _FUSED_SIZE:
        columns = lax.broadcasted_iota(jnp.int32, buffer.shape, 1)
        here = columns == lax.broadcast_in_dim(column, buffer.shape, (0,))
        return jnp.where(here, value[:, None], buffer)
    return jax.vmap(lambda row, i, x: row.at[i].set(x, mode="drop", wrap_negative_indices=False))(
        buffer, column, value
    )


def append(
    buffers: Sequence[Array], column: Array, mask: Array, values: Sequence[Array]
) -> list[Array]:
    """`write_column` for several buffers `[rows, T]`, in the rows where `mask` holds.

    The first buffer holds token ids, and -1 from `column` on. The others hold 0 from there.
    """
    tokens = write_column(buffers[0], column, jnp.where(mask, values[0], -1))
    others = zip(buffers[1:], values[1:], strict=True)
    if tokens.size > _FUSED_SIZE:
        return [tokens, *(write_column(old, column, jnp.where(mask, x, 0)) for old, x in others)]
    # XLA joins the writes in one kernel only if they read one array, and a lone row's `column`
    # counts as a scalar.
    here = tokens != buffers[0]
    return [tokens, *(jnp.where(here, x[:, None], old) for old, x in others)]
