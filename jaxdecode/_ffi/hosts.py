"""Refuses a host callback in a program that spans several processes.

XLA would run it in one of them alone, on rows gathered from all. Which devices a program has is
known only when it is lowered, so the check is a primitive that changes nothing.
"""

from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

_primitive = Primitive("jaxdecode_within_one_host")


def within_one_host(name: str, x: ArrayLike) -> Array:
    """`x`, for the callback that errors call `name`."""
    return jax.numpy.asarray(x) if jax.process_count() == 1 else _primitive.bind(x, name=name)


def _spans_hosts(context: Any) -> bool:
    if isinstance(context, mlir.SPMDAxisContext):
        return False  # under shard_map, each device calls its own host with its own rows
    if context.device_assignment is None:
        return bool(context.num_devices > jax.local_device_count())
    return len({device.process_index for device in context.device_assignment}) > 1


def require_one_host(name: str, ctx: Any) -> None:
    """For a lowering rule."""
    if jax.process_count() > 1 and _spans_hosts(ctx.module_context.axis_context):
        raise ValueError(
            f"{name} calls back to the host, which cannot work where a program is split over "
            "several processes. Leave it out, or run the loop under shard_map, where each process "
            "is called with its own rows"
        )


def _lower(ctx: Any, value: Any, *, name: str) -> list[Any]:
    require_one_host(name, ctx)
    return [value]


_primitive.def_impl(lambda x, name: jax.jit(lambda x: _primitive.bind(x, name=name))(x))
_primitive.def_abstract_eval(lambda x, name: x)
batching.defvectorized(_primitive)
mlir.register_lowering(_primitive, _lower)
