"""No run of n tokens twice."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import as_int32, static_int
from jaxdecode._core.options import Option
from jaxdecode._core.placement import split_like
from jaxdecode._core.pytree import pytree, replaced, static
from jaxdecode._core.types import AnyArray, Numbers
from jaxdecode.constraints._arguments import capacity, on_host, per_entry
from jaxdecode.constraints._bits import any_of
from jaxdecode.constraints._entries import put_entries
from jaxdecode.constraints._protocol import Builtin, State
from jaxdecode.constraints._sequences import last_tokens, push

_SIZES = Option("n", as_int32, lambda n: n >= 0, "zero or more", off=0)


@pytree
class NoRepeatNgram(Builtin):
    """Bans a token that would repeat a run of `n` tokens in the prompt or the output.

    This is Transformers' `no_repeat_ngram_size`, except that the prompt's padding does not count.

    Args:
      n: a static int, or a list with one for each entry, where None or 0 bans nothing.
    """

    _sizes: AnyArray | None  # [B], if each entry has its own. `n` is then the most that fits.
    n: int = static()

    def __init__(self, n: Numbers) -> None:
        if isinstance(n, list | tuple) or getattr(n, "ndim", 0) > 0:
            self._sizes = on_host("n", _SIZES.per_entry(n))
            self.n = capacity(int(self._sizes.max(initial=0)), 8)
        else:
            self._sizes, self.n = None, static_int("n", n, 1)

    @property
    def _per_entry(self) -> bool:
        return self._sizes is not None

    def _with_entries(self, slots: Array, other: Self | None) -> Self:
        if self._sizes is None:
            return self
        sizes = None
        if other is not None:
            if other.n > self.n:
                raise ValueError(
                    f"NoRepeatNgram has room for n up to {self.n}. Build the sampler with an entry "
                    "whose n is at least the request's"
                )
            sizes = np.array(other.n, np.int32) if other._sizes is None else other._sizes
        return replaced(self, _sizes=put_entries("NoRepeatNgram's n", self._sizes, slots, sizes, 0))

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        """The entry's own `n`, if it has one, and then the history."""
        if self._sizes is None:
            return last_tokens(prompt, prompt.shape[1] + max_new_tokens)
        # The padding lets a short run at the text's start be compared as the longest would be.
        history = last_tokens(prompt, self.n + prompt.shape[1] + max_new_tokens)
        sizes = per_entry("n", self._sizes, len(prompt))
        return jnp.column_stack([split_like(sizes, history), history])

    def _split(self, state: State) -> list[Array]:
        return jnp.split(state.rows, [int(self._per_entry)], axis=1)

    def _bitmask(self, state: State) -> Array:
        sizes, history = self._split(state)
        n = sizes if self._per_entry else self.n
        runs = max(history.shape[1] - self.n + 1, 0)
        last = history[:, self.n - 1 :]
        repeats = (last >= 0) & (n > 0)
        for i in range(self.n - 1 if runs else 0):
            earlier = history[:, i : runs + i]
            same = (earlier == history[:, runs + i, None]) & (earlier >= 0)
            repeats &= same | (i < self.n - n)
        return ~any_of(jnp.where(repeats, last, -1), state.words)

    def _advance(self, state: State, tokens: Array) -> Array:
        sizes, history = self._split(state)
        return jnp.concatenate([sizes, push(history, tokens)], axis=1)
