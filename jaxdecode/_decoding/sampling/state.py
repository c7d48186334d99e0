"""A `Sampler`'s state: how it begins, how an entry begins again, and what it gives at the end."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode._core.placement import placed_like_rows
from jaxdecode._core.pytree import pytree, replaced, static
from jaxdecode._core.types import PyTree
from jaxdecode._decoding.results import Generation, is_running, reason_for
from jaxdecode._decoding.rows import select_rows
from jaxdecode._decoding.sampling import extras
from jaxdecode._decoding.sampling.settings import Settings
from jaxdecode._ops.sampling.history import History, begin_history, remember
from jaxdecode._ops.sampling.noise import row_counters


@pytree
class SamplerState:
    """A `Sampler` between two steps. Row `b * N + n` is sample `n` of entry `b`.

    Every array but `step` and `key` leads with the rows, and a row depends on no other.

    Attributes:
        tokens: The model's next input. `pad_id` in a row that ended earlier.
        step: The number of steps taken.
        generated: The tokens so far and then -1.
        lengths: The number of tokens so far.
        prompt: Padded with -1, or None if `init` got none.
        finish_reason: Values of `FinishReason`.
    """

    tokens: Annotated[Array, "int32 [rows]"]
    step: Annotated[Array, "int32 []"]
    generated: Annotated[Array, "int32 [rows, T]"]
    lengths: Annotated[Array, "int32 [rows]"]
    prompt: Annotated[Array, "int32 [rows, L]"] | None
    finish_reason: Annotated[Array, "int32 [rows]"]
    logprobs: Annotated[Array, "float32 [rows, T]"]
    raw_logprobs: Annotated[Array, "float32 [rows, T]"]
    key: Annotated[Array, "PRNG key [] or [B]"] | None  # as `init` got it
    top_p: Annotated[Array, "float32 [rows]"] | None  # where it decays
    constraint: PyTree
    width: int = static()
    logits_width: int = static()
    # A row that is `admitted` draws with its `row_key`, and so does every row if `key` is None.
    row_key: Annotated[Array, "PRNG key [rows]"] | None = None
    admitted: Annotated[Array, "bool [rows]"] | None = None
    # Rows that began from one key read one stream of noise, each from its own `counter` on. A row
    # with its entry's key reads from 0, and folds in its `sample` index unless that is -1.
    counter: Annotated[Array, "uint32 [rows, 2]"] | None = None
    sample: Annotated[Array, "int32 [rows]"] | None = None
    # In `generate_many`, which of the queue's `num_entries` each row belongs to.
    entry: Annotated[Array, "int32 [rows]"] | None = None
    num_entries: int = static(default=0)
    # The records that were asked for, beyond the two that have fields, as `extras.py` packs them.
    extras: Annotated[Array, "float32 [rows, T, W]"] | None = None
    history: History | None = None  # for the penalties

    @property
    def done(self) -> Annotated[Array, "bool [B]"]:
        """Whether all of an entry's samples have ended."""
        return ~is_running(self.finish_reason).reshape(-1, self.width).any(1)

    @property
    def parents(self) -> Annotated[Array, "int32 [B, N]"]:
        """Every row is its own parent, so one loop can serve both strategies."""
        return jnp.zeros_like(self.reorder_start) + np.arange(self.width, dtype=np.int32)[None]

    @property
    def reorder_start(self) -> Annotated[Array, "int32 [B, N]"]:
        """No position differs from the parent's, so this is the row's length."""
        return self.lengths.reshape(-1, self.width)


def records_of(state: SamplerState) -> dict[str, PyTree]:
    """The fields that hold something of each token beside its id."""
    return {"logprobs": state.logprobs, "raw_logprobs": state.raw_logprobs, "extras": state.extras}


def blank_buffers(settings: Settings, rows: int) -> dict[str, PyTree]:
    """The fields of a state that have a place for each token, before the first."""
    shape = (rows, settings.max_new_tokens)
    return {
        "generated": jnp.full(shape, -1, jnp.int32),
        "logprobs": jnp.zeros(shape, jnp.float32),
        "raw_logprobs": jnp.zeros(shape, jnp.float32),
        "extras": extras.blank(settings._extras, *shape),
    }


def first_history(
    settings: Settings, prompt: Array | None, rows: int, logits_width: int
) -> History | None:
    if not settings._keeps_history:
        return None
    return begin_history(settings._penalties, prompt, rows, logits_width, settings.max_new_tokens)


def history_after(settings: Settings, history: History | None, tokens: Array) -> History | None:
    """For `tokens` `[rows, n]`, with -1 where a row has none."""
    return None if history is None else remember(history, tokens, settings.implementation)


def out_of_budget(settings: Settings, lengths: Array) -> Array:
    spent = lengths >= settings.max_new_tokens
    budgets = settings._per_row("max_lengths", len(lengths))
    return spent if budgets is None else spent | (lengths >= budgets)


@functools.partial(jax.jit, static_argnames=("batch_size", "logits_width"))
@placed_like_rows
def start(
    settings: Settings,
    prompt: Array | None,
    key: Array | None,
    constraint_state: PyTree,
    *,
    batch_size: int,
    logits_width: int,
) -> SamplerState:
    width, rows = settings.width, batch_size * settings.width
    lengths = jnp.zeros(rows, jnp.int32)
    own_keys = key is not None and key.ndim > 0
    counter = None if own_keys else row_counters((rows,), logits_width)
    sample = lax.iota(jnp.int32, rows) % width if own_keys else lengths - 1
    decays = settings.top_p_decay is not None
    return SamplerState(
        tokens=jnp.broadcast_to(settings._per_row("pad_id", rows), rows),
        step=jnp.zeros((), jnp.int32),
        lengths=lengths,
        prompt=prompt,
        finish_reason=reason_for(
            eos=False,
            stop=settings._complete(constraint_state, rows),
            length=out_of_budget(settings, lengths),
        ),
        key=key,
        top_p=jnp.broadcast_to(settings._per_row("top_p", rows), rows) if decays else None,
        constraint=constraint_state,
        width=width,
        logits_width=logits_width,
        row_key=None if key is None else spread_key(key, rows),
        admitted=jnp.zeros(rows, bool),
        counter=jnp.zeros((rows, 2), jnp.uint32) if counter is None else jnp.asarray(counter),
        sample=None if settings.num_samples is None else sample,
        history=first_history(settings, prompt, rows, logits_width),
        **blank_buffers(settings, rows),
    )


def spread_key(key: Array, rows: int) -> Array:
    """One key, or one for each entry, as one for each row."""
    return jnp.repeat(key, rows // max(len(key), 1)) if key.ndim else jnp.broadcast_to(key, rows)


def only_rows(state: SamplerState) -> SamplerState:
    """The state with only the leaves that lead with the rows."""
    return replaced(state, step=None, key=None)


def with_rows(state: SamplerState, rows: SamplerState) -> SamplerState:
    """`state` with other rows, which `only_rows` gave."""
    return replaced(rows, step=state.step, key=state.key)


def reset(state: SamplerState, entries: Array, fresh: SamplerState) -> SamplerState:
    """Gives the entries where `entries` (bool `[B]`) holds the rows of `fresh`, and their keys."""
    mask = jnp.repeat(entries, state.width)
    fresh = replaced(only_rows(fresh), admitted=mask)
    return with_rows(state, select_rows(mask, fresh, only_rows(state)))


@jax.jit
@placed_like_rows
def collect(settings: Settings, lengths: Array, state: SamplerState) -> Generation:
    pad_id = settings._per_row("pad_id", len(lengths)).reshape(-1, 1)
    result = Generation(
        tokens=jnp.where(state.generated >= 0, state.generated, pad_id),
        lengths=lengths,
        scores=state.logprobs.sum(1),
        finish_reason=state.finish_reason,
        logprobs=state.logprobs,
        raw_logprobs=state.raw_logprobs,
        **extras.unpack(settings._extras, state.extras),
    )
    if settings.num_samples is None:
        return result
    lead = (len(lengths) // state.width, state.width)
    return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), result)
