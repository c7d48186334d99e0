"""One of a set of token sequences."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import pad_to
from jaxdecode._core.pytree import pytree, replaced, static
from jaxdecode._core.types import IdSets, Sequences
from jaxdecode.constraints._arguments import blaming, capacity, entry_numbers, eos_ids, on_host
from jaxdecode.constraints._bits import any_of, find, is_among, only
from jaxdecode.constraints._compile.trie import (
    DEAD,
    DIGIT_BITS,
    ENDED,
    START,
    Trie,
    build_trie,
    digit_count,
)
from jaxdecode.constraints._entries import put_entries
from jaxdecode.constraints._protocol import Builtin, State, lookup
from jaxdecode.constraints._sequences import SEQUENCES, is_listed, read_sequences

_TABLES = [field.name for field in dataclasses.fields(Trie)]
_MOST_DIGITS = digit_count(2**30 - 1)
_LEAST_NODES = 1024


@pytree
class Choices(Builtin):
    """Allows exactly one of `sequences`, such as a label or the id of an item.

    Args:
      sequences: lists of token ids, or `[S, L]` padded on the right with -1. They may repeat. A
        list of those, or `[B, S, L]`, gives each entry its own. There an empty sequence is padding,
        and None leaves the entry free.
      eos_id: the id or ids that follow a whole sequence. With None, a row ends as `STOP` at the
        sequence's last token, and no sequence may be the beginning of another.

    Example:
      >>> labels = jd.constraints.Choices([[1, 2], [1, 3], [2]])
      >>> state = labels.init(1, 1, 4, None, 8)
      >>> jd.unpack_bitmask(labels.bitmask(state), 4).astype(int).tolist()
      [[0, 1, 1, 0]]
      >>> state = labels.advance(state, jnp.array([1]))
      >>> jd.unpack_bitmask(labels.bitmask(state), 4).astype(int).tolist()
      [[0, 0, 1, 1]]
    """

    # A `Trie`'s tables. If each entry has its own, they lead with the entries.
    _tables: dict[str, Array]
    _levels: Array | None  # [B]: the digits of an id in the entry's trie, or 0 if it is free
    _largest_id: int = static()
    _eos: tuple[int, ...] = static()

    def __init__(self, sequences: Sequences, eos_id: IdSets | None = None) -> None:
        self._eos = () if eos_id is None else eos_ids(eos_id)
        if not is_listed(sequences):
            trie, self._largest_id = self._build(sequences)
            self._tables = {name: jnp.asarray(getattr(trie, name)) for name in _TABLES}
            self._levels = None
            return
        ids = SEQUENCES.per_entry(sequences)
        if ids is None:
            raise ValueError("sequences must hold at least one sequence, got none")
        built, free = [], (build_trie(*read_sequences([]), 1), -1)
        for i, entry in enumerate(on_host("sequences", ids)):
            with blaming(f"sequences[{i}]"):
                real = entry[(entry >= 0).any(1)]
                built.append(self._build(real) if len(real) else free)
        self._tables = {}
        for name in _TABLES:
            tables = [getattr(trie, name) for trie, _ in built]
            shape = (capacity(max(map(len, tables)), _LEAST_NODES),)
            self._tables[name] = jnp.asarray(np.stack([pad_to(t, shape, 0) for t in tables]))
        if self._tables["token"].size >= 2**31:
            raise ValueError("sequences are too many for 32-bit indices")
        levels = [0 if largest < 0 else digit_count(largest) for _, largest in built]
        self._levels = jnp.array(levels, jnp.int32)
        self._largest_id = max((0, *self._eos, *(largest for _, largest in built)))

    def __setstate__(self, fields: dict[str, object]) -> None:
        if "_tables" not in fields:  # In the pickles of earlier releases, each table is a field.
            fields |= {"_tables": {n: fields.pop(f"_{n}") for n in _TABLES}, "_levels": None}
        vars(self).update(fields)

    def _build(self, sequences: Sequences) -> tuple[Trie, int]:
        """The trie, and the largest id."""
        tokens, lengths = read_sequences(sequences)
        if not len(lengths):
            raise ValueError("sequences must hold at least one sequence, got none")
        for eos in self._eos:
            if (tokens == eos).any():
                raise ValueError(f"sequences must not hold eos_id {eos}: it is added after each")
        largest_id = max((int(tokens.max(initial=0)), *self._eos))
        trie = build_trie(tokens, lengths, digit_count(largest_id))
        if not self._eos and trie.link[trie.complete].any():
            raise ValueError("eos_id must be given when one of sequences begins another")
        return trie, largest_id

    @property
    def _per_entry(self) -> bool:
        return self._levels is not None

    def _with_entries(self, slots: Array, other: Self | None) -> Self:
        if self._levels is None:
            return self
        if other is None:
            return replaced(self, _levels=put_entries("Choices", self._levels, slots, None, 0))
        if other._eos != self._eos:
            raise ValueError(
                f"Choices must have the sampler's eos_id, {self._eos}, got {other._eos}"
            )
        shared = np.array(digit_count(other._largest_id), np.int32)
        levels = shared if other._levels is None else other._levels
        return replaced(
            self,
            _levels=put_entries("Choices", self._levels, slots, levels, 0),
            _tables={
                name: put_entries("The trie of Choices", table, slots, other._tables[name], 0)
                for name, table in self._tables.items()
            },
        )

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        """The nodes of all entries are numbered in one run."""
        self._check_width(self._largest_id, logits_width)
        if self._levels is None:
            return jnp.full(len(prompt), START, jnp.int32)
        return entry_numbers("sequences", len(self._levels), len(prompt)) * self._nodes + START

    @property
    def _nodes(self) -> int:
        return self._tables["token"].shape[-1]

    def _node(self, state: State) -> Array:
        return state.rows % self._nodes if self._per_entry else state.rows

    def _read(self, name: str, state: State, index: Array) -> Array:
        """The items `index [rows, ...]` of each row's own table."""
        if not self._per_entry:
            return lookup(self._tables[name], index)
        entries = (state.rows // self._nodes).reshape(-1, *[1] * (index.ndim - 1))
        return lookup(self._tables[name], entries, index)

    def _own_levels(self, state: State) -> Array | int:
        """`[rows, 1]`, or one for all."""
        if self._levels is None:
            return digit_count(self._largest_id)
        return lookup(self._levels, state.rows[:, None] // self._nodes)

    def _is_free(self, state: State) -> Array:
        return jnp.reshape(self._own_levels(state) == 0, -1)

    def _descend(self, state: State, entry: Array, number: Array, dropped: int) -> Array:
        """Where `number [rows, n]`, an id less its last `dropped` digits, leads from `entry`."""
        levels = self._own_levels(state) - dropped
        for level in reversed(range(levels if isinstance(levels, int) else _MOST_DIGITS - dropped)):
            found, rank = find(self._read("digits", state, entry), number >> DIGIT_BITS * level)
            below = jnp.where(found, self._read("first", state, entry) + rank, 0)
            entry = jnp.where(level < levels, below, entry)
        return jnp.where(number >> DIGIT_BITS * levels == 0, entry, 0)

    def _children(self, state: State) -> tuple[Array, Array, Array]:
        """Each row's only token or -1, its link, and `[rows, 1]` its radix tree's root or 0."""
        token, link = (self._read(name, state, self._node(state)) for name in ("token", "link"))
        return token, link, jnp.where(token < 0, link, 0)[:, None]

    def _bitmask(self, state: State) -> Array:
        token, _, root = self._children(state)
        entries = self._descend(state, root, jnp.arange(state.words, dtype=jnp.int32)[None], 1)
        mask = self._read("digits", state, entries) | only(token, state.words)
        if self._eos:
            eos = any_of(jnp.array([self._eos], jnp.int32), state.words)
            mask |= jnp.where(self._may_stop(state)[:, None], eos, 0)
        return jnp.where(self._is_free(state)[:, None], -1, mask)

    def _guarded_bitmask(self, state: State, eos_id: Array) -> Array:
        """An EOS in a sequence is there on purpose, perhaps with a model's padding after it."""
        return self.bitmask(state)

    def _advance(self, state: State, tokens: Array) -> Array:
        token, link, root = self._children(state)
        child = self._descend(state, root, tokens[:, None], 0)[:, 0]
        child = jnp.where(token >= 0, jnp.where(tokens == token, link, DEAD), child)
        child = jnp.where(self._may_stop(state) & is_among(tokens, self._eos), ENDED, child)
        return state.rows - self._node(state) + child

    def _done(self, state: State) -> Array:
        """True after a whole sequence and its EOS, if there is one."""
        ended = self._node(state) == ENDED if self._eos else self._may_stop(state)
        return ended & ~self._is_free(state)

    def _may_stop(self, state: State) -> Array:
        return self._read("complete", state, self._node(state)) | self._is_free(state)
