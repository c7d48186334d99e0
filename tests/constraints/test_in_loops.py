"""Beams move and requests come and go, and every row still obeys its own entry's constraint."""

import jax
import numpy as np
import pytest
from support import jobs
from support.constraints import masks_along
from support.jobs import CacheModel, T, V

import jaxdecode as jd

B, K = 3, 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["triggers", "grammars"])
def test_every_hypothesis_replays(family, implementation):
    stopped = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        options = {"eos_id": jobs.EOS, **jobs.FAMILIES[family](rng, B)}
        search = jd.BeamSearch(
            num_beams=K, max_new_tokens=T, pad_id=-1, implementation=implementation, **options
        )
        prompts = jobs.random_prompts(rng, B)
        out = jax.device_get(CacheModel(jobs.table(seed)).generate(search, prompts))
        for k in range(K):
            allowed, done = masks_along(search.constraint, out.tokens[:, k].tolist(), V, prompts)
            for b in np.flatnonzero(out.finish_reason[:, k] != jd.FinishReason.INVALID):
                n, reason = out.lengths[b, k], out.finish_reason[b, k]
                assert allowed[b, np.arange(n), out.tokens[b, k, :n]].all()
                assert not done[b, :n].any()
                assert reason == jd.FinishReason.EOS or done[b, n] == (
                    reason == jd.FinishReason.STOP
                )
                stopped += reason == jd.FinishReason.STOP
    assert stopped


@pytest.mark.slow
@pytest.mark.parametrize("family", ["triggers", "grammars"])
def test_admitted_requests_bring_their_own_and_disturb_no_other(family, implementation):
    @jax.jit
    def run(sampler, state, logits):
        def step(_, state):
            return sampler.step(state, logits[state.lengths])

        return jax.lax.fori_loop(0, T // 2, step, state)

    @jax.jit
    def admit(sampler, state, slots, keys, constraint):
        return sampler.admit(state, slots, key=keys, constraint=constraint)

    for seed in range(6):
        rng, logits = np.random.default_rng(seed), jobs.table(seed)
        keys = jax.random.split(jax.random.key(seed), B)
        old, new = (
            jobs.random_sampler(family, rng, B, implementation=implementation) for _ in "12"
        )
        halfway = run(old, old.init(B, V, key=keys), logits)
        # The first two of the new requests take the slots 2 and 0. The third is skipped.
        sampler, state = admit(old, halfway, np.array([2, 0, B]), keys, new.constraint)
        found = run(sampler, run(sampler, state, logits), logits)
        alone = run(new, run(new, new.init(B, V, key=keys), logits), logits)
        for field in ("generated", "finish_reason"):
            rows = np.asarray(getattr(found, field))
            np.testing.assert_array_equal(rows[[2, 0]], getattr(alone, field)[:2])
            np.testing.assert_array_equal(rows[1], getattr(run(old, halfway, logits), field)[1])
