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

from jaxdecode._core.axes import KVCache, batch_axis, leaf_axes
from jaxdecode._core.checks import Parameter, as_int32, as_logits, require
from jaxdecode._core.placement import split_like, vary, varying_axes
from jaxdecode._decoding.arguments import Option, as_pytree
from jaxdecode._decoding.beam_search import BeamSearch
from jaxdecode._decoding.results import Generation
from jaxdecode._decoding.sampler import Sampler
from jaxdecode._ops.beams.reorder import reorder_beams
from jaxdecode._ops.beams.tile import tile_beams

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
    # With one row to an entry nothing is tiled or moved, and the state may have any layout. A
    # declared cache is still checked, since JAX would clamp a write past its end.
    axes = None
    if strategy.width > 1 or any(isinstance(x, KVCache) for x in jax.tree.leaves(state_axes)):
        axes = tuple(leaf_axes(state_axes, model_state, "state_axes"))
        _check_state(model_state, axes, batch_size, cache_start, strategy.max_new_tokens)
    return _run(
        strategy,
        strategy.init(batch_size, logits_width, key=key, prompt=prompt, prompt_mask=prompt_mask),
        as_pytree("step_fn", step_fn),
        as_pytree("reorder_fn", reorder_fn),
        None if on_token is None else jax.tree_util.Partial(on_token),
        model_state,
        logits,
        cache_start,
        axes if strategy.width > 1 else None,
    )


def _check_state(
    model_state: Any, axes: tuple[Any, ...], batch_size: int, cache_start: Any, max_new_tokens: int
) -> None:
    for (path, leaf), axis in zip(jax.tree.leaves_with_path(model_state), axes, strict=True):
        if axis is None:
            continue
        name, shape = f"model_state{jax.tree_util.keystr(path)}", np.shape(leaf)
        if shape[batch_axis(axis)] != batch_size:
            raise ValueError(
                f"state_axes puts the batch of {batch_size} on axis {batch_axis(axis)} of {name}, "
                f"which has shape {shape}. Give it its batch axis, or None if all rows share it"
            )
        if isinstance(axis, KVCache):
            # The last token is never written.
            last = shape[axis.time_axis] - (max_new_tokens - 1)
            room = f"for {max_new_tokens} new tokens in the {shape[axis.time_axis]} slots of {name}"
            require(
                "cache_start",
                cache_start,
                functools.partial(np.greater_equal, last),
                f"at most {last} {room}",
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
    searches = isinstance(strategy, BeamSearch)
    if axes is not None:
        tile = functools.partial(
            tile_beams, num_beams=strategy.width, implementation=strategy.implementation
        )
        logits, model_state = tile(logits), _on_leaves(tile, model_state, axes=list(axes))
    if not strategy.max_new_tokens:
        return dataclasses.replace(strategy.finalize(state), model_state=model_state)

    # The first token comes before the loop, so that the body can run the model unconditionally:
    # a branch around the model would copy its cache.
    state = strategy.step(state, logits)
    if searches and axes is not None:
        model_state = _on_leaves(_vary_rows, model_state, axes=axes, like=state.parents)

    def body(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, model_state = carry
        if on_token is not None:
            _report(on_token, state)
        if searches and reorder_fn is not None:
            model_state = reorder_fn(model_state, state.parents)
        elif searches and axes is not None:
            model_state = _follow_beams(model_state, axes, state, cache_start, strategy)
        result = step_fn(model_state, state.tokens, state.step - 1)
        model_state, logits = _check_result(result, model_state)
        # The state is placed as the logits are, and a model's step may differ from its prefill.
        state = strategy.step(state, split_like(jnp.asarray(logits), state.tokens))
        return state, model_state

    # Carrying the verdict from the body would save a kernel, but where XLA captures whole loops in
    # CUDA graphs, such a loop gives wrong tokens from its second or third run on.
    state, model_state = lax.while_loop(lambda c: _any_running(c[0]), body, (state, model_state))
    if on_token is not None:
        _report(on_token, state)
    return dataclasses.replace(strategy.finalize(state), model_state=model_state)


def _on_leaves(function: Callable[..., list[Any]], tree: Any, **arguments: Any) -> Any:
    """Applies `function` to the list of leaves, which is what the resolved axes describe."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, function(leaves, **arguments))


def _vary_rows(leaves: list[Any], axes: tuple[Any, ...], like: Array) -> list[Any]:
    """Under `shard_map` a reorder makes a leaf vary, and a loop's carry must start out so."""
    mesh_axes = varying_axes(like)
    return [x if axis is None else vary(x, mesh_axes) for x, axis in zip(leaves, axes, strict=True)]


def _any_running(state: Any) -> Array:
    running = ~state.done.all()
    # Shards stop together, or a collective in the model would wait for one that has left.
    axes = tuple(varying_axes(running))
    return lax.psum(running.astype(jnp.int32), axes) > 0 if axes else running


def _follow_beams(
    model_state: Any, axes: Any, state: Any, cache_start: Array, strategy: BeamSearch
) -> Any:
    slots = {}
    if any(isinstance(axis, KVCache) for axis in axes):
        first = jnp.broadcast_to(cache_start.reshape(-1, 1), state.parents.shape)
        slots = {"start": first + state.reorder_start, "stop": first + (state.step - 1)}
    reorder = functools.partial(reorder_beams, implementation=strategy.implementation)
    return _on_leaves(reorder, model_state, parents=state.parents, axes=list(axes), **slots)


def _check_result(result: Any, model_state: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step_fn must return (model_state, logits), got {result!r:.60}")
    given, returned = (
        (jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (model_state, result[0])
    )
    if given != returned:
        raise TypeError(
            "step_fn must return (model_state, logits), the state with the structure and shapes "
            f"that it was given, {given!r:.300}, got {returned!r:.300}"
        )
    return result[0], result[1]


def _report(on_token: Callable[..., object], state: Any) -> None:
    def on_host(step: Any, tokens: Any, done: Any) -> None:
        on_token(int(step), np.asarray(tokens), np.asarray(done))

    # Ordered callbacks refuse to run on several devices. The loop orders these.
    io_callback(on_host, None, state.step - 1, state.tokens, state.done)
