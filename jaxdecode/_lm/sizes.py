"""The static sizes of a run: its slots, its pool and its steps."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from jaxdecode._core.checks import static_int
from jaxdecode._core.types import PyTree
from jaxdecode._decoding.beams.search import BeamSearch
from jaxdecode._decoding.strategy import Options
from jaxdecode._lm.outline import local_shape
from jaxdecode._ops.attention.places import PAGE

_UNKNOWN_MEMORY = 2 * 10**9  # bytes for the pool, on a device that does not tell its size


class _Platform(NamedTuple):
    slots: int  # by default
    places: int  # in a step that reads prompts
    fewest: int  # a step is no faster with fewer rows
    seekers: int  # rows that look for pages at once
    # A step reads the weights once, and does arithmetic for each place. This is the first's cost in
    # units of the second, which depends on the device and hardly on the model.
    overhead: int


_CPU, _ACCELERATOR = _Platform(32, 128, 8, 8, 32), _Platform(512, 512, 16, 32, 512)


class Step(NamedTuple):
    rows: int
    places: int
    reads_prompts: bool
    extra_draws: int = 0  # for drafts, in a step that reads prompts

    @classmethod
    def wide(cls, slots: int, tokens: int) -> "Step":
        """The step that reads prompts, of so many `tokens` in all."""
        return cls(slots, max(slots, min(_platform().places, tokens)), True)

    @property
    def draws(self) -> int:
        """How many of its places get logits."""
        return self.rows + self.extra_draws if self.reads_prompts else self.places

    @property
    def cost(self) -> int:
        """In places."""
        return _platform().overhead + self.places

    @property
    def widening(self) -> int:
        """What more places than rows add to `cost`, however few they are."""
        return _platform().overhead // 16 if self.places > self.rows else 0

    @property
    def for_draft_model(self) -> "Step":
        """A call of a draft model inside this step. A row may have two tokens to read."""
        places = self.places if self.reads_prompts else min(self.places, 2 * self.rows)
        return Step(min(self.rows, self.places), max(places, _platform().fewest), True)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Each step size costs a compile of the model.

    Attributes:
        cache_tokens: The most that one request may need.
        pages: The pool's, which has a few more than `cache_tokens` take.
        most_pages: The most pages of one row.
        steps: From the narrowest, but for the last. That has all the slots, and reads prompts.
        seekers: How many rows look for pages in one turn.
        reserves: Whether a row gets all its pages at once, as beams do.
    """

    slots: int
    cache_tokens: int
    pages: int
    most_pages: int
    longest_prompt: int
    steps: tuple[Step, ...]
    seekers: int
    reserves: bool

    @classmethod
    def of(
        cls,
        strategy: Options,
        prompts: tuple[int, ...],
        slots: int,
        cache_tokens: int | None,
        *,
        token_bytes: int,
        params: PyTree,
        num_drafts: int | None,
    ) -> "Sizes":
        """For prompts of this shape, and `slots` from `choose_slots`. None is no drafter."""
        (requests, length), platform = prompts, _platform()
        reserves, budget = isinstance(strategy, BeamSearch), max(strategy.max_new_tokens, 1)
        most_pages = _pages(length + budget - 1)
        # A row may hold a page to copy from, and each beam has part-filled pages at both ends.
        spare = 2 * strategy.width + 1 if reserves else 1
        if cache_tokens is None:
            each = _pages(length + strategy.width * (budget - 1)) if reserves else most_pages
            needed = (slots // strategy.width if reserves else slots) * (each + spare) * PAGE
            cache_tokens = max(min(needed, _pool_bytes(params) // max(token_bytes, 1)), 1)
        cache_tokens = static_int("cache_tokens", cache_tokens, 1, 2**30)

        wide = Step.wide(slots, requests * length)
        steps = [Step(slots, slots, False)] if reserves or wide.places > slots else []
        rows = slots // 4
        while rows >= platform.fewest and not reserves:  # A search keeps its entries in step.
            steps.insert(0, Step(rows, rows, False))
            rows //= 4
        if num_drafts is not None:
            # A drafter sees all the slots, since its state need not lead with the rows.
            steps = [step._replace(rows=slots) for step in steps]
        if num_drafts:
            cheap = max(4 * platform.fewest, min(4 * slots, platform.places // 2))
            steps.append(Step(slots, min(max(cheap, 2 * slots), slots * (1 + num_drafts)), False))
            # In a queue most steps may read a prompt. A few more logits cost those next to nothing.
            wide = wide._replace(
                extra_draws=max(min(steps[-1].places, wide.places // 4) - slots, 0)
            )
        pages, seekers = _pages(cache_tokens) + spare, min(slots, platform.seekers)
        return cls(
            slots, cache_tokens, pages, most_pages, length, (*steps, wide), seekers, reserves
        )


def choose_slots(strategy: Options, requests: int, slots: int | None) -> int:
    """No more than the requests can fill. For a search, a whole number of entries."""
    unit = strategy.width if isinstance(strategy, BeamSearch) else 1
    slots = max(_platform().slots, unit) if slots is None else static_int("slots", slots, unit)
    return min(slots // unit * unit, max(requests, 1) * strategy.width)


def _platform() -> _Platform:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)


def _pool_bytes(params: PyTree) -> int:
    """Half of what the weights leave of a device's memory."""
    if not (memory := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")):
        return _UNKNOWN_MEMORY
    leaves: list[Any] = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)]
    placed = (jax.typeof(x) if isinstance(x, jax.core.Tracer) else x for x in leaves)
    weights = sum(math.prod(local_shape(x)) * x.dtype.itemsize for x in placed)
    # Traced weights on an Auto mesh do not tell how they are split, and may seem not to fit.
    return (memory - weights) // 2 if weights < memory else _UNKNOWN_MEMORY
