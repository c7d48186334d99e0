"""`mode="fast"`: its token against a float64 oracle, and its distribution against the softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support.jobs import CacheModel, assert_equal, random_prompts, table
from support.selection import KEY, check_sample, mixed_settings, varied_rows

import jaxdecode as jd
from benchmarks import workloads
from jaxdecode._ops.sampling import noise


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        (45, jnp.float16),
        (5003, jnp.float32),
        (20000, jnp.bfloat16),
        pytest.param(151936, jnp.float32, marks=pytest.mark.gpu),
        pytest.param(262144, jnp.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_the_token_has_the_best_noisy_score(implementation, vocab, dtype):
    logits = varied_rows(vocab, dtype, copies=3)
    settings = mixed_settings(*logits.shape)
    for name, off in {"top_k": 0, "top_p": 1, "min_p": 0}.items():
        settings[name][::3] = off  # each kind of row is drawn from whole too
    bitmask = workloads.bitmask(0.7, len(logits), vocab)
    check_sample(logits, implementation, mode="fast", **settings)
    check_sample(logits, implementation, jax.random.key(1), "fast", bitmask=bitmask, **settings)


def _draws(logits, count, implementation):
    def batch(keys):
        rows = jnp.broadcast_to(logits, (len(keys), len(logits)))
        return jd.sample(keys, rows, mode="fast", implementation=implementation).token

    return np.ravel(jax.lax.map(batch, jax.random.split(KEY, (count // 1000, 1000))))


def _pvalue(tokens, logits, classes):
    expected = np.bincount(classes, special.softmax(np.float64(logits))) * len(tokens)
    assert expected.min() > 5
    return stats.chisquare(np.bincount(classes[tokens], minlength=len(expected)), expected).pvalue


@pytest.mark.slow
def test_chi_square_with_a_far_tail(implementation):
    """Some heavy tokens share a family. Each of the tail's is rarer than one in 100,000."""
    heavy = [0, 1, 2, 7, 256, 263, 770, 8, 300, 1024, 1099]
    logits = np.full(1100, -10.0, np.float32)
    logits[heavy] = np.linspace(0.5, -2, len(heavy))
    classes = np.arange(len(logits)) // 275
    classes[heavy] = 4 + np.arange(len(heavy))
    tokens = _draws(logits, 60_000, implementation)
    assert _pvalue(tokens, logits, classes) > 1e-3

    # The same test sees a token that is a tenth too likely, and a tail that is a third too light.
    assert _pvalue(tokens, logits - 0.1 * (np.arange(1100) == 1), classes) < 1e-3
    assert _pvalue(tokens, logits + 0.4 * (classes < 4), classes) < 1e-3


@pytest.mark.slow
def test_the_highest_noise_comes_at_its_rate_to_every_member_of_a_family():
    """Draws cannot see so far: the last class is rarer than one in three million."""
    ids, keys = np.arange(2**22), jax.random.key_data(jax.random.split(KEY, 16))
    gumbel = jax.jit(lambda key: noise.gumbel(key, None, jnp.arange(len(ids)), "fast"))
    chunks = (np.asarray(gumbel(key)) for key in keys)
    high, lucky = np.concatenate([(x[x > 6], ids[x > 6]) for x in chunks], 1)
    edges = [-np.inf, 6, 11, 15, np.inf]
    expected = np.diff(stats.gumbel_r.cdf(edges)) * len(ids) * len(keys)

    def pvalue(high):
        counts = np.histogram(high, edges[1:])[0]
        return stats.chisquare([len(ids) * len(keys) - len(high), *counts], expected).pvalue

    assert pvalue(high) > 1e-3 > pvalue(np.minimum(high, 14.5))
    assert stats.chisquare(np.bincount(lucky.astype(int) % 1024, minlength=1024)).pvalue > 1e-3


@pytest.mark.slow
def test_every_token_of_a_flat_row_is_drawn_alike(implementation):
    logits = np.zeros(1030, np.float32)
    assert _pvalue(_draws(logits, 20_000, implementation), logits, np.arange(1030)) > 1e-3


@pytest.mark.slow
def test_a_row_with_its_own_key_is_the_same_in_any_batch(implementation):
    logits, keys = workloads.logits("broad", 300, 9000), jax.random.split(KEY, 300)

    def run(rows):
        return jd.sample(keys[rows], logits[rows], mode="fast", implementation=implementation).token

    np.testing.assert_array_equal(run(np.s_[17:19]), run(np.s_[:])[17:19])


@pytest.mark.slow
def test_a_samplers_mode_holds_in_every_loop(implementation):
    job, prompts = CacheModel(table(0)), random_prompts(np.random.default_rng(0), 3)
    keys = jax.random.split(KEY, 3)
    samplers = {
        mode: jd.Sampler(max_new_tokens=8, mode=mode, entropies=True, implementation=implementation)
        for mode in ("low", "high", "fast")
    }
    out = {mode: job.generate(sampler, prompts, key=keys) for mode, sampler in samplers.items()}
    for mode, result in out.items():
        first = jax.vmap(jax.random.fold_in, (0, None))(keys, 0)
        drawn = jd.sample(first, job.prefill(prompts)[1], mode=mode, implementation=implementation)
        np.testing.assert_array_equal(result.tokens[:, 0], drawn.token)
    assert len({result.tokens.tobytes() for result in out.values()}) == 3
    many = job.generate_many(
        samplers["fast"], prompts, key=keys, slots=2, drafter=jd.drafters.Lookup(2)
    )
    assert_equal(many, out["fast"])
