"""A cache that keeps each prompt once gives what the cache that copies it gives, in every loop."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.meshes import make_mesh, place

import jaxdecode as jd
from jaxdecode.demo import Model

pytestmark = pytest.mark.slow

CONFIG = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
PROMPTS = np.array([[-1, -1, 5, 9, 2], [7, 1, 30, 4, 4], [8, 3, -1, -1, -1], [6, 6, 7, 6, 6]])
STEPS, DRAFTS = 7, 2
SAMPLER = jd.Sampler(max_new_tokens=STEPS, num_samples=3, eos_id=3)
SEARCH = jd.BeamSearch(max_new_tokens=STEPS, num_beams=3)


@pytest.fixture(scope="module")
def model():
    return jax.device_get(jax.jit(functools.partial(Model.random, CONFIG))(jax.random.key(0)))


def keys():
    return jax.random.split(jax.random.key(1), len(PROMPTS))


@functools.partial(jax.jit, static_argnames="share")
def decode(model, strategy, prompts, key, share):
    cache, logits = model.prefill(prompts, STEPS, share_prompt=share)
    layout = {"state_axes": cache.axes, "cache_start": cache.start}
    return jd.generate(strategy, model.step, cache, logits, key=key, **layout)


def assert_as_copied(out, model, strategy):
    expected = decode(model, strategy, PROMPTS, keys(), share=False)
    np.testing.assert_array_equal(out.tokens, expected.tokens)
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-4)
    assert len(np.unique(expected.tokens.reshape(-1, STEPS), axis=0)) > 2 * len(PROMPTS)


@pytest.mark.parametrize("strategy", [SAMPLER, SEARCH], ids=["samples", "beams"])
def test_generate(model, strategy):
    out = decode(model, strategy, PROMPTS, keys(), share=True)
    assert_as_copied(out, model, strategy)
    assert out.model_state.prompt.layers[0][0].shape == (4, 2, 5, 8)
    assert out.model_state.layers[0][0].shape == (12, 2, STEPS, 8)


def test_speculate(model):
    @jax.jit
    def run(model):
        cache, logits = model.prefill(PROMPTS, STEPS + DRAFTS, share_prompt=True)
        layout = {"state_axes": cache.axes, "cache_start": cache.start}
        drafter = jd.drafters.DraftModel(model.extend, cache, DRAFTS, **layout)
        return jd.speculate(
            SAMPLER, model.extend, cache, logits, drafter=drafter, key=keys(), **layout
        )

    out = run(model)
    assert_as_copied(out, model, SAMPLER)
    assert out.model_calls == (STEPS - 1) // (DRAFTS + 1)


def test_slots(model):
    @jax.jit
    def run(model):
        prefill = functools.partial(model.prefill, max_new_tokens=STEPS, share_prompt=True)
        cache, _ = jax.eval_shape(prefill, PROMPTS)
        layout = {"state_axes": cache.axes, "cache_start": cache.start}
        return jd.generate_many(
            SAMPLER, prefill, model.extend, PROMPTS, slots=5, key=keys(), **layout
        )

    assert_as_copied(run(model), model, SAMPLER)


@pytest.mark.parametrize("mapped", [False, True], ids=["auto", "shard_map"])
def test_entries_split_over_a_mesh_stay_on_their_devices(model, mapped):
    def run(model, prompts):
        out = decode(model, SEARCH, prompts, None, share=True)
        return jd.Generation(**vars(out) | {"model_state": None})

    mesh = make_mesh(AxisType.Auto)
    if mapped:
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    with jax.set_mesh(mesh):
        arguments = model, place(PROMPTS, mesh, P("rows"))
        compiled = jax.jit(run).lower(*arguments).compile()
        out = jax.device_get(compiled(*arguments))
    assert_as_copied(out, model, SEARCH)
    # Keys, values and attention's scores have four axes or more.
    moved = r"f32\[(\d+,){3}\S* (all-gather|all-reduce|all-to-all|collective-permute)"
    assert not re.search(moved, compiled.as_text())


def test_beams_do_not_hold_a_prompt_each(model):
    def scratch(share):
        cache, logits = jax.eval_shape(
            lambda: model.prefill(np.zeros((2, 1000), int), STEPS, share_prompt=share)
        )
        search = jd.BeamSearch(max_new_tokens=STEPS, num_beams=8)

        def run(model, cache, logits):
            layout = {"state_axes": cache.axes, "cache_start": cache.start}
            return jd.generate(search, model.step, cache, logits, **layout).tokens

        compiled = jax.jit(run).lower(model, cache, logits).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(share=True) < scratch(share=False) / 3


def test_a_prompt_of_another_batch_is_refused(model):
    cache, logits = jax.eval_shape(lambda: model.prefill(PROMPTS, STEPS, share_prompt=True))
    other, _ = jax.eval_shape(lambda: model.prefill(PROMPTS[:2], STEPS, share_prompt=True))
    run = functools.partial(jd.generate, SEARCH, model.step, state_axes=cache.axes, cache_start=0)
    with pytest.raises(ValueError, match=r"batch of 4 on axis 0 of model_state\.prompt"):
        jax.eval_shape(run, dataclasses.replace(cache, prompt=other.prompt), logits)
