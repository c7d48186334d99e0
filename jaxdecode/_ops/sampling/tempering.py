"""What a temperature does to a row, in pure JAX: whether the row is valid, and whether greedy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_TEMPERATURE = 1e30  # as in the kernels, whose reciprocal of it must not round to zero


class Tempering(NamedTuple):
    """One value a row. `top` and `temperature` are neutral in a greedy or invalid row."""

    valid: Array
    greedy: Array
    top: Array
    temperature: Array

    def scale(self, x: Array) -> Array:
        """`x / temperature`. An infinity stays as it is, and gives no NaN gradient."""
        finite = jnp.isfinite(x)
        return jnp.where(finite, jnp.where(finite, x, 0) / self.temperature[..., None], x)

    def log_weight(self, x: Array) -> Array:
        """The log of each token's probability over the best token's."""
        return self.scale(x - self.top[..., None])


def temper(
    top: Array, temperature: Array, *, valid: Array | bool = True, greedy: Array | bool = False
) -> Tempering:
    """`top` is each row's best logit, or NaN. `valid` and `greedy` add other options' verdicts."""
    top, temperature = lax.stop_gradient(top), jnp.minimum(temperature, MAX_TEMPERATURE)
    is_valid = (top > -jnp.inf) & (temperature >= 0) & valid
    is_greedy = (temperature < np.finfo(np.float32).tiny) | jnp.isinf(top) | greedy
    is_greedy |= jnp.isinf(top / temperature)
    drawn = is_valid & ~is_greedy
    return Tempering(
        is_valid, is_greedy, jnp.where(drawn, top, 0), jnp.where(drawn, temperature, 1)
    )
