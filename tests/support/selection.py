"""Rows that stress a selection, and the check of a filter and a draw against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32

import jaxdecode as jd
from benchmarks import workloads
from support import oracle

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
KEY = jax.random.key(7)
# A float32 exponential is good to about 1e-6 at these arguments, and so is a sum of them.
ROUNDING = 2e-6


def varied_rows(vocab, dtype, copies=1, seed=0):
    """Twelve kinds of row, `copies` times over."""
    rng = np.random.default_rng(seed)
    noise = lambda: rng.standard_normal((copies, vocab))  # noqa: E731
    ids = np.arange(vocab)
    kinds = [workloads.logits(k, copies, vocab, seed) for k in ("peaked", "broad", "sorted")]
    kinds += [
        noise(),
        noise() * 1e-3 + 300,
        noise() * 40 - 1000,
        np.zeros((copies, vocab)) * np.sign(noise()),
        np.round(noise()),
        noise() + 20 * (ids < 64),
        noise() + 20 * (ids % 512 == 0),
        np.where((rng.random((copies, vocab)) < 0.002) | (ids == 0), noise(), -np.inf),
        np.tile(3.0 * (ids == vocab - 1), (copies, 1)),
    ]
    return np.concatenate(kinds).astype(dtype)


def mixed_settings(rows, vocab, seed=0):
    rng = np.random.default_rng(seed)
    ks = [0, 0, 0, 0, 1, 5, 50, 64, 200, 1024, 1536, 1537, 5000, vocab - 1, vocab]
    return {
        "temperature": rng.choice([0, 0.3, 0.8, 0.8, 1, 1, 1, 2.5], rows).astype(np.float32),
        "top_k": rng.choice(ks, rows).astype(np.int32),
        "top_p": rng.choice([1, 1, 1, 0.05, 0.5, 0.9, 0.95, 0.999], rows).astype(np.float32),
        "min_p": rng.choice([0, 0, 0, 0, 1e-4, 0.05, 1], rows).astype(np.float32),
    }


def kept(filtered):
    return [np.flatnonzero(row > -np.inf).tolist() for row in np.atleast_2d(filtered)]


def check_filter(logits, implementation, **options):
    """Returns `filter_logits`, once it is a prefix in rank order that only rounding could move."""
    got = np.asarray(jd.filter_logits(logits, **options, implementation=implementation))
    fewest = oracle.filter_logits(logits, slack=-ROUNDING, **options)
    most = oracle.filter_logits(logits, slack=ROUNDING, **options)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(most))
    with np.errstate(over="ignore"):
        fewest, narrowed = fewest.astype(np.float32), most.astype(np.float32)
    assert not ((fewest > -np.inf) & ~(got > -np.inf)).any(), "a token was dropped"
    np.testing.assert_allclose(got[got > -np.inf], narrowed[got > -np.inf], rtol=1e-6, atol=1e-37)
    for row in np.flatnonzero(((fewest > -np.inf) != (narrowed > -np.inf)).any(-1)):
        in_order = got[row, oracle.rank(most[row])] > -np.inf
        assert (in_order[:-1] >= in_order[1:]).all(), "the kept set is not a prefix"
    return got


def check_sample(logits, implementation, key=KEY, mode="low", **options):
    """Checks the filter, then that `sample` draws from it what `jax.random.categorical` would."""
    filtered = check_filter(logits, implementation, **options)
    got = jax.device_get(
        jd.sample(key, logits, **options, mode=mode, implementation=implementation)
    )
    valid = ~np.isnan(filtered[:, 0])
    np.testing.assert_array_equal(got.valid, valid)
    assert not got.token[~valid].any()
    assert np.isnan(got.logprob[~valid]).all() and np.isnan(got.raw_logprob[~valid]).all()

    rows, token = np.flatnonzero(valid), got.token[valid]
    scores = filtered.astype(np.float64) + {"low": gumbel, "fast": fast_gumbel}[mode](
        key, filtered.shape
    )
    assert_best_or_tied(scores[rows], token)

    x = oracle.adjust(logits, options.get("bias"))
    temperature = np.broadcast_to(np.float32(options.get("temperature", 1)), len(x))[:, None]
    temperature = np.minimum(temperature, oracle.MAX_TEMPERATURE)
    with np.errstate(all="ignore"):
        shifted = (
            x - np.where(filtered > -np.inf, x, -np.inf).max(-1, keepdims=True)
        ) / temperature
    logprob = oracle.log_softmax(np.where(filtered > -np.inf, shifted, -np.inf))[rows, token]
    logprob[(filtered[rows] > -np.inf).sum(-1) == 1] = 0
    np.testing.assert_allclose(got.logprob[valid], logprob, rtol=1e-5, atol=1e-5)
    raw = oracle.log_softmax(oracle.adjust(logits, vocab_size=options.get("vocab_size")))
    with np.errstate(over="ignore"):
        raw = raw[rows, token].astype(np.float32)
    np.testing.assert_allclose(got.raw_logprob[valid], raw, rtol=1e-5, atol=1e-5)
    return got


def gumbel(key, shape):
    """The noise that `jax.random.categorical` adds."""
    if key.ndim:
        return np.asarray(jax.vmap(lambda k: jax.random.gumbel(k, shape[-1:], jnp.float32))(key))
    return np.asarray(jax.random.gumbel(key, shape, jnp.float32))


def fast_gumbel(key, shape):
    """The noise of `mode="fast"` under one key, in float64 from JAX's own threefry."""

    def hashed(index, high):
        words = np.stack([np.full(shape, high), index]).astype(np.uint32)
        return np.asarray(threefry_2x32(jax.random.key_data(key), words)).astype(np.float64)

    def exponential(high, low):
        return -np.log1p(-np.minimum((high + (low + 0.5) / 2**32) / 2**32, 1 - 2**-24))

    rows, ids = np.indices(shape)
    run, place = ids % 1024 // 256, ids % 8
    high, low = hashed(rows * shape[1] + ids - 256 * run - place, 2**31)
    own = np.where(8 * run + place == low % 32, 0, exponential(*hashed(rows * shape[1] + ids, 0)))
    return -np.log(exponential(high, low - low % 32) / 32 + own)


def assert_best_or_tied(scores, token):
    """Each token has its row's best float64 score, or one within float32 rounding of it."""
    best, chosen = scores.max(-1), scores[np.arange(len(token)), token]
    differ = chosen != best
    allowed = 4 * np.spacing(np.maximum(np.abs(best[differ]), 16).astype(np.float32))
    assert (best[differ] - chosen[differ] <= allowed).all()


def check_top_k(x, k, implementation):
    values, indices = jd.top_k(x, k, implementation=implementation)
    expected = oracle.rank(x)[..., :k]
    np.testing.assert_array_equal(indices, expected)
    assert values.dtype == x.dtype
    np.testing.assert_array_equal(
        np.float32(values), np.float32(np.take_along_axis(x, expected, -1))
    )


def check_beams(logits, scores, count, implementation, diversity_rate=None, exact=False, **options):
    """With `exact` the sums are free of rounding, so ties must fall as the oracle's do."""
    got = jd.beam_candidates(
        logits,
        scores,
        count,
        diversity_rate=diversity_rate,
        **options,
        implementation=implementation,
    )
    got = jax.device_get(got)
    totals = oracle.beam_totals(logits, scores, **options)
    entries, beams, vocab = totals.shape
    rate = np.reshape(0 if diversity_rate is None else diversity_rate, (-1, 1, 1))
    ranked = (totals + rate * np.arange(beams)[:, None]).reshape(entries, -1)
    for entry in range(entries):
        best = oracle.rank(ranked[entry])[:count]
        best = best[ranked[entry, best] > -np.inf]
        index, missing = np.split(got.parent[entry] * vocab + got.token[entry], [len(best)])
        assert not missing.any() and (got.score[entry, len(best) :] == -np.inf).all()
        assert len(set(index)) == len(best)
        if exact:
            np.testing.assert_array_equal(index, best)
        close = {"rtol": 1e-6, "atol": 1e-5}
        np.testing.assert_allclose(ranked[entry, index], ranked[entry, best], **close)
        np.testing.assert_allclose(
            got.score[entry, : len(best)], totals[entry].flat[index], **close
        )
