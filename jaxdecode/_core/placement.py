"""Keeps a strategy's arrays split over devices as its rows are."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf varies."""
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))


def vary(x: Array, axes: frozenset[Any]) -> Array:
    missing = axes - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def _row_spec(x: Array | None) -> tuple[Any, ...]:
    return () if x is None else tuple(jax.typeof(x).sharding.spec)[:1]


def split_like(x: Array, rows: Array) -> Array:
    """`x`, with its first axis split over an Explicit mesh as that of `rows` is."""
    if _row_spec(x) == _row_spec(rows):
        return x
    mesh = jax.typeof(rows if any(_row_spec(rows)) else x).sharding.mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*_row_spec(rows))))


def placed_like_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """For `function(strategy, rows, ..., **static)`, whose results lead with entries or rows.

    They come back typed as `rows` is, on an Explicit mesh and under `shard_map` alike. So a state
    keeps one type from its first step on, as a loop requires, and nothing inside, a constraint
    included, has to annotate its gathers and reshapes.
    """

    @functools.wraps(function)
    def placed(*args: Any, **static: Any) -> Any:
        arrays = [x for x in jax.tree.leaves(args) if isinstance(x, Array)]
        meshes = (jax.typeof(x).sharding.mesh for x in arrays)
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            result = function(*args, **static)
        else:
            result = _on_explicit_mesh(function, mesh, tuple(static.items()), *args)
        axes = varying_axes(arrays)
        return jax.tree.map(lambda x: vary(x, axes) if x.ndim else x, result)

    return placed


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_explicit_mesh(function: Callable[..., Any], mesh: Any, static: Any, *args: Any) -> Any:
    function = functools.partial(function, **dict(static))
    lead = _row_spec(args[1])
    with jax.sharding.use_abstract_mesh(mesh):
        auto = functools.partial(jax.sharding.auto_axes, function, axes=mesh.explicit_axes)
        shapes = jax.eval_shape(auto(out_sharding=PartitionSpec()), *args)
        out_sharding = jax.tree.map(
            lambda x: NamedSharding(mesh, PartitionSpec(*lead[: x.ndim])), shapes
        )
        return auto(out_sharding=out_sharding)(*args)
