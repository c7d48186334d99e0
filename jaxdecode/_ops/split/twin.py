"""A part's work in each round, in pure JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecode._core.types import Tree
from jaxdecode._ops.sampling import ranking
from jaxdecode._ops.sampling.cut import Cut
from jaxdecode._ops.sampling.options import adjusted, row_max, token_ids
from jaxdecode._ops.split import twin_messages as said
from jaxdecode._ops.split.messages import BINS, CELLS, HEADER, Outcome
from jaxdecode._ops.split.twin_merge import merge
from jaxdecode._ops.split.twin_messages import Progress, Report, Row


def _if_any(needed: Array, compute: Callable[[], Tree]) -> Tree:
    """`compute()`, or zeros if no row needs it."""

    def zeros() -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute))

    return lax.cond(needed.any(), compute, zeros)


def _add_at(index: Array, weights: Array, size: int) -> Array:
    """A histogram for each row. An index of `size` is dropped."""
    if index.ndim > 1:
        return jax.vmap(_add_at, (0, 0, None))(index, weights, size)
    return jnp.zeros((size, *weights.shape[1:]), weights.dtype).at[index].add(weights, mode="drop")


def open_row(
    logits: Array,
    bias: Array | None,
    bitmask: Array | None,
    vocab_size: Array | None,
    part: Array,
    words: int,
    cells: int,
    **rest: Any,
) -> tuple[Array]:
    settings, raw = Row(**rest), adjusted(logits, vocab_size=vocab_size)
    x = adjusted(logits, bias=bias, bitmask=bitmask, vocab_size=vocab_size)
    offset = part[..., None] * settings.width
    ids, listed = token_ids(x) + offset, min(max(settings.short_k, settings.ranked), settings.width)
    values, places = ranking.best(x, max(listed, 1))
    top, best, raw_top = values[..., 0], (places + offset)[..., 0], row_max(raw)
    row, allowed = settings.temper(top), x > -jnp.inf

    if settings.tokens is None:
        draws = settings.keeps_all & row.valid & ~row.greedy
        token = _if_any(draws, lambda: settings.draw(row, x, ids, allowed))
        token = jnp.where(draws, token, jnp.where(row.valid, best, -1))
    else:
        token = jnp.broadcast_to(settings.tokens, top.shape)
    report = Report(
        best_id=best,
        top=top,
        raw_top=raw_top,
        raw_mass=jnp.where(raw == -jnp.inf, 0, jnp.exp(raw - raw_top[..., None])).sum(-1),
        **said.picked(token, x, ids, raw),
        **said.tally(row, x, ids, allowed),
    )

    body = jnp.zeros((*top.shape, words - HEADER), jnp.uint32)
    if listed:
        not_ids = jnp.where(values > -jnp.inf, ~(places + offset), 0)
        entries = values, not_ids, jnp.take_along_axis(raw, places, -1, mode="clip")
        run = lax.collapse(jnp.stack([said.as_words(e) for e in entries], -1), -2)
        body = lax.dynamic_update_slice_in_dim(body, run, settings.list_at - HEADER, -1)
    if cells:
        weighs = (settings.k == 0) & (settings.p < 1) & row.valid & ~row.greedy

        def rough() -> Array:
            cell = jnp.floor(top[..., None] / settings.step) - jnp.floor(x / settings.step)
            index = jnp.where(cell < CELLS, cell, CELLS - 1).astype(jnp.int32)
            shares = jnp.exp(row.log_weight(x)) * (said.WHOLE / report.mass[..., None])
            return _add_at(index, jnp.round(shares).astype(jnp.uint32), CELLS)

        shares = _if_any(weighs, rough)
        body = body.at[..., :CELLS].set(jnp.where(weighs[..., None], shares, body[..., :CELLS]))
    body = jnp.pad(body, [(0, 0)] * top.ndim + [(HEADER - said.BINS_AT, 0)])
    return (said.write(None, report, body, words),)


def _bins(x: Array, progress: Progress, settings: Row) -> Array:
    level = settings.level(x)
    lo, hi, floor = (each[..., None] for each in (progress.lo, progress.hi, progress.floor))
    shift = jnp.broadcast_to(said.bin_shift(progress)[..., None], level.shape)
    index = jnp.where(level < lo, BINS, lax.shift_right_logical(hi - level, shift)) + 1
    index = jnp.where(level > floor, jnp.where(level > hi, 0, index), said.NUM_BINS)
    sums = _add_at(index, settings.weight(progress, x), said.NUM_BINS)
    return lax.collapse(said.pack(sums), -2)


def _tally(x: Array, raw: Array, ids: Array, progress: Progress, settings: Row) -> Report:
    row, level, floor = settings.temper(progress.top), settings.level(x), progress.floor[..., None]
    place = progress.before[..., None] + jnp.cumsum(level == floor, -1, dtype=jnp.int32)
    kept = (level > floor) | ((level == floor) & (place <= progress.ties[..., None]))
    kept &= settings.above_min_p(row, x)
    token = progress.token if settings.key is None else settings.draw(row, x, ids, kept)
    unused = {"best_id": token, "raw_top": progress.top, "raw_mass": progress.top}
    fields = said.picked(token, x, ids, raw) | said.tally(row, x, ids, kept)
    return Report(top=progress.top, **unused, **fields)


def advance(
    logits: Array,
    bias: Array | None,
    bitmask: Array | None,
    vocab_size: Array | None,
    part: Array,
    heard: Array,
    words: int,
    after: int,
    **rest: Any,
) -> tuple[Array]:
    settings, rows = Row(**rest), logits.shape[:-1]
    heard, part = jnp.broadcast_to(heard, rows + heard.shape[-2:]), jnp.broadcast_to(part, rows)
    progress = merge(heard, part, settings, after)
    x = adjusted(logits, bias=bias, bitmask=bitmask, vocab_size=vocab_size)
    ids, raw = token_ids(x) + part[..., None] * settings.width, logits.astype(jnp.float32)
    ready, body = progress.phase == said.READY, jnp.zeros((*rows, 0), jnp.uint32)
    if words > HEADER:
        body = _if_any(progress.phase < said.READY, lambda: _bins(x, progress, settings))
    report = Report._make([jnp.zeros_like(part)] * len(Report._fields))
    if settings.may_tally:
        report = _if_any(ready, lambda: _tally(x, raw, ids, progress, settings))
        progress = progress._replace(phase=jnp.where(ready, said.TALLYING, progress.phase))
    return (said.write(progress, report, body, words),)


def settle(heard: Array, after: int, **rest: Any) -> Outcome:
    settings = Row(**rest)
    at = merge(heard, None, settings, after)
    row, value, token = settings.temper(at.top), at.value[..., None], at.token[..., None]
    kept = (Cut(at.cut_value, at.cut_id).keeps(value, token) & (token >= 0))[..., 0]
    logprob = jnp.where(row.greedy, 0, row.log_weight(value)[..., 0] - at.log_mass)
    shared = {name: getattr(at, name) for name in Outcome._fields if name in Progress._fields}
    return Outcome(
        pending=(at.phase != said.DONE).astype(jnp.int32),
        valid=row.valid,
        logprob=jnp.where(row.valid, jnp.where(kept, logprob, -jnp.inf), jnp.nan),
        raw_logprob=jnp.where(row.valid, at.raw - at.raw_top - at.raw_log_mass, jnp.nan),
        **shared | {"token": jnp.where(row.valid, at.token, 0)},
    )
