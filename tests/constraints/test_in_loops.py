"""Beam search moves a constraint's rows about, and every hypothesis still obeys its own entry's."""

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
