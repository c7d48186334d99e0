"""Replacing single entries of a constraint, as `Sampler.admit` does."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import pad_to
from jaxdecode._core.types import AnyArray, PyTree

_C = TypeVar("_C")


def has_entries(constraint: object) -> bool:
    """Whether it has a value for each entry. A user's own constraint counts as shared."""
    return getattr(constraint, "_per_entry", False)


def takes(constraint: PyTree, other: object) -> bool:
    """Whether `other` is of a kind that can stand in `constraint`'s entries."""
    if hasattr(constraint, "_takes"):
        return constraint._takes(other)
    return type(other) is type(constraint)


def with_entries(constraint: _C, slots: Array, other: object) -> _C:
    """`constraint` with its entries `slots [M]` replaced by those of `other`, or turned off.

    No shape or static field changes, and what all entries share stays.
    """
    own: PyTree = constraint
    if other is not None and not takes(own, other):
        raise ValueError(
            f"constraint must be of the kind that the sampler was built with, "
            f"{type(own).__name__}, got {type(other).__name__}"
        )
    if has_entries(own):
        return own._with_entries(slots, other)
    if other is not None:
        require_same(type(own).__name__, own, other)
    return constraint


def require_entries(constraint: PyTree, batch_size: int) -> None:
    """Raises for a list of one that serves a larger batch: a change to it would reach every row."""
    if has_entries(constraint):
        _turn_off.eval_shape(constraint, np.zeros(batch_size, np.int32))


@jax.jit
def _turn_off(constraint: _C, slots: Array) -> _C:
    return with_entries(constraint, slots, None)


def require_same(name: str, shared: PyTree, given: PyTree) -> None:
    """Raises if `given` would change a part that all entries share. Traced values are not read."""
    (ours, structure), (theirs, given_structure) = map(jax.tree.flatten, (shared, given))
    if structure != given_structure or not all(map(_may_be_equal, ours, theirs)):  # type: ignore[operator]
        raise ValueError(
            f"the sampler's {name} is shared by all entries, so a request cannot change it. "
            "Build the sampler with one for each entry"
        )


def _may_be_equal(a: AnyArray, b: AnyArray) -> bool:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return jnp.shape(a) == jnp.shape(b)
    return a is b or np.array_equal(a, b)


def fit_entries(
    name: str, table: AnyArray, count: int, new: AnyArray | None, blank: float
) -> AnyArray:
    """`new` as `count` entries of `table`, padded with `blank`. A host value stays one."""
    room = table.shape[1:]
    new = np.full(room, blank, table.dtype) if new is None else new
    new = new if new.ndim == table.ndim else new[None]
    if len(new) not in (1, count):
        raise ValueError(
            f"{name} must hold one value for all requests or one for each of the {count}, "
            f"got {len(new)}"
        )
    if any(size > limit for size, limit in zip(new.shape[1:], room, strict=True)):
        raise ValueError(
            f"{name} needs room for shape {new.shape[1:]} in an entry, and has {room}. "
            "Build the sampler with an entry at least that large"
        )
    new = pad_to(new, (len(new), *room), blank)
    return new if len(new) == count else new.repeat(count, 0)


def put_entries(
    name: str, table: AnyArray, slots: Array, new: AnyArray | None, blank: float
) -> Array:
    """`table [B, ...]` with the entries `slots` set to `new`: `[M, ...]`, or one for all M.

    Each is padded with `blank`, and None is all blank. A slot out of range is skipped.
    """
    new = fit_entries(name, table, len(slots), new, blank)
    if len(table) == 1 and len(slots) > 1:
        raise ValueError(
            f"{name} has one entry, which serves every slot. Build the sampler with one for each"
        )
    return jnp.asarray(table).at[slots].set(new, mode="drop", wrap_negative_indices=False)
