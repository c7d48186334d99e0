import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import DTYPES, assert_same, both_ways, noise
from support.copy_oracle import LAYOUTS, reordered

import jaxdecode as jd


def check(tree, axes, parents, implementation, **bounds):
    """For a list of leaves, each with its own axes."""

    def reorder(tree, parents, bounds):
        return jd.reorder_beams(tree, parents, axes=axes, implementation=implementation, **bounds)

    expected = [reordered(x, parents, a, **bounds) for x, a in zip(tree, axes, strict=True)]
    on_device = jax.tree.map(jnp.asarray, (np.asarray(parents), bounds))
    assert_same(both_ways(reorder, tree, *on_device), expected)


def test_copy_swap_stay_and_parents_out_of_range(implementation):
    parents = [[1, 1], [1, 0], [0, 1], [2, -1], [-(2**31), 0]]
    check([noise((10,)), noise((10, 33))], [0, 0], parents, implementation)


@pytest.mark.parametrize("beams", [1, 3, 8, 9, 17, 129, 1000, 1024])
def test_any_width(beams, implementation):
    cycle = np.roll(np.arange(beams), 1)
    parents = [cycle, noise((beams,)) % beams, np.where(noise((beams,)) % 5, range(beams), cycle)]
    tree = [noise((3 * beams, 5, 12)), noise((3 * beams, 7), np.int8)]
    start = noise((3, beams), seed=1) % 3
    check(tree, [jd.KVCache(0, 1), 0], parents, implementation, start=start)


def test_every_dtype_and_alignment(implementation):
    dtypes = [*DTYPES, jnp.int4]
    tree = [noise((6, 5, size), dtype) for dtype in dtypes for size in (3, 16)]
    axes = [jd.KVCache(0, 1)] * len(tree)
    check(tree, axes, [[1, 2, 0], [0, 0, 1]], implementation, start=1, stop=4)


def test_wide_dtypes(implementation):
    with jax.enable_x64():
        tree = [noise((2, 3), np.int64), noise((2, 3), np.complex128)]
        check(tree, [0, jd.KVCache(0, 1)], [[1, 0]], implementation, start=1)


@pytest.mark.parametrize(
    "bounds",
    [
        {},
        {"start": 3, "stop": 7},
        {"start": np.array([0, 9]), "stop": np.array([4, 2])},
        {"start": np.array([[-5, 4, 10], [2, 11, 1]]), "stop": 2**31 - 1},
        {"stop": np.array([[1, 0, 12], [-1, 5, 6]])},
    ],
)
def test_layouts_and_bounds(bounds, implementation):
    tree = [noise(shape, np.float32) for shape, _ in LAYOUTS]
    check(tree, [axes for _, axes in LAYOUTS], [[1, 2, 0], [2, 0, 0]], implementation, **bounds)


@pytest.mark.parametrize("beams", [4, 20])
def test_long_rows_take_many_tiles(beams, implementation):
    tree = [noise((beams, 3, 301, 64), jnp.bfloat16), noise((beams, 9001), np.int8)]
    parents, start = [np.roll(np.arange(beams), 1)], noise((1, beams)) % 100
    check(tree, [jd.KVCache(0, 2), 0], parents, implementation, start=start, stop=290)


def test_more_leaves_than_one_launch_takes(implementation):
    tree = [noise((2, 1 + i % 3), seed=i) for i in range(50)]
    out = jd.reorder_beams(tree, [[1, 0]], implementation=implementation)
    assert_same(out, [x[::-1] for x in tree])


def test_a_beam_with_nan_or_infinity_harms_no_other(implementation):
    cache = noise((4, 6), np.float32)
    cache[1], cache[3] = np.nan, -np.inf
    check([cache], [jd.KVCache(0, 1)], [[2, 1, 0, 0]], implementation, start=2)


def test_shared_tiled_and_key_leaves(implementation):
    keys, encoded, table = jax.random.split(jax.random.key(0), 2), noise((2, 3)), noise((5,))
    tree = {"keys": keys, "index": 4, "encoded": encoded, "table": table, "none": None}
    axes = {"keys": 0, "index": 0, "encoded": jd.Tiled(0), "table": None, "none": 0}
    tree["prompt"], axes["prompt"] = noise((1, 3)), jd.PerEntry(0)
    out = jd.reorder_beams(tree, [[1, 0]], axes=axes, implementation=implementation)
    assert out["keys"].dtype == keys.dtype
    assert (out["keys"] == keys[::-1]).all()
    assert all(out[name] is tree[name] for name in ("index", "encoded", "table", "none", "prompt"))


def test_no_entries(implementation):
    out = jd.reorder_beams(noise((0, 3)), noise((0, 4)), implementation=implementation)
    assert out.shape == (0, 3)


def test_on_a_loop_carry(implementation):
    axes, cache, parents = jd.KVCache(0, 1), noise((8, 6, 4)), noise((6, 2, 4)) % 4

    def step(cache, inputs):
        t, parents = inputs
        options = {"axes": axes, "start": t - 2, "stop": t + 1, "implementation": implementation}
        return jd.reorder_beams(cache, parents, **options), None

    out, _ = jax.lax.scan(step, cache, (jnp.arange(6), parents))
    for t in range(6):
        cache = reordered(cache, parents[t], axes, t - 2, t + 1)
    assert_same(out, cache)


def test_gradient(implementation):
    def total(cache):
        options = {"axes": jd.KVCache(0, 1), "start": 1, "implementation": implementation}
        moved, ids = jd.reorder_beams((cache, np.eye(3, dtype=int)), [[1, 1, 0]], **options)
        return moved.sum() + ids.sum()

    assert jax.grad(total)(jnp.ones((3, 2))).tolist() == [[1, 1], [1, 2], [1, 0]]


reorder = functools.partial(jd.reorder_beams, {"k": np.zeros((4, 3))})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reorder([0, 1, 2, 3]), r"parents must have shape \[batch, beams\]"),
        (lambda: reorder([[0] * 1025]), r"1 to 1024 beams, got \(1, 1025\)"),
        (lambda: reorder([[0, 1], [2, 3]]), "parents must be from 0 to 1, got 2"),
        (lambda: reorder([[0.0] * 4]), "parents must hold integers"),
        (lambda: reorder([[0, 1]]), r"leaf \['k'\] must have 2 rows on axis 0"),
        (lambda: reorder([[0] * 4], start=[0] * 4), "start must be a scalar, one value an entry"),
        (lambda: reorder([[0] * 4], stop=-1), "stop must be zero or more"),
        (lambda: reorder([[0] * 4], axes=jd.KVCache(0, -2)), "two different axes"),
        (lambda: reorder([[0] * 4], axes=jd.KVCache(0, 2)), "must be from -2 to 1, got 2"),
        (lambda: reorder([[0] * 4], axes={"v": 0}), "axes must be a prefix"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
