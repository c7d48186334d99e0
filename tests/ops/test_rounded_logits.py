"""Logits that the same program rounds to 16 bits. On a GPU, XLA is free to skip that rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.rounded_logits import ROWS, USES, V, program


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_the_result_is_that_of_the_rounded_logits(implementation, name):
    wide = np.random.default_rng(0).standard_normal((ROWS, V), np.float32) + 30
    run = jax.jit(program(name, implementation))
    # Rounding what is already rounded changes nothing, whether XLA does it or not.
    np.testing.assert_array_equal(run(wide), run(wide.astype(jnp.bfloat16).astype(np.float32)))
