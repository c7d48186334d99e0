"""Checks of the arguments that only the strategies and the loop take."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxdecode._core.checks import (
    AnyArray,
    Parameter,
    as_array,
    as_float32,
    as_padded_ids,
    as_prompt_ids,
    require,
)

_PROTOCOL = ("init", "bitmask", "advance", "done")


@dataclasses.dataclass(frozen=True)
class Option:
    """A strategy's numbers: one value of `core_ndim` axes for all entries, or one for each."""

    check: Callable[[Any], Any]
    core_ndim: int = 0

    def normalise(self, name: str, value: Any) -> Any:
        array = None if value is None else self.check(value)
        if array is not None and not self.core_ndim <= array.ndim <= self.core_ndim + 1:
            shared = f"{self.core_ndim}-D" if self.core_ndim else "a scalar"
            raise ValueError(
                f"{name} must be {shared}, or {self.core_ndim + 1}-D with the batch entries first, "
                f"got shape {array.shape}"
            )
        return array

    def check_batch(self, name: str, array: Any, batch_size: int) -> None:
        if array is not None and array.ndim > self.core_ndim and len(array) not in (1, batch_size):
            raise ValueError(
                f"{name} must hold one value for all entries or one for each of the {batch_size}, "
                f"got shape {array.shape}"
            )


def renamed(parameter: Parameter, name: str) -> Option:
    """An operation's parameter, under the name that a strategy gives it."""
    return Option(dataclasses.replace(parameter, name=name).check)


def _padded_ids(name: str, value: Any) -> AnyArray:
    ids = as_padded_ids(name, value)
    require(name, ids, lambda i: i >= -1, "token ids, or -1 for padding")
    return ids


def id_set(name: str) -> Option:
    """One id, a set of ids, or a set for each entry."""

    def check(value: Any) -> AnyArray | None:
        ids = _padded_ids(name, value)
        return (ids if ids.ndim else ids.reshape(1)) if ids.size else None

    return Option(check, 1)


def _check_stop_sequences(value: Any) -> AnyArray | None:
    ids = _padded_ids("stop_sequences", value)
    if ids.size and ids.ndim < 2:
        raise ValueError(
            f"stop_sequences must be a list of token sequences, as in [[5, 6], [7]], got {value}"
        )
    return ids if ids.size else None


STOP_SEQUENCES = Option(_check_stop_sequences, 2)
BIAS = Option(lambda value: as_float32("bias", value), 1)


def as_pytree(name: str, function: Any) -> Any:
    """A callable that `jit` can take. The weights bound to it become operands, not constants."""
    if function is None or isinstance(function, Partial):
        return function
    if not callable(function):
        raise TypeError(f"{name} must be callable, got {function!r:.60}")
    if _holds_arrays_alone(function):
        return function
    if inspect.ismethod(function) and _holds_arrays_alone(function.__self__):
        return Partial(function.__func__, function.__self__)
    if isinstance(function, functools.partial):
        args, keywords = function.args, function.keywords
        if _holds_arrays_alone((args, keywords)):
            return Partial(function.func, *args, **keywords)
    return Partial(function)


def _holds_arrays_alone(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(isinstance(leaf, Array) for leaf in leaves)


def check_constraint(constraint: Any) -> None:
    if constraint is not None and not all(hasattr(constraint, name) for name in _PROTOCOL):
        raise TypeError(
            f"constraint must have the methods {', '.join(_PROTOCOL)}, got {constraint!r:.60}. "
            "AllOf combines several"
        )
    for leaf in jax.tree.leaves(constraint):
        if hasattr(leaf, "bitmask"):
            raise TypeError(
                "constraint must be an instance of a pytree class, such as one registered with "
                f"jax.tree_util.register_dataclass, got {leaf!r:.60}"
            )


def as_mask(name: str, value: Any, shape: tuple[int, ...]) -> AnyArray:
    """Booleans, or integers such as a tokenizer's attention mask."""
    mask = as_array(name, value)
    if mask.size and mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.integer):
        raise TypeError(f"{name} must hold booleans or integers, got dtype {mask.dtype}")
    if mask.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {mask.shape}")
    return mask.astype(bool)


def as_prompt(prompt: Any, prompt_mask: Any, batch_size: int) -> Array | None:
    """int32 `[B, L]`, with -1 for all padding."""
    if prompt is None:
        if prompt_mask is not None:
            raise ValueError("prompt_mask needs a prompt")
        return None
    ids = as_prompt_ids(prompt, batch_size)
    real = ids >= 0
    if prompt_mask is not None:
        real = real & as_mask("prompt_mask", prompt_mask, ids.shape)
    return jnp.where(real, ids, np.int32(-1))


def as_keys(key: Any, batch_size: int) -> Array:
    """Typed keys: one, or one for each entry."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if dtype != np.uint32 or not key.ndim:
            raise TypeError(f"key must be a JAX key, such as jax.random.key(0), got {key!r:.60}")
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (batch_size,)):
        raise ValueError(
            f"key must be one key or one for each of the {batch_size} entries, "
            f"got keys of shape {key.shape}"
        )
    return key
