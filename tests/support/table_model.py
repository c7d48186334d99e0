"""A tiny language model that is a table, for tests of whole decoding loops.

Its logits depend on a hash of the whole sequence, so a beam that gets another's state, or loses a
token of it, gives different results.
"""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

NUM_STATES = 251


def _next_state(state, token):
    return (state * 31 + token + 1) % NUM_STATES


def _step(table, states, tokens, step):
    states = _next_state(states, tokens)
    return states, table[states]


class TableModel:
    """Use as `jd.generate(strategy, model.step_fn, *model.prefill(prompts))`."""

    def __init__(self, vocab_size=12, seed=0, scale=1.5):
        noise = np.random.RandomState(seed).standard_normal((NUM_STATES, vocab_size))
        self.vocab_size = vocab_size
        self.table = (scale * noise).astype(np.float32)

    @property
    def step_fn(self):
        return Partial(_step, jnp.asarray(self.table))

    def state(self, sequence):
        """The hash of a sequence. Negative ids are padding."""
        state = 0
        for token in sequence:
            state = _next_state(state, int(token)) if token >= 0 else state
        return state

    def logits(self, sequence):
        """The logits `[V]` that follow a sequence, in NumPy."""
        return self.table[self.state(sequence)]

    def prefill(self, prompts):
        """The model's state `[B]` and its logits `[B, V]`."""
        states = np.array([self.state(prompt) for prompt in prompts], np.int32)
        return states, self.table[states]
