"""The protocol that the strategies use, and what the built-in constraints share."""

from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import as_int32, as_prompt_ids, static_int
from jaxdecode._core.placement import run_sharded, spec_of
from jaxdecode._core.pytree import pytree, static
from jaxdecode._core.types import AnyArray

# The first states of an automaton or a trie: after a forbidden token, after EOS, and at first.
DEAD, ENDED, START = 0, 1, 2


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


@pytree
class State:
    """A built-in constraint's int32 array `[rows, ...]`, and the width of its masks."""

    rows: Array
    words: int = static()


class Builtin:
    """The protocol's checks and placement, around a subclass's methods on plain arrays."""

    def init(
        self, batch_size: int, width: int, logits_width: int, prompt: Any, max_new_tokens: int
    ) -> State:
        """See `Constraint.init`."""
        batch_size = static_int("batch_size", batch_size, 0)
        width = static_int("width", width, 1)
        logits_width = static_int("logits_width", logits_width, 1)
        max_new_tokens = static_int("max_new_tokens", max_new_tokens, 0)
        prompt = np.zeros((batch_size, 0), np.int32) if prompt is None else prompt
        prompt = jnp.asarray(as_prompt_ids(prompt, batch_size))
        entries = self._start(prompt, logits_width, max_new_tokens)
        return State(_tile(entries, width), -(-logits_width // 32))

    def bitmask(self, state: State) -> Array:
        """See `Constraint.bitmask`."""
        return self._run("_bitmask", state)

    def advance(self, state: State, tokens: Any) -> State:
        """See `Constraint.advance`."""
        tokens, rows = as_int32("tokens", tokens), len(state.rows)
        if tokens.shape != (rows,):
            raise ValueError(f"tokens must have shape [{rows}], one a row, got {tokens.shape}")
        return State(self._run("_advance", state, tokens), state.words)

    def done(self, state: State) -> Array:
        """See `Constraint.done`."""
        return self._run("_done", state)

    def _run(self, method: str, state: State, *tokens: AnyArray) -> Array:
        """Calls a method as one program, whose result is sharded as the rows are."""
        axis = next(filter(None, (spec_of(x)[0] for x in (state.rows, *tokens))), None)
        return run_sharded(_call, [(axis,)], self, state, *tokens, method=method)[0]

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        """`State.rows`, with one row for each batch entry."""
        raise NotImplementedError

    def _bitmask(self, state: State) -> Array:
        raise NotImplementedError

    def _advance(self, state: State, tokens: Array) -> Array:
        """The next `State.rows`."""
        raise NotImplementedError

    def _done(self, state: State) -> Array:
        return jnp.zeros(len(state.rows), bool)

    def _may_stop(self, state: State) -> Array:
        """Whether another constraint may end the row here."""
        return jnp.ones(len(state.rows), bool)

    def _check_width(self, largest_id: int, logits_width: int) -> None:
        if largest_id >= logits_width:
            raise ValueError(
                f"{type(self).__name__} uses token id {largest_id}, so the logits must be at "
                f"least {largest_id + 1} wide, got {logits_width}"
            )


def _call(constraint: Builtin, *args: Any, method: str) -> list[Array]:
    return [getattr(constraint, method)(*args)]


def _tile(x: Array, width: int) -> Array:
    wide = jnp.broadcast_to(x[:, None], (len(x), width, *x.shape[1:]))
    return wide.reshape(len(x) * width, *x.shape[1:])


def lookup(table: Array, *index: Array | np.int32) -> Array:
    """`table[index]` as a bare gather: an index out of range reads the nearest item."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)
