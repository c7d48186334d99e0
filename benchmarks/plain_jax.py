"""Each operation as a careful user writes it in plain JAX, in its fastest known forms."""

import inspect

import jax
import jax.numpy as jnp
from jax import Array, lax

# Where JAX has the option, giving up the order of ties lets it select instead of sorting the row.
_ANY_ORDER = {"is_stable": False} if "is_stable" in inspect.signature(lax.top_k).parameters else {}


def take(x: Array, index: Array) -> Array:
    return jax.vmap(lambda rows, i: rows.at[i].get(mode="promise_in_bounds"))(x, index)


def floor(key: Array, logits: Array) -> Array:
    """The least that any sampler must do: read each row once."""
    return logits.max(-1)


def greedy(key: Array, logits: Array, temperature: float) -> Array:
    return logits.argmax(-1)


def categorical(key: Array, logits: Array, temperature: float) -> Array:
    return jax.random.categorical(key, logits.astype(jnp.float32) / temperature)


def min_p_by_mask(key: Array, logits: Array, temperature: float, min_p: float) -> Array:
    scaled = logits.astype(jnp.float32) / temperature
    least = scaled.max(1, keepdims=True) + jnp.log(min_p)
    return jax.random.categorical(key, jnp.where(scaled >= least, scaled, -jnp.inf))


def top_k_then_top_p(key: Array, logits: Array, temperature: float, k: int, p: float) -> Array:
    """Needs a static k, and then works on those k alone."""
    best, tokens = lax.top_k(logits, k, **_ANY_ORDER)
    scaled = best.astype(jnp.float32) / temperature
    probs = jax.nn.softmax(scaled)
    place = jax.random.categorical(key, jnp.where(probs.cumsum(1) - probs < p, scaled, -jnp.inf))
    return take(tokens, place[:, None])[:, 0]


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
    return sums, index // count, take(tokens.reshape(len(tokens), -1), index)


def beam_candidates_at_once(logits: Array, scores: Array) -> tuple[Array, Array, Array]:
    batch, beams, vocab = logits.shape
    totals = scores[..., None] + jax.nn.log_softmax(logits.astype(jnp.float32))
    sums, index = lax.top_k(totals.reshape(batch, -1), 2 * beams, **_ANY_ORDER)
    return sums, index // vocab, index % vocab
