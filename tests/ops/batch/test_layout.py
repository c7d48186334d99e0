import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.copy_oracle import laid_out

from jaxdecode import runtime

FORMS = pytest.mark.parametrize(
    ("time_major", "side"), [(False, "right"), (False, "left"), (True, "right"), (True, "left")]
)


@FORMS
@pytest.mark.parametrize(
    ("batch", "window", "max_length", "num_beams", "dtype"),
    [
        (0, 3, 4, 2, np.int32),
        (2, 0, 0, 2, np.int32),
        (2, 0, 1, 2, np.int32),
        (1, 5, 5, 1, np.int32),
        (67, 70, 131, 3, np.int32),
        (9, 45, 47, 37, np.uint8),
        (3, 9001, 9004, 1, np.uint16),
    ],
)
def test_layouts(batch, window, max_length, num_beams, dtype, time_major, side, implementation):
    tokens, lengths = noise((batch, window), dtype), noise((batch,)) % (window + 1)
    lengths[:1], lengths[1:2] = window, 0
    prompts = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    packed = np.concatenate([np.zeros(0, dtype), *prompts])
    options = {"max_length": max_length, "pad_id": np.arange(batch), "num_beams": num_beams}
    options |= {"time_major": time_major, "side": side}
    expected = laid_out(prompts, window, dtype, **options)
    options["implementation"] = implementation

    @jax.jit
    def both(tokens, packed, lengths):
        offsets = runtime.offsets_from_lengths(lengths)
        return (
            runtime.layout_prompts(tokens, lengths, **options),
            runtime.layout_packed_prompts(packed, offsets, max_input_length=window, **options),
        )

    assert_same(both(tokens, packed, lengths), (expected, expected))


@FORMS
def test_device_lengths_and_offsets_clamp(time_major, side, implementation):
    tokens = np.arange(1, 5, dtype=np.int32)
    options = {
        "max_length": 4,
        "pad_id": -1,
        "num_beams": 2,
        "time_major": time_major,
        "side": side,
    }
    expect = functools.partial(laid_out, window=3, dtype=np.int32, **options)
    options["implementation"] = implementation

    offsets = jnp.array([0, 9, 2, 2**31 - 1, -(2**31), 1, 0])
    out = runtime.layout_packed_prompts(tokens, offsets, max_input_length=3, **options)
    assert_same(out, expect([[1, 2, 3], [], [3, 4], [], [1], []]))
    out = runtime.layout_prompts([[1, 2, 3], [4, 5, 6]], jnp.array([-5, 9]), **options)
    assert_same(out, expect([[], [4, 5, 6]]))


@pytest.mark.parametrize("time_major", [False, True])
def test_int64_tokens(time_major, implementation):
    tokens = noise((2, 9), np.int64)
    options = {"max_length": 11, "pad_id": -(2**40), "num_beams": 2, "time_major": time_major}
    with jax.enable_x64():
        out = runtime.layout_prompts(tokens, [9, 4], implementation=implementation, **options)
    assert_same(out, laid_out([tokens[0], tokens[1, :4]], 9, np.int64, side="right", **options))


@pytest.mark.parametrize("lengths", [[], [0], [3, 0, 2, 7]])
def test_offsets_from_lengths(lengths):
    expected = np.cumsum([0, *lengths]).astype(np.int32)
    assert_same(runtime.offsets_from_lengths(lengths), expected)


def test_device_offsets_never_fall_or_wrap():
    offsets = runtime.offsets_from_lengths(jnp.array([2, -5, 2**31 - 1, 2**31 - 1]))
    assert offsets.tolist() == [0, 2, 2, 2**31 - 1, 2**31 - 1]


@pytest.mark.parametrize(("offset", "clamped"), [(0, 0), (3, 3), (9, 4), (-1, 0)])
def test_transposed_copies(offset, clamped):
    buffer, block = noise((5, 7), np.float16), noise((3, 5), np.float16, seed=1)
    expected = buffer.copy()
    expected[:, clamped : clamped + 3] = block.T
    assert_same(jax.jit(runtime.write_transposed)(buffer, block, offset), expected)
    assert_same(runtime.read_transposed(expected, jnp.int32(offset), 3), block)


def test_empty_transposed_copies():
    buffer = noise((5, 7))
    assert_same(runtime.write_transposed(buffer, buffer.T[:0], 7), buffer)
    assert_same(runtime.read_transposed(buffer, 7, 0), buffer.T[:0])


padded = functools.partial(runtime.layout_prompts, max_length=4, pad_id=0)
packed = functools.partial(runtime.layout_packed_prompts, max_input_length=2, **padded.keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: padded([[1.5]], [1]), "tokens must hold integers"),
        (lambda: padded([1, 2], [1]), r"tokens must have shape \[batch, length\]"),
        (lambda: padded([[1, 2]], [3]), "lengths must be from 0 to 2, got 3"),
        (lambda: padded([[1, 2]], [1, 1]), "lengths must have axes"),
        (lambda: padded([[1, 2]], [1], max_length=1), "max_length must be from 2"),
        (lambda: padded(np.ones((1, 2), np.uint16), [1], pad_id=-1), "pad_id must be a value"),
        (lambda: packed([1, 2, 3, 4], [0, 9]), "offsets must be from 0 to 4, got 9"),
        (lambda: packed([1, 2, 3, 4], [0, 3]), "offsets must be .*max_input_length=2, got 3"),
        (lambda: packed([1, 2, 3, 4], [2, 1]), "offsets must be .*, got -1"),
        (lambda: packed([1, 2], []), r"offsets must have shape \[batch \+ 1\]"),
        (lambda: runtime.offsets_from_lengths([1, -1]), "lengths must be from 0"),
        (lambda: runtime.offsets_from_lengths([2**30] * 2), "lengths must sum to at most"),
        (lambda: runtime.write_transposed([[1, 2]], [[1, 2]], 0), "block must have shape"),
        (lambda: runtime.write_transposed([[1, 2]], [[0.5]], 0), "block must have the buffer's"),
        (lambda: runtime.write_transposed([[1, 2]], [[1]], 2), "offset must be from 0 to 1"),
        (lambda: runtime.read_transposed([[1, 2]], 0, 3), "size must be from 0 to 2"),
        (lambda: runtime.read_transposed([1, 2], 0, 1), "buffer must have 2 axes"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
