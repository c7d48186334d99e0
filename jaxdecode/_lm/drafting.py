"""Packed steps with a drafter: which size gives the most tokens for its cost, and how to take it.

Drafts fill the places that rows and prompts leave idle, likeliest first. Only places that hold a
row's last token or a draft get logits, so the output layer and the sampler follow the step's size.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode._core.pytree import replaced
from jaxdecode._decoding.results import is_running
from jaxdecode._decoding.runners.paged import PagedRunner
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.scheduler.drafting import BuiltIn, propose
from jaxdecode._decoding.scheduler.odds import Odds
from jaxdecode._decoding.scheduler.rounds import Progress, take_some, usable_drafts
from jaxdecode._lm.mirror import Mirror, mirror_of
from jaxdecode._lm.sizes import Step

# A draft model's cost beside its target's. A small one is bound by its launches, and costs about a
# quarter. It is charged more, since it must read the prompts too, and since a batch waits for the
# row that gains least from a further call.
_DRAFT_MODEL = 0.3
_HORIZON = 128  # a row is taken to have at most so many tokens left
# Changing size costs time too, so a size is charged this share of its distance from the last.
_INERTIA = 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class DraftingSteps:
    drafter: Any
    steps: tuple[Step, ...]

    @property
    def _mirror(self) -> Mirror | None:
        return mirror_of(self.drafter)

    def choose(self, at: Progress, active: Array) -> Array:
        """The number of the best size, from 1, for so many rows with one token each to read."""
        best, depth = self._best(at, active)
        if self._mirror is not None:
            # The step that reads prompts also lets a draft model catch up after a rest.
            rows, running = at.model_state.sequences, is_running(at.state.finish_reason)
            lag = jnp.where(running, rows.past - at.draft_state.past(rows), 0).sum(dtype=jnp.int32)
            most = jnp.array([step.for_draft_model.places for step in self.steps], jnp.int32)
            is_behind = (depth > 0) & (lag > most[best])
            best = jnp.where(is_behind, len(self.steps) - 1, best)
        return best + 1

    def _best(self, at: Progress, active: Array) -> tuple[Array, Array]:
        """The index of a size, and how many calls of a draft model it should make."""
        worth = self._worth(at, active, self.steps)
        # Unlike `argmax`, this takes no launch of its own.
        best, most = jnp.zeros_like(active), worth[0].max()
        for i in range(1, len(worth)):
            best, most = (
                jnp.where(worth[i].max() > most, i, best),
                jnp.maximum(worth[i].max(), most),
            )
        return best, lax.argmax(worth[best], 0, jnp.int32)

    def _worth(self, at: Progress, active: Array, steps: tuple[Step, ...]) -> Array:
        """A row's tokens for their cost, by size and by the number of a draft model's calls."""
        odds = _odds(at)
        draws, costs = np.array([(step.draws, step.cost) for step in steps], np.float32).T
        rows = jnp.maximum(active, 1).astype(jnp.float32)
        gains = odds.gains(jnp.divide(draws, rows) - 1)
        cost = jnp.add(costs, _INERTIA * abs(draws - odds.places.astype(jnp.float32)))[:, None]
        if self._mirror is None:
            gains = gains.sum((1, 2))[:, None]
            cost += np.array([[s.widening] for s in steps], np.float32)
        else:
            gains = jnp.pad(gains.sum(1).cumsum(1), [(0, 0), (1, 0)])
            gains *= np.array([[not step.reads_prompts] for step in steps], np.float32)
            calls = np.array([_DRAFT_MODEL * s.for_draft_model.cost for s in steps], np.float32)
            cost += np.outer(calls, np.arange(gains.shape[1], dtype=np.float32))
            with_drafts = cost + (1 + gains) * self._debt(at)
            cost = jnp.concatenate([cost[:, :1], with_drafts[:, 1:]], 1)
        return jnp.where((rows <= draws)[:, None], (1 + gains) / cost, 0)

    def _debt(self, at: Progress) -> Array:
        """What reading the tokens that a draft model has slept through adds to each one to come."""
        rows, wide = at.model_state.sequences, self.steps[-1]
        is_active = rows.unread(is_running(at.state.finish_reason)) > 0
        missed = (rows.past - jnp.maximum(at.draft_state.past(rows), rows.prompt_lengths)).clip(0)
        left = (rows.limits - rows.past).clip(1, _HORIZON)
        missed, left, count = (
            jnp.where(is_active, x, 0).sum(dtype=jnp.float32) for x in (missed, left, 1)
        )
        return _DRAFT_MODEL * wide.cost / wide.places * missed * count / jnp.maximum(left, 1)

    def take(self, runner: PagedRunner, step: Step, sampler: Sampler, at: Progress) -> Progress:
        before, odds, count = at.state, _odds(at), self.drafter.num_drafts
        running = is_running(before.finish_reason)
        at = replaced(at, model_state=runner.grow(at.model_state, running, count))
        at, drafts, matches = self._propose(step, sampler, at)

        rows = at.model_state.sequences
        could_draft = (rows.unread(running) == 1) & (before.lengths > 0)
        room = jnp.where(could_draft, jnp.minimum(rows.room, count), 0)
        offered = jnp.minimum(usable_drafts(sampler, before, drafts), room)
        share_out = functools.partial(odds.share_out, matches, offered)
        # A lone place has no room for drafts, and they are only compared with its token.
        placed = drafts[:, : step.draws - 1]
        at = take_some(runner, sampler, at, placed, size=step.draws, share_out=share_out)

        # A model drafts only as many as it is asked for, but could have filled the room.
        on_offer = offered if self._mirror is None else room
        odds = odds.offering(matches, on_offer, could_draft.sum(dtype=jnp.int32), step.draws)
        taken, is_last = at.state.lengths - before.lengths, drafts == at.state.tokens[:, None]
        return self._follow(step, replaced(at, odds=odds.after(matches, offered, taken, is_last)))

    def _propose(self, step: Step, sampler: Sampler, at: Progress) -> tuple[Progress, Array, Array]:
        """Also gives the drafts, and the length of each row's match."""
        drafter, state, matches = self.drafter, at.state, None
        if (mirror := self._mirror) is None:
            own, drafts = propose(drafter, at.draft_state, sampler, state, None)
            matches = drafter._matches(own) if isinstance(drafter, BuiltIn) else None
        else:
            paged = at.model_state
            own = at.draft_state.trimmed(paged.sequences)
            drafts = jnp.full((len(state.tokens), drafter.num_drafts), -1, jnp.int32)
            if sampler.max_new_tokens and not step.reads_prompts:
                unread = paged.sequences.unread(is_running(state.finish_reason))
                worth = self._worth(at, (unread > 0).sum(dtype=jnp.int32), (step,))
                depth = lax.argmax(worth[0], 0, jnp.int32)
                own, drafts = mirror.propose(
                    own, sampler, state, paged.sequences, step.for_draft_model, depth
                )
        matches = jnp.zeros_like(state.lengths) if matches is None else matches
        return replaced(at, draft_state=own), drafts, matches

    def _follow(self, step: Step, at: Progress) -> Progress:
        """A draft model reads the prompts once its target has, if its drafts are likely to pay."""
        if (mirror := self._mirror) is None or not step.reads_prompts:
            return at
        rows, running = at.model_state.sequences, is_running(at.state.finish_reason)
        unread = rows.unread(running)
        pays = (unread <= 1).all() & (self._best(at, unread.sum(dtype=jnp.int32))[1] > 0)
        own = mirror.catch_up(at.draft_state, rows, running & pays, step.for_draft_model)
        return replaced(at, draft_state=own)


def _odds(at: Progress) -> Odds:
    assert at.odds is not None
    return at.odds
