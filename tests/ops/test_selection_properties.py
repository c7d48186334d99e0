"""The selection operations against their oracles, on drawn rows and settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import drawn, oracle
from support.drawn import INF, INT32, NAN, arrays, examples, numbers
from support.selection import check_beams, check_sample, check_top_k

import jaxdecode as jd

ROWS = 3
TEMPERATURES = numbers(0.05, 3.0, 1, 0, 1e-38, 1e-30, 1e-4, 1e4, 1e30, -1, NAN)


def per_row(draw, name, elements, dtype=np.float32, rows=ROWS):
    """On the device, where a bad value makes its row invalid and raises nothing."""
    return jax.device_put(draw(arrays(elements, (rows,), dtype), label=name))


@pytest.mark.slow
@examples
@given(
    case=st.sampled_from(
        [
            (2, jnp.float32, False),
            (33, jnp.float16, True),
            (2051, jnp.float32, False),
            (9001, jnp.bfloat16, True),
            (17000, jnp.bfloat16, False),
        ]
    ),
    data=st.data(),
)
def test_sample_and_filter_logits(implementation, case, data):
    (vocab, dtype, adjusted), draw = case, data.draw
    shape = (ROWS, vocab)
    logits = drawn.logits(draw, shape, dtype)
    ks = numbers(1, vocab, 1, 2, 50, 256, 257, 1536, 1537, vocab - 1, INT32.max, INT32.min)
    top_ps = numbers(0.0, 1.0, 0.95, 1 - 2**-24, 1e-30, 2, -1, INF, NAN)
    min_ps = numbers(0.0, 1.0, 1e-4, 1e-30, 1, 2, NAN)
    options = {
        "temperature": per_row(draw, "temperature", TEMPERATURES),
        "top_k": per_row(draw, "top_k", st.just(0) | ks, np.int32),
        "top_p": per_row(draw, "top_p", st.just(1) | top_ps),
        "min_p": per_row(draw, "min_p", st.just(0) | min_ps),
    }
    if adjusted:
        options |= drawn.adjustments(draw, shape) | {"bitmask": drawn.bitmask(draw, shape)}
    key = jax.random.key(draw(drawn.seeds, label="key"))
    check_sample(logits, implementation, key, **options)


@examples
@given(
    case=st.sampled_from(
        [
            (3, 3, jnp.float16),
            (700, 129, jnp.float32),
            (9001, 5, jnp.bfloat16),
            (9001, 4000, jnp.float32),
            (17000, 1536, jnp.float16),
        ]
    ),
    data=st.data(),
)
def test_top_k_is_in_rank_order(implementation, case, data):
    vocab, k, dtype = case
    check_top_k(drawn.logits(data.draw, (ROWS, vocab), dtype), k, implementation)


@examples
@given(
    case=st.sampled_from(
        [(2, jnp.float32, False), (1025, jnp.float16, True), (17001, jnp.bfloat16, False)]
    ),
    log=st.booleans(),
    data=st.data(),
)
def test_softmax(implementation, case, log, data):
    (vocab, dtype, adjusted), draw = case, data.draw
    logits = drawn.logits(draw, (ROWS, vocab), dtype)
    options = drawn.adjustments(draw, logits.shape) if adjusted else {}
    options["temperature"] = per_row(draw, "temperature", TEMPERATURES)
    got = jd.softmax(logits, log=log, **options, implementation=implementation)

    filtered = oracle.filter_logits(logits, **options)
    expected = oracle.log_softmax(np.where(filtered == INF, 0, filtered))
    if log:
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, expected.astype(np.float32), rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_allclose(got, np.exp(expected), rtol=2e-5, atol=1e-30)


@examples
@given(
    case=st.sampled_from(
        [
            (3, 2, 8, jnp.float32, False),
            (2, 9001, 4, jnp.bfloat16, True),
            (4, 1025, 2000, jnp.float16, False),
        ]
    ),
    normalize=st.booleans(),
    data=st.data(),
)
def test_beam_candidates(implementation, case, normalize, data):
    (beams, vocab, count, dtype, adjusted), draw = case, data.draw
    shape = (1, beams, vocab)
    logits = drawn.logits(draw, shape, dtype)
    scores = draw(
        arrays(numbers(-20.0, 0.0, 0, -1e9, -INF, NAN), shape[:2], np.float32), label="scores"
    )
    options = {"normalize": normalize}
    if adjusted:
        options |= drawn.adjustments(draw, shape) | {"bitmask": drawn.bitmask(draw, shape)}
        options["diversity_rate"] = draw(numbers(-2.0, 2.0, 0), label="diversity_rate")
    check_beams(logits, scores, count, implementation, **options)


@examples
@given(
    case=st.sampled_from([(5, 3001, 10), (70, 1000, 1000)]),
    levels=st.sampled_from([1, 2, 50, 10**5]),
    spread=st.sampled_from([1, 3, 10**5]),
    rate=st.sampled_from([0, 1, -2]),
    seed=drawn.seeds,
)
def test_beam_candidates_break_ties_exactly(implementation, case, levels, spread, rate, seed):
    """Whole numbers add without rounding. The wide case can take a second round."""
    (beams, vocab, count), rng = case, np.random.default_rng(seed)
    logits = rng.integers(0, levels, (1, beams, vocab)).astype(np.float32)
    scores = -rng.integers(0, spread, (1, beams)).astype(np.float32)
    options = {"diversity_rate": rate, "exact": True, "normalize": False}
    check_beams(logits, scores, count, implementation, **options)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_nan_deep_in_a_wide_row_is_noticed(implementation, normalize):
    logits = np.random.default_rng(0).standard_normal((1, 4, 1025), np.float32)
    logits[0, 1, 50] = NAN
    check_beams(logits, np.zeros((1, 4)), 2000, implementation, normalize=normalize)
    greedy = jd.softmax(logits[0], temperature=0, implementation=implementation)
    assert np.isnan(greedy).all(-1).tolist() == [False, True, False, False]
    check_top_k(logits[0], 2, implementation)
    assert check_sample(logits[0], implementation).valid.tolist() == [True, False, True, True]
