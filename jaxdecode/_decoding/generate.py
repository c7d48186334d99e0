"""The one loop, which runs either strategy over any model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from jaxdecode._decoding.arguments import Option, as_pytree
from jaxdecode._decoding.beam_search import BeamSearch
from jaxdecode._decoding.placement import vary, varying_axes
from jaxdecode._decoding.results import Generation
from jaxdecode._decoding.sampler import Sampler
from jaxdecode._ops.axes import KVCache, batch_axis, leaf_axes
from jaxdecode._ops.checks import Parameter, as_int32, as_logits
from jaxdecode._ops.reorder import reorder_beams
from jaxdecode._ops.tile import tile_beams

CACHE_START = Option(Parameter("cache_start", as_int32, lambda n: n >= 0, "zero or more").check)


def generate(
    strategy: Sampler | BeamSearch,
    step_fn: Callable[[Any, Array, Array], tuple[Any, Array]],
    model_state: Any,
    logits: Any,
    *,
    key: Any = None,
    prompt: Any = None,
    prompt_mask: Any = None,
    state_axes: Any = 0,
    cache_start: Any = 0,
    reorder_fn: Callable[[Any, Array], Any] | None = None,
    on_token: Callable[[int, np.ndarray, np.ndarray], object] | None = None,
) -> Generation:
    """Decodes in one compiled loop, until every entry is done.

    Run the prompt through the model first, at batch B. With K beams or samples, its state and its
    last logits are tiled here to `rows = B * K`, row `b * K + k` being beam `k` of entry `b`.

    Args:
        strategy: A `Sampler` or a `BeamSearch`.
        step_fn: `step_fn(model_state, tokens[rows], step) -> (model_state, logits[rows, V])`.
            `step` is the index of `tokens` in the generated text, from 0. It is not called after
            the last token. Outside `jit`, arrays that it closes over are compiled in as
            constants: bind weights with `functools.partial`, or pass a method of a pytree.
        model_state: Any pytree of arrays, such as a KV cache.
        logits: `[B, V]`, for the first token.
        key: One key, or one for each entry. Step `t` draws with `jax.random.fold_in(key, t)`.
        prompt: Token ids `[B, L]` for penalties and constraints. Negative ids are padding.
        prompt_mask: `[B, L]`, False on padding.
        state_axes: Where each leaf of `model_state` has its batch axis, as `axes` in
            `reorder_beams`: a prefix tree of ints, None, `Tiled` and `KVCache`.
        cache_start: The slot of a `KVCache` leaf that takes the first generated token, one for the
            batch or one for each entry. Step `t` must write slot `cache_start + t` alone.
        reorder_fn: `reorder_fn(model_state, parents[B, K]) -> model_state` replaces the built-in
            reorder of beams.
        on_token: `on_token(step, tokens[rows], done[B])`, called on the host after each step.

    Returns:
        A `Generation`, with the model's last state.
    """
    if not isinstance(strategy, Sampler | BeamSearch):
        raise TypeError(f"strategy must be a Sampler or a BeamSearch, got {strategy!r:.60}")
    logits = as_logits(logits)
    if logits.ndim != 2:
        raise ValueError(
            f"logits must have shape [B, V], the prompt's last position alone, got {logits.shape}"
        )
    if not callable(step_fn):
        raise TypeError(f"step_fn must be callable, got {step_fn!r:.60}")
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be callable, got {on_token!r:.60}")
    batch_size, logits_width = logits.shape
    cache_start = CACHE_START.normalise("cache_start", cache_start)
    CACHE_START.check_batch("cache_start", cache_start, batch_size)
    # With one row to an entry nothing is tiled or moved, and the state may have any layout.
    axes = tuple(leaf_axes(state_axes, model_state, "state_axes")) if strategy.width > 1 else None
    if axes is not None:
        _check_rows(model_state, axes, batch_size)
    return _run(
        strategy,
        strategy.init(batch_size, logits_width, key=key, prompt=prompt, prompt_mask=prompt_mask),
        as_pytree("step_fn", step_fn),
        as_pytree("reorder_fn", reorder_fn),
        None if on_token is None else jax.tree_util.Partial(on_token),
        model_state,
        logits,
        cache_start,
        axes,
    )


def _check_rows(model_state: Any, axes: tuple[Any, ...], batch_size: int) -> None:
    for (path, leaf), axis in zip(jax.tree.leaves_with_path(model_state), axes, strict=True):
        if axis is None:
            continue
        index = batch_axis(axis)
        if np.shape(leaf)[index] != batch_size:
            raise ValueError(
                f"state_axes puts the batch of {batch_size} on axis {index} of "
                f"model_state{jax.tree_util.keystr(path)}, which has shape {np.shape(leaf)}. "
                "Give that leaf its batch axis, or None if all rows share it"
            )


@functools.partial(jax.jit, static_argnames="axes")
def _run(
    strategy: Any,
    state: Any,
    step_fn: Any,
    reorder_fn: Any,
    on_token: Any,
    model_state: Any,
    logits: Array,
    cache_start: Array,
    axes: tuple[Any, ...] | None,
) -> Generation:
    moves = axes is not None and isinstance(strategy, BeamSearch)
    if axes is not None:
        leaves, structure = jax.tree.flatten(model_state)
        logits, *leaves = tile_beams(
            [logits, *leaves],
            strategy.width,
            axes=[0, *axes],
            implementation=strategy.implementation,
        )
        model_state = structure.unflatten(leaves)
    if not strategy.max_new_tokens:
        return dataclasses.replace(strategy.finalize(state), model_state=model_state)

    # The first token comes before the loop, so that the body can run the model unconditionally:
    # a branch around the model would copy its cache.
    state = strategy.step(state, logits)
    if moves and (mesh_axes := varying_axes(state)):
        model_state = structure.unflatten(
            x if axis is None else vary(x, mesh_axes) for x, axis in zip(leaves, axes, strict=True)
        )

    def body(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, model_state = carry
        if on_token is not None:
            _report(on_token, state)
        if reorder_fn is not None and isinstance(strategy, BeamSearch):
            model_state = reorder_fn(model_state, state.parents)
        elif moves:
            model_state = _follow_beams(model_state, axes, state, cache_start, strategy)
        result = step_fn(model_state, state.tokens, state.step - 1)
        model_state, logits = _check_result(result, model_state)
        return strategy.step(state, logits), model_state

    state, model_state = lax.while_loop(lambda c: _any_running(c[0]), body, (state, model_state))
    if on_token is not None:
        _report(on_token, state)
    return dataclasses.replace(strategy.finalize(state), model_state=model_state)


def _any_running(state: Any) -> Array:
    running = ~state.done.all()
    # Shards stop together, or a collective in the model would wait for one that has left.
    axes = tuple(varying_axes(running))
    return lax.psum(running.astype(jnp.int32), axes) > 0 if axes else running


def _follow_beams(
    model_state: Any, axes: Any, state: Any, cache_start: Array, strategy: BeamSearch
) -> Any:
    leaves, structure = jax.tree.flatten(model_state)
    slots = {}
    if any(isinstance(axis, KVCache) for axis in axes):
        first = jnp.broadcast_to(cache_start.reshape(-1, 1), state.parents.shape)
        slots = {"start": first + state.reorder_start, "stop": first + (state.step - 1)}
    leaves = reorder_beams(
        leaves, state.parents, axes=list(axes), **slots, implementation=strategy.implementation
    )
    return structure.unflatten(leaves)


def _check_result(result: Any, model_state: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step_fn must return (model_state, logits), got {result!r:.60}")
    given, returned = (
        jax.tree.structure(x).unflatten(str(np.shape(leaf)) for leaf in jax.tree.leaves(x))
        for x in (model_state, result[0])
    )
    if jax.tree.flatten(given) != jax.tree.flatten(returned):
        raise TypeError(
            "step_fn must return (model_state, logits), the state with the structure and shapes "
            f"that it was given, {given!r:.200}, got {returned!r:.200}"
        )
    return result[0], result[1]


def _report(on_token: Callable[..., object], state: Any) -> None:
    def on_host(step: Any, tokens: Any, done: Any) -> None:
        on_token(int(step), np.asarray(tokens), np.asarray(done))

    # Ordered callbacks refuse to run on several devices. The loop orders these.
    io_callback(on_host, None, state.step - 1, state.tokens, state.done)
