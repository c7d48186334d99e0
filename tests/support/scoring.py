"""Scores and their gradients in float64 NumPy, and the checks of the operations against them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from support import oracle
from support.arrays import assert_same
from support.selection import KEY, check_filter

ADJUSTMENTS = ("bias", "bitmask", "vocab_size")


class Expected(NamedTuple):
    score: jd.Score
    by_logprob: np.ndarray  # each row's gradient with respect to its logits
    by_entropy: np.ndarray


def replayed(x, tokens, kept_tokens, num_kept=None):
    """`x` with `-inf` outside each row's set."""
    listed = np.broadcast_to(kept_tokens, (len(x), np.shape(kept_tokens)[-1]))
    counts = np.broadcast_to(0 if num_kept is None else num_kept, len(x))
    inside = np.arange(x.shape[-1]) == tokens[:, None]
    for row, (ids, count) in enumerate(zip(listed, counts, strict=True)):
        inside[row, oracle.rank(x[row])[:count] if count > len(ids) else ids[ids >= 0]] = True
    return np.where(inside, x, -np.inf)


def expected_score(x, filtered, tokens, temperature, top_logprobs):
    """`x` is the adjusted logits, and `filtered` is `-inf` where not kept and NaN if invalid."""
    rows, width = x.shape
    temperature = np.broadcast_to(np.float32(temperature), rows).astype(np.float64)
    logprob, entropy = np.where(tokens < 0, 0, np.nan), np.where(tokens < 0, 0, np.nan)
    top = np.full((rows, top_logprobs), -1, np.int32), np.full((rows, top_logprobs), -np.inf)
    num_kept, by_logprob, by_entropy = np.zeros(rows, np.int32), *np.zeros((2, rows, width))
    for r in np.flatnonzero((tokens >= 0) & (tokens < width) & ~np.isnan(filtered[:, 0])):
        ids = oracle.rank(x[r])
        ids = ids[filtered[r, ids] > -np.inf]
        t = min(temperature[r], oracle.MAX_TEMPERATURE) if len(ids) > 1 else 1
        log_p = oracle.log_softmax(x[r, ids] / t) if len(ids) > 1 else np.zeros(1)
        p, is_token = np.exp(log_p), ids == tokens[r]
        logprob[r], entropy[r] = log_p[is_token].max(initial=-np.inf), -(p @ log_p)
        num_kept[r], shown = len(ids), min(len(ids), top_logprobs)
        top[0][r, :shown], top[1][r, :shown] = ids[:shown], log_p[:shown]
        by_logprob[r, ids] = (is_token - p) / t * is_token.any()
        by_entropy[r, ids] = -p * (log_p + entropy[r]) / t
    listed = (*top, num_kept) if top_logprobs else ()
    return Expected(jd.Score(logprob, entropy, *listed), by_logprob, by_entropy)


def expect(logits, tokens, implementation, top_logprobs=0, **options):
    """The oracle's `score`, over the set that `sample` draws from, once that has been checked."""
    temperature = options.get("temperature", 1)
    x = oracle.adjust(logits, **{name: options.get(name) for name in ADJUSTMENTS})
    if "kept_tokens" in options:
        x = replayed(x, tokens, options["kept_tokens"], options.get("num_kept"))
        filtered = oracle.filter_logits(x, temperature=temperature)
    else:
        filtered = check_filter(logits, implementation, **options)
    return expected_score(x, filtered, tokens, temperature, top_logprobs)


def assert_scores(got, expected, atol=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, right in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        if right.dtype == np.int32:
            np.testing.assert_array_equal(ours, right, strict=True)
        else:
            assert ours.dtype == np.float32
            np.testing.assert_allclose(ours, right, rtol=1e-5, atol=atol)


def cotangents(rows):
    return np.random.default_rng(0).uniform(-2, 2, (2, rows)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_gradient(function, static, inputs, tokens, options):
    def scored(*inputs):
        result = function(*inputs, tokens, entropy=True, **options, **dict(static))
        return (result.logprob, result.entropy), result

    _, pull, result = jax.vjp(scored, *inputs, has_aux=True)
    return result, pull(tuple(cotangents(len(tokens))))


def with_gradient(function, inputs, tokens, **options):
    """The result, and the gradients of `cotangents` times `logprob` and `entropy`."""
    names = [name for name in ("implementation", "top_logprobs", "chunk_size") if name in options]
    static = tuple((name, options.pop(name)) for name in names)
    options = {name: np.asarray(value) for name, value in options.items()}
    return jax.device_get(_with_gradient(function, static, inputs, tokens, options))


def logits_gradient(expected):
    first, second = cotangents(len(expected.by_logprob))[..., None]
    return first * expected.by_logprob + second * expected.by_entropy


def check_score(logits, tokens, implementation, **options):
    """Checks every field and the gradient. The gradient is rounded once, to the logits' dtype."""
    tokens = np.asarray(tokens, np.int32)
    expected = expect(logits, tokens, implementation, **options)
    got, (gradient,) = with_gradient(
        jd.score, (logits,), tokens, implementation=implementation, **options
    )
    assert_scores(got, expected.score)
    assert gradient.dtype == logits.dtype
    right, info = logits_gradient(expected), jnp.finfo(logits.dtype)
    # Where the token is nearly certain, 1 - p cancels to float32's rounding of 1.
    np.testing.assert_allclose(np.float64(gradient), right, rtol=info.eps / 2 + 3e-5, atol=1e-5)
    return got


def check_score_hidden(hidden, head, tokens, implementation, chunk_size=None, **options):
    """In a 16-bit dtype, the products must be exact, so that the oracle sees the same logits."""
    with jax.default_matmul_precision("highest"):
        got, gradients = with_gradient(
            jd.score_hidden,
            (hidden, head),
            tokens,
            implementation=implementation,
            chunk_size=chunk_size,
            **options,
        )
    dtype, cap = jnp.result_type(hidden, head), options.pop("soft_cap", None)
    h, w = np.nan_to_num(np.float64(hidden)), np.nan_to_num(np.float64(head))
    logits, slope = h @ w.T, 1
    if cap is not None:
        logits, slope = cap * np.tanh(logits / cap), np.cosh(logits / cap) ** -2
    expected = expect(logits.astype(dtype), tokens, implementation, **options)
    assert_scores(got, expected.score)
    d = logits_gradient(expected) * slope
    sums = (d @ w, np.abs(d) @ np.abs(w)), (d.T @ h, np.abs(d.T) @ np.abs(h))
    for gradient, x, (right, size) in zip(gradients, (hidden, head), sums, strict=True):
        assert gradient.dtype == x.dtype
        # Each term is rounded at most twice, and the sum once.
        eps = max(float(jnp.finfo(x.dtype).eps), 2e-5)
        np.testing.assert_array_less(np.abs(np.float64(gradient) - right), 1.5 * eps * size + 1e-5)
    return got


def check_records(logits, implementation, top_logprobs=5, **options):
    """One step of a `Sampler` records what `score` gives, and draws what it would without."""
    options |= {"max_new_tokens": 1, "implementation": implementation}
    asked = {"top_logprobs": top_logprobs, "tempered_logprobs": True, "entropies": True}

    @jax.jit
    def step(sampler, logits):
        return sampler.finalize(sampler.step(sampler.init(*logits.shape, key=KEY), logits))

    got, plain = (jax.device_get(step(jd.Sampler(**options, **x), logits)) for x in (asked, {}))
    assert_same(got.tokens, plain.tokens)
    tokens = np.where(got.lengths, got.tokens[:, 0], -1)
    common = {"vocab_size": options.get("vocab_size"), "implementation": implementation}
    raw = jd.score(logits, tokens, top_logprobs=top_logprobs, **common)
    tempered = jd.score(logits, tokens, temperature=options["temperature"], entropy=True, **common)
    pairs = [
        (got.logprobs, plain.logprobs[:, 0]),
        (got.raw_logprobs, raw.logprob),
        (plain.raw_logprobs, raw.logprob),
        (got.top_tokens, raw.top_tokens),
        (got.top_logprobs, raw.top_logprobs),
        (got.tempered_logprobs, tempered.logprob),
        (got.entropies, tempered.entropy),
    ]
    for recorded, scored in pairs:
        assert_as_scored(recorded[:, 0], scored, implementation)
    return got


def assert_as_scored(sampled, scored, implementation):
    """The kernels agree bit for bit. XLA orders the twins' sums as it likes."""
    if implementation == "cuda":
        assert_same(sampled, scored)
    else:
        np.testing.assert_allclose(sampled, scored, rtol=1e-5, atol=1e-5, strict=True)
