"""The loops over a split vocabulary give what they give over the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import jobs
from support.jobs import CacheModel, T, V
from support.meshes import make_grid, place
from support.parts import AXIS, over_parts

import jaxdecode as jd

pytestmark = pytest.mark.slow
ENTRIES = 4
PROMPTS = jobs.random_prompts(np.random.default_rng(0), ENTRIES)
KEYS = jax.random.split(jax.random.key(0), ENTRIES)
BIAS = np.random.default_rng(1).normal(size=(ENTRIES, V)).astype(np.float32)
PENALTIES = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.2}
RECORDS = {"top_logprobs": 3, "tempered_logprobs": True, "entropies": True, "kept_tokens": 5}


def own_part(logits, axis):
    width = V // jax.lax.axis_size(axis)
    return jax.lax.dynamic_slice_in_dim(logits, jax.lax.axis_index(axis) * width, width, -1)


def model_of(seed, axis=None):
    """Under `axis` it gives this part of the logits."""
    model = CacheModel(jobs.table(seed))

    def narrowed(function):
        def call(*args):
            state, logits = function(*args)
            return state, own_part(logits, axis)

        return call

    if axis is not None:
        model.prefill, model.extend = narrowed(model.prefill), narrowed(model.extend)
        model.step = narrowed(model.step)
    return model


def sampler(**options):
    return jd.Sampler(max_new_tokens=T, eos_id=jobs.EOS, **options)


def test_generate_with_penalties_a_constraint_and_every_record(implementation):
    options = PENALTIES | RECORDS | {"implementation": implementation, "num_samples": 2}
    options |= {"min_p": 0.1, "bias": {11: 1.0}, "constraint": jd.constraints.NoRepeatNgram(2)}
    arguments = {"key": KEYS[0]}

    def part(_):
        return model_of(0, AXIS).generate(sampler(vocab_axis=AXIS, **options), PROMPTS, **arguments)

    expected = model_of(0).generate(sampler(**options), PROMPTS, **arguments)
    jobs.assert_equal(over_parts(part, 4, BIAS), expected)


def test_a_processor_and_an_array_bias_see_their_own_part(implementation):
    def run(bias, axis=None):
        ids = jnp.arange(V) if axis is None else own_part(jnp.arange(V), axis)

        def processor(logits, state):
            return logits + 2.0 * (ids == state.lengths[:, None])

        own = sampler(
            bias=bias, processor=processor, vocab_axis=axis, implementation=implementation
        )
        drafter = jd.drafters.Lookup(2)
        return model_of(0, axis).speculate(own, PROMPTS, key=KEYS, drafter=drafter)

    jobs.assert_equal(over_parts(lambda bias: run(bias, AXIS), 2, BIAS), run(BIAS))


def test_admit_spreads_a_dict_over_an_array_bias():
    def run(bias, axis=None):
        own = sampler(bias=bias, temperature=0, vocab_axis=axis)
        own, state = own.admit(own.init(*bias.shape), [1, 2], bias=[{10: 50.0}, {4: 50.0}])
        return own.step(state, jnp.zeros_like(bias)).tokens

    tokens = over_parts(lambda bias: run(bias, AXIS), 4, BIAS)
    assert tokens.tolist() == [BIAS[0].argmax(), 10, 4, BIAS[3].argmax()]


@pytest.fixture(scope="module")
def expected():
    return model_of(0).generate(sampler(top_k=5, bias=BIAS, **PENALTIES), PROMPTS, key=KEYS)


def test_generate_many_under_shard_map_reports_each_request_once(expected):
    mesh, finished = make_grid(AxisType.Auto), []

    @jax.shard_map(
        mesh=mesh, in_specs=(P("rows"), P("rows"), P("rows", "model")), out_specs=P("rows")
    )
    def run(prompts, keys, bias):
        own = sampler(top_k=5, bias=bias, vocab_axis="model", **PENALTIES)
        result = model_of(0, "model").generate_many(
            own, prompts, slots=1, key=keys, on_finish=lambda index, _: finished.append(index)
        )
        return jd.Generation(**vars(result) | {"model_calls": None})

    with jax.set_mesh(mesh):
        jobs.assert_equal(jax.jit(run)(PROMPTS, KEYS, BIAS), expected)
    jax.effects_barrier()
    assert sorted(finished) == [0, 0, 1, 1]


def test_only_the_first_part_calls_on_token():
    steps, own = [], jd.Sampler(max_new_tokens=2, temperature=0, vocab_axis="model")

    @jax.shard_map(mesh=make_grid(AxisType.Auto), in_specs=P("rows", "model"), out_specs=P("rows"))
    def run(logits):
        return jd.generate(
            own, lambda *_: (None, logits), None, logits, on_token=lambda i, *_: steps.append(i)
        ).tokens

    np.testing.assert_array_equal(jax.jit(run)(BIAS), BIAS.argmax(1, keepdims=True).repeat(2, 1))
    jax.effects_barrier()
    assert sorted(steps) == [0, 0, 1, 1]


def test_speculate_infers_the_axis_on_an_explicit_mesh(expected):
    mesh = make_grid(AxisType.Explicit)
    model, small = (CacheModel(place(jobs.table(i), mesh, P(None, "model"))) for i in range(2))
    prompts, keys = place((PROMPTS, KEYS), mesh, P("rows"))

    @jax.jit
    def run(prompts, keys):
        own, drafter = sampler(top_k=5, bias=BIAS, **PENALTIES), small.as_drafter(2, prompts)
        return model.speculate(own, prompts, key=keys, drafter=drafter)

    with jax.set_mesh(mesh):
        traced = run.trace(prompts, keys)
        assert "jaxdecode_split_open" in str(traced.jaxpr)
        assert "jaxdecode_sample" not in str(traced.jaxpr)
        jobs.assert_equal(traced.lower().compile()(prompts, keys), expected)


def test_a_draft_model_must_be_split_alike():
    def part(_):
        drafter = model_of(1).as_drafter(2, PROMPTS)
        own = sampler(vocab_axis=AXIS)
        return model_of(0, AXIS).speculate(own, PROMPTS, key=KEYS, drafter=drafter)

    with pytest.raises(ValueError, match="DraftModel's logits must be split as the target's"):
        jax.eval_shape(lambda: over_parts(part, 2, BIAS))
