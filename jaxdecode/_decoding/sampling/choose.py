"""Chooses each row's next token. It changes no state, so any number of positions can share it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.pytree import pytree
from jaxdecode._decoding.rows import take
from jaxdecode._decoding.sampling.settings import Settings
from jaxdecode._decoding.sampling.state import SamplerState
from jaxdecode._ops.sampling import options
from jaxdecode._ops.sampling.penalties import apply_penalties
from jaxdecode._ops.sampling.sample import draw


@pytree
class Choice:
    """A token for each row, whether it could be drawn, and a value for each of the records."""

    token: Array
    valid: Array
    records: dict[str, Array]


def choose(
    settings: Settings, state: SamplerState, logits: Array, processed: Array | None
) -> Choice:
    """From the model's `logits` `[rows, V]`, and the processor's result if there is one."""
    option = functools.partial(settings._per_row, rows=len(logits))
    adjusted = logits if processed is None else processed
    penalties = {
        name: option(f"{name}_penalty") for name in ("repetition", "presence", "frequency")
    }
    if any(penalty is not None for penalty in penalties.values()):
        adjusted = apply_penalties(
            adjusted,
            state.generated,
            prompt=state.prompt,
            **penalties,
            implementation=settings.implementation,
        )
    temperature = option("temperature")
    if state.key is None:
        # A traced temperature escaped the check in `init`. NaN makes its row invalid.
        temperature = jnp.where(temperature == 0, temperature, np.nan)
    drawn = draw(
        _keys(state),
        adjusted,
        counter=state.counter,
        temperature=temperature,
        top_k=option("top_k"),
        top_p=option("top_p") if state.top_p is None else state.top_p,
        min_p=option("min_p"),
        bias=option("bias"),
        bitmask=settings._bitmask(state.constraint, len(adjusted)),
        vocab_size=option("vocab_size"),
        implementation=settings.implementation,
    )
    raw_logprob = drawn.raw_logprob
    if adjusted is not logits:
        raw = options.adjusted(logits, vocab_size=option("vocab_size"))
        raw_logprob = take(raw, drawn.token) - jax.nn.logsumexp(raw, axis=-1)
    return Choice(
        drawn.token, drawn.valid, {"logprobs": drawn.logprob, "raw_logprobs": raw_logprob}
    )


def _keys(state: SamplerState) -> Array:
    """Each row's key at its own length."""
    if state.key is None:
        return jax.random.key(0)
    fold = jax.vmap(jax.random.fold_in)
    keys = fold(state.key, state.lengths)
    if state.sample is None:
        return keys
    return jnp.where(state.sample < 0, keys, fold(keys, state.sample))
