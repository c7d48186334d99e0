"""`sample` and `filter_logits` against the float64 oracle and `jax.random.categorical`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import oracle
from support.arrays import assert_same, noise
from support.selection import (
    DTYPES,
    KEY,
    assert_best_or_tied,
    check_sample,
    gumbel,
    mixed_settings,
    varied_rows,
)

import jaxdecode as jd
from benchmarks import workloads


@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        *zip([1, 2, 31, 33, 1025, 4104], DTYPES * 2, strict=True),
        *(pytest.param(50257, dtype, marks=pytest.mark.slow) for dtype in DTYPES),
        pytest.param(151936, jnp.bfloat16, marks=pytest.mark.slow),
        pytest.param(262145, jnp.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_mixed_settings(implementation, vocab, dtype):
    logits = varied_rows(vocab, dtype)
    for seed in range(3):
        check_sample(logits, implementation, **mixed_settings(len(logits), vocab, seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 50}, {"top_p": 0.95}, {"min_p": 0.05}, {"top_k": 3000, "top_p": 0.9}],
    ids=str,
)
def test_one_setting_for_all_rows(implementation, options):
    check_sample(varied_rows(32000, jnp.bfloat16), implementation, temperature=0.8, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab", "dtype", "bias_dtype", "shared"),
    [
        (9216, jnp.bfloat16, np.float32, True),
        (9001, jnp.float16, jnp.float16, False),
        (9004, jnp.float32, np.float32, False),
    ],
)
def test_bias_mask_and_padding(implementation, vocab, dtype, bias_dtype, shared):
    rng = np.random.default_rng(1)
    logits = varied_rows(vocab, dtype)
    shape = (vocab,) if shared else logits.shape
    bias = np.where(rng.random(shape) < 0.1, -np.inf, rng.standard_normal(shape)).astype(bias_dtype)
    for seed, share in enumerate([0.5, 0.001]):
        check_sample(
            logits,
            implementation,
            bias=bias,
            bitmask=oracle.pack(rng.random(shape) < share),
            vocab_size=rng.integers(vocab - 1500, vocab + 1, len(logits)),
            **mixed_settings(len(logits), vocab, seed),
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ends_of_rows_at_every_alignment(implementation, dtype):
    # Each row starts one element later in its vector. What lies beside a row would win if read.
    logits = np.random.default_rng(0).standard_normal((24, 2049))
    sizes = np.repeat([1024, 2048, 2049], 8)
    for row, (x, size) in enumerate(zip(logits, sizes, strict=True)):
        x[[0, 1, 7, 8, 1023, size - 2, size - 1]] += 8
        x[size:] = 30
        x += 10 * (row % 3)
    check_sample(logits.astype(dtype), implementation, vocab_size=sizes, top_k=7)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("vocab", "mode", "masked"),
    [(50304, "low", False), (50304, "fast", True), (1000, "low", True), (170000, "high", False)],
)
def test_plain_rows_get_the_same_bits_from_either_kernel(dtype, vocab, mode, masked):
    """Aligned rows have a kernel of their own, and a `vocab_size` sends them to the other."""
    logits = jnp.asarray(varied_rows(vocab, dtype, copies=4))
    options = mixed_settings(len(logits), vocab) | {"mode": mode, "implementation": "cuda"}
    options["bitmask"] = noise((len(logits), -(-vocab // 32))) | 1 if masked else None
    plain = jd.sample(KEY, logits, **options)
    assert plain.valid.all()
    sizes = jnp.full(len(logits), vocab)
    assert_same(plain, jd.sample(KEY, logits, vocab_size=sizes, **options))


@pytest.mark.slow
@pytest.mark.parametrize("run", [1, 8, 1024])
def test_nuclei_of_every_size(implementation, run):
    # The kernel guesses a nucleus from sums of 32 tokens. Runs of like values mislead it.
    rng = np.random.default_rng(run)
    vocab, deviations = 40960, np.linspace(1, 6, 16)[:, None]
    logits = np.repeat(rng.standard_normal((16, vocab // run)), run, axis=1) * deviations
    logits = (logits + rng.normal(0, 0.05, logits.shape)).astype(np.float32)
    for top_p, min_p in [(0.5, 0), (0.95, 0), (0.95, 0.003)]:
        check_sample(logits, implementation, top_p=top_p, min_p=min_p)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"top_p": 0.95}], ids=str)
def test_more_rows_than_a_card_runs_at_once(implementation, options):
    logits = workloads.logits("broad", 300, 16384).astype(jnp.bfloat16)
    check_sample(logits, implementation, **options)


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0.8])
def test_a_flat_row_whose_best_score_is_unusually_low(implementation, share):
    # The kernel first looks only for scores that all but one row in 1600 reach.
    logits = workloads.logits("flat", 1, 2048)
    bitmask = workloads.bitmask(share, 1, 2048)
    filtered = oracle.filter_logits(logits, bitmask=bitmask)
    keys = jax.random.split(KEY, 8192)
    best = (filtered + gumbel(keys, logits.shape)).max(-1) - special.logsumexp(filtered)
    lowest = np.argsort(best)[:8]
    assert best[lowest[0]] < -2
    check_sample(logits.repeat(8, 0), implementation, keys[lowest], bitmask=bitmask[0])


@pytest.mark.slow
@pytest.mark.parametrize(("vocab", "rows", "batches"), [(96, 25000, 4), (3000, 1000, 2)])
def test_huge_count_of_draws_equals_categorical(implementation, vocab, rows, batches):
    for seed in range(batches):
        logits = workloads.logits(("broad", "flat")[seed % 2], rows, vocab, seed)
        logits, settings = logits.astype(jnp.bfloat16), mixed_settings(rows, vocab, seed)
        key = jax.random.key(seed)
        filtered = oracle.filter_logits(logits, **settings)
        expected = np.asarray(jax.random.categorical(key, filtered.astype(np.float32)))
        token = np.asarray(jd.sample(key, logits, **settings, implementation=implementation).token)

        # A row may differ only if its token wins, or ties, once a threshold moves by a rounding.
        noise = gumbel(key, logits.shape)
        for row in np.flatnonzero(token != expected):
            own = {name: value[row] for name, value in settings.items()}
            few, many = (oracle.filter_row(logits[row], slack=s, **own) for s in (-2e-6, 2e-6))
            few[token[row]] = many[token[row]]
            assert_best_or_tied((few + noise[row])[None], token[row : row + 1])


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("threefry2x32", "low"),
        ("rbg", "low"),
        ("philox2x32", "low"),
        ("threefry2x32", "high"),
        ("threefry2x32", "fast"),
    ],
)
def test_chi_square(implementation, kind, mode):
    logits = np.random.default_rng(0).standard_normal(60).astype(np.float32)
    options = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
    key, draws = jax.random.key(3, impl=kind), np.tile(logits, (20000, 1))
    token = jd.sample(key, draws, **options, mode=mode, implementation=implementation).token
    probs = np.exp(oracle.log_softmax(oracle.filter_row(logits, **options)))
    counts = np.bincount(token, minlength=60)
    assert not counts[probs == 0].any()
    assert stats.chisquare(counts[probs > 0], 20000 * probs[probs > 0]).pvalue > 1e-3


def test_bfloat16_zeros_are_drawn_uniformly(implementation):
    token = jd.sample(
        KEY, jnp.zeros((1024, 4096), jnp.bfloat16), implementation=implementation
    ).token
    assert stats.chisquare(np.bincount(token // 256, minlength=16)).pvalue > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["high", "fast"])
def test_huge_tail_is_drawn_at_its_rate(implementation, mode):
    logits = jnp.full(262145, -20.5).at[0].set(0)
    draw = jax.vmap(lambda k: jd.sample(k, logits, mode=mode, implementation=implementation).token)
    tokens = jax.lax.map(draw, jax.random.split(KEY, (256, 1024)))
    rate = 1 - 1 / (1 + 262144 * np.exp(-20.5))
    assert stats.binomtest(int((tokens != 0).sum()), tokens.size, rate).pvalue > 1e-3


@pytest.mark.slow
def test_a_row_with_its_own_key_is_as_if_alone(implementation):
    vocab = 20000
    logits = varied_rows(vocab, jnp.float32, copies=4)
    rows = len(logits)
    keys = jax.random.split(KEY, rows)
    settings = {"top_k": np.resize([vocab, 5, 0], rows), "top_p": np.resize([0.9, 1], rows)}
    together = check_sample(logits, implementation, keys, **settings)
    filtered = np.asarray(jd.filter_logits(logits, **settings, implementation=implementation))
    for row in range(rows):
        own = {name: value[row] for name, value in settings.items()}
        own["implementation"] = implementation
        assert jd.sample(keys[row], logits[row], **own).token == together.token[row]
        np.testing.assert_array_equal(jd.filter_logits(logits[row], **own), filtered[row])


def test_swapping_keys_swaps_tokens(implementation):
    keys, logits = jax.random.split(KEY), np.zeros((2, 1000), np.float32)
    first, second = (
        jd.sample(k, logits, implementation=implementation).token for k in (keys, keys[::-1])
    )
    assert first[0] != first[1]
    assert first.tolist() == second[::-1].tolist()


def test_raw_keys_and_leading_axes(implementation):
    logits = np.random.default_rng(0).standard_normal((2, 3, 50)).astype(np.float32)
    key = jax.random.PRNGKey(5)
    token = jd.sample(key, logits, implementation=implementation).token
    np.testing.assert_array_equal(token, jax.random.categorical(key, logits))
    keys = jax.random.split(key, (2, 3))
    token = jd.sample(keys, logits, implementation=implementation).token
    np.testing.assert_array_equal(token, jax.vmap(jax.vmap(jax.random.categorical))(keys, logits))


def test_empty_batch(implementation):
    got = jd.sample(KEY, np.zeros((0, 3, 9), np.float32), top_p=0.5, implementation=implementation)
    assert got.token.shape == got.logprob.shape == (0, 3)


def test_huge_row_count_by_nested_vmap(implementation):
    logits = np.random.default_rng(0).standard_normal((300, 300, 5)).astype(np.float32)
    keys = jax.random.split(KEY, (300, 300))
    draw = jax.vmap(jax.vmap(lambda k, x: jd.sample(k, x, implementation=implementation).token))
    expected = jax.vmap(jax.vmap(jax.random.categorical))(keys, logits)
    np.testing.assert_array_equal(draw(keys, logits), expected)


@pytest.mark.gpu
def test_huge_vocabulary():
    logits = np.random.default_rng(0).standard_normal((3, 2**21 + 3), np.float32) * 3
    check_sample(logits, "cuda", top_k=[50, 0, 100000], top_p=0.9)


@pytest.mark.gpu
def test_extra_memory_does_not_grow_with_the_vocabulary():
    def temporary_bytes(vocab):
        draw = jax.jit(lambda x, bias: jd.sample(KEY, x, top_k=50, top_p=0.9, bias=bias))
        shapes = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(32, vocab), (vocab,)])
        return draw.lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1000) == temporary_bytes(262144) < 4096
