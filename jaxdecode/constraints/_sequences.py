"""Token sequences: those given as arguments, and the recent ones that a state keeps."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import as_int32, require
from jaxdecode._core.options import Ids
from jaxdecode._core.types import AnyArray

SEQUENCES = Ids("sequences", ndim=2)
_FORM = "sequences must be lists of token ids, or an array [S, L] padded on the right with -1"


def is_listed(sequences: object) -> bool:
    """Whether `sequences` holds a set of sequences, or None, for each batch entry."""
    if not isinstance(sequences, list | tuple):
        return getattr(sequences, "ndim", None) == 3
    if any(item is None for item in sequences):
        return True
    rows = (item for item in sequences if isinstance(item, Sequence) or np.ndim(item))
    first = next((row[0] for row in rows if len(row)), 0)
    return isinstance(first, list | tuple | range) or np.ndim(first) > 0


def read_sequences(sequences: Any) -> tuple[np.ndarray, np.ndarray]:
    """All the tokens, end to end, and each sequence's length."""
    if isinstance(sequences, jax.core.Tracer):
        raise TypeError("sequences must be known when the constraint is built, got a traced value")
    if getattr(sequences, "ndim", None) == 2:
        tokens: Any = np.asarray(sequences).ravel()
        lengths = np.full(len(sequences), sequences.shape[1])
    else:
        try:
            rows = [np.asarray(row) if isinstance(row, Array) else row for row in sequences]
            lengths = np.fromiter(map(len, rows), np.int64, len(rows))
            tokens = np.array(list(itertools.chain.from_iterable(rows)))
        except (TypeError, ValueError):
            tokens = None
        if tokens is None or tokens.ndim != 1 or tokens.dtype.kind in "OSU":
            raise TypeError(f"{_FORM}, got {sequences!r:.60}")
    if tokens.dtype != np.int32:
        tokens = as_int32("sequences", tokens)
    require("sequences", tokens, lambda ids: (ids >= -1) & (ids < 2**30), "token ids or -1")

    padding = np.flatnonzero(tokens < 0)
    if not padding.size:
        return tokens, lengths
    ends = np.cumsum(lengths)
    owner = np.searchsorted(ends, padding, side="right")
    lengths = lengths - np.bincount(owner, minlength=len(lengths))
    inside = padding < np.r_[0, ends][owner] + lengths[owner]
    if inside.any():
        raise ValueError(f"{_FORM}, got -1 before the end of sequence {owner[inside][0]}")
    return tokens[tokens >= 0], lengths


def last_tokens(prompt: Array, size: int) -> Array:
    """`[B, size]`: the end of each prompt, with all padding (-1) moved to the left."""
    ids = jnp.asarray(padded_left(jnp.maximum(prompt, -1)))
    return jnp.pad(ids, ((0, 0), (size, 0)), constant_values=-1)[:, prompt.shape[1] :]


def padded_left(ids: AnyArray) -> AnyArray:
    """`ids [..., L]` with all padding moved to the start of the last axis."""
    if isinstance(ids, np.ndarray):  # It stays on the host, where `init` can check it.
        return np.take_along_axis(ids, np.argsort(ids >= 0, kind="stable"), -1)
    return jax.lax.sort((ids >= 0, ids), num_keys=1, is_stable=True)[1]
