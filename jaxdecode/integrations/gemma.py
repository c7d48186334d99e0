"""A sampling method for Google DeepMind's `gemma` library. It needs the `gemma` extra."""

import copy
import inspect

import jax
import numpy as np
from jax import Array

import jaxdecode as jd

try:
    from gemma import gm
except ModuleNotFoundError as error:
    raise ImportError("this needs gemma: install jaxdecode's `gemma` extra") from error

__all__ = ["Sampling"]


class Sampling(gm.text.SamplingMethod):
    """Draws each of Gemma's tokens with `jd.sample`. Pass it to a Gemma sampler as `sampling=`.

    Gemma compiles its loop for each sampling method, so new values of the options recompile it.
    Two objects with equal options share one program. A row that is invalid, as when its logits
    hold NaN, gets token 0, which is Gemma's padding.

    Args:
        **options: Any options of `jd.sample`, such as `temperature`, `top_k`, `top_p`, `min_p` and
            `bias`. A list gives each prompt of the batch its own value.

    Example:
        >>> from jaxdecode.integrations.gemma import Sampling
        >>> method = Sampling(top_k=1, bias={1: -np.inf})
        >>> method.get_next_tokens(jnp.array([[0.0, 9.0, 5.0]]), jax.random.key(0)).tolist()
        [2]
    """

    def __init__(self, **options: object) -> None:
        # Refuses an unknown option now, and not in the middle of Gemma's loop.
        self._options = (
            inspect.signature(jd.sample).bind(None, None, **copy.deepcopy(options)).kwargs
        )
        leaves, structure = jax.tree.flatten(self._options)
        # Gemma passes the method to `jit` as a static argument, so it must be hashed by value.
        self._value = structure, *((x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, leaves))

    def get_next_tokens(self, logits: Array, rng: Array) -> Array:
        """One token for each row of logits `[..., V]`."""
        return jd.sample(rng, logits, **self._options).token

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"Sampling({', '.join(f'{name}={x!r}' for name, x in self._options.items())})"
