"""Every operation, and both strategies, over several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.arrays import assert_same
from support.meshes import assert_sharded, each_axis_type, make_grid, make_mesh, place
from support.operations import (
    OPERATIONS,
    B,
    V,
    assert_agree,
    by_row,
    each_operation,
    reference,
    stack,
)

import jaxdecode as jd

ON_LOGITS = [name for name, op in OPERATIONS.items() if "logits" in op.arguments] + ["top_k"]


@each_operation()
@each_axis_type
def test_rows_stay_sharded_and_inputs_intact(name, implementation, axis_type):
    """With one key too: shards draw the noise of the rows that they hold."""
    operation, mesh = OPERATIONS[name], make_mesh(axis_type, implementation)
    inputs = operation.inputs()
    placed = place(inputs, mesh, operation.specs())
    got = jax.jit(operation.bound(implementation))(placed)
    assert_agree(got, reference(name)(inputs))
    assert_same(placed, inputs)
    if operation.axis is not None:
        assert_sharded(got, mesh, by_row(operation.axis))


@pytest.mark.parametrize("name", OPERATIONS)
def test_vmap_along_an_explicit_axis(name):
    """The first argument is shared, unless it is the only one."""
    operation, mesh = OPERATIONS[name], make_mesh(AxisType.Explicit)
    first, *rest = operation.arguments
    common = {first: operation.inputs()[first]} if rest else {}
    batches = [{key: operation.inputs(i)[key] for key in rest or [first]} for i in range(4)]
    with jax.set_mesh(mesh):
        run = jax.vmap(lambda x, y: operation.bound(None)(x | y), (None, 0))
        got = jax.jit(run)(common, place(stack(batches), mesh, P("rows")))
    assert_agree(got, stack([reference(name)(common | inputs) for inputs in batches]))
    assert_sharded(got, mesh, P("rows"))


@each_operation(lambda operation: operation.local)
def test_a_scan_inside_shard_map_carries_the_result(name, implementation):
    operation, mesh = OPERATIONS[name], make_mesh(AxisType.Auto, implementation)
    call, inputs = operation.bound(implementation), operation.inputs()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(operation.specs(),), out_specs=by_row(operation.axis))
    def run(inputs):
        shapes = jax.eval_shape(call, inputs)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        blank = lax.pcast(blank, "rows", to="varying")
        return lax.scan(lambda *_: (call(inputs), None), blank, length=2)[0]

    assert_agree(run(place(inputs, mesh, operation.specs())), reference(name)(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_LOGITS)
@each_axis_type
def test_logits_sharded_along_the_vocabulary(name, axis_type):
    operation, mesh = OPERATIONS[name], make_grid(axis_type)
    inputs, specs = operation.inputs(), operation.specs()
    for key in inputs.keys() & {"logits", "x", "bias"}:
        specs[key] = P(*specs[key], *[None] * (inputs[key].ndim - len(specs[key]) - 1), "model")
    got = jax.jit(operation.bound(None))(place(inputs, mesh, specs))
    assert_agree(got, reference(name)(inputs))


@each_axis_type
def test_shard_map_over_one_axis_of_two(axis_type):
    operation, mesh = OPERATIONS["sample"], make_grid(axis_type)
    inputs, specs = operation.inputs(), operation.specs()
    run = jax.shard_map(
        operation.bound(None),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=P("rows"),
        axis_names={"rows"},
    )
    got = jax.jit(run)(place(inputs, mesh, specs | {"logits": P(("rows", "model"))}))
    assert_agree(got, reference("sample")(inputs))


@pytest.mark.parametrize("spec", [P("rows"), P(None, None, "rows")])
def test_a_cache_keeps_its_explicit_sharding_as_a_carry(spec):
    """Also when it is split between the beams of one entry, or by head."""
    cache, parents = np.arange(96, dtype=np.float32).reshape(4, 3, 8), np.array([[1, 2, 3, 0]])
    placed = place(cache, make_mesh(AxisType.Explicit), spec)
    out = lax.fori_loop(0, 2, lambda _, x: jd.reorder_beams(x, parents), placed)
    assert_same(out, np.roll(cache, -2, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        jd.Sampler(max_new_tokens=5, top_p=0.9, repetition_penalty=1.5, eos_id=2),
        jd.BeamSearch(num_beams=3, max_new_tokens=5, eos_id=2),
    ],
    ids=["sampler", "beams"],
)
@each_axis_type
def test_generate_with_the_output_layer_split_along_the_vocabulary(strategy, axis_type):
    def step_fn(weights, state, tokens, step):
        # The state depends on the order of the tokens. Otherwise two hypotheses can take the same
        # steps in another order, and tie but for rounding.
        state = (state * 31 + tokens[:, None] * jnp.arange(1, 7) + 1) % 1009
        return state, state.astype(jnp.float32) @ weights

    @jax.jit
    def run(weights, state, key):
        with jax.default_matmul_precision("highest"):
            step = functools.partial(step_fn, weights)
            return jd.generate(strategy, step, state, state.astype(jnp.float32) @ weights, key=key)

    rng, mesh = np.random.default_rng(0), make_grid(axis_type)
    weights = rng.standard_normal((6, V), np.float32) / 750
    inputs = weights, rng.integers(0, 1009, (B, 6), np.int32), np.uint32([0, 1])
    with jax.set_mesh(mesh):
        got = run(*place(inputs, mesh, (P(None, "model"), P("rows"), P())))
    assert_agree(got, run(*inputs))
    assert_sharded(got.tokens, mesh, P("rows"))
