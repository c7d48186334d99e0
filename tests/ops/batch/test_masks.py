import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_same, noise

from jaxdecode import runtime

SHAPES = [(0, 4), (3, 0), (1,), (17, 3), (2, 9, 67), (4, 256), (3, 16411)]


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_mask(shape, implementation):
    tokens, pad_id = noise(shape) % 3 - 1, noise(shape[:-1], seed=1) % 3 - 1
    mask = runtime.attention_mask(tokens, pad_id, implementation=implementation)
    assert_same(mask, tokens != pad_id[..., None])


def test_attention_mask_compares_whole_ids(implementation):
    tokens = np.array([[0, 256, 65536, 2**32, 0]], np.int64)
    mask = runtime.attention_mask(tokens, 0, implementation=implementation)
    assert mask.tolist() == [[False, True, True, True, False]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("rows", "window", "width"),
    [(0, 2, 3), (2, 0, 0), (2, 0, 5), (17, 3, 3), (40, 61, 99), (5, 20001, 35003)],
)
def test_token_mask(rows, window, width, side, implementation):
    lengths = noise((rows,)) % (window + 1)
    expected = np.ones((rows, width), bool)
    for row, length in zip(expected, lengths, strict=True):
        row[slice(length, window) if side == "right" else slice(window - length)] = False
    mask = runtime.token_mask(lengths, window, width, side, implementation=implementation)
    assert_same(mask, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_token_mask_clamps_device_lengths(side, implementation):
    lengths = jnp.array([-(2**31), -1, 3, 2**31 - 1])
    mask = runtime.token_mask(lengths, 2, 3, side, implementation=implementation)
    assert mask.astype(int).tolist() == [[0, 0, 1], [0, 0, 1], [1, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("shape", "dtype"), [*((shape, bool) for shape in SHAPES), ((0,), bool), ((5, 33), np.int32)]
)
def test_extend_attention_mask(shape, dtype, implementation):
    mask = noise(shape, bool).astype(dtype)
    expected = np.concatenate([mask, np.ones((*shape[:-1], 1), dtype)], -1)
    assert_same(runtime.extend_attention_mask(mask, implementation=implementation), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: runtime.attention_mask([[0.5]], 0), "tokens must hold integers"),
        (lambda: runtime.attention_mask(3, 0), "tokens must have shape"),
        (lambda: runtime.attention_mask([[1]], None), "pad_id must be a number"),
        (lambda: runtime.attention_mask([[1], [2]], [0, 0, 0]), "pad_id must have axes"),
        (lambda: runtime.token_mask([5], 4, 6), "lengths must be from 0 to 4, got 5"),
        (lambda: runtime.token_mask([1], 4, 3), "max_length must be from 4"),
        (lambda: runtime.token_mask([1], 4, 6, "top"), "side must be"),
        (lambda: runtime.extend_attention_mask(True), "mask must have shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
