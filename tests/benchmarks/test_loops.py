"""The whole-loop benchmark runs, and its baselines decode as jaxdecode does."""

import functools

import jax
import numpy as np
import pytest

import jaxdecode as jd
from benchmarks import loops, models, plain_jax, plain_loops

STEPS, EOS = 12, 3
# With so few tokens, EOS comes often. The benchmark's own models never end a text.
TABLE = jax.device_put(np.random.default_rng(0).normal(size=(31, 9)).astype(np.float32))


def step_fn(state, tokens, step):
    state = (7 * state + tokens) % len(TABLE)
    return state, TABLE[state]


def start():
    return np.arange(8, dtype=np.int32), TABLE[:8]


def test_the_plain_beam_search_ends_hypotheses_as_ours_does():
    search = jd.BeamSearch(num_beams=3, max_new_tokens=STEPS, eos_id=EOS)
    ours = jd.generate(search, step_fn, *start())
    plain = functools.partial(plain_loops.beam_search, step_fn, beams=3, steps=STEPS, eos_id=EOS)
    assert len(np.unique(ours.lengths)) > 2
    np.testing.assert_array_equal(jax.jit(plain)(*start()), ours.tokens)


@pytest.mark.parametrize("form", [plain_jax.top_p_by_sort, plain_jax.top_p_by_bisection])
def test_the_plain_sampler_ends_rows_as_ours_does(form):
    sampler = jd.Sampler(max_new_tokens=STEPS, eos_id=EOS, temperature=0.8, top_p=0.8)
    ours = jd.generate(sampler, step_fn, *start(), key=jax.random.key(0))
    draw = functools.partial(form, temperature=0.8, p=0.8)
    plain = functools.partial(plain_loops.sample, draw, step_fn, steps=STEPS, eos_id=EOS)
    assert len(np.unique(ours.lengths)) > 2
    np.testing.assert_array_equal(jax.jit(plain)(*start(), jax.random.key(0))[0], ours.tokens)


def test_the_floor_runs_the_model_on_as_many_rows_and_steps_as_ours_does():
    def counting(calls, tokens, step):
        return calls + step + 1, TABLE[tokens]

    calls, logits = np.zeros(8, np.int32), TABLE[:8]
    ours = jd.generate(jd.BeamSearch(num_beams=3, max_new_tokens=STEPS), counting, calls, logits)
    _, floor = plain_loops.model_alone(counting, calls, logits, beams=3, steps=STEPS)
    np.testing.assert_array_equal(floor, ours.model_state, strict=True)


@pytest.mark.slow
def test_the_benchmark_gives_every_contender_for_each_case():
    rows = list(loops.run(tiny=True))
    pair = [jd.default_implementation(), "plain JAX"]
    assert [row["contender"] for row in rows] == [*pair, "floor", *pair, *pair]
    assert {row["op"] for row in rows} == {"top-p loop", "beam search loop"}
    assert all(row[name] > 0 for row in rows for name in ("us", "tokens_per_s", "peak_bytes"))


def test_a_seeded_cache_is_shared_as_prefill_shares_it():
    model = models.seeded_llama(models.TINY_LLAMA, np.float32)
    seeded = models.with_shared_prompt(models.seeded_cache(model, 2, 5, 3))
    real, _ = jax.eval_shape(lambda: model.prefill(np.zeros((2, 5), int), 3, share_prompt=True))
    assert jax.tree.map(np.shape, seeded) == jax.tree.map(np.shape, real)
