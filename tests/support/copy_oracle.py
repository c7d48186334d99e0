"""The operations that penalise and move elements, in NumPy loops."""

import numpy as np

import jaxdecode as jd


def laid_out(prompts, window, dtype, *, max_length, pad_id, num_beams, time_major, side):
    out = np.empty((len(prompts), num_beams, max_length), dtype)
    out[:] = np.reshape(pad_id, (-1, 1, 1))
    for entry, prompt in zip(out, prompts, strict=True):
        first = window - len(prompt) if side == "left" else 0
        entry[:, first : first + len(prompt)] = prompt
    return out.transpose(2, 0, 1) if time_major else out


def penalised(logits, generated, prompt=(), repetition=1.0, presence=0.0, frequency=0.0):
    """One row, in float64."""
    out = np.array(logits, np.float64)
    generated = [int(token) for token in generated]
    for token in {*generated, *map(int, prompt)} & set(range(len(out))):
        out[token] = out[token] / repetition if out[token] > 0 else out[token] * repetition
        if token in generated:
            out[token] -= presence + frequency * generated.count(token)
    return out


def reordered(x, parents, axes=0, start=0, stop=2**31 - 1):
    """One leaf, a beam at a time."""
    timed, (batch, beams) = isinstance(axes, jd.KVCache), np.shape(parents)
    order = [axes.batch_axis, axes.time_axis] if timed else [axes]
    out = x.copy()
    source, target = (np.moveaxis(a, order, range(len(order))) for a in (x, out))
    start, stop = (np.broadcast_to(np.transpose(t), (beams, batch)).T for t in (start, stop))
    for b, k in np.ndindex(batch, beams):
        slots = slice(max(start[b, k], 0), max(stop[b, k], 0)) if timed else ...
        if 0 <= parents[b][k] < beams:
            target[b * beams + k, slots] = source[b * beams + parents[b][k], slots]
    return out


LAYOUTS = [
    ((6, 11, 2, 8), jd.KVCache(0, 1)),
    ((6, 2, 11, 8), jd.KVCache(0, 2)),
    ((6, 2, 3, 11), jd.KVCache(0, -1)),
    ((2, 6, 3, 11, 4), jd.KVCache(1, 3)),
    ((11, 6, 4), jd.KVCache(1, 0)),
    ((2, 11, 3, 6, 4), jd.KVCache(-2, 1)),
    ((1, 6), jd.KVCache(1, 0)),
    ((6, 0, 4), jd.KVCache(0, 1)),
    ((11, 6), 1),
    ((2, 6, 5), 1),
]


def scattered(x, num_beams, fill):
    out = np.full((len(x) * num_beams, *x.shape[1:]), fill, x.dtype)
    out[::num_beams] = x
    return out


def widened(x, row_size, fill):
    out = np.full((len(x), row_size), fill, x.dtype)
    out[:, : x.shape[1]] = x
    return out
