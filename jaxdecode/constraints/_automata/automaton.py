"""The constraint that `Regex`, `JsonSchema` and `Each` all are: a table for each entry."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxdecode._core.checks import as_int32, pad_to
from jaxdecode._core.options import Option
from jaxdecode._core.pytree import pytree, replaced, static
from jaxdecode._core.types import AnyArray, IdSets, Numbers
from jaxdecode._ffi import Implementation, Kernel
from jaxdecode.constraints._arguments import (
    TokenizerLike,
    blaming,
    entry_numbers,
    per_entry,
    read_vocabulary,
)
from jaxdecode.constraints._automata.devices import by_device, row_axes
from jaxdecode.constraints._automata.masks import mask_twin
from jaxdecode.constraints._automata.walk import Lanes, advance_twin
from jaxdecode.constraints._compile.compiling import Compiled
from jaxdecode.constraints._compile.tables.layout import ENDED, OPENING, Row, Table
from jaxdecode.constraints._compile.tables.tokens import Tokens, index_tokens
from jaxdecode.constraints._entries import put_entries
from jaxdecode.constraints._launched import Launched
from jaxdecode.constraints._protocol import Builtin, Masks, State

NO_BUDGET = 2**31 - 1
MAX_TOKENS = Option("max_tokens", as_int32, lambda n: n >= 1, "1 or more", default=NO_BUDGET)

UNIT = 64  # Words for each unit of `capacity`: about what a state takes.
_CAPACITIES = (2**12, 2**15, 2**18, 2**20)
_FRAMES = 64  # The stack grows by this many.
_OWN_TABLES = 2**26  # Past this many words in all, equal entries share a table.

_MASK = Kernel(
    "automaton_mask",
    results=lambda words, **_: [ShapeDtypeStruct((words,), np.int32)],
    twin=by_device(mask_twin),
)
_ADVANCE = Kernel(
    "automaton_advance", results=lambda state, **_: [state], twin=by_device(advance_twin)
)


def capacity_for(words: int) -> int:
    """Sizes are few and far apart, so that a new table seldom gives a new shape."""
    return next((size for size in _CAPACITIES if size * UNIT >= words), -(-words // UNIT))


def used_words(tables: AnyArray) -> int:
    """The largest size among tables without their padding, where that can be seen."""
    if isinstance(tables, jax.core.Tracer):
        return tables.shape[-1]
    return int(np.asarray(tables[..., Table.SIZE]).max())


def resized(array: AnyArray, size: int) -> AnyArray:
    """Cuts or pads the last axis."""
    return pad_to(array[..., :size], (*array.shape[:-1], size), 0)


@pytree
class Automaton(Launched):
    _tables: Array  # [tables, size]
    _entries: Array  # [] or [B]: which table each uses
    _vocabulary: Array
    max_tokens: AnyArray = MAX_TOKENS.field()
    _frames: int = static(default=0)
    _digest: int | None = static(default=None)  # None until an `Each` of Nones gets a vocabulary
    _eos: tuple[int, ...] = static(default=())
    _largest_id: int = static(default=0)
    _implementation: Implementation = static(default=None)

    def __init__(
        self,
        name: str,
        sources: Any,
        tokenizer: TokenizerLike,
        eos_id: IdSets | None,
        max_tokens: Numbers | None,
        read: Callable[[Any], Hashable],
        compile: Callable[[Any, Tokens], Compiled],
    ) -> None:
        """`read` checks one source, and `compile` gets each distinct result once."""
        vocabulary = read_vocabulary(tokenizer, eos_id)
        tokens, budget = index_tokens(vocabulary), MAX_TOKENS.per_entry(max_tokens)
        listed = isinstance(sources, list | tuple)
        if listed and not sources:
            raise ValueError(f"{name} must have one item for each batch entry, got an empty list")
        known: dict[Hashable, Compiled] = {None: Compiled(np.zeros(Table.END, np.int32))}
        parts = []
        for i, source in enumerate(sources if listed else [sources]):
            with blaming(f"{name}[{i}]" if listed else name):
                key = None if listed and source is None else read(source)
                known[key] = known[key] if key in known else compile(key, tokens)
            parts.append(known[key])
        self._keep_narrowed([part.narrowed for part in parts], listed)
        self._vocabulary, self._digest = jnp.asarray(tokens.array), tokens.digest
        self._eos, self._largest_id = vocabulary.eos, vocabulary.largest_id
        if budget.ndim and len(parts) == 1:
            parts *= len(budget)
        frames = max(part.frames for part in parts)
        self._hold([part.table for part in parts], budget, frames, listed or budget.ndim > 0)

    def __setstate__(self, fields: dict[str, object]) -> None:
        if "_tables" not in fields:  # Such a pickle has neither the pattern nor the tokens' bytes.
            raise pickle.UnpicklingError(
                "this was pickled by an earlier jaxdecode, whose tables cannot be converted: "
                f"build the {type(self).__name__} again"
            )
        vars(self).update(fields)

    def _keep_narrowed(self, paths: list[tuple[str, ...]], listed: bool) -> None:
        """Takes the paths that were left out of each source."""

    def _hold(
        self,
        tables: Sequence[AnyArray],
        budget: AnyArray,
        frames: int,
        listed: bool,
        capacity: int | None = None,
    ) -> None:
        """Pads and stacks a table for each entry. Entries that hold the same object are equal."""
        distinct = list({id(table): table for table in tables}.values())
        needed = max(map(used_words, distinct))
        size = UNIT * (capacity or capacity_for(needed))
        self._check_room(needed, size)
        shared = capacity is None and len(tables) * size > _OWN_TABLES
        kept = distinct if shared and len(distinct) < len(tables) else tables
        numbers = {id(table): i for i, table in enumerate(kept)}
        entries = range(len(kept)) if kept is tables else [numbers[id(table)] for table in tables]
        traced = any(isinstance(table, jax.core.Tracer) for table in distinct)
        padded = {id(t): resized(t if traced else np.asarray(t), size).ravel() for t in distinct}
        self._tables = jnp.asarray((jnp if traced else np).stack([padded[id(t)] for t in kept]))
        self._entries = jnp.asarray(np.array(entries if listed else 0, np.int32))
        self.max_tokens = per_entry("max_tokens", budget, len(tables)) if listed else budget
        # An entry may be given a schema later, and so has a stack whatever it holds now.
        self._frames = -(-max(frames, listed) // _FRAMES) * _FRAMES

    @staticmethod
    def _check_room(needed: int, size: int) -> None:
        if needed > size:
            raise ValueError(
                f"the constraint does not fit in a capacity of {size // UNIT}. "
                f"Build the sampler's as Each(..., capacity={capacity_for(needed)})"
            )

    @property
    def _per_entry(self) -> bool:
        return self._entries.ndim > 0

    def _takes(self, other: object) -> bool:
        return isinstance(other, Automaton)

    def _with_entries(self, slots: Array, other: "Automaton | None") -> Self:
        count, size = self._tables.shape
        if count < len(self._entries):
            raise ValueError(
                "the sampler's constraint is so large that its equal entries share a table. "
                f"Build it as Each(..., capacity={size // UNIT}) to give each its own"
            )
        tables, budget, vocabulary = None, None, self._vocabulary
        if other is not None:
            self._check_room(used_words(other._tables), size)
            if other._frames > self._frames:
                raise ValueError(
                    f"the constraint nests too deep for the sampler's stack of {self._frames}. "
                    "Build the sampler with an entry whose max_depth is as large"
                )
            tables, budget = resized(other._tables, size)[other._entries], other.max_tokens
            vocabulary = self._common_vocabulary(other)
        return replaced(
            self,
            _tables=put_entries("constraint", self._tables, slots, tables, 0),
            max_tokens=put_entries("max_tokens", self.max_tokens, slots, budget, NO_BUDGET),
            _vocabulary=vocabulary,
        )

    def _common_vocabulary(self, other: "Automaton") -> Array:
        if self._digest is not None and other._digest in (None, self._digest):
            return self._vocabulary
        if self._digest is not None:
            raise ValueError("the constraint must have the tokenizer and eos_id of the sampler's")
        if len(other._vocabulary) > len(self._vocabulary):
            raise ValueError(
                "the tokenizer is too large for an Each that holds only None. "
                "Build the sampler with a Regex or JsonSchema in one entry"
            )
        given = resized(other._vocabulary, len(self._vocabulary))
        return jnp.where(given[0] == 0, self._vocabulary, given)

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        self._check_width(self._largest_id, logits_width)
        entries = entry_numbers(f"{type(self).__name__}'s list", self._entries.size, len(prompt))
        rest = np.zeros((len(prompt), Row.END - Row.STATE + 2 * self._frames), np.int32)
        rest[:, 0] = OPENING
        return jnp.column_stack([entries, self._for_entries("max_tokens", len(prompt)), rest])

    def _operands(self) -> dict[str, Array]:
        entries = self._entries.reshape(1, -1)
        return {
            "tables": self._tables[None],
            "entries": entries,
            "vocabulary": self._vocabulary[None],
        }

    def _bitmask(self, state: State, stops: Array | None = None) -> Array:
        operands = {"state": state.rows, **self._operands(), "stops": stops}
        return _MASK(
            operands, 1, self._implementation, words=state.words, axes=row_axes(state.rows)
        )[0]

    def _guarded_bitmask(self, state: State, eos_id: Array) -> Masks:
        if type(self).bitmask is not Builtin.bitmask:  # A user's subclass has the last word.
            return super()._guarded_bitmask(state, eos_id)
        return self._run("_bitmask", state, eos_id)

    def _advance(self, state: State, tokens: Array) -> Array:
        operands = {"state": state.rows, "tokens": tokens, **self._operands()}
        return _ADVANCE(operands, 1, self._implementation, axes=row_axes(state.rows))[0]

    def _done(self, state: State) -> Array:
        """True after EOS, so that the row ends even if the strategy does not know that id."""
        return state.rows[:, Row.STATE] == ENDED

    def _may_stop(self, state: State) -> Array:
        origin = Lanes.of(state.rows, **self._operands()).origin
        return origin.free | origin.accepts == 1
