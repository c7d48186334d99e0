"""A hash for whole arrays, by which states that act alike are found."""

import numpy as np


def mixed(x: np.ndarray) -> np.ndarray:
    """An odd uint64 for each, which looks random."""
    x = (x ^ x >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return x ^ x >> np.uint64(29) | np.uint64(1)
