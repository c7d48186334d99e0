"""The operations that mask, penalise and move, against their oracles, on drawn inputs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import drawn, oracle
from support.arrays import assert_same, noise
from support.copy_oracle import LAYOUTS, laid_out, penalised, reordered, scattered, widened
from support.drawn import INT32, arrays, examples, numbers

import jaxdecode as jd
from jaxdecode import runtime


def indices(high, shape):
    """Mostly from 0 to `high`, and sometimes far outside."""
    return arrays(numbers(0, high, high, -1, high + 1, INT32.min, INT32.max), shape, np.int32)


@examples
@given(
    case=st.sampled_from(
        [
            (1, 1, jnp.float32),
            (33, 5, jnp.float16),
            (1027, 20, jnp.float32),
            (9001, 282, jnp.bfloat16),
        ]
    ),
    rows=indices(2, (3,)),
    data=st.data(),
)
def test_apply_bitmask(implementation, case, rows, data):
    vocab, words, dtype = case
    logits = drawn.logits(data.draw, (3, vocab), dtype)
    bitmask = drawn.bitmask(data.draw, (3, 32 * words))
    got = jd.apply_bitmask(
        logits, bitmask, indices=jax.device_put(rows), implementation=implementation
    )
    allowed = oracle.unpack(bitmask, vocab) | ~np.isin(np.arange(3), rows)[:, None]
    assert_same(got, np.where(allowed, logits, np.array(-np.inf, dtype)))


@examples
@given(
    case=st.sampled_from([(2, 5, jnp.float32), (33, 40, jnp.float16), (3001, 1100, jnp.bfloat16)]),
    distinct=st.sampled_from([1, 3, 50, 4000]),
    repetition=numbers(0.5, 2.0, 1, 2**-100, 2.0**100),
    presence=numbers(-2.0, 2.0, 0, 1e30),
    frequency=numbers(-2.0, 2.0, 0, 1e30),
    seed=drawn.seeds,
    data=st.data(),
)
def test_apply_penalties(implementation, case, distinct, seed, data, **penalties):
    (vocab, length, dtype), rng = case, np.random.default_rng(seed)
    logits = drawn.logits(data.draw, (2, vocab), dtype)
    ids = rng.integers(-2, vocab + 2, distinct)
    generated, prompt = rng.choice(ids, (2, length)), rng.integers(-2, vocab + 2, 3)
    penalties = {name: float(np.float32(x)) for name, x in penalties.items()}
    got = jd.apply_penalties(
        logits, generated, prompt=prompt, **penalties, implementation=implementation
    )
    for row, x, history in zip(np.asarray(got), logits, generated, strict=True):
        with np.errstate(over="ignore"):
            scaled = penalised(x, history, prompt, penalties["repetition"]).astype(np.float32)
            expected = penalised(scaled, history, **penalties | {"repetition": 1})
            finite = np.isfinite(expected.astype(np.float32))
            np.testing.assert_array_equal(row[~finite], expected[~finite].astype(np.float32))
        # The terms can cancel, so the error scales with them and not with the result.
        counts = (history[:, None] == np.arange(vocab)).sum(0)
        terms = abs(penalties["presence"]) * (counts > 0) + abs(penalties["frequency"]) * counts
        bound = 1e-6 * (terms + np.abs(scaled))[finite] + 1e-37
        assert (np.abs(row[finite] - expected[finite]) <= bound).all()


@examples
@given(
    dtype=st.sampled_from([np.int8, np.float32]),
    parents=indices(2, (2, 3)),
    start=indices(11, (2, 3)),
    stop=indices(11, (2,)),
)
def test_reorder_beams(implementation, dtype, parents, start, stop):
    tree, axes = [noise(shape, dtype) for shape, _ in LAYOUTS], [axes for _, axes in LAYOUTS]
    on_device = jax.device_put({"parents": parents, "start": start, "stop": stop})
    got = jd.reorder_beams(tree, axes=axes, **on_device, implementation=implementation)
    assert_same(
        got, [reordered(x, parents, a, start, stop) for x, a in zip(tree, axes, strict=True)]
    )


@examples
@given(
    case=st.sampled_from([(1, 1, np.int32), (37, 70, np.uint8), (1100, 1103, np.int32)]),
    time_major=st.booleans(),
    side=st.sampled_from(["left", "right"]),
    data=st.data(),
)
def test_layouts_and_their_masks(implementation, case, time_major, side, data):
    (window, width, dtype), chosen = case, {"implementation": implementation}
    tokens, lengths = (
        noise((3, window), dtype) | 1,
        data.draw(indices(window, (3,)), label="lengths"),
    )
    options = {"max_length": width, "pad_id": 0, "num_beams": 2, "side": side}
    prompts = [row[: max(length, 0)] for row, length in zip(tokens, lengths, strict=True)]
    expected = laid_out(prompts, window, dtype, time_major=False, **options)
    real, lengths = expected[:, 0] != 0, jax.device_put(lengths)
    assert_same(runtime.attention_mask(expected[:, 0], 0, **chosen), real)
    mask = runtime.token_mask(lengths, window, width, side, **chosen)
    assert_same(mask, real | (np.arange(width) >= window))

    options["time_major"] = time_major
    got = runtime.layout_prompts(tokens, lengths, **options, **chosen)
    assert_same(got, laid_out(prompts, window, dtype, **options))

    packed, offsets = tokens.ravel(), data.draw(indices(tokens.size, (4,)), label="offsets")
    bounds = offsets.clip(0)
    prompts = [packed[start:end][:window] for start, end in itertools.pairwise(bounds)]
    got = runtime.layout_packed_prompts(
        packed, jax.device_put(offsets), max_input_length=window, **options, **chosen
    )
    assert_same(got, laid_out(prompts, window, dtype, **options))


@examples
@given(
    case=st.sampled_from(
        [(1, 4, 9, np.int8), (67, 67, 2, jnp.bfloat16), (4099, 4110, 3, np.float32)]
    ),
    fill=arrays(st.integers(-128, 127), (6, 1), np.int32),
    seed=drawn.seeds,
)
def test_tiling(implementation, case, fill, seed):
    (width, row_size, beams, dtype), chosen = case, {"implementation": implementation}
    x, options = noise((6, width), dtype, seed), {"row_size": row_size, "fill": fill[:, 0]}
    wide = widened(x, row_size, fill)
    tiled, spread = np.repeat(wide, beams, 0), scattered(wide, beams, np.repeat(fill, beams, 0))
    assert_same(runtime.tile_beams(x, beams, **options, **chosen), tiled)
    assert_same(runtime.scatter_beams(x, beams, **options, **chosen), spread)
    assert_same(runtime.broadcast_first_beam(spread, beams, **chosen), tiled)
