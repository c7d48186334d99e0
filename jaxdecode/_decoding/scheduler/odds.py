"""How likely drafts are to be right, learnt from those so far, and which of them get places.

A *kind* of draft is the length of its row's match and its own position. All drafts of a kind have
the same chance, so only the few kinds need ranking. A draft's *grade* is the sum of the two, which
is how many tokens bear it out once the drafts before it are accepted. Where a drafter has no
matches they count as 0, and its drafts rank by position.
"""

from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode._core.pytree import pytree, replaced
from jaxdecode._decoding.rows import gather_rows

_MATCHES, _GRADES = 8, 16  # any higher counts as the highest
_HOPE = 0.9  # the share of drafts that are taken to be right, before any has been tried
# How many tries a guess counts for, where there are no matches. A draft model that rests learns
# nothing, so a few wrong drafts must not stop it.
_TRUST = 8
# What a step keeps of a grade's record, if it adds to it and if not. An old record fades, so that
# drafts which were given up are tried again.
_KEPT, _KEPT_UNTRIED = np.float32(1 - 1 / 64), np.float32(1 - 1 / 512)
_KEPT_OFFERS = np.float32(1 - 1 / 8)


@pytree
class Odds:
    """Sums in which older steps count less, and what follows from them.

    Attributes:
        tried, right: How many drafts of each grade followed right ones, and how many were right.
            The last item is for all grades.
        chances: That a draft of each kind is right, and those before it too.
        offered, rows: How many drafts of each kind were offered, and by how many rows.
        ahead: How many of those were of likelier kinds.
        places: The size of the last step.
    """

    tried: Array
    right: Array
    chances: Annotated[Array, "float32 [matches, n]"]
    offered: Annotated[Array, "float32 [matches, n]"]
    rows: Array
    ahead: Annotated[Array, "float32 [matches, n]"]
    places: Array

    @classmethod
    def of(cls, longest_match: int, num_drafts: int) -> "Odds":
        """Until the first row drafts, all are taken to offer every draft."""
        none, rows = jnp.zeros(_GRADES + 1, jnp.float32), jnp.full((), 0.01, jnp.float32)
        shape = min(longest_match, _MATCHES) + 1, num_drafts
        chances, offered = _chances(none, none, shape), jnp.full(shape, rows / shape[0])
        ahead = _ahead(chances, offered)
        return cls(none, none, chances, offered, rows, ahead, jnp.zeros((), jnp.int32))

    def share_out(self, matches: Array, offered: Array, places: Array) -> Array:
        """How many of each row's `offered` drafts get one of so many `places`."""
        matches, has = self._capped(matches), self._first(offered)
        index = lax.iota(jnp.int32, len(offered))
        earlier = (matches[None] == matches[:, None]) & (index[None] < index[:, None])
        in_kind = (earlier[:, None] & has.T[None]).sum(2, dtype=jnp.float32)
        ranks = gather_rows(_ahead(self.chances, self._count(matches, has)), matches) + in_kind
        return (has & (ranks < places.astype(jnp.float32))).sum(1, dtype=jnp.int32)

    def gains(self, spare: Array) -> Array:
        """`[S, matches, n]`: a row's tokens from each kind, with `spare` `[S]` places for it."""
        placed = (spare[:, None, None] * self.rows - self.ahead[None]).clip(0, self.offered[None])
        return placed * self.chances[None] / self.rows

    def offering(self, matches: Array, offered: Array, rows: Array, places: int) -> "Odds":
        """As a step of so many `places` begins, in which so many `rows` could draft."""
        kept = jnp.where(rows > 0, _KEPT_OFFERS, 1)
        counts = kept * self.offered + self._count(self._capped(matches), self._first(offered))
        return replaced(
            self,
            offered=counts,
            rows=kept * self.rows + rows.astype(jnp.float32),
            ahead=_ahead(self.chances, counts),
            places=jnp.full_like(self.places, places),
        )

    def after(self, matches: Array, offered: Array, taken: Array, is_last: Array) -> "Odds":
        """Once each row has `taken` some tokens. `is_last` marks the drafts that equal its last.

        That token tries one more draft, even one that got no place. So steps with no room for
        drafts go on learning.
        """
        tried = self._first(jnp.minimum(offered, taken))
        right = tried & (is_last | self._first(taken - 1))
        wanted = lax.iota(jnp.int32, _GRADES + 1)[:, None, None]
        grades = _grades(self._capped(matches), tried.shape[1])
        counts = (grades[None] == wanted) | (wanted == _GRADES)
        new = [(counts & x[None]).sum((1, 2), dtype=jnp.float32) for x in (tried, right)]
        kept = jnp.where(new[0] > 0, _KEPT, _KEPT_UNTRIED)
        tried, right = kept * self.tried + new[0], kept * self.right + new[1]
        chances = _chances(tried, right, self.chances.shape)
        return replaced(self, tried=tried, right=right, chances=chances)

    def _capped(self, matches: Array) -> Array:
        return jnp.minimum(matches, len(self.chances) - 1)

    def _first(self, counts: Array) -> Array:
        return lax.iota(jnp.int32, self.chances.shape[1])[None] < counts[:, None]

    def _count(self, matches: Array, has: Array) -> Array:
        is_kind = matches[None] == lax.iota(jnp.int32, len(self.chances))[:, None]
        return (is_kind[:, None] & has.T[None]).sum(2, dtype=jnp.float32)


def _grades(matches: Array, count: int) -> Array:
    return jnp.minimum(matches[:, None] + lax.iota(jnp.int32, count)[None], _GRADES - 1)


def _chances(tried: Array, right: Array, shape: tuple[int, ...]) -> Array:
    has_matches = shape[0] > 1
    trust = 1 if has_matches else _TRUST
    guess = (right[-1] + trust * _HOPE) / (tried[-1] + trust)
    if has_matches:  # Until a grade has a record, a higher one is likelier.
        guess = 1 - (1 - guess) ** (1 + lax.iota(jnp.float32, _GRADES))
    rates = jnp.minimum((right[:-1] + trust * guess) / (tried[:-1] + trust), 1)
    each = gather_rows(rates, _grades(lax.iota(jnp.int32, shape[0]), shape[1]))
    so_far = lax.iota(jnp.int32, shape[1])[None] <= lax.iota(jnp.int32, shape[1])[:, None]
    return jnp.where(so_far[None], each[:, None], 1).prod(2)


def _ahead(chances: Array, counts: Array) -> Array:
    """For each kind, the sum of `counts` over likelier ones.

    A tie goes to the earlier position, and then to the longer match.
    """
    matches, positions = (lax.broadcasted_iota(jnp.int32, chances.shape, i) for i in range(2))
    chance, order = chances.reshape(-1), (positions * len(chances) - matches).reshape(-1)
    ties = (chance[None] == chance[:, None]) & (order[None] < order[:, None])
    better = (chance[None] > chance[:, None]) | ties
    return jnp.where(better, counts.reshape(-1)[None], 0).sum(1).reshape(chances.shape)
