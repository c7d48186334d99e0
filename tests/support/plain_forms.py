"""The float results of each operation in plain JAX, to check its gradients against.

Each takes the operation's own result, for the tokens that stay fixed, then its arguments.
"""

import jax
import jax.numpy as jnp
from jax import lax

import jaxdecode as jd


def _pick(x, ids):
    return jnp.take_along_axis(x, ids, -1)


def _unpadded(x, vocab_size):
    return jnp.where(jnp.arange(x.shape[-1]) < vocab_size[..., None], x, -jnp.inf)


def filter_logits(result, logits, bias, temperature, **_):
    return jnp.where(result > -jnp.inf, (logits + bias) / temperature[..., None], -jnp.inf)


def sample(result, key, **inputs):
    kept = jd.filter_logits(**lax.stop_gradient(inputs), implementation="xla")
    rows = filter_logits(kept, **inputs), _unpadded(inputs["logits"], inputs["vocab_size"])
    return [_pick(jax.nn.log_softmax(x), result.token[:, None])[:, 0] for x in rows]


def score(result, tokens, entropy, top_logprobs=0, **inputs):
    fixed, width = lax.stop_gradient(inputs), inputs["logits"].shape[-1]
    if "kept_tokens" in fixed:
        listed, count = fixed.pop("kept_tokens"), fixed.pop("num_kept")
        best = jd.filter_logits(**fixed, top_k=count, implementation="xla") > -jnp.inf
        in_list = (listed[..., None] == jnp.arange(width)).any(-2)
        inside = jnp.where((count > listed.shape[-1])[:, None], best, in_list)
        fixed["bitmask"] = jd.pack_bitmask(inside | (tokens[:, None] == jnp.arange(width)))
    kept = jd.filter_logits(**fixed, implementation="xla")
    log_p = jax.nn.log_softmax(filter_logits(kept, **inputs))
    safe = jnp.where(kept > -jnp.inf, log_p, 0)
    floats = [_pick(log_p, tokens[:, None])[:, 0], -(jnp.exp(safe) * safe).sum(-1)]
    floats = [jnp.where(tokens >= 0, x, 0) for x in floats]
    if top_logprobs:
        floats.append(jnp.where(result.top_tokens >= 0, _pick(log_p, result.top_tokens), -jnp.inf))
    return floats


def score_hidden(result, hidden, head, soft_cap, chunk_size, **inputs):
    product = jnp.matmul(hidden, head.T, precision="highest")
    logits = soft_cap[:, None] * jnp.tanh(product / soft_cap[:, None])
    return score(result, logits=logits, **inputs)


def top_k(result, x, k):
    return lax.top_k(x, k)[0]


def softmax(result, logits, temperature, bias, vocab_size, finished, eos_id):
    probs = jax.nn.softmax(_unpadded((logits + bias) / temperature, vocab_size))
    return jnp.where(finished[:, None], jax.nn.one_hot(eos_id, logits.shape[-1]), probs)


def apply_penalties(result, logits, generated, prompt, repetition, presence, frequency):
    counts, before = (jax.nn.one_hot(x, logits.shape[-1]).sum(-2) for x in (generated, prompt))
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    x = jnp.where(counts + before > 0, scaled, logits)
    return x - presence * (counts > 0) - frequency * counts


def decay_top_p(result, top_p, token, initial, decay, minimum, reset_id):
    return jnp.where(jnp.isin(token, reset_id), initial, jnp.maximum(top_p * decay, minimum))


def apply_bitmask(result, logits, bitmask):
    return jnp.where(result > -jnp.inf, logits, -jnp.inf)


def beam_candidates(result, logits, scores, bias, **_):
    totals = scores[..., None] + jax.nn.log_softmax(logits + bias)
    return totals[jnp.arange(len(totals))[:, None], result.parent, result.token]


def reorder_beams(result, tree, parents, start, stop, axes):
    rows = (jnp.arange(len(parents))[:, None] * parents.shape[1] + parents).ravel()
    slots = jnp.arange(tree.shape[2])[:, None]
    return jnp.where((slots >= start.reshape(-1, 1, 1)) & (slots < stop), tree[:, rows], tree)


def write_transposed(result, buffer, block, offset):
    return buffer.at[:, offset + jnp.arange(len(block))].set(block.T)


def read_transposed(result, buffer, offset, size):
    return buffer[:, offset + jnp.arange(size)].T


def tile_beams(result, tree, num_beams, axes):
    return jnp.repeat(tree, num_beams, axes)


def scatter_beams(result, x, fill, num_beams):
    return jnp.repeat(fill[:, None] + jnp.zeros_like(x), num_beams, 0).at[::num_beams].set(x)


def broadcast_first_beam(result, x, num_beams):
    return jnp.repeat(x[::num_beams], num_beams, 0)


def shared_attention(result, query, prompt_keys, prompt_values, keys, values, start, prompt_mask):
    beams, group = len(query) // len(prompt_keys), query.shape[2] // keys.shape[1]
    k, v = (
        jnp.concatenate([prompt.repeat(beams, 0), own], 2).repeat(group, 1)
        for prompt, own in ((prompt_keys, keys), (prompt_values, values))
    )
    last = start[:, None, None] + jnp.arange(query.shape[1])[None, :, None]
    real = prompt_mask.repeat(beams, 0)[:, None].repeat(query.shape[1], 1)
    seen = jnp.concatenate([real, jnp.arange(keys.shape[2])[None, None] <= last], 2)
    scores = jnp.einsum("rnhd,rhsd->rhns", query, k, precision="highest") / query.shape[3] ** 0.5
    weights = jax.nn.softmax(scores, where=seen[:, None])
    return jnp.einsum("rhns,rhsd->rnhd", weights, v, precision="highest")
