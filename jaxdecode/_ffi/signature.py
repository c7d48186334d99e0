"""The static half of a call to a kernel, and the shapes that follow from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import PartitionSpec


def reshaped(aval: Any, shape: Sequence[int], dtype: Any = None) -> Any:
    """`aval` with another shape, keeping its mesh and the axes it varies over under shard_map."""
    return aval.update(
        shape=tuple(shape),
        dtype=np.dtype(dtype or aval.dtype),
        weak_type=False,
        sharding=aval.sharding.update(spec=PartitionSpec()),
    )


def with_row_axis(arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Puts `vmap`'s axis first. An array that the map shares gets one of size 1."""
    return [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    absent: tuple[str, ...]
    static: tuple[tuple[str, Any], ...]
    batch_ndim: int
    implementation: str | None

    def with_row_axis(self) -> "Signature":
        return dataclasses.replace(self, batch_ndim=self.batch_ndim + 1)

    def rows(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape[: self.batch_ndim] for x in operands))

    def keywords(self, operands: Sequence[Any]) -> dict[str, Any]:
        given = dict(zip(self.names, operands, strict=True))
        return given | dict.fromkeys(self.absent) | dict(self.static)

    def cores(self, operands: Sequence[Any]) -> dict[str, Any]:
        """A shape rule's arguments."""
        return self.keywords(
            [ShapeDtypeStruct(x.shape[self.batch_ndim :], x.dtype) for x in operands]
        )

    def result_avals(
        self, rule: Callable[..., Sequence[ShapeDtypeStruct]], avals: Sequence[Any]
    ) -> list[Any]:
        rows = self.rows(avals)
        return [reshaped(avals[0], rows + r.shape, r.dtype) for r in rule(**self.cores(avals))]

    def broadcast_first(self, arrays: Sequence[Array]) -> list[Array]:
        first, *rest = arrays
        return [jnp.broadcast_to(first, self.rows(arrays) + first.shape[self.batch_ndim :]), *rest]
