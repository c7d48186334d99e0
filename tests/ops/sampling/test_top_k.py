import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from support.selection import check_top_k, varied_rows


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
    check_top_k(varied_rows(vocab, dtype), k, implementation)


@pytest.mark.parametrize("k", [4, 3000])
def test_special_values(implementation, k):
    special = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38, 1e-30])
    shares = np.random.default_rng(0).dirichlet(np.full(len(special), 0.1), 12)
    rows = [np.random.default_rng(1).choice(special, 6001, p=p) for p in shares]
    check_top_k(np.stack(rows), k, implementation)


@pytest.mark.parametrize("rest", [-np.inf, -1e9])
def test_the_kth_best_may_lie_far_below_the_best(implementation, rest):
    rng = np.random.default_rng(0)
    rows = np.full((15, 40000), rest, np.float32)
    cases = itertools.product([0, 30, 100, 300, 5000], [100, 125, 1000])
    for row, (far, distance) in zip(rows, cases, strict=True):
        ids = rng.choice(len(row), 10 + far, replace=False)
        row[ids] = rng.standard_normal(len(ids))
        row[ids[10:]] -= distance
    check_top_k(rows, 50, implementation)
