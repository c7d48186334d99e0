"""`score` and `score_hidden` over the parts of a vocabulary, and their derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.parts import AXIS, assert_alike, over_parts
from support.selection import KEY, ROUNDING, mixed_settings, varied_rows

import jaxdecode as jd


def score(parts, logits, tokens, **options):
    """Unsplit if `parts` is None."""
    if parts is None:
        return jd.score(logits, tokens, **options)
    return over_parts(lambda x: jd.score(x, tokens, vocab_axis=AXIS, **options), parts, logits)


def score_hidden(parts, hidden, head, tokens, **options):
    call = functools.partial(jd.score_hidden, hidden, tokens=tokens, **options)
    if parts is None:
        return call(head)
    return over_parts(functools.partial(call, vocab_axis=AXIS), parts, head, axis=0)


def total(result):
    """A loss that reads every finite float of a `Score`, each with a weight of its own."""
    floats = [x for x in jax.tree.leaves(result) if x.dtype == jnp.float32]
    weighted = [x * jnp.cos(jnp.arange(x.size) + i).reshape(x.shape) for i, x in enumerate(floats)]
    return sum(jnp.where(jnp.isfinite(x), x, 0).sum() for x in weighted)


@pytest.mark.slow
def test_the_kept_tokens_are_the_oracle_s(implementation):
    parts, vocab, listed = 4, 4 * 1301, 150
    logits = varied_rows(vocab, jnp.bfloat16, copies=8)
    options = mixed_settings(len(logits), vocab) | {"vocab_size": vocab - 1400}
    fewest, most = (oracle.filter_logits(logits, s, **options) for s in (-ROUNDING, ROUNDING))
    order = oracle.rank(oracle.adjust(logits, vocab_size=options["vocab_size"]))
    tokens = order[:, 3]
    asked = {"entropy": True, "top_logprobs": listed, "implementation": implementation}
    got = score(parts, logits, tokens, **options, **asked)

    counts = np.asarray(got.num_kept)
    assert ((fewest > -np.inf).sum(1) <= counts).all()
    assert (counts <= (most > -np.inf).sum(1)).all()
    kept = np.arange(vocab) < counts[:, None]
    want = oracle.log_softmax(np.where(kept, np.take_along_axis(most, order, 1), -np.inf))
    np.testing.assert_array_equal(got.top_tokens, np.where(kept, order, -1)[:, :listed])
    close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)
    close(got.top_logprobs, want[:, :listed])
    close(got.logprob, want[:, 3])
    close(got.entropy, -(np.exp(want) * np.where(kept, want, 0)).sum(1))


@pytest.mark.gpu
def test_the_kernels_score_as_they_sample_bit_for_bit():
    logits = varied_rows(8 * 2374, jnp.bfloat16, copies=8)
    options = mixed_settings(*logits.shape) | {"implementation": "cuda"}
    drawn = over_parts(lambda x: jd.sample(KEY, x, vocab_axis=AXIS, **options), 8, logits)
    np.testing.assert_array_equal(score(8, logits, drawn.token, **options).logprob, drawn.logprob)
    raw = score(8, logits, drawn.token, implementation="cuda")
    np.testing.assert_array_equal(raw.logprob, drawn.raw_logprob)


def awkward_rows():
    """Ties, a banned part, padding over NaN, an invalid row, and a token past the vocabulary."""
    logits = np.round(np.random.default_rng(0).normal(size=(10, 44)) * 2).astype(np.float32) / 2
    logits[1, :11], logits[2], logits[3, 40] = -np.inf, np.nan, np.nan
    tokens = logits.argsort(1)[np.arange(10), -np.int32([1, 2, 1, 3, 1, 30, 4, 2, 9, 1])]
    tokens[2], tokens[4] = -1, 44
    return logits, jnp.asarray(tokens, jnp.int32)


REPLAY = {
    "kept_tokens": np.random.default_rng(1).integers(-1, 40, (10, 6)),
    "num_kept": [6, 7, 3, 6, 6, 12, 20, 2, 7, 44],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 12, "top_p": 0.8, "top_logprobs": 13}, REPLAY | {"top_logprobs": 8}],
    ids=["no filter", "filter", "replay"],
)
def test_values_and_gradients_are_the_unsplit_call_s(implementation, options):
    logits, tokens = awkward_rows()
    temperature = np.float32([1, 0.5, 1, 1, 1, 2, 0.7, 0, 1, 1])
    bitmask = oracle.pack(np.arange(44) % 9 != 4)

    @functools.partial(jax.jit, static_argnums=0)
    def both(parts, logits, temperature):
        def loss(logits, temperature):
            given = {"temperature": temperature, "bitmask": bitmask, "entropy": True} | options
            result = score(parts, logits, tokens, implementation=implementation, **given)
            return total(result), result

        # Only a loss that leaves the ranking out takes the backward kernel.
        fused = jax.grad(lambda x: total(jax.tree.leaves(loss(x, temperature)[1])[:2]))(logits)
        return jax.grad(loss, (0, 1), has_aux=True)(logits, temperature), fused

    assert_alike(both(4, logits, temperature), both(None, logits, temperature))


@pytest.mark.slow
def test_forward_mode_and_second_derivatives(implementation):
    logits = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(parts):
        def loss(x):
            return total(score(parts, x, [1, 4], entropy=True, implementation=implementation))

        return [
            d(logits) for d in (jax.jacfwd(loss), jax.hessian(loss), jax.jacrev(jax.grad(loss)))
        ]

    assert_alike(derivatives(3), derivatives(None))


def test_a_part_that_is_all_padding(implementation):
    options = {"vocab_size": 5, "entropy": True, "implementation": implementation}

    def loss(logits):
        result = score(4, logits, 2, **options)
        return result.logprob + result.entropy, result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(np.zeros(8, np.float32))
    np.testing.assert_allclose([result.logprob, result.entropy], [-np.log(5), np.log(5)], 1e-6)
    np.testing.assert_allclose(gradient[:5], [-0.2, -0.2, 0.8, -0.2, -0.2], 1e-5)
    assert not gradient[5:].any()


def test_the_hidden_state_s_gradient_is_summed_over_the_parts_once(implementation):
    def logprob(hidden):
        head = np.float32([[0], [1], [2], [3]])
        return score_hidden(2, hidden, head, 3, implementation=implementation).logprob

    value, gradient = jax.jit(jax.value_and_grad(logprob))(np.zeros(1, np.float32))
    np.testing.assert_allclose([value, gradient[0]], [-np.log(4), 1.5], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"soft_cap": 3.0}, {"top_p": 0.9}], ids=["cap", "filter"])
def test_score_hidden_in_chunks(implementation, options):
    rng = np.random.default_rng(0)
    hidden, head = (rng.integers(-4, 5, s).astype(np.float32) / 4 for s in [(3, 13, 8), (60, 8)])
    tokens = np.where(rng.random((3, 13)) < 0.2, -1, (hidden @ head.T).argsort()[..., -3])
    options = options | {"chunk_size": 16, "entropy": True, "vocab_size": 50, "bias": {47: 1.0}}

    @functools.partial(jax.jit, static_argnums=0)
    def both(parts, hidden, head):
        def loss(*arrays):
            result = score_hidden(parts, *arrays, tokens, implementation=implementation, **options)
            return total(result), result

        with jax.default_matmul_precision("highest"):
            return jax.grad(loss, (0, 1), has_aux=True)(hidden, head)

    assert_alike(both(4, hidden, head), both(None, hidden, head))
