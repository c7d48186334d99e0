"""Whole decoding loops as a careful user writes them in plain JAX: the baselines of `loops.py`.

`sample` and `beam_search` stop early once every row has ended, and call the model no more often
than `generate` does. Neither records per-token log-probabilities, which `generate` does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.plain_jax import beam_candidates, take

StepFn = Callable[[Any, Array, Array], tuple[Any, Array]]


def model_alone(
    step_fn: StepFn, state: Any, logits: Array, *, beams: int, steps: int
) -> tuple[Array, Any]:
    """The floor: the same calls to the model, with no selection, reorder or test for the end."""

    def next_tokens(logits: Array) -> Array:
        # The barrier makes XLA compute every logit, though one is read.
        return (lax.optimization_barrier(logits)[:, 0] > 0).astype(jnp.int32)

    def body(t: Array, carry: Any) -> Any:
        tokens, state = carry
        state, logits = step_fn(state, tokens, t)
        return next_tokens(logits), state

    start = jax.tree.map(lambda x: jnp.repeat(x, beams, axis=0), (next_tokens(logits), state))
    return lax.fori_loop(0, steps - 1, body, start)


def sample(
    draw: Callable[[Array, Array], Array],
    step_fn: StepFn,
    state: Any,
    logits: Array,
    key: Array,
    *,
    steps: int,
    eos_id: int,
) -> tuple[Array, Any]:
    """Tokens `[B, steps]`, padded with 0, and the model's state. `draw(key, logits)` picks them."""

    def emit(t: Any, tokens: Array, done: Array, logits: Array) -> tuple[Array, Array, Array]:
        token = jnp.where(done, 0, draw(jax.random.fold_in(key, t), logits))
        tokens = lax.dynamic_update_index_in_dim(tokens, token, t, axis=1)
        return token, tokens, done | (token == eos_id)

    def body(carry: Any) -> Any:
        t, state, token, tokens, done = carry
        state, logits = step_fn(state, token, t - 1)
        return t + 1, state, *emit(t, tokens, done, logits)

    batch = len(logits)
    first = emit(0, jnp.zeros((batch, steps), jnp.int32), jnp.zeros(batch, bool), logits)
    _, state, _, tokens, _ = lax.while_loop(
        lambda carry: (carry[0] < steps) & ~carry[-1].all(), body, (1, state, *first)
    )
    return tokens, state


class _Beams(NamedTuple):
    tokens: Array  # [B, K, steps]
    scores: Array  # [B, K]

    def best(self, count: int) -> tuple["_Beams", Array]:
        scores, index = lax.top_k(self.scores, count)
        return _Beams(take(self.tokens, index), scores), index


class _Search(NamedTuple):
    live: _Beams
    finished: _Beams
    parents: Array  # [B, K]
    done: Array  # [B]


def _advance(search: _Search, logits: Array, t: Any, eos_id: int) -> _Search:
    """One step by Transformers' rules, with a length penalty of 1."""
    batch, beams, steps = search.live.tokens.shape
    sums, parents, token = beam_candidates(logits.reshape(batch, beams, -1), search.live.scores)
    tokens = lax.dynamic_update_index_in_dim(take(search.live.tokens, parents), token, t, axis=2)
    ends = (token == eos_id) | (t == steps - 1)

    joins = (ends & ~search.done[:, None])[:, :beams]
    ended = _Beams(tokens[:, :beams], jnp.where(joins, sums[:, :beams] / (t + 1), -jnp.inf))
    pool = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), search.finished, ended)
    finished, _ = pool.best(beams)

    live, index = _Beams(tokens, jnp.where(ends, -jnp.inf, sums)).best(beams)
    hopeless = live.scores[:, 0] / (t + 1) <= finished.scores[:, -1]
    return _Search(live, finished, take(parents, index), search.done | hopeless)


def beam_search(
    step_fn: StepFn, state: Any, logits: Array, *, beams: int, steps: int, eos_id: int
) -> Array:
    """The best hypotheses `[B, beams, steps]`. Each step gathers every leaf of `state` whole."""
    batch = len(logits)

    def body(carry: Any) -> Any:
        t, state, search = carry
        rows = (search.parents + beams * jnp.arange(batch)[:, None]).reshape(-1)
        state = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), state)
        state, logits = step_fn(state, search.live.tokens[:, :, t - 1].reshape(-1), t - 1)
        return t + 1, state, _advance(search, logits, t, eos_id)

    state, logits = jax.tree.map(lambda x: jnp.repeat(x, beams, axis=0), (state, logits))
    empty = _Beams(jnp.zeros((batch, beams, steps), jnp.int32), jnp.full((batch, beams), -jnp.inf))
    live = _Beams(empty.tokens, empty.scores.at[:, 0].set(0))
    start = _Search(live, empty, jnp.zeros((batch, beams), jnp.int32), jnp.zeros(batch, bool))
    _, _, search = lax.while_loop(
        lambda carry: (carry[0] < steps) & ~carry[2].done.all(),
        body,
        (1, state, _advance(start, logits, 0, eos_id)),
    )
    return search.finished.tokens
