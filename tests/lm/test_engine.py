"""`Engine`, against each request decoded alone."""

import dataclasses
import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import served, small_lm
from support.compiles import compilations
from support.constraints import EOS, codec
from support.served import SAMPLER, L, Streams, T, alone, assert_served
from support.small_lm import V, texts
from support.toy_constraints import SumsTo

import jaxdecode as jd
from jaxdecode._lm.engine import batch, updates
from jaxdecode.constraints import After, AllOf, Each, MinNewTokens, Regex

KEY = jax.random.key(3)
ENDLESS = dataclasses.replace(SAMPLER, eos_id=None)


def test_a_result_is_that_of_lm_generate(implementation):
    sampler = dataclasses.replace(
        ENDLESS, num_samples=2, top_logprobs=2, kept_tokens=3, implementation=implementation
    )
    lm, (prompt,) = small_lm.small_lm(), texts(65)
    engine = served.engine(sampler, lm, slots=2)
    request = engine.submit(prompt, key=KEY, max_lengths=9, pad_id=7)
    streams = Streams().finish(engine)
    own = dataclasses.replace(sampler, max_lengths=9, pad_id=7)
    out = dataclasses.replace(lm.generate(own, [prompt], key=KEY[None]), model_calls=None)
    out = dataclasses.replace(out, cached_tokens=None)
    assert_served(streams, request, [jax.tree.map(lambda x, i=i: x[0, i], out) for i in range(2)])
    assert all(type(x) is np.ndarray for x in jax.tree.leaves(streams[request, 0].result))


def test_each_step_streams_one_token():
    engine = served.engine(ENDLESS)
    assert not engine.busy
    assert engine.step() == []
    request = engine.submit([1, 2], max_lengths=5)
    for step in range(5):
        (update,) = engine.step()
        assert (update.request, update.sample, update.text) == (request, 0, None)
        assert len(update.tokens) == 1
        assert (update.result is None) == engine.busy == (step < 4)


def test_requests_with_no_key_differ():
    engine = served.engine(ENDLESS)
    requests = [engine.submit([1], temperature=5) for _ in range(3)]
    streams = Streams().finish(engine)
    assert len({tuple(streams[request, 0].tokens) for request in requests}) == 3


def test_a_long_prompt_holds_up_no_running_request():
    engine = served.engine(ENDLESS)
    first = engine.submit([1], key=KEY)
    streams = Streams().step(engine, 4)
    second = engine.submit(texts(L)[0], key=KEY, max_lengths=1)
    streams.step(engine, 5)
    assert len(streams[first, 0].tokens) == 9
    assert streams[second, 0].result is not None


@pytest.mark.parametrize("answer", [1, 4, 5, 6])  # the text ends around a page's edge
def test_the_next_turn_reads_only_what_is_new(answer):
    engine, (prompt, result) = served.engine(ENDLESS), texts(60, 20)
    first = engine.submit(prompt, key=KEY, max_lengths=answer)
    streams = Streams().finish(engine)
    whole = prompt + streams[first, 0].tokens + result
    second = engine.submit(whole, key=KEY)
    streams.finish(engine)
    assert streams[first, 0].result.cached_tokens == 0
    assert streams[second, 0].result.cached_tokens == 60 + answer - 1  # the last was never read
    assert_served(streams, second, alone(ENDLESS, whole, KEY))


def test_new_weights_serve_from_the_next_token_on():
    old, new = small_lm.weights(), small_lm.weights(1)
    options = {"repetition_penalty": 1.5, "constraint": jd.constraints.NoRepeatNgram(2)}
    engine, prompts = served.engine(ENDLESS), texts(70, 3)
    running = engine.submit(prompts[0], key=KEY, **options)
    short = engine.submit(prompts[1], key=KEY, max_lengths=7)  # a step ahead, it has ended
    streams = Streams().step(engine, 6)
    with compilations() as seen:
        engine.params = new
        again = engine.submit(prompts[1], key=KEY)
        streams.finish(engine)
    assert not seen
    assert engine.params is new

    def changing(step):
        return old if step < 6 else new

    sampler = dataclasses.replace(ENDLESS, **options)
    assert_served(streams, running, alone(sampler, prompts[0], KEY, changing))
    sampler = dataclasses.replace(ENDLESS, max_lengths=7)
    assert_served(streams, short, alone(sampler, prompts[1], KEY, changing))
    assert_served(streams, again, alone(ENDLESS, prompts[1], KEY, lambda step: new))

    engine.params = old
    last = engine.submit(prompts[0], key=KEY, max_lengths=1)
    assert streams.finish(engine)[last, 0].result.cached_tokens == 0
    with pytest.raises(ValueError, match="params must have"):
        engine.params = small_lm.weights(0, "bfloat16")


@pytest.mark.parametrize("steps", [0, 1, 5])  # waiting, in prefill, running
def test_a_shared_prompt_outlives_its_cancelled_owner(steps):
    engine, (prompt,) = served.engine(ENDLESS), texts(L)
    first, second = (engine.submit(prompt, key=KEY, num_samples=n) for n in (5, None))
    streams = Streams().step(engine, steps)
    before = len(streams[first, 0].tokens)
    engine.cancel(first)
    streams.finish(engine)
    engine.cancel(second)
    assert len(streams[first, 0].tokens) == before
    assert streams[first, 0].result is None
    assert_served(streams, second, alone(ENDLESS, prompt, KEY))


def test_more_samples_than_slots_in_a_tight_pool():
    engine, (prompt,) = served.engine(ENDLESS), texts(L)
    request = engine.submit(prompt, key=KEY, num_samples=8)
    expected = alone(dataclasses.replace(ENDLESS, num_samples=8), prompt, KEY)
    assert_served(Streams().finish(engine), request, expected)


def test_a_request_with_nan_keys_leaves_nothing_behind():
    params = dict(small_lm.weights())
    params["embedding"] = params["embedding"].at[V - 1].set(np.nan)
    engine = served.engine(ENDLESS, small_lm.small_lm(params=params))
    bad = [engine.submit([i, *[V - 1] * (L - 1)], key=KEY) for i in range(3)]
    streams = Streams().finish(engine)
    assert all(streams[i, 0].result.finish_reason == jd.FinishReason.INVALID for i in bad)
    options = {"bias": {V - 1: -np.inf}, "max_lengths": 9}
    good = engine.submit([1, 2], key=KEY, **options)
    expected = alone(dataclasses.replace(ENDLESS, **options), [1, 2], KEY)
    assert_served(streams.finish(engine), good, expected)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Likes:
    """A user's processor, which may be changed, and has a key among its fields."""

    token: np.ndarray
    key: jax.Array

    def init(self, batch_size, width, logits_width, prompt, max_new_tokens):
        return jnp.zeros(batch_size * width, jnp.int32)

    def apply(self, state, logits):
        return logits.at[:, self.token].add(99 + jax.random.uniform(self.key, dtype=logits.dtype))

    def advance(self, state, tokens):
        return state


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Drifts(Likes):
    def advance(self, state, tokens):
        return state.astype(jnp.float32)


def test_a_request_keeps_the_values_that_it_came_with():
    engine, likes = served.engine(ENDLESS), Likes(np.array(0, np.int32), KEY)
    for token in range(6):
        likes.token[...] = token
        engine.submit([1], processor=likes, max_lengths=2)
    streams = Streams().finish(engine)
    assert [streams[i, 0].tokens for i in range(6)] == [[i, i] for i in range(6)]


def test_a_list_of_one_is_its_item():
    engine, late = served.engine(), Each([MinNewTokens(4, EOS)])
    for constraint in (late, Each([AllOf(MinNewTokens(4, EOS))]), MinNewTokens([4], EOS)):
        engine.submit([1], constraint=constraint, bias={EOS: 99.0})
    assert [len(own.tokens) for own in Streams().finish(engine).values()] == [5, 5, 5]


@pytest.mark.slow
def test_max_lengths_reaches_the_samplers_constraint_and_a_requests():
    shared, own = (Regex(p, served.tokenizer(), max_tokens=T) for p in ("a+1", "a+2"))
    sampler = dataclasses.replace(SAMPLER, constraint=shared, bias={spelled("a"): 99.0})
    engine = served.engine(sampler, tokenizer=served.tokenizer())
    engine.submit([1], max_lengths=5)
    engine.submit([1], max_lengths=6, constraint=own)
    assert [x.text for x in Streams().finish(engine).values()] == ["aaa1", "aaaa2"]


def spelled(piece):
    return codec(served.tokenizer()).token_to_id(piece)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (updates.Rows, "read", 4),  # as while it waits for the device, with a step ahead
        (updates.Rows, "_result", 1),  # after some rows' texts have moved on
        (batch.RunningBatch, "admit", 2),
        (batch.RunningBatch, "change_model", 1),
    ],
)
def test_it_goes_on_after_an_interrupt(monkeypatch, owner, name, call):
    method, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return method(*args)

    monkeypatch.setattr(owner, name, interrupted)
    engine, streams = served.engine(ENDLESS, tokenizer=served.tokenizer()), Streams()
    given = list(zip(texts(60, 3, 9, 2), [T, 9, 0, 5], strict=True))
    with pytest.raises(KeyboardInterrupt):
        for prompt, budget in given[:2]:
            engine.submit(prompt, key=KEY, max_lengths=budget)
        streams.step(engine, 2)
        for prompt, budget in given[2:]:
            engine.submit(prompt, key=KEY, max_lengths=budget)
        streams.step(engine, 4)
        engine.params = engine.params
    streams.finish(engine)
    for request, (prompt, budget) in enumerate(given):
        expected = alone(dataclasses.replace(ENDLESS, max_lengths=budget), prompt, KEY)
        assert_served(streams, request, expected)
        assert streams[request, 0].text == served.decoded(streams[request, 0].tokens)


@pytest.mark.slow
def test_new_weights_go_where_the_old_ones_were():
    first, second = jax.devices("cpu")[:2]
    lm = small_lm.small_lm(params=jax.device_put(small_lm.weights(), first))
    engine, new = served.engine(ENDLESS, lm), small_lm.weights(1)
    engine.submit([1], key=KEY)
    streams = Streams().step(engine)
    for params in (jax.device_put(new, second), jax.device_get(new)):
        with compilations() as seen:
            engine.params = params
            request = engine.submit([2], key=KEY)
            streams.finish(engine)
        assert set(seen) <= {"jit(stage)"}  # that is how jnp.asarray takes NumPy's
        assert_served(streams, request, alone(ENDLESS, [2], KEY, lambda step: new))


def test_with_64_bits_and_strict_promotion():
    lm = small_lm.small_lm()
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        engine = served.engine(ENDLESS, lm, slots=1, max_prompt_tokens=1)
        request = engine.submit([3], key=KEY)
        streams = Streams().finish(engine)
    assert_served(streams, request, alone(ENDLESS, [3], KEY))


def test_a_truncation_cannot_spoil_the_others_kept_tokens():
    engine = served.engine(dataclasses.replace(ENDLESS, kept_tokens=3))
    with pytest.raises(ValueError, match="with kept_tokens"):
        engine.submit([1], truncation=jd.processors.Typical(0.5))


def test_a_request_too_large_for_every_slot_is_refused():
    engine = served.engine(slots=4096, max_prompt_tokens=1, cache_tokens=T)
    with pytest.raises(ValueError, match="stop_sequences is too large"):
        engine.submit([1], stop_sequences=np.ones((1024, 512), np.int32))
    with pytest.raises(ValueError, match="constraint is too large"):
        engine.submit([1], constraint=SumsTo(np.zeros(2**19, np.int32)))


BAD = [
    ({"prompt": []}, "prompt must have 1 to"),
    ({"prompt": [1] * (L + 1)}, "max_prompt_tokens"),
    ({"prompt": [V]}, "prompt's ids"),
    ({"prompt": [[1], [2]]}, "prompt must be one list"),
    ({"prompt": "text"}, "prompt"),
    ({"key": 3}, "key"),
    ({"key": jax.random.key(0, impl="rbg")}, "key must be of the first request's kind"),
    ({"stop": "a"}, "stop needs an engine with a tokenizer"),
    ({"stop": [1]}, "stop"),
    ({"top_p": 90}, "top_p"),
    ({"temperature": jnp.array(-1.0)}, "temperature"),
    ({"top_k": [1, 2]}, "top_k"),
    ({"bias": {V: 1.0}}, "bias"),
    ({"eos_id": V}, "eos_id"),
    ({"num_samples": 0}, "num_samples"),
    ({"max_new_tokens": 3}, "max_lengths"),
    ({"top_logprobs": 3}, "top_logprobs"),
    ({"constraint": "json"}, "constraint"),
    ({"constraint": jd.constraints.Choices([[V]]), "min_p": 0.1}, "Choices"),
    ({"constraint": jd.constraints.NoRepeatNgram([2, 3])}, "one request"),
    ({"constraint": After([[4]], MinNewTokens([2, 3], EOS), eos_id=EOS)}, "one request"),
    ({"constraint": After([[4]], max_tokens=[2, 3], eos_id=EOS)}, "max_tokens"),
    ({"constraint": jd.constraints.NoRepeatNgram(2**40)}, "n must"),
    ({"processor": Drifts(np.int32(0), KEY)}, "equal types"),
    ({"processor": lambda logits, state: logits}, "processor"),
    ({"processor": jd.processors.Dry(1.0, breakers=[V])}, "breakers"),
    ({"truncation": jd.processors.Typical([0.5, 0.6])}, "mass"),
]


def test_a_bad_request_raises_and_disturbs_no_other():
    engine = served.engine(ENDLESS)
    good = engine.submit([[-1, 4, 5]], key=KEY)
    streams = Streams().step(engine, 3)
    for given, message in BAD:
        with pytest.raises((TypeError, ValueError), match=message):
            engine.submit(**{"prompt": [1]} | given)
    with pytest.raises(TypeError, match="key must not be traced"):
        jax.eval_shape(lambda key: engine.submit([1], key=key), KEY)
    with pytest.raises(ValueError, match="request must be"):
        engine.cancel(good + 1)
    engine.submit([1])
    with compilations() as seen:
        streams.finish(engine)
    assert not seen
    assert_served(streams, good, alone(ENDLESS, [4, 5], KEY))


def test_a_key_that_is_gone_costs_only_its_request():
    engine, gone, reused = served.engine(ENDLESS), jax.random.key(1), np.uint32([0, 3])
    engine.submit([1], key=gone)
    good = engine.submit([4, 5], key=reused)
    gone.delete()
    reused[:] = 7
    with pytest.raises(ValueError, match="request 0 is cancelled: its key"):
        engine.step()
    streams = Streams().finish(engine)
    assert list(streams) == [(good, 0)]
    assert_served(streams, good, alone(ENDLESS, [4, 5], KEY))


def test_a_request_must_fit_the_pool():
    engine = served.engine(cache_tokens=T + 8)
    engine.submit([1] * 9)
    engine.submit([1] * 10, max_lengths=T - 1)
    with pytest.raises(ValueError, match=f"cache_tokens must be at least {T + 9}"):
        engine.submit([1] * 10)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lm": small_lm.forward}, "lm must be"),
        ({"sampler": jd.BeamSearch(num_beams=2, max_new_tokens=3)}, "sampler must be"),
        ({"sampler": jd.Sampler(max_new_tokens=3, top_k=[1, 2])}, "top_k"),
        ({"sampler": jd.Sampler(max_new_tokens=3, eos_id=[EOS, V])}, "eos_id"),
        ({"slots": 0}, "slots"),
        ({"tokenizer": "gpt2"}, "tokenizer"),
        ({"drafter": jd.drafters.Lookup(2, corpus=[[1], [2]]), "slots": 2}, "corpus"),
    ],
)
def test_bad_arguments_are_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        served.engine(**given)


@jax.tree_util.register_static
class ForFourSlots(small_lm.Garbage):
    def propose(self, draft_state, sampler, state, model_state):
        return None, jnp.zeros((4, self.num_drafts), jnp.int32)


def test_a_users_drafter_is_tried_on_all_the_slots():
    served.engine(drafter=ForFourSlots(), slots=4)
    with pytest.raises(ValueError, match="drafter must propose"):
        served.engine(drafter=ForFourSlots(), slots=2)


def test_weights_in_a_closure_and_a_dropped_engine():
    def forward(params, tokens, positions, cache):
        return small_lm.forward(small_weights, tokens, positions, cache)

    small_weights = small_lm.weights()
    engine = served.engine(ENDLESS, small_lm.small_lm(forward), slots=1, max_prompt_tokens=1)
    request = engine.submit([3], key=KEY)
    assert_served(Streams().finish(engine), request, alone(ENDLESS, [3], KEY))
    dropped = weakref.ref(engine)
    gc.disable()  # a pool is too large to wait for a collection
    try:
        del engine
        assert dropped() is None
    finally:
        gc.enable()
