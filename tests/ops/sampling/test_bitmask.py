import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_same, both_ways, noise

import jaxdecode as jd


def unpacked(bitmask, width):
    words = np.ascontiguousarray(bitmask).view(np.uint8)
    return np.unpackbits(words, -1, width, bitorder="little").astype(bool)


def masked(logits, allowed):
    return np.where(allowed, logits, np.array(-np.inf, logits.dtype))


def kept(logits):
    return [np.flatnonzero(row > -np.inf).tolist() for row in np.atleast_2d(logits)]


def mixed_mask(rows, words):
    """Words of every kind: all banned, all allowed and mixed."""
    kind = noise((*rows, words), seed=1) % 3
    return np.choose(kind, [np.int32(0), np.int32(-1), noise((*rows, words), seed=2)])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((9, width), jnp.bfloat16) for width in (1, 2, 31, 33, 256)),
        ((0, 40), np.float32),
        ((77,), np.float32),
        ((2, 5, 1003), np.float16),
        ((3, 50257), np.float32),
        ((2, 262145), jnp.bfloat16),
        ((9, 262145), jnp.bfloat16),
        ((9, 262145), np.float32),
    ],
)
def test_apply(shape, dtype, implementation):
    logits, bitmask = noise(shape, dtype), mixed_mask(shape[:-1], -(-shape[-1] // 32))
    apply = functools.partial(jd.apply_bitmask, implementation=implementation)
    assert_same(both_ways(apply, logits, bitmask), masked(logits, unpacked(bitmask, shape[-1])))


@pytest.mark.parametrize("mask_shape", [(4,), (1, 9), (3, 2), (2, 1, 3)])
def test_shared_short_and_long_masks(mask_shape, implementation):
    logits = noise((2, 3, 101), np.float16)
    bitmask = noise(mask_shape).view(np.uint32)
    out = jd.apply_bitmask(logits, bitmask, implementation=implementation)
    assert_same(out, masked(logits, unpacked(bitmask, 101)))


@pytest.mark.parametrize(
    ("shape", "bitmask", "expected"),
    [
        ((40,), [1], [[0]]),
        ((40,), [-2147483647], [[0, 31]]),
        ((40,), [-1], [list(range(32))]),
        ((40,), [0], [[]]),
        ((40,), [], [[]]),
        ((2, 33), [[1, 0], [0, 1]], [[0], [32]]),
    ],
)
def test_word_format(shape, bitmask, expected, implementation):
    out = jd.apply_bitmask(np.zeros(shape), bitmask, implementation=implementation)
    assert kept(out) == expected


def test_special_values(implementation):
    bits = np.tile(np.uint32([0x7FC12345, 0x80000000, 0x7F800000, 0xFF800000, 1]), 8)
    logits = bits.view(np.float32)
    out = jd.apply_bitmask(logits, [-1], implementation=implementation)
    assert_same(out, masked(logits, np.arange(40) < 32))


@pytest.mark.parametrize("convert", [list, functools.partial(jnp.array, dtype=jnp.int32)])
@pytest.mark.parametrize(
    ("indices", "rows"), [([], []), ([-1], []), ([3], []), ([0, 0], [0]), ([2, 1], [1])]
)
def test_indices(indices, rows, convert, implementation):
    logits, bitmask = noise((2, 75), np.float32), noise((4, 3))
    expected = logits.copy()
    expected[rows] = masked(logits, unpacked(bitmask[:2], 75))[rows]

    def apply(logits):
        options = {"indices": convert(indices), "implementation": implementation}
        return jd.apply_bitmask(logits, bitmask, **options)

    assert_same(both_ways(apply, logits), expected)


def test_gradient_reaches_allowed_logits_alone(implementation):
    logits, bitmask = noise((2, 40), np.float32) / 20, noise((2, 2))

    def loss(x):
        return jnp.exp(jd.apply_bitmask(x, bitmask, implementation=implementation)).sum()

    expected = np.exp(logits.astype(np.float64)) * unpacked(bitmask, 40)
    np.testing.assert_allclose(jax.grad(loss)(logits), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(0,), (1,), (32,), (0, 5), (2, 3, 97)])
def test_pack_and_unpack(shape):
    allowed, width = noise(shape, bool), shape[-1]
    bitmask = jd.pack_bitmask(allowed)
    assert (bitmask.shape, bitmask.dtype) == ((*shape[:-1], -(-width // 32)), np.int32)
    padded = np.concatenate([allowed, np.zeros((*shape[:-1], 40), bool)], -1)
    assert_same(unpacked(bitmask, None), padded[..., : 32 * bitmask.shape[-1]])
    assert_same(jd.unpack_bitmask(bitmask, width + 40), padded)
    assert_same(jd.unpack_bitmask(bitmask, width // 2), allowed[..., : width // 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jd.apply_bitmask(x, x > 0), "bitmask must be int32 or uint32, got bool"),
        (lambda x: jd.apply_bitmask(x, [[1]] * 4), "bitmask must have axes"),
        (lambda x: jd.apply_bitmask(x, [[1]] * 2, indices=[0]), "bitmask must have axes"),
        (lambda x: jd.apply_bitmask(x[0], [1], indices=[0]), "needs 2-D logits"),
        (lambda x: jd.apply_bitmask(x, [1], indices=[True]), "indices must hold integers"),
        (lambda x: jd.pack_bitmask(x), "allowed must hold booleans"),
        (lambda x: jd.unpack_bitmask([1], -1), "vocab_size must be at least 0"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.zeros((3, 5), np.float32))
