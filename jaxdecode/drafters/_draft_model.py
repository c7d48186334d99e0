"""Drafts drawn from a smaller model, under the target's noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode._core.checks import static_int
from jaxdecode._core.placement import placed_like, rearranged, split_like
from jaxdecode._core.pytree import pytree, static
from jaxdecode._core.types import AnyArray, ModelState, Numbers, PyTree
from jaxdecode._decoding.binding import Bound, bind, bind_optional
from jaxdecode._decoding.rows import put_rows, take
from jaxdecode._decoding.runners.callbacks import CallbackRunner, ExtendFn, PrefillFn, RewindFn
from jaxdecode._decoding.runners.layout import CACHE_START, Layout
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.sampler.state import SamplerState
from jaxdecode._decoding.scheduler.drafting import BuiltIn, fitted
from jaxdecode._decoding.scheduler.rounds import real_ids
from jaxdecode._lm import CausalLM
from jaxdecode._lm.mirror import Mirror
from jaxdecode.drafters._own_pool import OwnPool


@pytree
class _State:
    model_state: PyTree
    held: Array  # [rows]: the number of generated tokens that the model's state holds
    layout: Layout


@pytree
class DraftModel(BuiltIn):
    """Proposes a smaller model's own draws, under the target's noise, settings and constraint.

    Give it a `CausalLM`, as in `DraftModel(lm, num_drafts=4)`, or a model's callbacks and state.
    The two models must share their token ids. The logits may differ in their padding.

    Args:
        extend_fn, model_state, state_axes, cache_start, rewind_fn: The smaller model's, as for
            `speculate`. Its cache needs `num_drafts` spare positions too. Or a `CausalLM` alone.
        num_drafts: The most tokens to propose. Static.
        prefill_fn: `prefill_fn(prompts[M, L]) -> (model_state, logits[M, V])`, with None as
            `model_state`. Every loop but `speculate` needs this form.

    Example:
        >>> def extend_fn(state, tokens, start):  # a model that counts, and here drafts for itself
        ...     return state, jax.nn.one_hot(tokens + 1, 10)
        >>> greedy, logits = jd.Sampler(max_new_tokens=7, temperature=0), jnp.eye(10)[:1]
        >>> drafter = jd.drafters.DraftModel(extend_fn, (), num_drafts=2)
        >>> out = jd.speculate(greedy, extend_fn, (), logits, drafter=drafter)
        >>> out.tokens.tolist(), int(out.model_calls)
        ([[0, 1, 2, 3, 4, 5, 6]], 2)
    """

    extend_fn: Bound | None
    rewind_fn: Bound | None
    prefill_fn: Bound | None
    model_state: PyTree
    _mirror: Mirror | None  # a `CausalLM`, in place of all the above
    # The largest `cache_start`, to check the cache's room. A given state is checked on the host,
    # so its start can be a leaf. One from `prefill_fn` exists only in a trace, so that is static.
    _given_start: AnyArray | None
    _prefilled_start: int | None = static()
    num_drafts: int = static()
    _state_axes: tuple[tuple[object, ...], Any] = static()  # in a form that can be hashed

    def __init__(
        self,
        extend_fn: ExtendFn[ModelState] | CausalLM,
        model_state: ModelState | None = None,
        num_drafts: int = 4,
        *,
        state_axes: PyTree = 0,
        cache_start: Numbers | None = None,
        rewind_fn: RewindFn[ModelState] | None = None,
        prefill_fn: PrefillFn[ModelState] | None = None,
    ) -> None:
        prefills = prefill_fn is not None
        if prefills and model_state is not None:
            raise ValueError("model_state must be None where prefill_fn makes the state")
        self.num_drafts = static_int("num_drafts", num_drafts, 1)
        self.extend_fn = self._mirror = None
        if isinstance(extend_fn, CausalLM):
            given = (model_state, cache_start, rewind_fn, prefill_fn)
            if any(x is not None for x in given) or not isinstance(state_axes, int) or state_axes:
                raise TypeError(
                    "a DraftModel of a CausalLM takes no model_state, layout or callbacks. Write "
                    "DraftModel(lm, num_drafts=n)"
                )
            self._mirror = Mirror(extend_fn._model, self.num_drafts)
        else:
            self.extend_fn = bind("extend_fn", extend_fn)
        self.rewind_fn = bind_optional("rewind_fn", rewind_fn)
        self.prefill_fn = bind_optional("prefill_fn", prefill_fn)
        self.model_state = model_state
        axes, structure = jax.tree.flatten(state_axes)
        self._state_axes, start = (tuple(axes), structure), CACHE_START.per_entry(cache_start)
        latest = int(start.max(initial=0)) if isinstance(start, np.ndarray) else None
        self._given_start = None if prefills or latest is None else np.array(latest, np.int32)
        self._prefilled_start = latest if prefills else None

    @property
    def _runner(self) -> CallbackRunner:
        assert self.extend_fn is not None
        functions = self.extend_fn, self.rewind_fn, self.prefill_fn
        name = "the DraftModel's extend_fn"
        return CallbackRunner(*functions, Layout(None, None), None, name=name, exact=False)

    def _layout(self, sampler: Sampler, own: PyTree, batch_size: int, moves: bool) -> Layout:
        axes, structure = self._state_axes
        start = self._given_start if self.prefill_fn is None else self._prefilled_start
        return Layout.of(
            own,
            jax.tree.unflatten(structure, axes),
            start,
            batch_size=batch_size,
            moves=moves,
            max_new_tokens=sampler.max_new_tokens,
            num_drafts=self.num_drafts,
        )

    def _check_state(self, sampler: Sampler, batch_size: int) -> None:
        """Called by `speculate`, while `cache_start` is still on the host."""
        if self.prefill_fn is None and self._mirror is None:
            self._layout(sampler, self.model_state, batch_size, moves=False)

    def init(self, sampler: Sampler, state: SamplerState, model_state: PyTree) -> PyTree:
        """See `Drafter.init`."""
        if self._mirror is not None:
            return OwnPool.of(self._mirror, sampler, state)
        own, width, queued = self.model_state, state.width, state.request is not None
        if self.prefill_fn is not None:
            if state.prompt is None:
                raise ValueError("a DraftModel with prefill_fn needs a prompt")
            (own, _), width = self._runner.prefill(state.prompt), 1
        elif queued and jax.tree.leaves(own):
            raise ValueError(
                "in any loop but speculate a DraftModel takes prefill_fn, and None as its state"
            )
        layout = self._layout(sampler, own, len(state.tokens) // width, moves=width > 1 or queued)
        if queued:
            own = layout.empty(own, len(state.tokens))
        own = layout.tile(own, width, sampler.implementation)
        return _State(own, jnp.zeros_like(state.lengths), Layout(None, layout.axes))

    def _init_packed(self, sampler: Sampler, state: SamplerState, model_state: PyTree) -> PyTree:
        if self._mirror is None:
            return self.init(sampler, state, None)
        return self._mirror.begin(sampler, state, len(model_state.free))

    def admit(self, draft_state: PyTree, slots: Array, prompts: Array) -> PyTree:
        """See `Drafter`."""
        if self._mirror is not None:
            # A pool that mirrors the target's follows its pages, and not its slots.
            return draft_state.admit(slots) if isinstance(draft_state, OwnPool) else draft_state
        own, layout = draft_state.model_state, draft_state.layout
        if self.prefill_fn is not None:
            own = layout.put(own, slots, self._runner.prefill(prompts)[0])
        return _State(own, _cleared(draft_state.held, slots), layout)

    def propose(
        self, draft_state: PyTree, sampler: Sampler, state: SamplerState, model_state: PyTree
    ) -> tuple[PyTree, Array]:
        """See `Drafter.propose`.

        The model's first call catches up on the text. With no `rewind_fn` it lacks at most two
        tokens: its last draft, which it never read, and the target's own. With one, it drafted on a
        copy of its state, and so lacks every token of the last round.
        """
        if self._mirror is not None:
            return draft_state.propose(self._mirror, sampler, state)
        rewinds = self.rewind_fn is not None
        start = draft_state.held if rewinds else jnp.maximum(state.lengths - 2, 0)
        start = jnp.minimum(start, max(sampler.max_new_tokens - 2, 0))  # for rows that have ended
        count = self.num_drafts + 1 if rewinds else 2
        tokens = _window(sampler, start, state, count=count)
        held = jnp.clip(state.lengths, start, start + count)
        own, logits = self._extend(draft_state.model_state, tokens, start, held)
        ahead, first = _draw(sampler, state, logits, jnp.maximum(held - start - 1, 0))

        def next_draft(carry: tuple[PyTree, SamplerState], no_input: None) -> tuple[PyTree, Array]:
            own, ahead = carry
            start = jnp.maximum(ahead.lengths - 1, 0)
            tokens = _window(sampler, start, ahead, count=1)
            own, logits = self._extend(own, tokens, start, start + 1)
            ahead, draft = _draw(sampler, ahead, logits, jnp.zeros_like(start))
            return (own, ahead), draft

        (drafted, _), rest = lax.scan(next_draft, (own, ahead), length=self.num_drafts - 1)
        drafts = jnp.concatenate([first[None], rest]).T
        return _State(own if rewinds else drafted, held, draft_state.layout), drafts

    def _extend(
        self, own: PyTree, tokens: Array, start: Array, held: Array
    ) -> tuple[PyTree, Array]:
        own, logits, _ = self._runner.extend(own, tokens, start)
        return self._runner.rewind(own, held), split_like(logits, tokens)


@placed_like("start")
def _window(sampler: Sampler, start: Array, state: SamplerState, *, count: int) -> Array:
    """Each row's `count` tokens from `start` on, with a filler after its last."""
    positions = start[:, None] + np.arange(count, dtype=np.int32)[None]
    return real_ids(
        sampler, state, take(state.generated, positions.clip(0, sampler.max_new_tokens - 1))
    )


def _logits_at(logits: Array, index: Array) -> Array:
    return logits if logits.shape[1] == 1 else take(logits, index[:, None])


def _draw(
    sampler: Sampler, state: SamplerState, logits: Array, index: Array
) -> tuple[SamplerState, Array]:
    """The state after a token drawn from `logits[r, index[r]]`, and that token or -1."""
    logits = fitted(sampler, state, rearranged(_logits_at, logits, index))
    after = sampler.verify(state, logits, np.zeros((len(logits), 0), np.int32))
    return after, jnp.where(after.lengths > state.lengths, after.tokens, -1)


@placed_like("held")
def _cleared(held: Array, slots: Array) -> Array:
    return put_rows(held, slots, jnp.zeros_like(slots))
