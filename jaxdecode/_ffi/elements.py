"""What the operations that only move elements share: any dtype, and a kept sharding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxdecode._core.checks import AnyArray, as_array, require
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


def spec_of(x: AnyArray) -> tuple[Any, ...]:
    """The Explicit mesh axes over which each axis of `x` is split."""
    return tuple(jax.typeof(x).sharding.spec)


def run_sharded(
    fn: Callable[..., Sequence[Array]], specs: Sequence[tuple[Any, ...]], *args: Any, **static: Any
) -> Sequence[Array]:
    """`fn(*args, **static)` as one program, so that its reshapes are free in an eager call too.

    On an Explicit mesh the results get `specs`, and the compiler places everything inside.
    """
    return _run_sharded(fn, tuple(specs), tuple(static.items()), *args)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_sharded(
    fn: Callable[..., Sequence[Array]], specs: tuple[Any, ...], static: tuple[Any, ...], *args: Any
) -> Sequence[Array]:
    def call(*args: Any) -> list[Array]:
        return list(fn(*args, **dict(static)))

    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return call(*args)
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=shardings)(*args)
