"""Whole decoding loops as a careful user writes them in plain JAX: the baselines of `loops.py`.

Both stop early once every row has ended, and call the model no more often than `generate` does.
Neither records per-token log-probabilities, which `generate` does.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

StepFn = Callable[[Any, Array, Array], tuple[Any, Array]]

# Where JAX has the option, giving up the order of ties lets it select instead of sorting the row.
_ANY_ORDER = {"is_stable": False} if "is_stable" in inspect.signature(lax.top_k).parameters else {}


def top_p_by_sort(key: Array, logits: Array, temperature: float, p: float) -> Array:
    """Sorts in the logits' own dtype, which is cheaper, to find the least logit that is kept."""
    scaled, falling = (
        x.astype(jnp.float32) / temperature for x in (logits, jnp.sort(logits)[:, ::-1])
    )
    probs = jax.nn.softmax(falling)
    least = falling.min(1, keepdims=True, where=probs.cumsum(1) - probs < p, initial=jnp.inf)
    return jax.random.categorical(key, jnp.where(scaled >= least, scaled, -jnp.inf))


def top_p_by_bisection(key: Array, logits: Array, temperature: float, p: float) -> Array:
    """Finds the least probability that is kept one bit at a time, with no sort."""
    scaled = logits.astype(jnp.float32) / temperature
    probs = jax.nn.softmax(scaled)
    ordinal = probs.view(jnp.int32)
    least = jnp.zeros_like(ordinal[:, :1])
    for bit in reversed(range(30)):
        higher = least | 1 << bit
        least = jnp.where(probs.sum(1, keepdims=True, where=ordinal >= higher) >= p, higher, least)
    return jax.random.categorical(key, jnp.where(ordinal >= least, scaled, -jnp.inf))


def beam_candidates(logits: Array, scores: Array) -> tuple[Array, Array, Array]:
    """The sums, parents and tokens of the best 2K: first within each beam, then across them."""
    count = 2 * logits.shape[1]
    best, tokens = lax.top_k(logits, count, **_ANY_ORDER)
    sums = best + (scores - jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1))[..., None]
    sums, index = lax.top_k(sums.reshape(len(sums), -1), count, **_ANY_ORDER)
    return sums, index // count, _take(tokens.reshape(len(tokens), -1), index)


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
        return _Beams(_take(self.tokens, index), scores), index


class _Search(NamedTuple):
    live: _Beams
    finished: _Beams
    parents: Array  # [B, K]
    done: Array  # [B]


def _take(x: Array, index: Array) -> Array:
    return jax.vmap(lambda rows, i: rows.at[i].get(mode="promise_in_bounds"))(x, index)


def _advance(search: _Search, logits: Array, t: Any, eos_id: int) -> _Search:
    """One step by Transformers' rules, with a length penalty of 1."""
    batch, beams, steps = search.live.tokens.shape
    sums, parents, token = beam_candidates(logits.reshape(batch, beams, -1), search.live.scores)
    tokens = lax.dynamic_update_index_in_dim(_take(search.live.tokens, parents), token, t, axis=2)
    ends = (token == eos_id) | (t == steps - 1)

    joins = (ends & ~search.done[:, None])[:, :beams]
    ended = _Beams(tokens[:, :beams], jnp.where(joins, sums[:, :beams] / (t + 1), -jnp.inf))
    pool = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), search.finished, ended)
    finished, _ = pool.best(beams)

    live, index = _Beams(tokens, jnp.where(ends, -jnp.inf, sums)).best(beams)
    hopeless = live.scores[:, 0] / (t + 1) <= finished.scores[:, -1]
    return _Search(live, finished, _take(parents, index), search.done | hopeless)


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
