"""The protocol that the strategies use, and what the built-in constraints share."""

import dataclasses
import importlib
from types import ModuleType
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._ops.checks import AnyArray, as_int32, require, static_int


@runtime_checkable
class Constraint(Protocol):
    """Decides which tokens may come next.

    A constraint and its state are pytrees. Every leaf of the state leads with the rows, so that a
    strategy can freeze a row, or move it with its beam.
    """

    def init(
        self, batch_size: int, width: int, logits_width: int, prompt: Any, max_new_tokens: int
    ) -> Any:
        """The state of `batch_size * width` rows; row `b * width + k` belongs to entry `b`.

        `prompt` is int32 `[batch_size, L]` with -1 for padding on either side, or None.
        """

    def bitmask(self, state: Any) -> Array:
        """int32 `[rows, ceil(logits_width / 32)]`, with a bit set for each allowed token."""

    def advance(self, state: Any, tokens: Array) -> Any:
        """The state after `tokens [rows]`. A dead row may get padding or a forbidden token."""

    def done(self, state: Any) -> Array:
        """bool `[rows]`: complete, with no EOS to come."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A built-in constraint's per-row arrays, and the width of its masks."""

    rows: Any
    words: int = dataclasses.field(metadata={"static": True})

    def replace(self, rows: Any) -> "State":
        return State(rows, self.words)


class Builtin:
    """A pytree whose children are the attributes in `_leaves`; those in `_static` are hashed."""

    _leaves: ClassVar[tuple[str, ...]] = ()
    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [getattr(self, name) for name in self._leaves]
        return leaves, tuple(getattr(self, name) for name in self._static)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(cls._leaves + cls._static, (*leaves, *static), strict=True))
        return self

    def init(
        self,
        batch_size: int,
        width: int,
        logits_width: int,
        prompt: Any = None,
        max_new_tokens: int = 0,
    ) -> State:
        """See `Constraint.init`."""
        batch_size = static_int("batch_size", batch_size, 0)
        width = static_int("width", width, 1)
        logits_width = static_int("logits_width", logits_width, 1)
        max_new_tokens = static_int("max_new_tokens", max_new_tokens, 0)
        prompt = np.zeros((batch_size, 0), np.int32) if prompt is None else prompt
        prompt = as_int32("prompt", prompt)
        if prompt.ndim != 2 or len(prompt) != batch_size:
            raise ValueError(f"prompt must have shape [{batch_size}, L], got {prompt.shape}")
        entries = self._start(jnp.asarray(prompt), logits_width, max_new_tokens)
        return State(jax.tree.map(lambda x: _tile(x, width), entries), -(-logits_width // 32))

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Any:
        """The state's arrays, with one row for each batch entry."""
        raise NotImplementedError

    def done(self, state: State) -> Array:
        """See `Constraint.done`."""
        return jnp.zeros(len(jax.tree.leaves(state)[0]), bool)

    def _may_stop(self, state: State) -> Array | bool:
        """Whether another constraint may end the row here."""
        return True

    def _check_width(self, largest_id: int, logits_width: int) -> None:
        if largest_id >= logits_width:
            raise ValueError(
                f"{type(self).__name__} uses token id {largest_id}, so the logits must be at "
                f"least {largest_id + 1} wide, got {logits_width}"
            )


def _tile(x: Array, width: int) -> Array:
    wide = jnp.broadcast_to(x[:, None], (len(x), width, *x.shape[1:]))
    return wide.reshape(len(x) * width, *x.shape[1:])


def per_entry(name: str, array: AnyArray, batch_size: int, core_ndim: int = 0) -> Array:
    """Broadcasts a value that is shared, or given for each batch entry, to the batch."""
    split = array.ndim - core_ndim
    if array.shape[:split] not in ((), (batch_size,)):
        raise ValueError(
            f"{name} must be shared or have one item for each of the {batch_size} batch entries, "
            f"got shape {array.shape}"
        )
    return jnp.broadcast_to(array, (batch_size, *array.shape[split:]))


def as_tokens(tokens: Any, state: State) -> Array:
    array = as_int32("tokens", tokens)
    rows = len(jax.tree.leaves(state)[0])
    if array.shape != (rows,):
        raise ValueError(f"tokens must have shape [{rows}], one a row, got {array.shape}")
    return jnp.asarray(array)


def eos_ids(eos_id: Any) -> tuple[int, ...]:
    """The EOS ids of a constraint that builds them into its tables."""
    array = as_int32("eos_id", sorted(eos_id) if isinstance(eos_id, set) else eos_id)
    if isinstance(array, jax.core.Tracer):
        raise TypeError("eos_id must be known when the constraint is built, got a traced value")
    array = np.asarray(array)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"eos_id must be one id or a list of ids, got shape {array.shape}")
    require("eos_id", array, lambda ids: ids >= 0, "zero or more")
    return tuple(np.unique(array).tolist())


def lookup(table: Array, *index: Array | np.int32) -> Array:
    """`table[index]` as a bare gather: an index out of range reads the nearest item."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this constraint needs {module}: pip install 'jaxdecode[{extra}]'"
        ) from error
