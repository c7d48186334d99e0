"""What `NoRepeatNgram` and `BannedSequences` ban, by their definitions."""

import numpy as np

# A mask this wide takes two blocks.
WIDE = 2**18 + 70
TOKENS = [0, WIDE - 1, 31, 32, 2**18 - 1, 2**18]


def repeats_after(n, text):
    runs = [text[i : i + n] for i in range(len(text) - n + 1)] if n else []
    latest = text[len(text) - n + 1 :]
    return {run[-1] for run in runs if run[:-1] == latest and min(run) >= 0}


def sequences_after(sequences, text):
    return {s[-1] for s in sequences if [*text, s[-1]][-len(s) :] == s}


def varied_sequences(seed):
    """Most end in a token of their own, so that a mask shows which of them matched."""
    random = np.random.default_rng(seed)
    prefixes = [random.choice(TOKENS, n).tolist() for n in random.integers(1, 5, 1500)]
    prefixes += [[]] * 1100
    # A text of one token, or of two in turn, matches many of these deeply, or all but their start.
    prefixes += [[first] + [TOKENS[0]] * n for first in TOKENS[:2] for n in range(78)]
    prefixes += [[first] + TOKENS[:2] * n for first in TOKENS[1:3] for n in (20, 35)]
    last = random.choice(WIDE, len(prefixes), replace=False).tolist()
    return [[*prefix, token] for prefix, token in zip(prefixes, last, strict=True)]
