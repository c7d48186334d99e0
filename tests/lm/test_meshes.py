"""`CausalLM` on several devices, and what the compiled programs do with the pool."""

import contextlib
import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import served, small_lm
from support.compiles import compilations
from support.meshes import each_axis_type, make_grid, place
from support.small_lm import BY_HEAD, V, assert_same, padded, texts, unpaged

import jaxdecode as jd

pytestmark = pytest.mark.slow
# The second half has far more to do, so the shards of a queue need different steps.
PROMPTS, KEY = texts(3, 9, 150, 70), jax.random.key(0)
SAMPLER, SEARCH = (
    jd.Sampler(max_new_tokens=9, eos_id=3),
    jd.BeamSearch(num_beams=2, max_new_tokens=9),
)
each_strategy = pytest.mark.parametrize("strategy", [SAMPLER, SEARCH], ids=["sampler", "search"])


@each_strategy
def test_shard_map_by_queue_and_by_head(strategy):
    mesh = make_grid(AxisType.Explicit)

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(BY_HEAD, P("rows")), out_specs=P("rows"))
    def run(params, prompts):
        lm = small_lm.small_lm(params=params)
        out = lm.generate(strategy, prompts, key=KEY)
        return out.targets, out.logprobs, lm.score(prompts, out).logprob

    targets, *both = run(
        place(small_lm.weights(), mesh, BY_HEAD), place(padded(PROMPTS), mesh, P("rows"))
    )
    expected = unpaged(strategy, PROMPTS, KEY)
    np.testing.assert_array_equal(targets, expected.targets)
    for logprobs in both:
        np.testing.assert_allclose(logprobs, expected.logprobs, atol=1e-4)


@each_axis_type
@each_strategy
def test_a_mesh_that_splits_the_heads_splits_the_pool(strategy, axis_type):
    mesh = make_grid(axis_type)
    lm = small_lm.small_lm(params=place(small_lm.weights(), mesh, BY_HEAD))

    def run(lm, prompts):
        out = lm.generate(strategy, prompts, key=KEY, cache_tokens=64 * 36)
        return out, lm.score(prompts, out).logprob

    with jax.set_mesh(mesh):
        program = jax.jit(run).lower(lm, padded(PROMPTS)).compile()
        out, scored = program(lm, padded(PROMPTS))
    assert_same(out, unpaged(strategy, PROMPTS, KEY))
    np.testing.assert_allclose(scored, out.logprobs, atol=1e-4)
    pages = 37 if strategy is SAMPLER else 41
    assert set(re.findall(rf"f32\[(\d+),1,{pages},64,8\]", program.as_text())) == {"1"}


def test_a_split_vocabulary_is_never_gathered_for_the_model_or_its_drafts():
    mesh, weights = make_grid(AxisType.Explicit), small_lm.weights()
    # The padding would win many draws if it counted.
    weights = weights | {"head": np.pad(weights["head"], [(0, 26 - V), (0, 0)], constant_values=9)}
    lm = small_lm.small_lm(params=place(weights, mesh, BY_HEAD | {"head": P("model")}))
    sampler = dataclasses.replace(SAMPLER, vocab_size=V)

    def run(lm, prompts):
        drafter = jd.drafters.DraftModel(lm, num_drafts=3)
        return lm.generate(sampler, prompts, key=KEY, drafter=drafter)

    with jax.set_mesh(mesh):
        program = jax.jit(run).lower(lm, padded(PROMPTS[:2])).compile()
        out = program(lm, padded(PROMPTS[:2]))
    assert_same(out, unpaged(SAMPLER, PROMPTS[:2], KEY))
    assert out.model_calls == 3
    assert not re.search(r"f32\[(\d+,)*26[],]", program.as_text())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, None], ids=str)
def test_an_engine_keeps_its_pool_beside_the_weights(axis_type):
    mesh, weights = make_grid(axis_type or AxisType.Auto), small_lm.weights()
    params = (
        place(weights, mesh, BY_HEAD) if axis_type else jax.device_put(weights, mesh.devices[1, 0])
    )
    with jax.set_mesh(mesh) if axis_type is AxisType.Explicit else contextlib.nullcontext():
        engine = served.engine(SAMPLER, small_lm.small_lm(params=params))
        for prompt in PROMPTS[:2]:
            with compilations() as seen:
                request = engine.submit(prompt, key=KEY, top_k=0)
                streams = served.Streams().finish(engine)
        assert not seen
        # As it is made, and not only after a step: whole, it might not fit on one device.
        pool = jax.tree.leaves(engine._empty_batch()._at.model_state.pages)[0]
    assert pool.devices() == params["k"].devices()
    assert pool.sharding.shard_shape(pool.shape)[0] == (1 if axis_type else 2)
    served.assert_served(streams, request, served.alone(SAMPLER, prompt, KEY))


def test_16_bit_weights_on_a_mesh_outside_jit():
    params = small_lm.weights(dtype="bfloat16")
    mesh = make_grid(AxisType.Auto)
    out = small_lm.small_lm(params=place(params, mesh, BY_HEAD)).generate(SAMPLER, PROMPTS, key=KEY)
    exact = small_lm.small_lm(params=jax.tree.map(lambda x: x.astype("f"), params))
    expected = exact.score(PROMPTS, np.asarray(out.targets)).logprob
    assert np.std(np.asarray(out.logprobs) - expected) < 0.1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_strategy
def test_memory_is_the_pool_and_little_more_at_any_length_of_the_queue(strategy, dtype):
    lm, tokens = small_lm.small_lm(params=small_lm.weights(dtype=dtype)), 2**19
    pool = (
        tokens * 2 * small_lm.LAYERS * small_lm.KV_HEADS * small_lm.SIZE * np.dtype(dtype).itemsize
    )

    def run(lm, prompts):
        return lm.generate(strategy, prompts, key=KEY, slots=4, cache_tokens=tokens)

    program = jax.jit(run).lower(lm, np.zeros((640, 20), np.int32)).compile()
    # A copy of one layer's keys would add a quarter.
    assert pool < program.memory_analysis().temp_size_in_bytes < 1.2 * pool
    assert not re.search(r",1,819\d,64,8\]\S* (copy|transpose)\(", program.as_text())
