"""Token automata on the device: what `Regex` and `JsonSchema` compile to."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import pad_to
from jaxdecode._core.pytree import pytree, replaced, static
from jaxdecode.constraints._arguments import blaming, capacity, per_entry, read_vocabulary
from jaxdecode.constraints._bits import find
from jaxdecode.constraints._compile.dfa import compile_bytes
from jaxdecode.constraints._compile.token_tables import TokenTables, lift, unconstrained
from jaxdecode.constraints._entries import put_entries
from jaxdecode.constraints._protocol import DEAD, ENDED, START, Builtin, State, lookup

# The columns of `_states`. The last two belong to the state's automaton.
_MASK, _CLASS_SET, _FIRST, _ACCEPTS, _AUTOMATON, _BASE = range(6)
# With a list, each entry has spare room at the end of these tables, for at least so many items.
_SPARE = {
    "_states": 1024,
    "_masks": 64,
    "_token_class": 1,
    "_class_sets": 4096,
    "_class_ranks": 4096,
    "_successors": 65536,
}
_MOST_SPARE_BYTES = 2**28


@pytree
class Automaton(Builtin):
    """One or more automata, with their states numbered in one run. A row's state is one int32."""

    _starts: Array
    _states: Array
    _masks: Array
    _token_class: Array
    _class_sets: Array
    _class_ranks: Array
    _successors: Array
    _used: tuple[int, ...] = static()  # The tables' lengths before their spare room.
    _largest_id: int = static()
    _eos: tuple[int, ...] = static()

    def __init__(
        self, name: str, sources: Any, translate: Callable[[Any], str], tokenizer: Any, eos_id: Any
    ) -> None:
        vocabulary = read_vocabulary(tokenizer, eos_id)
        listed = isinstance(sources, list | tuple)
        if listed and not sources:
            raise ValueError(f"{name} must have one item for each batch entry, got an empty list")
        tables: dict[str | None, TokenTables] = {}
        patterns = []
        if listed:  # It comes first, for the entries that are turned off later.
            tables[None] = unconstrained(vocabulary)
        for i, source in enumerate(sources if listed else [sources]):
            with blaming(f"{name}[{i}]" if listed else name):
                pattern = None if listed and source is None else translate(source)
                if pattern is not None and pattern not in tables:
                    tables[pattern] = lift(compile_bytes(pattern), vocabulary)
            patterns.append(pattern)

        bases = dict(zip(tables, self._join(list(tables.values())), strict=True))
        starts = np.array([bases[pattern] + START for pattern in patterns], np.int32)
        self._starts = jnp.asarray(starts if listed else starts[0])
        self._largest_id, self._eos = vocabulary.largest_id, vocabulary.eos
        self._used = tuple(len(getattr(self, name)) for name in _SPARE)
        if listed:
            self._reserve()

    def _reserve(self) -> None:
        tables = {name: getattr(self, name) for name in _SPARE}
        spare = {n: len(self._starts) * capacity(len(t), _SPARE[n]) for n, t in tables.items()}
        if (
            sum(t.nbytes / max(len(t), 1) * spare[n] for n, t in tables.items())
            <= _MOST_SPARE_BYTES
        ):
            for name, table in tables.items():
                shape = (len(table) + spare[name], *table.shape[1:])
                setattr(self, name, jnp.asarray(pad_to(np.asarray(table), shape, 0)))

    @property
    def _per_entry(self) -> bool:
        return self._starts.ndim == 1

    def _takes(self, other: object) -> bool:
        return isinstance(other, Automaton)

    def _with_entries(self, slots: Array, other: "Automaton | None") -> Self:
        """Each slot gets a copy of `other`'s tables in its own spare room."""
        label, count = type(self).__name__, len(self._starts)
        if other is None:
            return replaced(self, _starts=put_entries(label, self._starts, slots, None, START))
        if (other._largest_id, other._eos) != (self._largest_id, self._eos):
            raise ValueError(f"{label} must have the tokenizer and eos_id that the sampler's has")
        fields, origins = {}, []
        for name, used in zip(_SPARE, self._used, strict=True):
            room = (len(getattr(self, name)) - used) // count
            origins.append(used + room * slots.clip(0, count - 1))
        base, mask, automaton, word, _, first = origins
        for name, used, given in zip(_SPARE, self._used, other._used, strict=True):
            table, new = getattr(self, name), getattr(other, name)[:given]
            if name == "_states":
                shift = jnp.stack([mask, word, first, 0 * base, automaton, base], 1)
                new = new[None] + shift[:, None]
            spare = table[used:].reshape(count, (len(table) - used) // count, *table.shape[1:])
            spare = put_entries(f"{label}'s table", spare, slots, new, 0)
            fields[name] = jnp.concatenate([table[:used], spare.reshape(-1, *table.shape[1:])])
        starts = put_entries(label, self._starts, slots, base + other._starts, 0)
        return replaced(self, _starts=starts, **fields)

    def _join(self, automata: list[TokenTables]) -> list[int]:
        """Puts the tables on the device, and returns the number of each automaton's state 0."""
        states, bases = [], []
        base = mask = first = word = 0
        for i, tables in enumerate(automata):
            columns = {
                _MASK: mask + tables.mask_index,
                _CLASS_SET: word + tables.mask_index * tables.class_sets.shape[1],
                _FIRST: first + tables.first,
                _ACCEPTS: tables.accepting,
                _AUTOMATON: np.full_like(tables.first, i),
                _BASE: np.full_like(tables.first, base),
            }
            states.append(np.stack([columns[column] for column in sorted(columns)], axis=1))
            bases.append(base)
            base, mask = base + len(tables.first), mask + len(tables.masks)
            first, word = first + len(tables.successors), word + tables.class_sets.size
        if max(first, word) >= 2**31:
            raise ValueError("the automata together have more than 2**31 transitions")
        self._states = jnp.asarray(np.concatenate(states).astype(np.int32))
        self._masks = jnp.asarray(np.concatenate([t.masks for t in automata]))
        self._token_class = jnp.asarray(np.array([t.token_class for t in automata], np.int32))
        self._class_sets, self._class_ranks, self._successors = (
            jnp.asarray(np.concatenate([getattr(tables, name).ravel() for tables in automata]))
            for name in ("class_sets", "class_ranks", "successors")
        )
        return bases

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        self._check_width(self._largest_id, logits_width)
        return per_entry(f"{type(self).__name__}'s list", self._starts, len(prompt))

    def _read(self, state: State, column: int) -> Array:
        return lookup(self._states, state.rows, np.int32(column))

    def _bitmask(self, state: State) -> Array:
        masks = lookup(self._masks, self._read(state, _MASK))
        spare = state.words - masks.shape[1]
        if spare <= 0:
            return masks[:, : state.words]
        # A mask's last bit lies outside the vocabulary, so it speaks for the wider logits too.
        beyond = jnp.broadcast_to(masks[:, -1:] >> 31, (len(masks), spare))
        return jnp.concatenate([masks, beyond], axis=1)

    def _advance(self, state: State, tokens: Array) -> Array:
        tokens = jnp.where(tokens < 0, self._token_class.shape[1] - 1, tokens)
        token_class = lookup(self._token_class, self._read(state, _AUTOMATON), tokens)
        word = self._read(state, _CLASS_SET) + (token_class >> 5)
        allowed, rank = find(lookup(self._class_sets, word), token_class)
        place = self._read(state, _FIRST) + lookup(self._class_ranks, word) + rank
        local = jnp.where(allowed, lookup(self._successors, place), DEAD)
        return self._read(state, _BASE) + local.astype(jnp.int32)

    def _done(self, state: State) -> Array:
        """True after EOS, so that the row ends even if the strategy does not know that id."""
        return state.rows == self._read(state, _BASE) + ENDED

    def _may_stop(self, state: State) -> Array:
        return self._read(state, _ACCEPTS) == 1
