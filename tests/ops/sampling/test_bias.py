"""A dict as `bias` acts as the array with its values does."""

import jax
import numpy as np
import pytest
from support.reference_decoding import assert_same
from support.table_model import TableModel

import jaxdecode as jd

MODEL = TableModel()
V = MODEL.vocab_size
DICTS = [{2: -np.inf, np.int64(7): 1.5}, None, dict(enumerate(np.linspace(-1, 1, V)))]
ARRAYS = np.array([[(d or {}).get(i, 0) for i in range(V)] for d in DICTS], np.float32)


def test_in_an_operation(implementation):
    def run(bias):
        return jd.filter_logits(MODEL.table[:3], bias=bias, top_k=5, implementation=implementation)

    np.testing.assert_array_equal(run(DICTS[0]), run(ARRAYS[0]))
    np.testing.assert_array_equal(run(DICTS), run(ARRAYS))
    np.testing.assert_array_equal(run({}), run(None))
    np.testing.assert_array_equal(jax.jit(lambda x: run({2: -np.inf, 7: x}))(1.5), run(ARRAYS[0]))


def test_nested_lists_give_each_text_its_own_dict(implementation):
    """There are as many texts as positions, so a bias along the wrong axis would fit."""
    logits, tokens = np.resize(MODEL.table, (3, 3, V)), np.full((3, 3), 7)

    def run(bias):
        return jd.score(logits, tokens, bias=bias, implementation=implementation).logprob

    np.testing.assert_array_equal(run([[d] for d in DICTS]), run(ARRAYS[:, None]))
    with pytest.raises(ValueError, match=r"^bias must be 1-D, or 2-D"):
        jd.Sampler(max_new_tokens=1, bias=[[d] for d in DICTS])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "width"), [(jd.Sampler, "num_samples"), (jd.BeamSearch, "num_beams")]
)
def test_in_a_strategy(make, width, implementation):
    def run(bias):
        strategy = make(max_new_tokens=5, bias=bias, implementation=implementation, **{width: 2})
        inputs = MODEL.prefill([[1], [2], [3]])
        return jd.generate(strategy, MODEL.step_fn, *inputs, key=jax.random.key(0))

    assert_same(run(DICTS), run(ARRAYS))


@pytest.mark.parametrize(
    "bias",
    [{V: 1}, {-1: 1}, {"a": 1}, {1.5: 1}, {1: "a"}, {(1, 2): 1}, {1: [1, 2]}, [{1: 1}, [0] * V]],
)
def test_a_bad_dict_is_named(bias):
    with pytest.raises((TypeError, ValueError), match="bias"):
        jd.filter_logits(MODEL.table[:2], bias=bias)
