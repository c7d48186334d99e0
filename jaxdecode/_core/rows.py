"""For pytrees whose leaves lead with the rows, as a constraint's state does."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecode._core.types import PyTree


def select_rows(mask: Array, new: PyTree, old: PyTree) -> PyTree:
    """For each leaf, the rows of `new` where `mask` holds and those of `old` elsewhere."""
    return jax.tree.map(
        lambda x, y: jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, y),
        new,
        old,
    )
