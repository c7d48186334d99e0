"""Sends many small arrays between the host and the device at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode._core.pytree import pytree, static
from jaxdecode._core.types import AnyArray, PyTree


@pytree
class Packed:
    """A tree with its small leaves joined in one array, so that one transfer carries them all."""

    words: AnyArray
    others: list[PyTree]
    forms: tuple[Any, ...] = static()  # the shape and dtype of each leaf that is in `words`
    structure: Any = static()

    @classmethod
    def of(cls, tree: PyTree, on_device: bool = False) -> "Packed":
        """Joins the 32-bit leaves that are in NumPy, or those that are `on_device`."""
        xp, kind = (jnp, jax.Array) if on_device else (np, np.ndarray)
        leaves, structure = jax.tree.flatten(tree)
        packs = [isinstance(x, kind) and x.itemsize == 4 for x in leaves]
        pairs = list(zip(leaves, packs, strict=True))
        words = [x.ravel().view(np.int32) for x, packed in pairs if packed]
        return cls(
            xp.concatenate([*words, np.zeros(1, np.int32)]),
            [None if packed else x for x, packed in pairs],
            tuple((x.shape, x.dtype) if packed else None for x, packed in pairs),
            structure,
        )

    def unpack(self) -> PyTree:
        leaves, end = list(self.others), 0
        for i, form in enumerate(self.forms):
            if form is not None:
                begin, end = end, end + math.prod(form[0])
                leaves[i] = self.words[begin:end].view(form[1]).reshape(form[0])
        return jax.tree.unflatten(self.structure, leaves)
