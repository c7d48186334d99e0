"""Logits that the same program rounds to 16 bits. On a GPU, XLA is free to skip that rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.selection import KEY

import jaxdecode as jd

CHOICES = {
    "sample": lambda x, **how: jd.sample(KEY, x, top_k=50, **how).token,
    "top_k": lambda x, **how: jd.top_k(x, 50, **how)[1],
    "beam_candidates": lambda x, **how: jd.beam_candidates(x[:, None], [0.0], 50, **how).token,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_is_made_on_the_rounded_logits(implementation, name):
    wide = np.random.default_rng(0).standard_normal((1024, 200), np.float32) + 30

    def choose(x):
        return CHOICES[name](x.astype(jnp.bfloat16), implementation=implementation)

    np.testing.assert_array_equal(jax.jit(choose)(wide), choose(wide))
