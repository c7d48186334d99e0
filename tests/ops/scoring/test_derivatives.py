"""Every way to differentiate an operation that has a backward pass, beside plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import noise

import jaxdecode as jd
from jaxdecode._ffi import extension

HIDDEN, HEAD = noise((5, 3), np.float32) / 20, noise((7, 3), np.float32, seed=1) / 20
TOKENS = np.array([0, 5, -1, 2, 3])
OPTIONS = {"temperature": 0.8, "vocab_size": 6, "entropy": True}


def plain(hidden, head):
    log_p = jax.nn.log_softmax((hidden @ head[:6].T) / 0.8)
    scores = log_p[np.arange(5), TOKENS], -(jnp.exp(log_p) * log_p).sum(-1)
    return jnp.where(TOKENS >= 0, jnp.stack(scores), 0)


def ours(name, implementation, hidden, head):
    options = OPTIONS | {"implementation": implementation}
    if name == "score":
        got = jd.score(hidden @ head.T, TOKENS, **options)
    else:
        got = jd.score_hidden(hidden, head, TOKENS, chunk_size=2, **options)
    return jnp.stack([got.logprob, got.entropy])


def scalar(f):
    return lambda hidden, head: jnp.sin(f(hidden, head)).sum()


def gradient(f):
    return jax.grad(scalar(f), (0, 1))


def in_a_scan(f):
    def scanned(hidden, head):
        return jax.lax.scan(lambda x, _: (x / 2, f(x, head)), hidden, length=2)[1]

    return gradient(scanned)


def over_heads(f):
    return lambda hidden, head: jax.vmap(f, (None, 0))(hidden, jnp.stack([head, head / 2]))


def over_examples(f):
    return lambda hidden, head: jax.vmap(f, (0, None))(jnp.stack([hidden, -hidden]), head)


def transposed_twice(f):
    def run(hidden, head):
        value, pull = jax.vjp(f, hidden, head)
        return jax.linear_transpose(pull, value)((hidden, head))

    return run


WAYS = {
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": in_a_scan,
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "grad of vmap over heads": lambda f: gradient(over_heads(f)),
    "grad of vmap over examples": lambda f: gradient(over_examples(f)),
    "vmap of grad": lambda f: over_examples(gradient(f)),
    "forward over reverse": lambda f: jax.hessian(scalar(f), 1),
    "reverse over reverse": lambda f: gradient(lambda *x: gradient(f)(*x)[1]),
    "reverse over forward": lambda f: gradient(lambda *x: jax.jvp(f, x, x)[1]),
    "transposed twice": transposed_twice,
}


@functools.cache
def expected(way):
    return jax.jit(WAYS[way](plain))(HIDDEN, HEAD)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["score", "score_hidden"])
def test_agrees_with_plain_jax(implementation, name, way):
    with jax.default_matmul_precision("highest"):
        got = jax.jit(WAYS[way](functools.partial(ours, name, implementation)))(HIDDEN, HEAD)
        close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5, strict=True)
        jax.tree.map(close, got, expected(way))


def test_with_jit_disabled(implementation):
    with jax.disable_jit(), jax.default_matmul_precision("highest"):
        got = gradient(functools.partial(ours, "score", implementation))(HIDDEN, HEAD)
        np.testing.assert_allclose(got[0], expected("checkpoint")[0], atol=2e-5)


@pytest.mark.parametrize("name", ["score", "score_hidden"])
def test_on_cuda_a_gradient_is_two_kernels_and_no_more_work_on_the_logits(name, monkeypatch):
    """Only `score_hidden` owns its logits, and so may overwrite them."""
    monkeypatch.setattr(extension, "usable", lambda required: True)
    traced = jax.jit(gradient(functools.partial(ours, name, "cuda"))).trace(HIDDEN, HEAD)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxdecode_score(") == text.count("@jaxdecode_score_backward(") == 1
    assert "exponential" not in text
    assert ("output_operand_alias<" in text) == (name == "score_hidden")
