import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from inputs import varied_rows

import jaxdecode as jd


def check(x, k, implementation):
    values, indices = jd.top_k(x, k, implementation=implementation)
    expected = oracle.rank(x)[..., :k]
    np.testing.assert_array_equal(indices, expected)
    assert values.dtype == x.dtype
    np.testing.assert_array_equal(
        np.float32(values), np.float32(np.take_along_axis(x, expected, -1))
    )


@pytest.mark.parametrize(
    ("vocab", "k", "dtype"),
    [
        (1, 1, jnp.float32),
        (33, 0, jnp.float32),
        (33, 33, jnp.float16),
        (700, 129, jnp.float32),
        (8192, 8192, jnp.bfloat16),
        (50257, 50, jnp.float16),
        (50257, 8192, jnp.float32),
        (151936, 1024, jnp.bfloat16),
        (262145, 5, jnp.bfloat16),
    ],
)
def test_equals_the_oracle(implementation, vocab, k, dtype):
    check(varied_rows(vocab, dtype), k, implementation)


@pytest.mark.parametrize("k", [4, 3000])
def test_special_values(implementation, k):
    special = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38, 1e-30])
    shares = np.random.default_rng(0).dirichlet(np.full(len(special), 0.1), 12)
    rows = [np.random.default_rng(1).choice(special, 6001, p=p) for p in shares]
    check(np.stack(rows), k, implementation)
