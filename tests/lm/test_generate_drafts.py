"""Drafts in `CausalLM.generate`: they change no token, save calls, and cost little when wrong."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import small_lm
from support.small_lm import V, assert_same, padded, texts, unpaged

import jaxdecode as jd
from jaxdecode._decoding.scheduler.odds import Odds
from jaxdecode._lm import sizes
from jaxdecode.drafters import DraftModel, Lookup

LM, KEY = small_lm.small_lm(), jax.random.key(0)
T, GREEDY = 81, jd.Sampler(max_new_tokens=81, temperature=0, frequency_penalty=1)
STEPS = []


@pytest.fixture
def cpu_sizes(monkeypatch):
    """For tests that count the steps of each size."""
    monkeypatch.setattr(sizes, "_ACCELERATOR", sizes._CPU)


def counting(params, tokens, positions, cache):
    jax.debug.callback(lambda: STEPS.append(len(tokens)))
    return small_lm.forward(params, tokens, positions, cache)


def in_one_slot(prompts, corpus=(-1,)):
    """All these runs share a program."""
    drafter = Lookup(4, max_match=8, corpus=padded([corpus], 256)[0])
    out = LM.generate(GREEDY, padded(prompts, 256), slots=1, drafter=drafter)
    assert_same(out, unpaged(GREEDY, prompts, length=256))
    return out


@pytest.mark.slow
@pytest.mark.parametrize("right", [6, 8, 9, 17])
def test_rejected_drafts_are_never_taken_for_cached_text(right):
    """The first page ends after nine new tokens."""
    (prompt,) = texts(55)
    answer = in_one_slot([prompt, [1]]).tokens[0].tolist()
    guess = [*answer[:right], *((token + 1) % V for token in answer[right:])]
    out = in_one_slot([prompt, [*prompt, *guess, 1]], corpus=prompt + guess)
    assert out.cached_tokens[1] == 55 + right


@pytest.mark.slow
def test_drafts_cross_the_edges_of_pages():
    prompts = texts(62, 60)
    answers = in_one_slot(prompts).tokens.tolist()
    out = in_one_slot(
        prompts, corpus=[*prompts[0][-8:], *answers[0], *prompts[1][-8:], *answers[1]]
    )
    assert out.model_calls == 2 * (1 + (T - 1) // 5)


@pytest.mark.slow
def test_a_request_drafts_from_an_ended_one_with_its_prompt():
    (prompt,) = texts(9)
    assert in_one_slot([prompt, prompt]).model_calls < T + T // 3
    assert in_one_slot([prompt, prompt[1:]]).model_calls > T + T // 2


@pytest.mark.slow
def test_a_model_that_drafts_for_itself_is_always_right(cpu_sizes):
    """Even after prompts that it shares, or that part inside a page, and in pages used before."""
    a, b = texts(150, 100)
    prompts, sampler = [a, [*a[:100], 1], b, a], jd.Sampler(max_new_tokens=T, num_samples=2)
    drafter = DraftModel(small_lm.small_lm(counting), num_drafts=4)
    STEPS.clear()
    out = LM.generate(sampler, prompts, key=KEY, slots=1, cache_tokens=256, drafter=drafter)
    assert_same(out, unpaged(sampler, prompts, KEY))
    jax.effects_barrier()
    rounds, chunks = 8 * (T - 1) // 5, STEPS.count(128)
    assert STEPS.count(8) == 4 * rounds
    assert out.model_calls - rounds == 10 <= chunks <= 11


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Told:
    """Proposes the next of each request's `tokens`."""

    tokens: jax.Array
    num_drafts = 3

    def init(self, sampler, state, model_state):
        return jnp.zeros(7)  # which does not lead with the rows

    def admit(self, draft_state, slots, prompts):
        return draft_state

    def propose(self, draft_state, sampler, state, model_state):
        return draft_state, self.tokens[state.request[:, None], state.lengths[:, None] + np.r_[:3]]


def by_step(logits, state):
    return logits.at[:, state.step % V].add(2)


@pytest.mark.slow
def test_a_step_widens_only_for_drafts_that_are_right_and_narrows_as_rows_end(cpu_sizes):
    budgets = np.where(np.arange(32) < 2, T, 40)
    sampler = jd.Sampler(max_new_tokens=T, max_lengths=budgets, processor=by_step)
    prompts = texts(*[3] * 32)
    expected = unpaged(sampler, prompts, KEY)

    def steps(drafts):
        STEPS.clear()
        out = small_lm.small_lm(counting).generate(sampler, prompts, key=KEY, drafter=Told(drafts))
        assert_same(out, expected)
        jax.effects_barrier()
        return list(STEPS)

    wrong, right = steps((expected.tokens + 1) % V), steps(expected.tokens)
    assert len(wrong) <= T + 1
    assert (wrong.count(64), wrong.count(32)) <= (1, 40) and wrong.count(8) >= 40
    assert right.count(64) >= 15 and right[-1] == 8
    assert len(right) < T // 2


@pytest.mark.slow
def test_a_draft_model_that_is_wrong_rests():
    """Its logits are narrower than its target's, whose last ids it cannot read."""
    params = {name: x[: V - 2] if len(x) == V else x for name, x in small_lm.weights(1).items()}
    drafter = DraftModel(small_lm.small_lm(counting, params))

    def by_logprob(logits, state):
        return logits.at[:, 0].add(state.logprobs.sum(1))

    sampler, prompts = (
        jd.Sampler(max_new_tokens=T, temperature=0, processor=by_logprob),
        texts(5, 9),
    )
    STEPS.clear()
    assert_same(LM.generate(sampler, prompts, drafter=drafter), unpaged(sampler, prompts))
    jax.effects_barrier()
    assert 4 <= len(STEPS) < T // 3


def test_a_drafter_with_its_own_cache_gets_the_prompts_unpadded():
    def prefill_fn(prompts):
        raise LookupError(prompts.shape[1])

    with pytest.raises(LookupError, match="5"):
        LM.generate(GREEDY, texts(5, 5), drafter=DraftModel(print, prefill_fn=prefill_fn))


def after(odds, matches, right):
    """A step in which each row's one draft is `right` or not, and gets no place."""
    ones = np.ones(len(matches), np.int32)
    is_last = np.stack([right, 0 * ones], 1).astype(bool)
    return odds.after(np.int32(matches), ones, ones, is_last)


def test_the_likeliest_drafts_get_the_places():
    @jax.jit
    def shares(odds, matches):
        return [odds.share_out(matches, np.int32([2, 2, 1, 0]), n) for n in np.arange(7)]

    def first(odds, matches):
        """The rows, in the order in which they get places."""
        return np.diff(shares(odds, np.int32(matches)), axis=0).nonzero()[1].tolist()

    assert first(jax.jit(Odds.of, static_argnums=(0, 1))(0, 2), [0] * 4) == [0, 1, 2, 0, 1]
    odds = jax.jit(lambda: after(Odds.of(4, 2), [1] * 4, [1, 0, 0, 0]))()
    assert first(odds, [1, 4, 2, 4]) == [1, 1, 2, 0, 0]
    odds = jax.jit(lambda odds: after(odds, [1, 4] * 20, [1, 0] * 20))(odds)
    assert first(odds, [1, 4, 1, 4]) == [0, 2, 0, 1, 1]
