"""`sample` over the parts of a vocabulary gives the unsplit call's token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.parts import AXIS, assert_alike, over_parts
from support.selection import KEY, ROUNDING, mixed_settings, varied_rows

import jaxdecode as jd


def split_sample(parts, key, logits, bias=None, **options):
    def part(logits, bias=bias):
        return jd.sample(key, logits, bias=bias, vocab_axis=AXIS, **options)

    return over_parts(part, parts, logits, *([bias] if isinstance(bias, np.ndarray) else []))


def check(parts, logits, implementation, key=KEY, **options):
    got = split_sample(parts, key, logits, implementation=implementation, **options)
    want = jd.sample(key, logits, implementation=implementation, **options)
    np.testing.assert_array_equal(got.token, want.token)
    np.testing.assert_array_equal(got.valid, want.valid)
    np.testing.assert_allclose(got.raw_logprob, want.raw_logprob, rtol=2e-5, atol=2e-5)

    # A rounding of top-p's total may move the cut, and so the log-probability, by one token.
    differs = ~np.isclose(got.logprob, want.logprob, rtol=2e-5, atol=2e-5, equal_nan=True)
    if differs.any():
        filters = {name: x for name, x in options.items() if name != "mode"}
        fewest, most = (oracle.filter_logits(logits, s, **filters) for s in (-ROUNDING, ROUNDING))
        assert (fewest != most).any(1)[differs].all(), np.flatnonzero(differs)
    return got


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "width", "dtype"),
    [(2, 3001, jnp.float16), (4, 1544, jnp.float32), (8, 777, jnp.bfloat16)],
)
def test_every_kind_of_row_under_every_filter(implementation, parts, width, dtype):
    logits = varied_rows(parts * width, dtype, copies=8)
    for seed in range(3):
        settings = mixed_settings(len(logits), parts * width, seed)
        check(parts, logits, implementation, jax.random.key(seed), **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("parts", "width"), [(8, 18992), (2, 170001), (40, 100)])
def test_wide_parts_and_many(parts, width, dtype):
    logits = varied_rows(parts * width, dtype, copies=8)
    settings = mixed_settings(len(logits), parts * width)
    check(parts, logits, "cuda", **settings)
    check(parts, logits, "cuda", temperature=settings["temperature"], top_p=settings["top_p"])
    for seed in range(20):
        check(parts, logits, "cuda", jax.random.key(seed), mode="fast")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "fast"},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "mode": "high"},
        {"top_p": 0.9},
        {"min_p": 0.05},
    ],
    ids=["no filter", "short list", "top-p", "min-p"],
)
def test_each_plan_of_rounds(implementation, options):
    logits = varied_rows(4 * 1203, jnp.bfloat16, copies=4)
    keys = jax.random.split(KEY, len(logits))
    check(4, logits, implementation, keys, temperature=0.8, **options)


@pytest.mark.slow
def test_masks_padding_bias_and_broken_rows(implementation):
    parts, width = 4, 333
    vocab, rng = parts * width, np.random.default_rng(0)
    logits = varied_rows(vocab, np.float32, copies=8)
    rows = len(logits)
    logits[::7, width : 2 * width] = -np.inf
    logits[1::13, -1], logits[2::13, [width + 5, 3 * width]] = np.nan, np.inf
    logits[3::13, :width], logits[4::29] = -3e38, -np.inf
    settings = mixed_settings(rows, vocab)
    settings["temperature"][5], settings["top_p"][6], settings["min_p"][8] = -1, np.nan, 2
    allowed = rng.random((rows, vocab - 70)) < rng.choice([0.002, 0.5, 1], (rows, 1))
    got = check(
        parts,
        logits,
        implementation,
        bias=rng.choice(np.float32([0, 0, 1.5, -np.inf]), (rows, vocab)),
        bitmask=oracle.pack(allowed),
        vocab_size=rng.choice([1, width, 2 * width + 1, vocab - 1, vocab], rows),
        **jax.device_put(settings),
    )
    assert 0.3 < got.valid.mean() < 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_top_p_where_the_rough_histogram_says_little(implementation, dtype):
    """Cuts among values next to zero, far below the top, and off the histogram's grid."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((8, 4 * 500))
    kinds = [noise * 10.0 ** rng.integers(-30, 0, noise.shape), -abs(noise) * 1e-25, noise * 4]
    logits = np.concatenate([*kinds, noise * 3e5 + 1e6, noise + 2**18 - 2]).astype(dtype)
    for temperature in (1e-3, 1, 1e25):
        for top_p in (1e-30, 0.3, 0.5, 0.9999):
            got = check(4, logits, implementation, temperature=temperature, top_p=top_p)
            assert got.valid.all()


def test_a_dict_bias_has_global_ids(implementation):
    logits = np.zeros((2, 40), np.float32)
    got = check(4, logits, implementation, bias=[{3: 50.0, 33: 100.0}, {10: 50.0}])
    assert got.token.tolist() == [33, 10]


@pytest.mark.slow
def test_equal_logits_keep_the_lowest_ids(implementation):
    counts, keys = np.array([1, 300, 308]), jax.random.split(KEY, 4000)
    noise = np.asarray(jax.vmap(lambda key: jax.random.gumbel(key, (309,)))(keys))
    # For each row, a key that draws its last kept id, and one that would draw the next.
    favours = [
        [np.flatnonzero(noise[:, : i + 1].argmax(1) == i)[0] for i in (n - 1, n)] for n in counts
    ]
    options = {
        "temperature": [[0], [1], [1]],
        "top_k": [[0], [300], [0]],
        "top_p": [[1], [1], [0.3]],
    }
    logits = np.zeros((3, 2, 1024), np.float32)
    got = check(4, logits, implementation, keys[np.array(favours)], **options)
    assert got.token[:, 0].tolist() == (counts - 1).tolist()
    assert (got.token[:, 1] < counts).all()
    np.testing.assert_allclose(got.logprob[:, 0], -np.log(counts), rtol=1e-6)


@pytest.mark.slow
def test_gradients_are_the_unsplit_call_s(implementation):
    rng = np.random.default_rng(0)
    logits, bias = rng.normal(size=(3, 40)).astype(np.float32), np.zeros(40, np.float32)
    options = {"top_k": 7, "vocab_size": 29, "implementation": implementation}

    def loss(split, logits, bias, temperature):
        draw = functools.partial(jd.sample, KEY, temperature=temperature, **options)
        if split:
            out = over_parts(lambda x, b: draw(x, bias=b, vocab_axis=AXIS), 4, logits, bias)
        else:
            out = draw(logits, bias=bias)
        return (out.logprob + 2 * out.raw_logprob).sum()

    gradient = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)
    assert_alike(gradient(True, logits, bias, 0.7), gradient(False, logits, bias, 0.7))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"vocab_axis": "other"}, ValueError, "vocab_axis must name"),
        ({"vocab_axis": ["vocab"]}, TypeError, "vocab_axis must be"),
        ({"vocab_axis": -1}, TypeError, "vocab_axis must be"),
        ({"vocab_axis": (AXIS, AXIS)}, TypeError, "vocab_axis must be .* distinct"),
        ({"vocab_size": 41}, ValueError, "vocab_size .* 40"),
        ({"bias": {40: 1.0}}, ValueError, "bias's ids .* 40"),
        ({"bias": np.zeros(40, np.float32)}, ValueError, "bias .* 10"),
    ],
)
def test_errors_name_the_argument(options, error, match):
    options = {"vocab_axis": AXIS} | options
    with pytest.raises(error, match=match):
        over_parts(lambda x: jd.sample(KEY, x, **options), 4, np.zeros((2, 40), np.float32))


def test_a_vocabulary_past_the_limit_is_refused():
    draw = jax.vmap(lambda x: jd.sample(KEY, x, vocab_axis=AXIS), axis_name=AXIS)
    with pytest.raises(ValueError, match=r"vocab_axis .* at most 2097152"):
        jax.eval_shape(draw, jax.ShapeDtypeStruct((4, 2**20), jnp.float32))
