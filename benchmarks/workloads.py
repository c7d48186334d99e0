"""Inputs shaped like real model output.

Noise is a poor stand-in for logits. Real rows are peaked, their likely tokens crowd the low ids,
and in bfloat16 they usually tie at the top-k boundary. `logit_profiles.npz` holds the sorted logits
of 128 decoding steps, sampled at 160 ranks, from SmolLM2-135M-Instruct ("peaked") and from GPT-2
("broad", shifted to a maximum of 20).
"""

import functools
from pathlib import Path

import numpy as np

_MEASURED_RANKS = 4096  # these keep their place; the tail stretches to fit the vocabulary
_SHUFFLES = 8
_FEW = 20


def _from_profiles(kind: str, rows: int, vocab: int, rng: np.random.Generator) -> np.ndarray:
    with np.load(Path(__file__).with_name("logit_profiles.npz")) as profiles:
        ranks, steps = profiles["ranks"], profiles[kind]
    ids, head = np.arange(vocab), min(_MEASURED_RANKS, vocab // 2)
    stretched = np.interp(ids, [0, head, vocab - 1], [0, head, ranks[-1]])
    # This much noise puts about two thirds of the best 50 tokens in the first tenth of the ids.
    shuffles = [np.argsort(np.log1p(ids) + rng.normal(0, 5.5, vocab)) for _ in range(_SHUFFLES)]
    curve = functools.cache(lambda i: np.interp(stretched, ranks, steps[i]).astype(np.float32))
    chosen = rng.choice(len(steps), rows)
    return np.stack([curve(step)[shuffles[row % _SHUFFLES]] for row, step in enumerate(chosen)])


def logits(kind: str, rows: int, vocab: int, seed: int = 0) -> np.ndarray:
    """float32 `[rows, vocab]`.

    The kinds are "peaked", "broad", "sorted", "equal", "flat" (unit noise), "untrained" (noise of
    deviation 0.02) and "few" (the best 20 of "broad", with the rest masked by -1e9).
    """
    rng = np.random.default_rng(seed)
    if kind == "flat":
        return rng.standard_normal((rows, vocab), np.float32)
    if kind == "untrained":
        return logits("flat", rows, vocab, seed) * np.float32(0.02)
    if kind == "few":
        x = _from_profiles("broad", rows, vocab, rng)
        np.put_along_axis(x, np.argpartition(x, -_FEW)[:, :-_FEW], -1e9, axis=-1)
        return x
    if kind == "equal":
        return np.zeros((rows, vocab), np.float32)
    if kind == "sorted":
        return np.sort(_from_profiles("broad", rows, vocab, rng))
    return _from_profiles(kind, rows, vocab, rng)


def bitmask(share: float, rows: int, vocab: int, seed: int = 0) -> np.ndarray:
    """A bitmask that allows this share of the tokens."""
    allowed = np.random.default_rng(seed).random((rows, -(-vocab // 32) * 32)) < share
    return np.packbits(allowed, axis=-1, bitorder="little").view(np.int32)
