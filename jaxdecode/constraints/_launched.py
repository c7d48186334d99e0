"""What the constraints that have kernels share."""

import functools

import jax
from jax import Array

from jaxdecode._core.placement import spec_of, split_like
from jaxdecode._core.pytree import replaced
from jaxdecode._core.types import AnyArray, PyTree
from jaxdecode._ffi import Implementation
from jaxdecode.constraints._protocol import Builtin, State


class Launched(Builtin):
    """Its `_bitmask` and `_advance` are kernels."""

    _implementation: Implementation  # a static field of each subclass

    def _run(self, method: str, state: State, *tokens: AnyArray) -> Array:
        if method in ("_bitmask", "_advance"):  # A kernel places its results itself.
            return _launch(self, state, *tokens, method=method)
        return super()._run(method, state, *tokens)


@functools.partial(jax.jit, static_argnames="method")
def _launch(constraint: Launched, state: State, *tokens: Array, method: str) -> Array:
    rows = state.rows
    for ids in tokens:
        rows = split_like(rows, ids) if spec_of(rows)[0] is None else rows
    return getattr(constraint, method)(State(rows, state.words), *tokens)


def using(implementation: Implementation, constraint: PyTree) -> PyTree:
    """`constraint`, with every part that has kernels set to run as `implementation` says."""

    def has_kernels(part: object) -> bool:
        return isinstance(part, Launched)

    def choose(part: PyTree) -> PyTree:
        return replaced(part, _implementation=implementation) if has_kernels(part) else part

    found = any(map(has_kernels, jax.tree.leaves(constraint, has_kernels)))
    return jax.tree.map(choose, constraint, is_leaf=has_kernels) if found else constraint
