"""A causal language model as one function."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core import placement
from jaxdecode._core.checks import as_padded_ids, static_int
from jaxdecode._core.pytree import pytree, static
from jaxdecode._core.types import AnyArray, Keys, Prompts, PyTree, TokenIds
from jaxdecode._decoding import arguments
from jaxdecode._decoding.beams.search import BeamSearch
from jaxdecode._decoding.binding import Bound, bind, bind_optional
from jaxdecode._decoding.results import Generation
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.scheduler.drafting import Drafter, bind_drafter, check_drafter
from jaxdecode._decoding.scheduler.padding import Padding
from jaxdecode._decoding.scheduler.queue import Requests
from jaxdecode._decoding.scheduler.reports import OnFinish, Reports
from jaxdecode._lm import checking, texts, turns, waves
from jaxdecode._lm.cache import Cache
from jaxdecode._lm.limits import require_room
from jaxdecode._lm.mirror import draft_token_bytes
from jaxdecode._lm.model import Model
from jaxdecode._lm.outline import Outline
from jaxdecode._lm.sizes import Sizes, choose_slots
from jaxdecode._ops.scoring.arguments import Score


@pytree(eq=False)
class CausalLM:
    """A transformer whose cache jaxdecode owns. It is a pytree, whose leaves are `params`.

    Tokens must meet only in `cache.attend`, since a row may hold tokens of any texts. Recurrences,
    convolutions and experts with a capacity break that rule, and belong in `generate`.

    Args:
        forward: `forward(params, tokens, positions, cache) -> (hidden, cache)`, from int32
            `[rows, n]` to `[rows, n, D]`. It gets only real ids, and positions that count a text's
            tokens from 0. With no `head` it gives logits. Static.
        params: Any pytree. Leaves that are not arrays are static.
        head: `head(params)` gives the output layer: `[V, D]`, or that and a bias `[V]`. Only the
            tokens that need logits then pay for it. Static.
        soft_cap: Turns each logit `x` into `soft_cap * tanh(x / soft_cap)`. Static.
        num_layers: Needed where a layer's number is traced. Static.

    Example:
        >>> def forward(params, tokens, positions, cache):
        ...     x = params["tokens"][tokens] + params["positions"][positions]
        ...     y, cache = cache.attend(0, x[:, :, None], x[:, :, None], x[:, :, None])
        ...     return x + y[:, :, 0], cache
        >>> params = {"tokens": jnp.eye(4), "positions": jnp.zeros((9, 4))}
        >>> lm = jd.CausalLM(forward, params, head=lambda params: params["tokens"])
        >>> greedy = jd.Sampler(max_new_tokens=3, temperature=0)
        >>> lm.generate(greedy, [[1], [0, 2]]).tokens.tolist()
        [[1, 1, 1], [2, 2, 2]]
    """

    forward: Callable[[PyTree, Array, Array, Cache], tuple[Array, Cache]] = static()
    params: PyTree = dataclasses.field(repr=False)
    head: Callable[[PyTree], Array | tuple[Array, Array]] | None = static(default=None)
    soft_cap: float | None = static(default=None)
    num_layers: int | None = static(default=None)

    def __post_init__(self) -> None:
        arguments.check_callable("forward", self.forward)
        if self.head is not None:
            arguments.check_callable("head", self.head)
        if (cap := self.soft_cap) is not None:
            if not isinstance(cap, numbers.Real) or not 0 < float(cap) < np.inf:
                raise ValueError(f"soft_cap must be a Python number above zero, got {cap!r:.60}")
            vars(self).update(soft_cap=float(cap))
        if self.num_layers is not None:
            vars(self).update(num_layers=static_int("num_layers", self.num_layers, 1))

    @property
    def _model(self) -> Model:
        # A NumPy array cannot be indexed by traced tokens.
        params = jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, self.params
        )
        functions = bind("forward", self.forward), Bound(params), bind_optional("head", self.head)
        return Model(*functions, self.soft_cap, self.num_layers)

    def generate(
        self,
        strategy: Sampler | BeamSearch,
        prompts: Prompts,
        *,
        key: Keys | None = None,
        slots: int | None = None,
        cache_tokens: int | None = None,
        drafter: Drafter | None = None,
        on_finish: OnFinish | None = None,
        progress: bool = False,
    ) -> Generation:
        """Decodes a queue of prompts in one compiled program, their prefill included.

        The result is that of `jaxdecode.generate` with a key for each prompt. Only its
        `cached_tokens` and `model_calls` depend on `slots`, `cache_tokens` and `drafter`.

        Args:
            strategy: Its per-entry options have one value for each prompt.
            prompts: Token ids `[N, L]` with negative padding, or lists of them. One that is empty,
                or has an id past the vocabulary, ends as `INVALID`.
            key: One for each prompt. One key stands for `jax.random.split(key, N)`.
            slots: The most sequences that run at once. The default is 512, or 32 on a CPU. Static.
            cache_tokens: The size of the pool that they share. The default is what they could
                need, up to half of what the weights leave of the device's memory, or 2 GB where
                that is unknown. A request of which one sample, or the beams, cannot fit raises, or
                ends as `INVALID` if only the device can know. Static.
            drafter: As for `generate_many`, but it gets `model_state=None`. Its drafts fill a
                step's idle places, and widen a step only where that pays. Not for a search.
            on_finish, progress: As for `generate_many`.

        Returns:
            A `Generation` in the queue's order, with `cached_tokens` and `model_calls`.
        """
        if not isinstance(strategy, Sampler | BeamSearch):
            raise TypeError(f"strategy must be a Sampler or a BeamSearch, got {strategy!r:.60}")
        if drafter is not None and isinstance(strategy, BeamSearch):
            raise ValueError("drafter needs a Sampler, since a BeamSearch takes no drafts")
        num_drafts = None if drafter is None else check_drafter(drafter, "admit")
        model, reports = self._model, Reports.of(on_finish, progress)
        # A drafter with a cache of its own has sized it for the prompts as they are.
        ids = _as_queue(_as_texts("prompts", prompts), getattr(drafter, "prefill_fn", None) is None)
        padding = Padding.of(ids, (strategy, key, drafter))
        slots = choose_slots(strategy, padding.size, slots)

        axes = placement.varying_axes((ids, strategy, key)) - set(strategy._vocab_axes)
        outline = Outline.of(model, placement.vary(jnp.zeros((slots, 1), jnp.int32), axes))
        requests = Requests.of(strategy, ids, outline.logits_width * strategy._parts, key, padding)
        sizes = Sizes.of(
            strategy,
            (padding.size, ids.shape[1]),
            slots,
            cache_tokens,
            token_bytes=outline.token_bytes + draft_token_bytes(drafter),
            params=(model.params, drafter),
            num_drafts=num_drafts,
        )
        require_room(strategy, ids, sizes)
        if isinstance(strategy, BeamSearch):
            result = waves.search(model, requests, reports, outline=outline, sizes=sizes)
        else:
            bound = bind_drafter(padding.options(drafter))
            result = turns.sample(model, requests, bound, reports, outline=outline, sizes=sizes)
        if reports.wanted:  # Otherwise a notebook's cell could end before its bar does.
            jax.block_until_ready(result)
        return padding.trim(result)

    def score(self, prompts: Prompts, tokens: TokenIds | Generation, **options: Any) -> Score:
        """Scores continuations with no cache, as `score_hidden` does. It has gradients.

        Args:
            prompts: As for `generate`. The tokens after a prompt that would be `INVALID` get NaN.
            tokens: `[N, T]` or `[N, S, T]` with negative padding, or a `Generation`.
            options: Those of `score_hidden`. Their axes follow those of `tokens` from the first
                on, so a flat one has a value for each prompt.

        Returns:
            A `Score` with the shape of `tokens`.
        """
        ids = _as_texts("prompts", prompts)
        targets = (
            tokens.targets if isinstance(tokens, Generation) else as_padded_ids("tokens", tokens)
        )
        if targets.ndim not in (2, 3) or len(targets) != len(ids) or not targets.size:
            raise ValueError(
                f"tokens must have shape [{len(ids)}, T] or [{len(ids)}, S, T], and not be empty, "
                f"got {targets.shape}"
            )
        return texts.score_texts(self._model, ids, targets, options)

    def logits(self, tokens: Prompts) -> Annotated[Array, "float [B, L, V]"]:
        """The logits after each of `tokens` `[B, L]`, with no cache. It has gradients.

        Negative ids are padding, and get zeros. Lists are padded on the right. From an id past the
        vocabulary on, a text gets NaN, so under `shard_map` it needs the whole output layer.
        """
        return texts.logits_of(self._model, _as_whole_texts(tokens))

    def check(self, tokens: Prompts) -> None:
        """Raises if the cached logits for `tokens` differ from `logits` by more than rounding.

        Call it once outside `jit`, on a few real texts, when you have written a `forward`.
        """
        checking.check(self._model, _as_whole_texts(tokens))


def _as_texts(name: str, value: Prompts) -> AnyArray:
    ids = arguments.left_padded(name, value)
    if ids.ndim != 2:
        raise ValueError(f"{name} must have shape [N, L], got {ids.shape}")
    return ids if ids.shape[1] else np.full((len(ids), 1), -1, np.int32)


def _as_whole_texts(tokens: Prompts) -> AnyArray:
    ids = as_padded_ids("tokens", tokens)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"tokens must have shape [B, L], and not be empty, got {ids.shape}")
    return ids


def _as_queue(ids: AnyArray, may_pad: bool) -> AnyArray:
    """Every device has the whole queue. Outside `jit`, L is padded to a power of two."""
    if not isinstance(ids, jax.core.Tracer):
        ids = arguments.on_host(ids)
    if isinstance(ids, Array):
        return placement.call_placed(jnp.asarray, jax.sharding.PartitionSpec(), ids)
    added = (1 << (ids.shape[1] - 1).bit_length()) - ids.shape[1] if may_pad else 0
    return np.pad(ids, [(0, 0), (added, 0)], constant_values=-1)
