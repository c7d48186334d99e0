"""Hypothesis strategies. Each test takes its shapes from a short list, so that compiles are few."""

import dataclasses

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from support import oracle

examples = settings.get_profile(
    "long" if settings.get_current_profile_name() == "long" else "quick"
)

INF, NAN, INT32 = np.inf, np.nan, np.iinfo(np.int32)
SPECIAL = [-INF, INF, NAN, 0.0, -0.0, 1.0, 88.0, -104.0, 1e-30, 6e4, -6e4, -1e30, 3e38, -3e38]
seeds = st.integers(0, 2**32 - 1)


def numbers(low, high, *extremes):
    """Ordinary values, and the given extremes."""
    if isinstance(low, int):
        return st.integers(low, high) | st.sampled_from(extremes)
    ordinary = st.integers(0, 1000).map(lambda i: low + (high - low) * i / 1000)
    return ordinary | st.sampled_from(extremes)


def arrays(elements, shape, dtype):
    size = int(np.prod(shape))
    values = st.lists(elements, min_size=size, max_size=size)
    return values.map(lambda x: np.array(x, dtype).reshape(shape))


@dataclasses.dataclass(frozen=True)
class Row:
    """A recipe for a row of any width, short enough to read when a test fails."""

    seed: int
    scale: float
    offset: float
    shape: str
    flood: tuple[float, float]  # a share of the row, and the value that it takes
    planted: list[tuple[int, float]]  # ids, modulo the width, and their values

    def make(self, width):
        rng = np.random.default_rng(self.seed)
        x = rng.standard_normal(width)
        shapes = {"noise": x, "tied": np.round(x), "rising": np.sort(x), "tailed": x * np.abs(x)}
        x = shapes[self.shape] * self.scale + self.offset
        x[rng.random(width) < self.flood[0]] = self.flood[1]
        for index, value in self.planted:
            x[index % width] = value
        return x


rows = st.builds(
    Row,
    seed=seeds,
    scale=st.sampled_from([1, 3, 0, 1e-6, 0.01, 40, 1e4, 1e30]),
    offset=st.sampled_from([0, 0, 17, -300, 1e6]),
    shape=st.sampled_from(["noise", "tied", "rising", "tailed"]),
    flood=st.tuples(
        st.sampled_from([0, 0, 0, 0.3, 0.995, 1]), st.sampled_from([-INF, -1e30, -0.0, 2.0])
    ),
    planted=st.just([])
    | st.lists(st.tuples(st.integers(-3, 2**15), st.sampled_from(SPECIAL)), max_size=3),
)


def logits(draw, shape, dtype):
    count = int(np.prod(shape[:-1]))
    recipes = draw(st.lists(rows, min_size=count, max_size=count), label="rows")
    with np.errstate(over="ignore"):
        return np.reshape([row.make(shape[-1]) for row in recipes], shape).astype(dtype)


def bitmask(draw, shape):
    """For logits of `shape`, with any share of each row allowed."""
    shares = arrays(st.sampled_from([1, 0.5, 0.99, 0.01, 0]), (*shape[:-1], 1), float)
    rng = np.random.default_rng(draw(seeds, label="mask's seed"))
    return oracle.pack(rng.random(shape) < draw(shares, label="shares allowed"))


def adjustments(draw, shape):
    """A shared bias, and a vocabulary size for each row."""
    width = shape[-1]
    sizes = arrays(numbers(1, width, width, 1), shape[:-1], np.int32)
    return {
        "bias": logits(draw, (width,), np.float32),
        "vocab_size": draw(sizes, label="vocab_size"),
    }
