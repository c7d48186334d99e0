import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.selection import check_beams, varied_rows

import jaxdecode as jd
from benchmarks import workloads


@pytest.mark.parametrize(
    ("rows", "score", "parent", "token"),
    [
        (
            [[67, 49, 98, 88, 74], [12, 70, 77, 22, 88]],
            [98, 88, 88, 77],
            [0, 0, 1, 1],
            [2, 3, 4, 2],
        ),
        ([[55, 15, 72, 3, 84], [77, 93, 14, 60, 98]], [98, 93, 84, 77], [1, 1, 0, 1], [4, 1, 4, 0]),
        (
            [[46, 35, 47, 18, 67], [76, 23, 74, 73, 17]],
            [76, 74, 73, 67],
            [1, 1, 1, 0],
            [0, 2, 3, 4],
        ),
    ],
)
def test_worked_examples(implementation, rows, score, parent, token):
    got = jd.beam_candidates(rows, [0, 0], 4, normalize=False, implementation=implementation)
    assert (got.score.tolist(), got.parent.tolist(), got.token.tolist()) == (score, parent, token)


@pytest.mark.parametrize(
    ("beams", "vocab", "count", "dtype"),
    [
        (1, 50257, 2, jnp.float32),
        (3, 2, 8, jnp.float32),
        (4, 151936, 8, jnp.bfloat16),
        (9, 1000, 18, jnp.float16),
        (17, 9001, 8192, jnp.bfloat16),
        (128, 3000, 256, jnp.bfloat16),
        (1000, 300, 2000, jnp.float32),
        (1024, 2100, 8192, jnp.bfloat16),
    ],
)
def test_equals_the_oracle(implementation, beams, vocab, count, dtype):
    """The entries are an ordinary step, a first step, and one where a few beams dominate."""
    logits = workloads.logits("broad", 3 * beams, vocab).astype(dtype).reshape(3, beams, vocab)
    scores = -np.random.default_rng(0).random((3, beams), np.float32)
    scores[1, 1:] = -np.inf
    scores[2, 3:] -= 15
    check_beams(logits, scores, count, implementation)


@pytest.mark.parametrize(("beams", "count"), [(5, 10), (300, 600)])
def test_ties_go_to_the_lower_parent_then_token(implementation, beams, count):
    rng = np.random.default_rng(0)
    logits = (rng.integers(0, 3, (3, beams, 2500)) * [[[1]], [[0]], [[1]]]).astype(np.float32)
    scores = rng.integers(0, 2, (3, beams)).astype(np.float32)
    rate = np.float32([0, 0, 0.5])
    check_beams(logits, scores, count, implementation, rate, exact=True, normalize=False)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("lead", [(), (3, 1), (3, 4)])
def test_bias_mask_padding_and_diversity(implementation, lead, normalize):
    rng = np.random.default_rng(0)
    check_beams(
        varied_rows(5003, jnp.bfloat16).reshape(3, 4, -1),
        -rng.random((3, 4), np.float32),
        20,
        implementation,
        diversity_rate=np.float32([0, -0.7, 2]),
        bias=rng.standard_normal((*lead, 5003), np.float32),
        bitmask=oracle.pack(rng.random((*lead, 5003)) < 0.01),
        vocab_size=rng.integers(4000, 5003, lead),
        normalize=normalize,
    )


@pytest.mark.parametrize("normalize", [True, False])
def test_dead_beams_give_no_candidate(implementation, normalize):
    logits = np.float32([[[1, np.nan], [1, 2], [-np.inf, -np.inf], [1, 2], [0, -np.inf]]])
    scores = np.float32([[0, -np.inf, 0, np.nan, -3]])
    check_beams(logits, scores, 4, implementation, exact=True, normalize=normalize)


def test_sums_are_float32_whatever_the_logits(implementation):
    logits = np.zeros((2, 1), np.float16)
    got = jd.beam_candidates(logits, [-300.1, -300.01], 2, implementation=implementation)
    assert got.parent.tolist() == [1, 0]
