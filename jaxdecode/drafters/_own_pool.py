"""A `CausalLM` that drafts for a target with no pool to mirror. Each row has pages of its own."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdecode._core.placement import split_like
from jaxdecode._core.pytree import pytree, replaced
from jaxdecode._core.types import PyTree
from jaxdecode._decoding.results import is_running
from jaxdecode._decoding.rows import put_rows, take
from jaxdecode._decoding.runners.paged import Sequences
from jaxdecode._decoding.sampler.admission import own_options
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.sampler.state import SamplerState
from jaxdecode._lm.mirror import Mirror, Mirrored
from jaxdecode._lm.sizes import Step
from jaxdecode._ops.attention.places import PAGE


@pytree
class OwnPool:
    pool: Mirrored
    table: Array

    @classmethod
    def of(cls, mirror: Mirror, sampler: Sampler, state: SamplerState) -> "OwnPool":
        if state.prompt is None:
            raise ValueError("a DraftModel of a CausalLM needs a prompt")
        rows, length = state.prompt.shape
        each = (length + sampler.max_new_tokens) // PAGE + 1
        table = lax.iota(jnp.int32, rows * each).reshape(rows, each)
        return cls(mirror.begin(sampler, state, table.size), table)

    def admit(self, slots: Array) -> "OwnPool":
        filled = put_rows(self.pool.filled.reshape(self.table.shape), self._whole(slots), 0)
        return replaced(self, pool=replaced(self.pool, filled=filled.reshape(-1)))

    def propose(
        self, mirror: Mirror, sampler: Sampler, state: SamplerState
    ) -> tuple["OwnPool", Array]:
        like, (sampler, state) = state.tokens, _as_requests(*self._whole((sampler, state)))
        rows = self._rows(state)
        pool = self.pool.trimmed(rows)
        # After a round a row has at most one token more than its last to read.
        is_new = is_running(state.finish_reason) & (rows.past - pool.past(rows) > 1)
        pool = mirror.catch_up(pool, rows, is_new, Step.wide(len(like), rows.texts.size))
        step = Step(len(like), 2 * len(like), True)
        pool, drafts = mirror.propose(pool, sampler, state, rows, step, mirror.num_drafts)
        return replaced(self, pool=pool), split_like(drafts, like)

    def _whole(self, tree: PyTree) -> PyTree:
        """Any place may hold any row's token, so an Explicit mesh must not split the rows."""
        return jax.tree.map(lambda x: split_like(x, self.table) if jnp.ndim(x) else x, tree)

    def _rows(self, state: SamplerState) -> Sequences:
        """The rows of a target that has read all but their last tokens."""
        assert state.prompt is not None
        (count, each), budget = self.table.shape, state.generated.shape[1]
        rows = Sequences.of(state.prompt, state.lengths, lax.iota(jnp.int32, count), each)
        starts = rows.prompt_lengths
        columns = lax.broadcasted_iota(jnp.int32, rows.texts.shape, 1) - starts[:, None]
        generated = take(state.generated, columns.clip(0, budget - 1)).clip(0)
        return replaced(
            rows,
            texts=jnp.where(columns < 0, rows.texts, generated),
            table=self.table,
            held=jnp.full_like(starts, each),
            lengths=starts + state.lengths,
            past=(starts + state.lengths - 1).clip(0),
            limits=starts + budget - 1,
        )


def _as_requests(sampler: Sampler, state: SamplerState) -> tuple[Sampler, SamplerState]:
    """Each sample with its own copy of its entry's options, as packed steps take them."""
    entries = lax.iota(jnp.int32, len(state.tokens)) // state.width
    sampler = replaced(sampler, num_samples=None, **own_options(sampler, entries))
    return sampler, replaced(state, width=1)
