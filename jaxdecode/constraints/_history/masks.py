"""Masks that ban the last token of each run whose other tokens are the row's latest.

The runs are the row's own n-grams, or listed sequences. The twins try a chunk of runs at a time, a
few tokens deep at a time, so their work follows the candidates and the matches, not the room.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxdecode._ffi import Kernel
from jaxdecode.constraints._automata.devices import by_device
from jaxdecode.constraints._bits import any_of
from jaxdecode.constraints._history.ring import COUNT, RING, SETTING, before, for_each_row
from jaxdecode.constraints._protocol import lookup

_T = TypeVar("_T")
_CHUNK, _DEPTH = 1024, 8
# For runs `[n, 1]` and places `[1, m]` back from their ends: the tokens, and whether each is past
# the run's start.
_Reader = Callable[[Array, Array], tuple[Array, Array]]


def _in_chunks(
    size: int,
    chunk: int,
    goes_on: Callable[[Array, _T], Array],
    body: Callable[[Array, _T], _T],
    carry: _T,
) -> _T:
    """Gives `body` the indices below `size`, while `goes_on(first, carry)`. Few need no loop."""
    indices = lax.iota(jnp.int32, min(size, chunk))
    if size <= chunk:
        return body(indices, carry)
    return lax.while_loop(
        lambda at: (at[0] < size) & goes_on(*at),
        lambda at: (at[0] + chunk, body(at[0] + indices, at[1])),
        (jnp.int32(0), carry),
    )[1]


def _mask(row: Array, read: _Reader, count: Array, most: int, longest: int, words: int) -> Array:
    """For `count` of at `most` runs, which have up to `longest` tokens."""

    def ban(runs: Array, mask: Array) -> Array:
        def compare(back: Array, flags: tuple[Array, Array]) -> tuple[Array, Array]:
            alive, matched = flags
            (tokens, past), wanted = (
                read(runs[:, None], back[None] + 1),
                before(row, row[COUNT], back[None] + 1),
            )
            past = matched[:, None] | (lax.cummax(past.astype(jnp.int32), 1) > 0)
            alive &= (past | (tokens == wanted) & (wanted >= 0)).all(1)
            return alive, past[:, -1]

        flags = runs < count, jnp.zeros(len(runs), bool)
        alive, _ = _in_chunks(
            max(longest - 1, 1), _DEPTH, lambda _, at: (at[0] & ~at[1]).any(), compare, flags
        )
        last = read(runs[:, None], jnp.zeros((1, 1), jnp.int32))[0][:, 0]
        return mask & ~any_of(jnp.where(alive, last, -1)[None], words)[0]

    everything = jnp.full(words, -1, jnp.int32)
    return _in_chunks(most, _CHUNK, lambda first, _: first < count, ban, everything)


def _ngram_mask(row: Array, longest: int, words: int) -> Array:
    n, cells = row[SETTING], len(row) - RING

    def read(cell: Array, back: Array) -> tuple[Array, Array]:
        return before(row, cell, back), back >= n

    count = jnp.where(n > 0, jnp.minimum(row[COUNT], cells), 0)
    return _mask(row, read, count, cells, longest, words)


def _sequence_mask(
    row: Array, tokens: Array, keys: Array, starts: Array, longest: int, words: int
) -> Array:
    entry = row[SETTING] if len(keys) > 1 else np.int32(0)
    own, last = lookup(keys, entry), before(row, row[COUNT], jnp.int32(1))
    # The sequences of one token come first, and then those that are keyed by the row's last.
    singles, begin, end = (
        (own <= limit).sum(dtype=jnp.int32) for limit in (-1, jnp.maximum(last - 1, -1), last)
    )

    def read(run: Array, back: Array) -> tuple[Array, Array]:
        start = lookup(starts, entry, jnp.where(run < singles, run, run - singles + begin))
        found = lookup(tokens, entry, start + back)
        return found, found < 0

    return _mask(row, read, singles + end - begin, len(own), longest, words)


def _kernel(name: str, for_row: Callable[..., Array]) -> Kernel:
    return Kernel(
        name,
        results=lambda words, **_: [ShapeDtypeStruct((words,), np.int32)],
        twin=by_device(for_each_row(for_row)),
    )


NGRAM_MASK = _kernel("ngram_mask", _ngram_mask)
SEQUENCE_MASK = _kernel("sequence_mask", _sequence_mask)
