import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import DTYPES, assert_same, both_ways, noise
from support.copy_oracle import scattered, widened

import jaxdecode as jd
from jaxdecode import runtime

# Empty, within one vector, a few vectors, and several blocks' worth. Odd widths shift each row.
SHAPES = [(0, 5), (3, 0), (5,), (17, 3), (17, 67), (2, 3, 256), (3, 16411)]


def check_all(x, num_beams, implementation):
    options = {"num_beams": num_beams, "implementation": implementation}
    beams = noise((len(x) * num_beams, *x.shape[1:]), x.dtype.type, seed=1)
    results = jax.jit(
        lambda x, beams: (
            runtime.tile_beams(x, **options),
            runtime.scatter_beams(x, fill=1, **options),
            runtime.broadcast_first_beam(beams, **options),
        )
    )(x, beams)
    first = np.repeat(beams[::num_beams], num_beams, 0)
    assert_same(results, (np.repeat(x, num_beams, 0), scattered(x, num_beams, 1), first))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_sizes(shape, dtype, implementation):
    check_all(noise(shape, dtype), 3, implementation)


@pytest.mark.parametrize("dtype", [*DTYPES, jnp.int4])
def test_dtypes(dtype, implementation):
    check_all(noise((5, 133), dtype), 2, implementation)


@pytest.mark.parametrize("dtype", [np.int64, np.complex128])
def test_wide_dtypes(dtype, implementation):
    with jax.enable_x64():
        check_all(noise((5, 133), dtype), 2, implementation)


@pytest.mark.parametrize("num_beams", [1, 8, 9, 1024])
def test_beam_counts(num_beams, implementation):
    check_all(noise((2, 21), jnp.bfloat16), num_beams, implementation)


@pytest.mark.parametrize(
    ("dtype", "width", "row_size"),
    [(np.int8, 601, 1003), (np.float16, 70, 77), (np.int32, 4100, 9001), (np.int32, 0, 3)],
)
def test_rows_widen_with_a_fill_for_each_entry(dtype, width, row_size, implementation):
    x, fill = noise((16, width), dtype), np.arange(-8, 8)
    options = {"row_size": row_size, "fill": fill, "implementation": implementation}
    wide = widened(x, row_size, fill[:, None])
    assert_same(runtime.tile_beams(x, 3, **options), np.repeat(wide, 3, 0))
    expected = scattered(wide, 3, np.repeat(fill, 3)[:, None])
    assert_same(runtime.scatter_beams(x, 3, **options), expected)


def test_first_beam_in_place_and_not(implementation):
    x = noise((20, 4099), np.float16)
    fn = functools.partial(
        runtime.broadcast_first_beam, num_beams=10, implementation=implementation
    )
    assert_same(both_ways(fn, x), np.repeat(x[::10], 10, 0))


@pytest.mark.slow
def test_a_tree_is_tiled_along_its_axes(implementation):
    stacked, encoded, table = noise((3, 2, 5, 4)), noise((7, 2)), noise((9,))
    keys = jax.random.split(jax.random.key(0), 2)
    tree = {"cache": [stacked, 4], "encoded": encoded, "table": table, "keys": keys}
    axes = {"cache": jd.KVCache(1, 2), "encoded": jd.Tiled(-1), "table": None, "keys": 0}
    tree["prompt"], axes["prompt"] = encoded, jd.PerEntry(1)
    out = runtime.tile_beams(tree, 3, axes=axes, implementation=implementation)
    assert_same(out["cache"], [np.repeat(stacked, 3, 1), 4])
    assert_same(out["encoded"], np.repeat(encoded, 3, 1))
    assert out["table"] is table
    assert out["prompt"] is encoded
    assert out["keys"].dtype == keys.dtype
    assert_same(jax.random.key_data(out["keys"]), np.repeat(jax.random.key_data(keys), 3, 0))


def test_gradients(implementation):
    x, weights = noise((4, 3), np.float32), noise((8, 3), np.float32, seed=1)
    by_entry = weights.reshape(4, 2, 3)

    def gradient(fn, x):
        return jax.grad(lambda x: (fn(x, 2, implementation=implementation) * weights).sum())(x)

    np.testing.assert_allclose(gradient(runtime.tile_beams, x), by_entry.sum(1), rtol=1e-6)
    np.testing.assert_array_equal(gradient(runtime.scatter_beams, x), by_entry[:, 0])
    expected = scattered(by_entry.sum(1), 2, 0)
    np.testing.assert_allclose(gradient(runtime.broadcast_first_beam, weights), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: runtime.tile_beams(x, 0), "num_beams must be at least 1, got 0"),
        (lambda x: runtime.tile_beams(x, 2.0), "num_beams must be a static Python int"),
        (lambda x: runtime.tile_beams(x, 2, axes=2), r"axes .* \(4, 3\) must be from -2 to 1"),
        (lambda x: runtime.tile_beams(x, 2, axes="0"), "axes must hold ints"),
        (lambda x: runtime.tile_beams([x, x], 2, axes=[0]), "axes must be a prefix"),
        (lambda x: runtime.tile_beams(x, 2, row_size=2), "row_size must be at least 3, got 2"),
        (lambda x: runtime.tile_beams({"a": x[0]}, 2, row_size=5), r"row_size .* leaf \['a'\]"),
        (lambda x: runtime.tile_beams(x, 1, implementation="gpu"), "implementation must be"),
        (lambda x: runtime.scatter_beams(x, 2, fill=-1), "fill must be a value that uint8 can"),
        (lambda x: runtime.scatter_beams(x, 2, fill=0.5), "fill must be a value that uint8 can"),
        (lambda x: runtime.scatter_beams(x, 2, fill=[1, 2]), "fill must have axes"),
        (lambda x: runtime.scatter_beams(1, 2), "x must have shape"),
        (lambda x: runtime.broadcast_first_beam(x, 3), "multiple of num_beams=3"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.zeros((4, 3), np.uint8))
