"""The demo models beside Transformers, as `record_transformers.py` recorded it."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("safetensors")

from support.checkpoints import (
    NEW_TOKENS,
    PROMPTS,
    PYTHIA,
    RECORD,
    SMOLLM,
    TINY,
    TINY_PROMPTS,
    write_checkpoint,
)

import jaxdecode as jd
from jaxdecode.demo import Model, Tokenizer

RECORDED = json.loads(RECORD.read_text())
load = functools.cache(Model.load)


def padded(rows, side="left"):
    length = max(map(len, rows))
    fill = [[-1] * (length - len(row)) for row in rows]
    return np.array([f + r if side == "left" else r + f for f, r in zip(fill, rows, strict=True)])


def tiny_model(folder, name, **options):
    write_checkpoint(folder, TINY[name], RECORDED[name]["shapes"], shards=3)
    return Model.load(folder, **options)


@jax.jit
def decode(model, strategy, cache, logits, key):
    layout = {"state_axes": cache.axes, "cache_start": cache.start}
    return jd.generate(strategy, model.step, cache, logits, key=key, **layout)


@jax.jit
def replay(model, cache, logits, tokens):
    """The logits `[B, T, V]` from which each of `tokens [B, T]` would be drawn."""
    steps = jnp.arange(tokens.shape[1] - 1)
    _, later = jax.lax.scan(lambda c, t: model.step(c, tokens[:, t], t), cache, steps)
    return jnp.concatenate([logits[None], later]).swapaxes(0, 1)


def assert_logits_match(model, rows, atol, side="left"):
    start = model.prefill(padded([row["prompt"] for row in rows], side), NEW_TOKENS)
    tokens = np.maximum(padded([row["tokens"] for row in rows], "right"), 0)
    for row, logits in zip(rows, np.asarray(replay(model, *start, tokens), "f"), strict=True):
        expected = np.array(row["logits"])
        np.testing.assert_allclose(logits[: len(expected), row["probes"]], expected, atol=atol)


def assert_greedy_matches(name, implementation):
    model, tokenizer, rows = load(name), Tokenizer.load(name), RECORDED[name]["rows"]
    prompt = tokenizer.encode(PROMPTS)
    np.testing.assert_array_equal(prompt, padded([row["prompt"] for row in rows]))
    greedy = jd.Sampler(
        max_new_tokens=NEW_TOKENS,
        temperature=0,
        eos_id=tokenizer.eos_id,
        implementation=implementation,
    )
    out = jax.device_get(
        decode(model, greedy, *model.prefill(prompt, NEW_TOKENS), jax.random.key(0))
    )
    for b, row in enumerate(rows):
        length = out.lengths[b]
        assert out.tokens[b, :length].tolist() == row["tokens"]
        np.testing.assert_allclose(out.raw_logprobs[b, :length], row["logprobs"], atol=1e-3)
    return [tokenizer.decode(out.tokens[b, : out.lengths[b]]) for b in range(len(rows))]


@pytest.mark.parametrize("name", TINY)
def test_sharded_checkpoints_give_transformers_logits_with_either_padding(tmp_path, name):
    model = tiny_model(tmp_path, name)
    for side in ("left", "right"):
        assert_logits_match(model, RECORDED[name]["rows"], atol=1e-4, side=side)


@pytest.mark.parametrize("name", ["llama3", "sequential_neox"])
def test_hidden_states_and_the_head_give_transformers_logits(tmp_path, name):
    model, rows = tiny_model(tmp_path, name), RECORDED[name]["rows"]
    hidden = model.hidden(padded([row["prompt"] + row["tokens"][:-1] for row in rows]))
    for row, logits in zip(rows, np.asarray(hidden) @ np.asarray(model.head).T, strict=True):
        expected = np.array(row["logits"])
        np.testing.assert_allclose(logits[-len(expected) :, row["probes"]], expected, atol=1e-4)
    with pytest.raises(ValueError, match="tokens must fit"):
        model.hidden(np.zeros((1, model.config.max_positions + 1), np.int32))


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama3", "bfloat16"), ("sequential_neox", "float16")]
)
def test_half_precision_stays_close(tmp_path, name, dtype):
    model = tiny_model(tmp_path, name, dtype=dtype)
    start = model.prefill(padded(TINY_PROMPTS), NEW_TOKENS)
    assert {x.dtype.name for x in jax.tree.leaves((model, start))} == {dtype, "bool"}
    # Logits reach about 4, and each of a few dozen operations rounds once.
    assert_logits_match(model, RECORDED[name]["rows"], atol=32 * float(jnp.finfo(dtype).eps))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", [PYTHIA, SMOLLM])
def test_real_checkpoints_give_transformers_logits(name):
    assert_logits_match(load(name), RECORDED[name]["rows"], atol=2e-3)


@pytest.mark.slow
@pytest.mark.hub
def test_pythia_greedy_equals_transformers(implementation):
    texts = assert_greedy_matches(PYTHIA, implementation)
    assert texts == [row["text"] for row in RECORDED[PYTHIA]["rows"]]


@pytest.mark.slow
@pytest.mark.hub
def test_smollm_greedy_equals_transformers_and_answers():
    assert assert_greedy_matches(SMOLLM, None)[0] == "The capital of France is Paris."


@pytest.mark.gpu
@pytest.mark.hub
def test_pythia_samples_through_the_kernel_as_pure_jax_does():
    model = load(PYTHIA)
    start = model.prefill(Tokenizer.load(PYTHIA).encode(PROMPTS), NEW_TOKENS)
    results = {}
    for implementation in (None, "xla"):
        sampler = jd.Sampler(
            max_new_tokens=NEW_TOKENS, temperature=0.9, top_p=0.9, implementation=implementation
        )
        compiled = decode.lower(model, sampler, *start, jax.random.key(0)).compile()
        # The first token is drawn in the entry computation, and the others in the loop's body.
        called, entry = compiled.as_text().split("\nENTRY ")
        assert " while(" in entry
        assert ('custom_call_target="jaxdecode_sample"' in called) == (implementation is None)
        outs = [compiled(model, sampler, *start, jax.random.key(seed)) for seed in range(4)]
        results[implementation] = np.stack([out.tokens for out in outs])
    np.testing.assert_array_equal(results[None], results["xla"])
    assert len(np.unique(results[None], axis=0)) == 4


def test_beams_keep_their_own_cache(tmp_path, implementation):
    """Replaying a hypothesis alone, with no reordering, must give the search's own numbers."""
    model = tiny_model(tmp_path, "llama3")
    start = model.prefill(padded(TINY_PROMPTS), NEW_TOKENS)
    search = jd.BeamSearch(num_beams=3, max_new_tokens=NEW_TOKENS, implementation=implementation)
    out = jax.device_get(decode(model, search, *start, None))
    for n in range(3):
        logits = np.asarray(replay(model, *start, out.tokens[:, n]), np.float64)
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        expected = np.take_along_axis(logprobs, out.tokens[:, n, :, None], -1)[..., 0]
        np.testing.assert_allclose(out.logprobs[:, n], expected, atol=1e-4)


def test_a_step_takes_the_weights_as_arguments_and_does_not_copy_the_cache(tmp_path):
    model = tiny_model(tmp_path, "llama3")
    cache, _ = jax.eval_shape(lambda: model.prefill(np.zeros((4, 8), int), 2000))
    call = jax.jit(lambda step, *arguments: step(*arguments), donate_argnums=1)
    memory = call.lower(model.step, cache, np.zeros(4, np.int32), 0).compile().memory_analysis()
    leaf_bytes = 4 * cache.layers[0][0].size
    assert memory.temp_size_in_bytes < leaf_bytes
    assert memory.alias_size_in_bytes >= 4 * leaf_bytes
    weight_bytes = sum(x.nbytes for x in jax.tree.leaves(model))
    assert memory.argument_size_in_bytes - memory.alias_size_in_bytes >= weight_bytes


def test_random_weights_follow_their_key():
    first, again, other = (
        Model.random(TINY["sequential_neox"], jax.random.key(seed)).weights for seed in (0, 0, 1)
    )
    jax.tree.map(np.testing.assert_array_equal, first, again)
    assert not np.array_equal(first["head"]["weight"], other["head"]["weight"])
    assert not np.array_equal(first["head"]["weight"], first["embedding"]["weight"])


@pytest.mark.parametrize("bad_row", [[-1] * 7, [1, 2, 3, 40, 5, 6, 7]])
def test_a_bad_prompt_spoils_its_own_row_alone(tmp_path, bad_row):
    model = tiny_model(tmp_path, "llama3")
    _, logits = model.prefill(np.array([bad_row, TINY_PROMPTS[1]]), NEW_TOKENS)
    row = RECORDED["llama3"]["rows"][1]
    assert np.isnan(logits[0]).all()
    np.testing.assert_allclose(np.asarray(logits)[1, row["probes"]], row["logits"][0], atol=1e-4)


def test_logits_are_nan_once_the_cache_is_full(tmp_path):
    model = tiny_model(tmp_path, "llama3")
    start = model.prefill(padded(TINY_PROMPTS), NEW_TOKENS)
    logits = np.asarray(replay(model, *start, np.ones((2, NEW_TOKENS + 2), int)))
    assert np.isfinite(logits[:, :-1]).all()
    assert np.isnan(logits[:, -1]).all()


@pytest.mark.parametrize(
    ("prompt", "max_new_tokens", "message"),
    [
        ([1, 2], 4, r"prompt must be token ids \[B, L\]"),
        ([[1.0]], 4, "got float32"),
        (np.zeros((1, 0), int), 4, "not empty"),
        ([[1, 2]], -1, "max_new_tokens must be 0 or more"),
        ([[1, 2]], 2047, "2048 positions"),
    ],
)
def test_prefill_names_a_bad_argument(tmp_path, prompt, max_new_tokens, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(tmp_path, "linear_rope").prefill(prompt, max_new_tokens)


def test_extend_gives_what_steps_give_with_each_row_at_its_own_place(tmp_path):
    model = tiny_model(tmp_path, "linear_rope")
    cache, first = model.prefill([[-1, 5, 6], [7, 8, 9]], 5)
    tokens = np.array([[1, 2, 3, 4, 5, 6], [9, 8, 7, 6, 5, 4]])
    expected = replay(model, cache, first, tokens)[:, 1:]
    extend = jax.jit(lambda model, *inputs: model.extend(*inputs))
    # Row 0's last two tokens stand for rejected drafts, and row 1 then runs past the cache.
    cache, _ = extend(model, cache, np.array([[1, 20, 21], [9, 8, 7]]), np.array([0, 0]))
    _, logits = extend(model, cache, np.array([tokens[0, 1:4], tokens[1, 3:]]), np.array([1, 3]))
    np.testing.assert_allclose(logits[0], expected[0, 1:4], atol=1e-4)
    np.testing.assert_allclose(logits[1, :2], expected[1, 3:], atol=1e-4)
    assert np.isnan(logits[1, 2]).all()


@pytest.mark.hub
@pytest.mark.slow
def test_smollm_gives_the_same_text_with_speculation():
    model, tokenizer = load(SMOLLM), Tokenizer.load(SMOLLM)
    texts = ["the quick brown fox jumps over the lazy dog", "a cat sat on the old red mat"]
    prompt = tokenizer.encode([f"Repeat this: {text}" for text in texts])
    assert prompt[1, 0] == -1
    sampler = jd.Sampler(max_new_tokens=20, temperature=0.7, top_p=0.9, eos_id=tokenizer.eos_id)
    cache, logits = model.prefill(prompt, 20 + 4)
    shared = {"key": jax.random.key(0), "prompt": prompt}
    shared |= {"state_axes": cache.axes, "cache_start": cache.start}
    expected = jd.generate(sampler, model.step, cache, logits, **shared)
    out = jd.speculate(
        sampler, model.extend, cache, logits, drafter=jd.drafters.Lookup(4), **shared
    )
    np.testing.assert_array_equal(out.tokens, expected.tokens)
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-3)
    assert out.model_calls < expected.lengths.max() - 1
