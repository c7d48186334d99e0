import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.selection import varied_rows

import jaxdecode as jd

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("vocab", "dtype"), [(1, jnp.float32), (33, jnp.float16), (50257, jnp.bfloat16)]
)
def test_equals_the_oracle(implementation, vocab, dtype, log):
    rng = np.random.default_rng(0)
    logits = varied_rows(vocab, dtype)
    temperature = rng.uniform(0.5, 2, len(logits)).astype(np.float32)
    options = {"bias": rng.standard_normal(vocab, np.float32), "vocab_size": max(1, vocab - 7)}
    got = jd.softmax(
        logits, temperature=temperature, log=log, **options, implementation=implementation
    )
    expected = oracle.log_softmax(oracle.adjust(logits, **options) / temperature[:, None])
    if log:
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_allclose(got, np.exp(expected), rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("log", [False, True])
def test_finished_greedy_and_invalid_rows(implementation, log):
    logits = np.float32([[1, 2, 3], [NAN] * 3, [1, 3, 3], [0, INF, 1], [0, NAN, 0], [-INF] * 3])
    got = jd.softmax(
        np.concatenate([logits, logits[[0, 0]]]),
        temperature=jnp.array([1, 1, 0, 1, 1, 1, -1, 1.0]),
        finished=[True, True, False, False, False, False, False, True],
        eos_id=jnp.array([0, 2, 0, 0, 0, 0, 0, 3]),
        log=log,
        implementation=implementation,
    )
    expected = [[1, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 0]] + [[NAN] * 3] * 4
    np.testing.assert_array_equal(np.exp(got) if log else got, expected)


def test_huge_row_count(implementation):
    logits = np.random.default_rng(0).standard_normal((70000, 3), np.float32)
    got = jd.softmax(logits, log=True, implementation=implementation)
    np.testing.assert_allclose(got, oracle.log_softmax(np.float64(logits)), atol=1e-5)


def test_logits_further_apart_than_the_largest_float(implementation):
    logits = np.float32([3e38, -3e38, -np.inf])
    got = jd.softmax(logits, temperature=4, log=True, implementation=implementation)
    np.testing.assert_allclose(got, [0, -1.5e38, -np.inf], rtol=1e-6)


def test_the_gradient_of_the_logarithm_takes_no_more_scratch_than_plain_jax(implementation):
    x = jax.ShapeDtypeStruct((256, 32000), np.float32)

    def scratch(log_softmax):
        gradient = jax.jit(jax.grad(lambda x, weights: (log_softmax(x) * weights).sum()))
        return gradient.lower(x, x).compile().memory_analysis().temp_size_in_bytes

    ours = scratch(lambda x: jd.softmax(x, log=True, implementation=implementation))
    a_few_numbers_a_row = 8 * 4 * 256
    assert ours <= scratch(jax.nn.log_softmax) + a_few_numbers_a_row


@pytest.mark.parametrize("log", [False, True])
def test_only_rows_that_are_drawn_from_have_a_gradient(implementation, log):
    logits = np.float32([[0, 0, -INF], [1, 2, 3], [1, 2, 3], [0, INF, 1], [0, NAN, 0], [-INF] * 3])
    options = {"finished": np.arange(6) == 2, "eos_id": 0, "implementation": implementation}

    def first(logits, temperature):
        return jd.softmax(logits, temperature=temperature, log=log, **options)[:, 0].sum()

    got, by_temperature = jax.grad(first, (0, 1))(logits, jnp.float32([1, 0, 1, 1, 1, 1]))
    slope = 0.5 if log else 0.25
    np.testing.assert_allclose(got, [[slope, -slope, 0]] + [[0] * 3] * 5)
    np.testing.assert_array_equal(by_temperature, np.zeros(6))
