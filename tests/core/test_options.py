"""The one rule for options: each form of a per-entry value means the same for every option."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.reference_decoding import assert_same
from support.table_model import TableModel

import jaxdecode as jd
from jaxdecode._core.options import options_of

MODEL = TableModel()
V, T, B = MODEL.vocab_size, 8, 3
PROMPTS = np.array([[1, 2, 3], [-1, -1, 5], [11, 0, -1]])
KEYS = jax.random.split(jax.random.key(0), B)


def ids(rng, longest=3):
    return rng.choice(V, rng.integers(1, longest + 1), replace=False).tolist()


# How to draw one entry's value of each option.
DRAW = {
    "eos_id": lambda rng: ids(rng, 2),
    "pad_id": lambda rng: int(rng.integers(V)),
    "repetition_penalty": lambda rng: rng.uniform(1, 3),
    "bias": lambda rng: rng.normal(size=V).tolist(),
    "vocab_size": lambda rng: int(rng.integers(6, V)),
    "stop_sequences": lambda rng: [ids(rng, 2) for _ in range(rng.integers(1, 4))],
    "temperature": lambda rng: rng.uniform(0.3, 2),
    "top_k": lambda rng: int(rng.integers(2, 6)),
    "top_p": lambda rng: rng.uniform(0.3, 0.9),
    "min_p": lambda rng: rng.uniform(0.1, 0.4),
    "top_p_decay": lambda rng: rng.uniform(0.3, 0.9),
    "top_p_min": lambda rng: rng.uniform(0.5, 0.95),
    "top_p_reset_id": ids,
    "presence_penalty": lambda rng: rng.uniform(0.5, 2),
    "frequency_penalty": lambda rng: rng.uniform(0.5, 2),
    "max_lengths": lambda rng: int(rng.integers(1, T)),
    "length_penalty": lambda rng: rng.uniform(-1, 2),
    "length_offset": lambda rng: rng.uniform(1, 5),
    "diversity_rate": lambda rng: rng.uniform(-0.5, 0.5),
}
STRATEGIES = [jd.Sampler(max_new_tokens=T), jd.BeamSearch(num_beams=2, max_new_tokens=T)]


def forms(values):
    """Ways to write `values`, which has an item for each entry."""
    yield tuple(values)
    for wrap in (np.array, jnp.array):
        for whole in (np.int32, np.uint16, np.uint32):

            def array(x, wrap=wrap, whole=whole):
                if isinstance(x, list) and isinstance(x[0], list):
                    return [array(row) for row in x]
                return wrap(x, whole if np.asarray(x).dtype == int else np.float32)

            yield [None if x is None else array(x) for x in values]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=["sampler", "beams"])
def test_every_form_of_every_option_gives_one_array(strategy):
    rng = np.random.default_rng(0)
    for name in options_of(strategy):
        for values in ([DRAW[name](rng) for _ in range(B)], [None, DRAW[name](rng), None]):
            expected = getattr(dataclasses.replace(strategy, **{name: values}), name)
            assert len(expected) == B, name
            for form in [*forms(values), expected]:
                found = getattr(dataclasses.replace(strategy, **{name: form}), name)
                assert found.dtype == expected.dtype, name
                np.testing.assert_array_equal(found, expected, err_msg=name)


def run(strategy, entries=slice(None)):
    prompts = PROMPTS[entries]
    state, logits = MODEL.prefill(prompts)
    return jd.generate(strategy, MODEL.step_fn, state, logits, key=KEYS[entries], prompt=prompts)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES, ids=["sampler", "beams"])
def test_an_entry_with_none_is_as_if_alone_without_the_option(strategy, implementation):
    strategy = dataclasses.replace(strategy, implementation=implementation)
    names, rng = list(options_of(strategy)), np.random.default_rng(1)
    # Entry 0 has every option, entry 1 none, and entry 2 some. Entry 0 keeps a beam search's sets
    # of EOS ids to one id, since the largest set decides how many candidates every entry gets.
    for some in (names[::2], names[1::2]):
        full = {name: DRAW[name](rng) for name in names} | {"eos_id": [3]}
        own = {name: full[name] for name in some}
        lists = {name: [full[name], None, own.get(name)] for name in names}
        out = run(dataclasses.replace(strategy, **lists))
        for entry, options in enumerate([full, {}, own]):
            alone = run(dataclasses.replace(strategy, **options), slice(entry, entry + 1))
            assert_same(jax.tree.map(lambda x, i=entry: x[i : i + 1], _rows(out)), alone)


def _rows(out):
    return dataclasses.replace(out, model_state=None)


def test_no_decay_leaves_top_p_below_the_minimum():
    found = jd.decay_top_p([0.3, 0.3], 1, initial=1, decay=[1, None], minimum=0.5, reset_id=None)
    np.testing.assert_allclose(found, [0.5, 0.3])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop_sequences": [[[5, 6], [7]], [[8]]]}, [[[5, 6], [7, -1]], [[8, -1], [-1, -1]]]),
        ({"stop_sequences": [None, None]}, [[[-1]], [[-1]]]),
        ({"eos_id": [2, None]}, [[2], [-1]]),
        ({"eos_id": [{3, 2}, 4]}, [[2, 3], [4, -1]]),
    ],
)
def test_ragged_lists_are_padded(options, expected):
    (name,) = options
    assert getattr(jd.Sampler(max_new_tokens=1, **options), name).tolist() == expected


@pytest.mark.parametrize("value", [[[5, 6], None], [[[5, 6]], [7]]])
def test_a_list_that_could_be_read_two_ways_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="stop_sequences"):
        jd.Sampler(max_new_tokens=1, stop_sequences=value)


def test_an_operation_takes_none_for_a_row(implementation):
    logits = MODEL.table[:2]
    options = {"temperature": 0.5, "top_k": 4, "top_p": 0.8, "min_p": 0.3, "vocab_size": 9}
    options |= {"bias": MODEL.table[2], "implementation": implementation}
    lists = {name: [value, None] for name, value in options.items()}
    found = jd.filter_logits(logits, **lists | {"implementation": implementation})
    np.testing.assert_allclose(found[0], jd.filter_logits(logits[0], **options), rtol=1e-6)
    np.testing.assert_array_equal(found[1], logits[1])
