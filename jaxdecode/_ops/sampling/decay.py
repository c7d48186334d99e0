"""A top-p that shrinks at each token, and starts again at a reset token."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdecode._core.checks import Parameter, align, as_float32, as_int32, as_padded_ids
from jaxdecode._ops.sampling.options import TOP_P

DECAY = Parameter("decay", as_float32, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
MINIMUM = dataclasses.replace(DECAY, name="minimum")
_INITIAL = dataclasses.replace(TOP_P, name="initial")


def decay_top_p(
    top_p: ArrayLike,
    token: ArrayLike,
    *,
    initial: ArrayLike,
    decay: ArrayLike | None,
    minimum: ArrayLike | None,
    reset_id: ArrayLike | None,
) -> Array:
    """The next step's top-p: `initial` after a reset id, else `max(top_p * decay, minimum)`.

    Args:
        top_p: This step's value. It and the next three numbers are scalars, or one value a row.
        token: int `[...]`, the tokens just drawn.
        initial: The value after a reset.
        decay: From 0 to 1, or None for no decay.
        minimum: From 0 to 1, or None for no floor.
        reset_id: One id, a set `[E]` for all rows, a set for each row `[..., E]` padded with -1,
            or None.

    Returns:
        float32 `[...]`. A row with a bad value in a JAX array is NaN, which `sample` reports as
        invalid.
    """
    tokens, current = jnp.asarray(as_int32("token", token)), as_float32("top_p", top_p)
    rows = tokens.shape or current.shape
    value = jnp.asarray(TOP_P.per_row(current, rows))
    valid = jnp.ones(rows, bool)
    for parameter, given, act in ((DECAY, decay, jnp.multiply), (MINIMUM, minimum, jnp.maximum)):
        if given is not None:
            number = parameter.per_row(given, rows)
            value, valid = act(value, number), valid & parameter.holds(number)
    initial = _INITIAL.per_row(as_float32("initial", initial), rows)
    if reset_id is not None:
        ids = as_padded_ids("reset_id", reset_id)
        ids = align("reset_id", ids if ids.ndim else ids[None], rows, 1)
        resets = (align("token", tokens, rows)[..., None] == ids) & (ids >= 0)
        value = jnp.where(resets.any(-1), initial, value)
    # Adding zeros spreads a shared value over the rows, sharded as the tokens are.
    return jnp.where(valid, value, jnp.nan) + jnp.zeros_like(tokens, jnp.float32)
