"""No EOS before a minimum length."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdecode._core.checks import as_int32, as_padded_ids, require
from jaxdecode._core.pytree import pytree
from jaxdecode._core.types import AnyArray
from jaxdecode.constraints._arguments import per_entry
from jaxdecode.constraints._bits import any_of
from jaxdecode.constraints._protocol import Builtin, State


@pytree
class MinNewTokens(Builtin):
    """Bans EOS until `n` tokens have been generated, as Transformers' `min_new_tokens` does.

    Args:
      n: one count, or `[B]`. It may be traced, as may `eos_id`.
      eos_id: one id, a set of ids, or a set for each entry: lists, or `[B, E]` padded with -1.
    """

    n: AnyArray
    eos_id: AnyArray

    def __init__(self, n: Any, eos_id: Any) -> None:
        self.n = as_int32("n", n)
        require("n", self.n, lambda n: n >= 0, "zero or more")
        ids = as_padded_ids("eos_id", eos_id)
        if ids.ndim > 2:
            raise ValueError(f"eos_id must have shape [], [E] or [B, E], got {ids.shape}")
        lowest = -1 if ids.ndim == 2 else 0
        require("eos_id", ids, lambda ids: ids >= lowest, f"{lowest} or more")
        self.eos_id = ids if ids.ndim else ids.reshape(1)

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        """The count still to come, then the EOS ids: one leaf, so one gather as beams move."""
        require("eos_id", self.eos_id, lambda ids: ids < logits_width, f"below {logits_width}")
        remaining = per_entry("n", self.n, len(prompt))[:, None]
        return jnp.concatenate([remaining, per_entry("eos_id", self.eos_id, len(prompt), 1)], 1)

    def _bitmask(self, state: State) -> Array:
        return ~any_of(jnp.where(state.rows[:, :1] > 0, state.rows[:, 1:], -1), state.words)

    def _advance(self, state: State, tokens: Array) -> Array:
        counts = (tokens[:, None] >= 0) & (state.rows > 0)
        return state.rows - (counts & (jnp.arange(state.rows.shape[1]) == 0))
