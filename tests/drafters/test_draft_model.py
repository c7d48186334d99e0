import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import jobs, small_lm
from support.jobs import CacheModel, L, assert_equal

import jaxdecode as jd
from jaxdecode.drafters import DraftModel

KEY = jax.random.key(0)
PROMPTS = jobs.random_prompts(np.random.default_rng(0), 2)
SLOTS = L + 13 + 2


@pytest.mark.slow
@pytest.mark.parametrize(("num_drafts", "prompts", "calls"), [(3, PROMPTS, 3), (1, None, 6)])
def test_the_target_as_its_own_draft_is_always_accepted(num_drafts, prompts, calls, implementation):
    model = CacheModel(jobs.table(0), SLOTS)
    options = {"num_samples": 2, "top_p": 0.9, "presence_penalty": 0.5}
    options |= {"constraint": jd.constraints.NoRepeatNgram(2), "implementation": implementation}
    sampler = jd.Sampler(max_new_tokens=13, **options)
    out = model.speculate(sampler, PROMPTS, key=KEY, drafter=model.as_drafter(num_drafts, prompts))
    assert_equal(out, model.generate(sampler, PROMPTS, key=KEY))
    assert out.model_calls == calls


@pytest.mark.slow
@pytest.mark.parametrize("width", [32, 48])
def test_logits_may_be_padded_to_another_width(width, implementation):
    def padded(to):
        return CacheModel(
            jnp.pad(jobs.table(0, 32), ((0, 0), (0, to - 32)), constant_values=9), SLOTS
        )

    sampler = jd.Sampler(max_new_tokens=13, vocab_size=32, implementation=implementation)
    out = padded(40).speculate(
        sampler, PROMPTS, key=KEY, drafter=padded(width).as_drafter(3, PROMPTS)
    )
    assert out.model_calls == 3
    assert out.tokens.max() < 32


def test_a_new_cache_start_is_the_same_program():
    model = CacheModel(jobs.table(0), SLOTS)
    first, second = (DraftModel(model.extend, np.zeros(2), 2, cache_start=n) for n in (3, [4, 1]))
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_a_bad_argument_is_named():
    model, sampler = CacheModel(jobs.table(0), SLOTS), jd.Sampler(max_new_tokens=13)
    cache = model.prefill(PROMPTS)[0]

    def run(drafter):
        model.speculate(sampler, PROMPTS, key=KEY, drafter=drafter)

    with pytest.raises(TypeError, match="extend_fn"):
        DraftModel(None, cache, 2)
    with pytest.raises(ValueError, match="num_drafts"):
        DraftModel(model.extend, cache, 0)
    with pytest.raises(ValueError, match="model_state must be None"):
        DraftModel(model.extend, cache, 2, prefill_fn=model.prefill)
    with pytest.raises(ValueError, match="cache_start must be at most 3 for 13 new tokens and 3"):
        run(DraftModel(model.extend, cache[:, :-1], 3, **model.layout))
    with pytest.raises(ValueError, match="DraftModel's extend_fn must return logits"):
        run(DraftModel(lambda state, tokens, start: (state, np.zeros((2, 12))), None, 3))


def extend_fn(texts, tokens, start):
    """The small `CausalLM` as callbacks, whose state is the text."""
    columns = L + start[:, None] + jnp.arange(tokens.shape[1])
    texts = texts.at[jnp.arange(len(texts))[:, None], columns].set(tokens)
    logits = small_lm.plain_logits(small_lm.weights(), texts)
    return texts, jnp.take_along_axis(logits, columns[..., None], 1)


@jax.jit
def prefill_fn(prompts):
    texts, logits = extend_fn(jnp.zeros((len(prompts), SLOTS), int), prompts, jnp.array([-L]))
    return texts, logits[:, -1]


HOW = {"key": KEY, "state_axes": jd.KVCache(0, 1), "cache_start": L}


@pytest.mark.slow
def test_a_causal_lm_drafts_for_callbacks_too():
    sampler, prompts = jd.Sampler(max_new_tokens=13), small_lm.texts(*[L] * 4)
    drafter = DraftModel(small_lm.small_lm(), num_drafts=3)
    out = jd.generate_many(sampler, prefill_fn, extend_fn, prompts, slots=2, drafter=drafter, **HOW)
    small_lm.assert_same(out, small_lm.unpaged(sampler, prompts, KEY))
    assert out.model_calls == 2 * 3


@pytest.mark.slow
def test_a_causal_lm_drafts_each_sample_with_its_entrys_options():
    sampler = jd.Sampler(max_new_tokens=13, num_samples=2, temperature=[5, 0])
    prompt, drafter = np.int32(small_lm.texts(L, L)), DraftModel(small_lm.small_lm(), num_drafts=3)
    out = jd.speculate(
        sampler, extend_fn, *prefill_fn(prompt), prompt=prompt, drafter=drafter, **HOW
    )
    assert out.model_calls == 3


def test_a_causal_lm_takes_nothing_else_and_needs_a_prompt():
    lm = small_lm.small_lm()
    for more in ({"model_state": 4}, {"cache_start": 0}, {"state_axes": jd.KVCache(0, 1)}):
        with pytest.raises(TypeError, match=r"Write DraftModel\(lm, num_drafts=n\)"):
            DraftModel(lm, **more)
    sampler = jd.Sampler(max_new_tokens=2, temperature=0)
    with pytest.raises(ValueError, match="needs a prompt"):
        DraftModel(lm).init(sampler, sampler.init(1, small_lm.V), None)
