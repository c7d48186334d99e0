"""One of a set of token sequences."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.pytree import pytree, static
from jaxdecode.constraints._arguments import eos_ids
from jaxdecode.constraints._bits import any_of, find, is_among, only
from jaxdecode.constraints._compile.trie import DIGIT_BITS, build_trie, digit_count
from jaxdecode.constraints._protocol import DEAD, ENDED, START, Builtin, State, lookup
from jaxdecode.constraints._sequences import read_sequences


@pytree
class Choices(Builtin):
    """Allows exactly one of `sequences`. A row's state is one node of their trie.

    Args:
      sequences: lists of token ids, or `[S, L]` padded on the right with -1. They may repeat.
      eos_id: the id or ids that follow a whole sequence. With None, a row ends as `STOP` at the
        sequence's last token, and no sequence may be the beginning of another.
    """

    _token: Array
    _link: Array
    _complete: Array
    _digits: Array
    _first: Array
    _largest_id: int = static()
    _eos: tuple[int, ...] = static()

    def __init__(self, sequences: Any, eos_id: Any = None) -> None:
        tokens, lengths = read_sequences(sequences)
        if not len(lengths):
            raise ValueError("sequences must hold at least one sequence, got none")
        self._eos = () if eos_id is None else eos_ids(eos_id)
        for eos in self._eos:
            if (tokens == eos).any():
                raise ValueError(f"sequences must not hold eos_id {eos}: it is added after each")
        self._largest_id = max((int(tokens.max(initial=0)), *self._eos))
        trie = build_trie(tokens, lengths, digit_count(self._largest_id))
        if not self._eos and trie.link[trie.complete].any():
            raise ValueError("eos_id must be given when one of sequences begins another")
        self._token, self._link, self._complete, self._digits, self._first = map(
            jnp.asarray, (trie.token, trie.link, trie.complete, trie.digits, trie.first)
        )

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        self._check_width(self._largest_id, logits_width)
        return jnp.full(len(prompt), START, jnp.int32)

    def _descend(self, entry: Array, number: Array | np.ndarray, levels: int) -> Array:
        """Where the `levels` digits of `number` lead in a radix tree, or 0."""
        for level in reversed(range(levels)):
            found, rank = find(lookup(self._digits, entry), number >> DIGIT_BITS * level)
            entry = jnp.where(found, lookup(self._first, entry) + rank, 0)
        return jnp.where(number >> DIGIT_BITS * levels == 0, entry, 0)

    def _node(self, state: State) -> tuple[Array, Array, Array]:
        """Each row's only token or -1, its link, and the root of its radix tree or 0."""
        token, link = lookup(self._token, state.rows), lookup(self._link, state.rows)
        return token, link, jnp.where(token < 0, link, 0)

    def _bitmask(self, state: State) -> Array:
        token, _, root = self._node(state)
        words = np.arange(state.words, dtype=np.int32)
        entries = self._descend(root[:, None], words, digit_count(self._largest_id) - 1)
        mask = lookup(self._digits, entries) | only(token, state.words)
        if self._eos:
            eos = any_of(jnp.array([self._eos], jnp.int32), state.words)
            mask |= jnp.where(self._may_stop(state)[:, None], eos, 0)
        return mask

    def _advance(self, state: State, tokens: Array) -> Array:
        token, link, root = self._node(state)
        child = self._descend(root, tokens, digit_count(self._largest_id))
        child = jnp.where(token >= 0, jnp.where(tokens == token, link, DEAD), child)
        ends = self._may_stop(state) & is_among(tokens, self._eos)
        return jnp.where(ends, ENDED, child)

    def _done(self, state: State) -> Array:
        """True after a whole sequence and its EOS, if there is one."""
        return state.rows == ENDED if self._eos else self._may_stop(state)

    def _may_stop(self, state: State) -> Array:
        return lookup(self._complete, state.rows)
