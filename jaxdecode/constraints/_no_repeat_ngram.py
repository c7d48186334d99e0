"""No run of n tokens twice."""

import jax.numpy as jnp
from jax import Array

from jaxdecode._core.checks import static_int
from jaxdecode._core.pytree import pytree, static
from jaxdecode.constraints._bits import any_of
from jaxdecode.constraints._protocol import Builtin, State
from jaxdecode.constraints._sequences import last_tokens, push


@pytree
class NoRepeatNgram(Builtin):
    """Bans a token that would repeat a run of `n` tokens in the prompt or the output.

    This is Transformers' `no_repeat_ngram_size`, except that the prompt's padding does not count.
    `n` is static.
    """

    n: int = static()

    def __init__(self, n: int) -> None:
        self.n = static_int("n", n, 1)

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        return last_tokens(prompt, prompt.shape[1] + max_new_tokens)

    def _bitmask(self, state: State) -> Array:
        history = state.rows
        runs = max(history.shape[1] - self.n + 1, 0)
        repeats = history[:, :runs] >= 0
        for i in range(self.n - 1 if runs else 0):
            repeats &= history[:, i : runs + i] == history[:, runs + i, None]
        return ~any_of(jnp.where(repeats, history[:, self.n - 1 :], -1), state.words)

    def _advance(self, state: State, tokens: Array) -> Array:
        return push(state.rows, tokens)
