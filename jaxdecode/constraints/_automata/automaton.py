"""The constraint that `Regex`, `JsonSchema`, `Tools` and `Each` all are: a table for each entry."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxdecode._core.checks import as_int32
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
from jaxdecode.constraints._automata.built_from import Source
from jaxdecode.constraints._automata.devices import by_device, row_axes
from jaxdecode.constraints._automata.masks import mask_twin
from jaxdecode.constraints._automata.sizes import UNIT, capacity_for, resized, used_words
from jaxdecode.constraints._automata.walk import Lanes, advance_twin
from jaxdecode.constraints._compile.compiling import (
    Compiled,
    compile_source,
    size_with_source,
    source_in,
)
from jaxdecode.constraints._compile.tables.layout import (
    BINDING,
    DEAD,
    ENDED,
    OPENING,
    Record,
    Row,
    Table,
    Words,
)
from jaxdecode.constraints._compile.tables.tokens import index_tokens, vocabulary_in
from jaxdecode.constraints._compile.vocabulary import Vocabulary
from jaxdecode.constraints._entries import fetched, put_entries
from jaxdecode.constraints._launched import Launched
from jaxdecode.constraints._protocol import NO_BUDGET, Masks, State, is_budget
from jaxdecode.constraints._saving import Recipe

MAX_TOKENS = Option("max_tokens", as_int32, lambda n: n >= 1, "1 or more", default=NO_BUDGET)

_FRAMES = 64  # The stack grows by this many.
_OWN_TABLES = 2**26  # Past this many words in all, equal entries share a table.
_ROOM_FOR_A_VOCABULARY = 2**22  # Words. Gemma's 262,144 tokens take about half.
FREE = Compiled(np.zeros(Table.END, np.int32))

_MASK = Kernel(
    "automaton_mask",
    results=lambda words, **_: [ShapeDtypeStruct((words,), np.int32)],
    twin=by_device(mask_twin),
)
_ADVANCE = Kernel(
    "automaton_advance", results=lambda state, **_: [state], twin=by_device(advance_twin)
)


@pytree
class Automaton(Launched):
    _tables: Array  # [tables, size]
    _entries: Array  # [] or [B]: which table each uses
    _vocabulary: Array
    max_tokens: AnyArray = MAX_TOKENS.field()
    _frames: int = static(default=0)
    _digest: int | None = static(default=None)  # None in an `Each` that was built of Nones
    _eos: tuple[int, ...] = static(default=())
    _largest_id: int = static(default=0)
    _implementation: Implementation = static(default=None)
    _source: Source = static(default=Source())

    def __init__(
        self,
        name: str,
        items: Any,
        tokenizer: TokenizerLike,
        eos_id: IdSets | None,
        max_tokens: Numbers | None,
        read: Callable[[Any], str],
    ) -> None:
        self._compile(name, items, read_vocabulary(tokenizer, eos_id), max_tokens, read)

    def __init_subclass__(cls) -> None:
        """`dataclasses.replace` calls the constructor with the fields, which need no build."""
        construct = cls.__init__

        @functools.wraps(construct)
        def build_or_copy(self: Automaton, *args: Any, **keywords: Any) -> None:
            (Automaton._copy if "_tables" in keywords else construct)(self, *args, **keywords)

        cls.__init__ = build_or_copy  # type: ignore[method-assign]

    def _copy(self, max_tokens: Numbers | None, **fields: Any) -> None:
        if others := sorted(fields.keys() - {field.name for field in dataclasses.fields(self)}):
            raise TypeError(f"only max_tokens can be replaced, and {others[0]} needs a new build")
        vars(self).update(fields)
        self.max_tokens = budget = MAX_TOKENS.per_entry(max_tokens)
        if budget.size > 1 >= self.num_entries:
            self._hold([self._tables] * len(budget), budget, self._frames, listed=True)
        elif budget.ndim or self.num_entries:
            shape = self._entries.shape
            self.max_tokens = per_entry("max_tokens", budget, self._entries.size).reshape(shape)

    def _compile(
        self,
        name: str,
        items: Any,
        vocabulary: Vocabulary,
        max_tokens: Numbers | None,
        read: Callable[[Any], str],
    ) -> None:
        """`read` checks one item of `items`, and gives its source."""
        tokens, budget = index_tokens(vocabulary), MAX_TOKENS.per_entry(max_tokens)
        listed = isinstance(items, list | tuple)
        if listed and not items:
            raise ValueError(f"{name} must have one item for each batch entry, got an empty list")
        known: dict[str | None, Compiled] = {None: FREE}
        parts = []
        for i, item in enumerate(items if listed else [items]):
            with blaming(f"{name}[{i}]" if listed else name):
                source = None if listed and item is None else read(item)
                if source and source not in known:
                    known[source] = compile_source(source, tokens)
            parts.append(known[source])
        self._keep_narrowed([part.narrowed for part in parts], listed)
        self._hold_vocabulary(vocabulary)
        self._source = Source(vocabulary)
        if budget.ndim and len(parts) == 1:
            parts *= len(budget)
        frames = max(part.frames for part in parts)
        self._hold([part.table for part in parts], budget, frames, listed or budget.ndim > 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"has_marks": True}

    def __setstate__(self, fields: Any) -> None:
        """379eaab's vocabularies have no marks. Its tables ban them all, and so still hold."""
        has_marks = fields.pop("has_marks", False)
        super().__setstate__(fields)
        if not has_marks and (old := np.asarray(self._vocabulary)).ndim == 1 and old[Words.DIGEST]:
            tokens, tables = index_tokens(vocabulary_in(old)), np.array(self._tables)
            tables[tables[:, Table.DIGEST] == old[Words.DIGEST], Table.DIGEST] = tokens.digest
            words = tokens.array if self._digest else resized(tokens.array, len(old))
            self._tables, self._vocabulary = jax.device_put((tables, words))
            self._digest = self._digest and tokens.digest

    def _recipe(self) -> Recipe | None:
        tables, words = np.asarray(self._tables), np.asarray(self._vocabulary)
        if tables.ndim != 2:
            return None
        sources = list(map(source_in, tables))
        if sources.count(None) > np.count_nonzero(tables[:, Table.SIZE] == 0):
            return None
        entries = np.atleast_1d(self._entries).tolist()
        return {
            "sources": [sources[i] for i in entries],
            "listed": self.num_entries > 0,
            "vocabulary": vocabulary_in(words) if words[Words.DIGEST] else None,
            "max_tokens": np.asarray(self.max_tokens),
            "frames": self._frames,
            "capacity": tables.shape[1] // UNIT if len(tables) == len(entries) else None,
        }

    def _rebuild(
        self,
        sources: list[str | None],
        listed: bool,
        vocabulary: Vocabulary | None,
        max_tokens: np.ndarray,
        frames: int,
        capacity: int | None,
    ) -> None:
        known: dict[str | None, Compiled] = {None: FREE}
        if vocabulary is not None:
            tokens = index_tokens(vocabulary)
            known |= {source: compile_source(source, tokens) for source in {*sources} if source}
        parts = [known[source] for source in sources]
        self._keep_narrowed([part.narrowed for part in parts], listed)
        self._hold_vocabulary(vocabulary)
        # The stack and the capacity keep their sizes, unless the new tables need more.
        frames = max(frames, *(part.frames for part in parts))
        capacity = capacity and max(capacity, *(-(-len(part.table) // UNIT) for part in parts))
        self._hold([part.table for part in parts], max_tokens, frames, listed, capacity)

    def _hold_vocabulary(self, vocabulary: Vocabulary | None) -> None:
        """With None, it keeps room for that of the first request."""
        if vocabulary is None:
            self._vocabulary = jnp.zeros(_ROOM_FOR_A_VOCABULARY, jnp.int32)
            return
        tokens = index_tokens(vocabulary)
        self._vocabulary, self._digest = jax.device_put(tokens.array), tokens.digest
        self._eos, self._largest_id = vocabulary.eos, vocabulary.largest_id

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
        traced = any(isinstance(table, jax.core.Tracer) for table in distinct)
        needed = max(map(used_words, distinct))
        wanted = (
            needed if traced else max(size_with_source(np.ravel(np.asarray(t))) for t in distinct)
        )
        size = UNIT * (capacity or capacity_for(wanted))
        self._check_room(needed, size)
        shared = capacity is None and len(tables) * size > _OWN_TABLES
        kept = distinct if shared and len(distinct) < len(tables) else tables
        numbers = {id(table): i for i, table in enumerate(kept)}
        entries = range(len(kept)) if kept is tables else [numbers[id(table)] for table in tables]
        padded = {id(t): resized(t if traced else np.asarray(t), size).ravel() for t in distinct}
        self._tables = jax.device_put((jnp if traced else np).stack([padded[id(t)] for t in kept]))
        self._entries = jax.device_put(np.array(entries if listed else 0, np.int32))
        self.max_tokens = per_entry("max_tokens", budget, len(tables)) if listed else budget
        # A list always gets a stack, since `admit` may put a schema in it later.
        self._frames = -(-max(frames, listed) // _FRAMES) * _FRAMES

    @staticmethod
    def _check_room(needed: int, size: int) -> None:
        if needed > size:
            raise ValueError(
                f"the constraint does not fit in a capacity of {size // UNIT}. "
                f"Build the sampler's as Each(..., capacity={capacity_for(needed)})"
            )

    @property
    def _by_entry(self) -> tuple[str, ...]:
        # Entries find their tables by number, so tables that are too large to copy can stay.
        own = len(self._tables) == self.num_entries and self._tables.size <= _OWN_TABLES
        return ("_entries", "_tables") if own else ("_entries",)

    @property
    def num_entries(self) -> int:
        return len(self._entries) if self._entries.ndim else 0

    def takes(self, other: object) -> bool:
        return isinstance(other, Automaton)

    def with_entries(self, entries: AnyArray, other: "Automaton | None") -> Self:
        count, size = self._tables.shape
        if count < len(self._entries):
            raise ValueError(
                "the sampler's constraint is so large that its equal entries share a table. "
                f"Build it as Each(..., capacity={size // UNIT}) to give each its own"
            )
        tables, budget, vocabulary = None, None, self._vocabulary
        if other is not None:
            if other._frames > self._frames:
                raise ValueError(
                    f"the constraint nests too deep for the sampler's stack of {self._frames}, or "
                    "has a set. Build the sampler with an entry whose max_depth is as large, and "
                    "which has uniqueItems if this does"
                )
            tables, budget = other._tables_for(size), other.max_tokens
            vocabulary = self._common_vocabulary(other)
        return replaced(
            self,
            _tables=put_entries("constraint", self._tables, entries, tables, 0),
            max_tokens=put_entries("max_tokens", self.max_tokens, entries, budget, NO_BUDGET),
            _vocabulary=vocabulary,
        )

    def _tables_for(self, size: int) -> AnyArray:
        """Each entry's table, as `size` words."""
        if self._tables.shape == (1, size) and not self.num_entries:
            return self._tables
        tables, entries = fetched(self._tables), fetched(self._entries)
        self._check_room(used_words(tables), size)
        tables = resized(tables, size)
        return tables[entries] if isinstance(entries, np.ndarray) else jnp.asarray(tables)[entries]

    def _known_digest(self) -> int | None:
        """That of its vocabulary. None if it has none yet, or if only the device can tell."""
        if self._digest is not None or isinstance(self._vocabulary, jax.core.Tracer):
            return self._digest
        with jax.ensure_compile_time_eval():
            return int(self._vocabulary[int(Words.DIGEST)]) or None

    def _common_vocabulary(self, other: "Automaton") -> Array:
        if (own := self._known_digest()) is not None:
            if other._known_digest() not in (None, own):
                raise ValueError(
                    "the constraint must have the tokenizer and eos_id of the sampler's"
                    + (", which its first request set" if self._digest is None else "")
                )
            return self._vocabulary
        if len(other._vocabulary) > len(self._vocabulary):
            raise ValueError(
                "the tokenizer is too large for an Each that holds only None. "
                "Build the sampler with a Regex or JsonSchema in one entry"
            )
        return _first_set(
            self._vocabulary, resized(fetched(other._vocabulary), len(self._vocabulary))
        )

    def _check_ids(self, logits_width: int) -> None:
        self._check_width(self._largest_id, logits_width)

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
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

    def guarded_bitmask(self, state: State, eos_id: Array) -> Masks:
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

    def within(self, state: State, budget: Array) -> State:
        return State(self._run("_within", state, budget), state.words)

    def _within(self, state: State, budget: Array) -> Array:
        rows, table = state.rows, Lanes.of(state.rows, **self._operands()).table
        left, at = rows[:, Row.LEFT], rows[:, Row.STATE]
        left = jnp.where(is_budget(left), jnp.minimum(left, budget), left)
        head = table.head(OPENING + Record.END)
        unbegun = (at == OPENING) | (at == head[Table.START])
        fails = (
            unbegun & (head[OPENING + Record.HEAD] & BINDING != 0) & (left < self._needed(state))
        )
        return _with(_with(rows, Row.LEFT, left), Row.STATE, jnp.where(fails, DEAD, at))

    def needed(self, state: State) -> Array:
        return self._run("_needed", state)

    def _needed(self, state: State) -> Array:
        # With no tokens left, the allowance is one less than the distance. EOS takes one more.
        origin = Lanes.of(_with(state.rows, Row.LEFT, 0), **self._operands()).origin
        keeps = is_budget(state.rows[:, Row.LEFT]) & (origin.free == 0)
        return jnp.where(keeps, origin.allowance + 2, 0)

    def following(self, state: State) -> State:
        return State(self._run("_following", state), state.words)

    def _following(self, state: State) -> Array:
        at = Lanes.of(state.rows, **self._operands()).origin.state
        return _with(state.rows, Row.STATE, at)


@jax.jit
def _first_set(own: Array, given: Array) -> Array:
    """A vocabulary is never replaced, so a traced request with another is the one to be invalid."""
    return jnp.where(own[Words.DIGEST] == 0, given, own)


def _with(rows: Array, column: int, values: Array | int) -> Array:
    """Sets a column. `After` does so at every step, where `.at[].set` costs kernels of its own."""
    columns = jnp.arange(rows.shape[1], dtype=jnp.int32)[None]
    return jnp.where(columns == column, jnp.asarray(values, jnp.int32).reshape(-1, 1), rows)
