"""`score_hidden` beside a float64 oracle, and what it holds in memory and sends between devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.arrays import noise
from support.meshes import make_grid, make_mesh, place
from support.operations import assert_agree
from support.scoring import check_score_hidden, with_gradient
from support.selection import DTYPES

import jaxdecode as jd

V, D = 301, 8


def exact_inputs(rows, dtype=np.float32, seed=0):
    """Hidden states, a head and tokens. Every logit is a multiple of 1/8 that any dtype holds."""
    rng = np.random.default_rng(seed)
    hidden, head = rng.integers(-2, 3, (*rows, D)) / 2, rng.integers(-4, 5, (V, D)) / 4
    return hidden.astype(dtype), head.astype(dtype), rng.integers(-30, V, rows).astype(np.int32)


@pytest.mark.parametrize(("rows", "chunk_size"), [(1, None), (300, None), (10, 5), (53, 20)])
def test_any_number_of_chunks(implementation, rows, chunk_size):
    check_score_hidden(*exact_inputs((rows,)), implementation, chunk_size)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_under_every_option_with_nan_in_what_is_not_read(implementation, dtype):
    (hidden, head, tokens), rng = exact_inputs((37,), dtype), np.random.default_rng(1)
    tokens[::2] = (np.float32(hidden[::2]) @ np.float32(head[:-3]).T).argmax(-1)
    hidden[tokens < 0], head[-3:] = np.nan, np.nan
    options = {
        "temperature": rng.choice([0, 0.7, 1, 1, 2], 37),
        "top_k": rng.choice([0, 5, 100], 37),
        "top_p": rng.choice([1, 0.9], 37),
        "min_p": rng.choice([0, 0.01], 37),
        "bias": np.round(noise((37, V), np.float32)) / 16,
        "bitmask": noise((10,)) | noise((10,), seed=1),
        "vocab_size": V - 3,
    }
    check_score_hidden(hidden, head, tokens, implementation, 16, top_logprobs=3, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_replay_under_a_soft_cap(implementation, dtype):
    hidden, head, tokens = exact_inputs((21,), dtype)
    replay = {"kept_tokens": noise((21, 9)) % V - 1, "temperature": 0.7}
    check_score_hidden(hidden, head, tokens, implementation, 8, soft_cap=2.0, **replay)


def test_a_nan_in_the_head_leaves_padding_at_zero(implementation):
    hidden, head, _ = exact_inputs((10,))
    head[4, 0], tokens = np.nan, np.arange(10, dtype=np.int32) - 5
    options = {"chunk_size": 5, "implementation": implementation}
    got, gradients = with_gradient(jd.score_hidden, (hidden, head), tokens, **options)
    np.testing.assert_array_equal(got.logprob, [0] * 5 + [np.nan] * 5)
    assert not any(gradient.any() for gradient in gradients)


def test_mixed_dtypes_are_promoted(implementation):
    hidden, head, tokens = exact_inputs((10,))
    check_score_hidden(hidden.astype(jnp.bfloat16), head, tokens, implementation, 5)


def test_the_heads_gradient_is_summed_in_float32(implementation):
    hidden, tokens = jnp.ones((4096, 1), jnp.bfloat16), np.zeros(4096, np.int32)
    options = {"chunk_size": 1, "implementation": implementation}
    gradient = jax.grad(lambda head: jd.score_hidden(hidden, head, tokens, **options).logprob.sum())
    assert gradient(jnp.zeros((2, 1), jnp.bfloat16)).tolist() == [[2048], [-2048]]


def test_the_soft_cap_comes_before_the_temperature(implementation):
    def logprob(x, soft_cap):
        options = {"soft_cap": soft_cap, "temperature": 2, "implementation": implementation}
        return jd.score_hidden(x, np.eye(2), 1, **options).logprob

    caps = np.float32([30, np.inf, 0, np.nan])
    got, slopes = jax.vmap(jax.value_and_grad(logprob), (None, 0))(np.float32([60, 0]), caps)
    np.testing.assert_allclose(got, [-14.460, -30, np.nan, np.nan], atol=5e-4)
    np.testing.assert_allclose(slopes[:, 0], [-0.0353, -0.5, 0, 0], atol=5e-5)


def loss(score):
    return (jnp.sin(score.logprob) + score.entropy**2).sum()


def whole(hidden, head, tokens, chunk_size=None, **options):
    return jd.score(hidden @ head.T, tokens, **options)


def test_options_that_only_some_axes_share(implementation):
    hidden, head, tokens = exact_inputs((3, 5))
    bias, temperature = noise((3, 1, V), np.float32) / 20, np.linspace(0.5, 1, 5, dtype="f")
    static = {"entropy": True, "chunk_size": 4, "implementation": implementation}

    def gradients(function):
        def scored(*inputs):
            options = {"bias": inputs[2], "temperature": inputs[3], "vocab_size": V}
            return loss(function(*inputs[:2], tokens, **options, **static))

        return jax.jit(jax.value_and_grad(scored, range(4)))(hidden, head, bias, temperature)

    with jax.default_matmul_precision("highest"):
        got, expected = gradients(jd.score_hidden), gradients(whole)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4), got, expected)


def test_the_matmuls_take_the_precision_in_force_at_the_call():
    def scored(hidden, head, tokens):
        with jax.default_matmul_precision("highest"):
            return jd.score_hidden(hidden, head, tokens).logprob.sum()

    text = jax.jit(jax.grad(scored, (0, 1))).lower(*exact_inputs((4,))).as_text()
    matmuls = re.findall(r"dot_general.*", text)
    assert len(matmuls) == 4 and all("HIGHEST" in line for line in matmuls)


@pytest.mark.parametrize("mapped", [False, True])
def test_scratch_does_not_grow_with_the_rows(implementation, mapped):
    """Also where `vmap` hands it one short sequence at a time."""
    vocab = 8192

    def scratch(batch):
        def scored(hidden, head, tokens):
            one = functools.partial(jd.score_hidden, entropy=True, implementation=implementation)
            return loss((jax.vmap(one, (0, None, 0)) if mapped else one)(hidden, head, tokens))

        shapes = ((batch, 64, D), "f"), ((vocab, D), "f"), ((batch, 64), "i")
        lowered = jax.jit(jax.grad(scored, (0, 1))).lower(
            *(jax.ShapeDtypeStruct(*x) for x in shapes)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    few, many = scratch(64), scratch(640)
    assert few < 64 * 64 * vocab * 4 / 2
    assert many - few < 576 * 64 * 64  # some numbers a row


def collectives(compiled):
    """The kind and the number of elements of each, and whether it is outside every loop."""
    text = compiled.as_text()
    entry = text.index("\nENTRY ")
    pattern = (
        r"= \(?(.*?)\)? (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\("
    )
    found = []
    for match in re.finditer(pattern, text):
        for shape in re.findall(r"\[([\d,]*)\]", match[1]):
            size = np.prod([int(n) for n in shape.split(",") if n])
            found.append((match[2], size, match.start() > entry))
    return found


def summed_gradient(hidden, head, tokens):
    def scored(hidden, head):
        return loss(jd.score_hidden(hidden, head, tokens, entropy=True, chunk_size=4))

    return jax.value_and_grad(scored, (0, 1))(hidden, head)


@pytest.mark.parametrize("how", ["auto", "explicit", "in_shardings"])
def test_a_sharded_head_is_gathered_once_and_its_gradient_reduced_once(how):
    mesh = make_mesh(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    inputs, specs = exact_inputs((4, 14)), (P("rows"), P(None, "rows"), P("rows"))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(summed_gradient)(*inputs)
    if how == "in_shardings":
        run = jax.jit(summed_gradient, in_shardings=[NamedSharding(mesh, x) for x in specs])
        compiled = run.lower(*inputs).compile()
    else:
        inputs = place(inputs, mesh, specs)
        with jax.set_mesh(mesh):
            compiled = jax.jit(summed_gradient).lower(*inputs).compile()
    assert_agree(compiled(*inputs), expected)
    found = collectives(compiled)
    assert all(outside for _, _, outside in found)
    large = sorted((kind, size) for kind, size, _ in found if size > 1)
    assert large == [("all-gather", V * D), ("all-reduce", V * D)]


@pytest.mark.parametrize("how", ["auto", "explicit", "one axis by hand"])
def test_rows_that_do_not_divide_among_the_devices_and_a_split_vocabulary(how):
    mesh = make_grid(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    hidden, head, tokens = exact_inputs((2, 13))
    inputs = hidden, head[:-1], np.minimum(tokens, V - 2)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(summed_gradient)(*inputs)

    @jax.shard_map(
        mesh=mesh,
        axis_names={"rows"},
        in_specs=(P("rows"), P(), P("rows")),
        out_specs=(P(), (P("rows"), P())),
    )
    def by_hand(*inputs):
        value, gradients = summed_gradient(*inputs)
        return jax.lax.psum(value, "rows"), gradients

    with jax.set_mesh(mesh):
        run = jax.jit(by_hand if how == "one axis by hand" else summed_gradient)
        assert_agree(run(*place(inputs, mesh, (P("rows"), P("model"), P("rows")))), expected)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "head", np.zeros((3, 5))),
        (ValueError, "head", np.zeros(3)),
        (ValueError, "head", np.zeros((0, 3))),
        (ValueError, "head", np.zeros((2, 5, 3))),
        (TypeError, "head", np.zeros((5, 3), np.int8)),
        (ValueError, "hidden", np.float32(0)),
        (TypeError, "hidden", np.zeros((2, 3), np.int32)),
        (ValueError, "soft_cap", 0),
        (ValueError, "soft_cap", [1, 2, 3]),
        (ValueError, "chunk_size", 0),
        (TypeError, "chunk_size", 2.0),
    ],
)
def test_a_bad_argument_is_named(error, name, value):
    arguments = {"hidden": np.zeros((2, 3)), "head": np.zeros((5, 3)), "tokens": [0, 1]}
    with pytest.raises(error, match=f"^{name} "):
        jd.score_hidden(**arguments | {name: value})
