import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.arrays import assert_same, both_ways, noise
from support.copy_oracle import penalised

import jaxdecode as jd


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    # Terms of up to about 100 can cancel.
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-5)


def history(shape, width, seed):
    """Ids with repeats, padding and some past the vocabulary."""
    return noise(shape, seed=seed) % (width + 4) - 2


@pytest.mark.parametrize(
    ("width", "length", "prompt_length", "dtype"),
    [
        (1, 3, 2, np.float32),
        (33, 0, 5, np.float16),
        (33, 40, 0, np.float32),
        (50, 4500, 77, jnp.bfloat16),
        (50257, 700, 4001, np.float32),
        (50257, 700, 4001, jnp.bfloat16),
    ],
)
def test_equals_the_oracle(width, length, prompt_length, dtype, implementation):
    logits, generated = noise((3, width), dtype), history((3, length), width, 1)
    options = {
        "prompt": history((3, prompt_length), width, 2),
        "repetition": np.array([1.25, 0.5, 1.0]),
        "presence": np.array([0.5, 0.0, -2.0]),
        "frequency": np.array([0.25, -0.125, 0.0]),
    }
    out = jd.apply_penalties(logits, generated, implementation=implementation, **options)
    for i, row in enumerate(out):
        assert_close(
            row, penalised(logits[i], generated[i], **{k: v[i] for k, v in options.items()})
        )


@pytest.mark.parametrize("options", [{}, {"repetition": 2}, {"presence": 1}, {"frequency": 0.5}])
def test_each_penalty_alone_with_a_shared_prompt(options, implementation):
    logits, generated, prompt = noise((2, 2, 9), np.float32), history((2, 1, 5), 9, 1), [8, 0, 8]
    out = jd.apply_penalties(
        logits, generated, prompt=prompt, implementation=implementation, **options
    )
    for i, j in np.ndindex(2, 2):
        assert_close(out[i, j], penalised(logits[i, j], generated[i, 0], prompt, **options))


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_history_that_holds_every_token(rows, dtype, implementation):
    logits, generated = noise((rows, 8193), dtype), np.arange(-1, 8195)
    out = jd.apply_penalties(logits, generated, presence=1, implementation=implementation)
    assert_same(out, logits.astype(np.float32) - 1)


def test_padding_does_not_wrap_to_the_last_token(implementation):
    out = jd.apply_penalties([2, -2, 1], [0, 0, 1, -1], repetition=2, implementation=implementation)
    assert out.tolist() == [1, -4, 1]


def test_repeats_bit_for_bit_in_place_and_not(implementation):
    logits, generated = noise((4, 300), np.float32), history((4, 2000), 200, 1)
    # As arguments, since XLA may round differently when it divides by a constant.
    penalties = {"repetition": 1.3, "frequency": 0.1}

    def apply(logits, generated, penalties):
        return jd.apply_penalties(logits, generated, implementation=implementation, **penalties)

    out = both_ways(apply, logits, generated, penalties)
    assert_same(apply(logits, generated[:, ::-1], penalties), out)
    assert_same(out[:, 202:], logits[:, 202:])


def test_special_logits_and_no_rows(implementation):
    apply = functools.partial(
        jd.apply_penalties, repetition=2, presence=1, implementation=implementation
    )
    logits = np.float32([np.inf, -np.inf, np.nan, 0])
    np.testing.assert_array_equal(apply(logits, [0, 1, 2, 3]), [np.inf, -np.inf, np.nan, -1])
    assert apply(np.zeros((0, 4)), np.zeros((0, 2), int)).shape == (0, 4)


@pytest.mark.parametrize(
    ("name", "bad"),
    [("repetition", [0, -1, np.inf]), ("presence", [np.nan] * 3), ("frequency", [-np.inf] * 3)],
)
def test_a_bad_device_value_spoils_its_row_alone(name, bad, implementation):
    logits, options = noise((4, 70), np.float32), {name: jnp.array([2.0, *bad])}
    out = jd.apply_penalties(logits, [1], implementation=implementation, **options)
    assert_close(out[0], penalised(logits[0], [1], **{name: 2}))
    assert np.isnan(out[1:]).all()


def test_gradient(implementation):
    def total(x):
        options = {"prompt": [1], "repetition": 4, "frequency": 3, "implementation": implementation}
        return jd.apply_penalties(x, [0, 0, 3], **options).sum()

    assert jax.grad(total)(jnp.array([2.0, -2, 1, -1])).tolist() == [0.25, 4, 1, 4]


def test_decay_falls_to_its_floor_and_resets():
    def step(top_p, token):
        return (jd.decay_top_p(top_p, token, initial=0.9, decay=0.5, minimum=0.3, reset_id=7),) * 2

    _, values = jax.lax.scan(step, jnp.float32(0.9), jnp.array([1, 2, 3, 7]))
    assert_same(values, np.float32([0.45, 0.3, 0.3, 0.9]))


@pytest.mark.parametrize(
    ("reset_id", "resets"),
    [
        (None, [0, 0, 0]),
        ([], [0, 0, 0]),
        ([5, 4, 9], [1, 1, 0]),
        ({5, 4, 9}, [1, 1, 0]),
        ([[5, -1], [6, 5], [-1, -1]], [0, 1, 0]),
        ([[5], [6, 5], []], [0, 1, 0]),
    ],
)
def test_decay_for_each_row(reset_id, resets):
    options = {"initial": [1, 0.75, 1], "decay": [0.5, 1, 0.25], "minimum": [0, 0, 0.25]}
    out = jd.decay_top_p(0.5, [4, 5, -1], reset_id=reset_id, **options)
    assert_same(out, np.float32(np.where(resets, [1, 0.75, 1], [0.25, 0.5, 0.25])))


def test_decay_marks_bad_device_values():
    decay, minimum = jnp.array([0.5, 2, np.nan, 0.5]), jnp.array([0, 0, 0, -1])
    out = jd.decay_top_p(1, [0, 0, 1, 0], initial=1, decay=decay, minimum=minimum, reset_id=1)
    np.testing.assert_array_equal(out, [0.5, np.nan, np.nan, np.nan])


decay = functools.partial(jd.decay_top_p, 1, [0, 0], initial=1, decay=1, minimum=0, reset_id=None)
penalise = functools.partial(jd.apply_penalties, np.zeros((2, 4)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: penalise([0], repetition=0), "repetition must be positive and finite, got 0"),
        (lambda: penalise([0], presence=np.nan), "presence must be finite"),
        (lambda: penalise([0], frequency=[1, 2, 3]), "frequency must have axes"),
        (lambda: penalise([0.5]), "generated must hold integers"),
        (lambda: penalise(0), "generated must have axes"),
        (lambda: penalise([0], prompt=[[0]] * 3), "prompt must have axes"),
        (lambda: decay(decay=1.5), "decay must be from 0 to 1, got 1.5"),
        (lambda: decay(minimum=[0, 0, 0]), "minimum must have axes"),
        (lambda: decay(reset_id=[[1]] * 3), "reset_id must have axes"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
