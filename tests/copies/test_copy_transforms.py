"""Each copy operation under vmap and sharding, against its own eager result."""

import functools
import re

import jax
import numpy as np
import pytest
from copy_helpers import assert_same, noise
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from jaxdecode import runtime
from jaxdecode._ffi import extension


def layout(time_major, tokens, lengths, **options):
    return runtime.layout_prompts(
        tokens, lengths, max_length=7, pad_id=-1, num_beams=2, time_major=time_major, **options
    )


def reorder(axes, cache, parents, start, **options):
    return jd.reorder_beams(cache, parents, axes=axes, start=start, stop=4, **options)


def ids(*shape, below=5):
    return lambda seed: noise(shape, seed=seed) % below


def floats(*shape):
    return lambda seed: noise(shape, np.float32, seed)


# The function, makers of its arguments, and the batch axis of its first argument and of its result.
# Later arguments lead with the batch, which is 4.
OPERATIONS = {
    "attention_mask": (runtime.attention_mask, [ids(4, 37), ids(4)], 0, 0),
    "token_mask": (lambda n, **o: runtime.token_mask(n, 5, 7, **o), [ids(4)], 0, 0),
    "extend_attention_mask": (runtime.extend_attention_mask, [ids(4, 3, below=2)], 0, 0),
    "layout": (functools.partial(layout, False), [ids(4, 5), ids(4)], 0, 0),
    "layout_time_major": (functools.partial(layout, True), [ids(4, 5), ids(4)], 0, 1),
    "tile": (lambda x, **o: runtime.tile_beams(x, 3, axes=1, **o), [floats(2, 4, 3)], 1, 1),
    "tile_vector": (lambda x, **o: runtime.tile_beams(x, 3, **o), [ids(4)], 0, 0),
    "scatter": (
        lambda x, fill, **o: runtime.scatter_beams(x, 3, fill=fill, **o),
        [floats(4, 3), floats(4)],
        0,
        0,
    ),
    "first_beam": (lambda x, **o: runtime.broadcast_first_beam(x, 3, **o), [floats(12, 2)], 0, 0),
    "bitmask": (jd.apply_bitmask, [floats(4, 37), ids(4, 2, below=2**30)], 0, 0),
    "penalties": (
        lambda x, tokens, **o: jd.apply_penalties(x, tokens, repetition=2, frequency=0.5, **o),
        [floats(4, 9), ids(4, 6)],
        0,
        0,
    ),
    "reorder": (
        functools.partial(reorder, jd.KVCache(1, 2)),
        [floats(2, 12, 5, 4), ids(4, 3, below=3), ids(4, 3, below=3)],
        1,
        1,
    ),
    "reorder_time_major": (
        functools.partial(reorder, jd.KVCache(2, 0)),
        [floats(5, 2, 12, 4), ids(4, 3, below=3), ids(4, below=3)],
        2,
        2,
    ),
}
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def cpu_mesh(axis_type):
    return jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))


def by_row(axis):
    return P(*[None] * axis, "rows")


def sharded_call(name, mesh):
    fn, makers, in_axis, out_axis = OPERATIONS[name]
    args = [make(i) for i, make in enumerate(makers)]
    specs = (by_row(in_axis), *[by_row(0)] * (len(args) - 1))
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]
    return fn, args, placed, specs, by_row(out_axis)


@each_operation
def test_nested_vmap_with_shared_arguments(name, implementation):
    """The outer map varies the first argument alone, and the inner one the others."""
    fn, makers, _, _ = OPERATIONS[name]
    fn = jax.jit(functools.partial(fn, implementation=implementation))
    first, *rest = (np.stack([make(i), make(i + 5)]) for i, make in enumerate(makers))
    inner = jax.vmap(fn, (None, *[0] * len(rest)), axis_size=2)
    out = jax.vmap(inner, (-1, *[None] * len(rest)))(np.moveaxis(first, 0, -1), *rest)
    for i, j in np.ndindex(2, 2):
        assert_same(np.asarray(out)[i, j], fn(first[i], *(x[j] for x in rest)))


@each_operation
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_rows_stay_sharded(name, axis_type):
    mesh = cpu_mesh(axis_type)
    fn, args, placed, _, out_spec = sharded_call(name, mesh)
    out = jax.jit(fn)(*placed)
    assert_same(out, fn(*args, implementation="xla"))
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), out.ndim)


@each_operation
def test_shard_map(name):
    mesh = cpu_mesh(AxisType.Auto)
    fn, args, placed, specs, out_spec = sharded_call(name, mesh)
    out = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=out_spec))(*placed)
    assert_same(out, fn(*args, implementation="xla"))


@pytest.mark.parametrize("spec", [P("rows"), P(None, None, "rows")])
def test_a_cache_keeps_its_explicit_sharding_as_a_carry(spec):
    """Also when it is split between the beams of one entry, or by head."""
    cache, parents = noise((4, 3, 8), np.float32), np.array([[1, 2, 3, 0]])
    placed = jax.device_put(cache, NamedSharding(cpu_mesh(AxisType.Explicit), spec))
    out = jax.lax.fori_loop(0, 2, lambda _, x: jd.reorder_beams(x, parents), placed)
    assert_same(out, np.roll(cache, -2, 0))


def test_packed_prompts_under_vmap(implementation):
    def lay_out(tokens, offsets):
        options = {"max_input_length": 2, "max_length": 2, "pad_id": 0, "time_major": True}
        return runtime.layout_packed_prompts(
            tokens, offsets, implementation=implementation, **options
        )

    out = jax.vmap(lay_out, (None, 0))(np.array([5, 6, 7]), np.array([[0, 1, 3], [0, 2, 2]]))
    assert out[..., 0].tolist() == [[[5, 6], [0, 7]], [[5, 0], [6, 0]]]


@pytest.fixture
def lower_for_cuda(monkeypatch):
    monkeypatch.setattr(extension, "usable", lambda required: True)  # lowering needs no extension

    def lower(fn, *args, implementation="cuda"):
        traced = jax.jit(functools.partial(fn, implementation=implementation)).trace(*args)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


@each_operation
def test_the_first_operand_has_a_core_so_that_xla_splits_the_call(name, lower_for_cuda):
    fn, _, placed, _, _ = sharded_call(name, cpu_mesh(AxisType.Auto))
    pattern = r'num_batch_dims = "(\d+)".*op_sharding_rule<\(\[(.*?)\]'
    [(row_axes, factors)] = re.findall(pattern, lower_for_cuda(fn, *placed))
    assert len(factors.split(",")) > int(row_axes)


def test_a_stacked_cache_reaches_the_kernel_by_reshapes_alone(lower_for_cuda):
    cache = [jax.ShapeDtypeStruct((3, 8, 2, 977, 16), np.float16)] * 2
    fn = functools.partial(reorder, jd.KVCache(1, 3))
    text = lower_for_cuda(fn, cache, np.zeros((2, 4), np.int32), 1)
    on_cache = re.findall(r"stablehlo\.(\w+).*x977x", text)
    assert set(on_cache) == {"reshape", "custom_call"}
    assert on_cache.count("custom_call") == 1
    assert text.count("#stablehlo.output_operand_alias") == 2


@pytest.mark.parametrize(("spec", "kernel"), [(P("rows"), True), (P(None, "rows"), False)])
def test_a_cache_split_by_head_takes_the_twin(spec, kernel, lower_for_cuda):
    cache = jax.device_put(noise((8, 4, 3)), NamedSharding(cpu_mesh(AxisType.Explicit), spec))
    text = lower_for_cuda(jd.reorder_beams, cache, np.zeros((4, 2), int), implementation=None)
    assert ("@jaxdecode_reorder_beams" in text) == kernel
