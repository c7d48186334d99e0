"""The rollout engine of docs/integrations.md, beside Tunix's own in a real `RLCluster`."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.examples import ROOT, blocks, require

import jaxdecode as jd

tunix = require("tunix")
nnx, optax = require("flax.nnx"), require("optax")
qwen3 = require("tunix.models.qwen3.model")

# Tunix uses parts of Flax and JAX that they have deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
PROMPTS = ["3 4 5 6", "7", "8 9", "10 11 12"]
GREEDY = tunix.RolloutConfig(
    max_tokens_to_generate=8,
    max_prompt_length=6,
    kv_cache_size=16,
    top_p=None,
    return_logprobs=True,
)


class Tokenizer:
    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return 0

    def bos_id(self):
        return 1

    def eos_id(self):
        return 2


def weights(model, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x * 0 + np.float32(rng.normal(size=x.shape)), nnx.state(model))


@pytest.fixture(scope="module")
def recipe():
    (code,) = [x for x in blocks(ROOT / "docs" / "integrations.md") if "class Rollout" in x]
    names = {"jax": jax, "jd": jd}
    exec(code, names)
    return names


@pytest.fixture(scope="module")
def clusters(recipe):
    sizes = {"vocab_size": 16, "embed_dim": 16, "hidden_dim": 16, "head_dim": 8}
    config = qwen3.ModelConfig(
        num_layers=1, num_heads=2, num_kv_heads=1, rope_theta=100, norm_eps=1e-6, **sizes
    )
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:2], (-1, 1)), ("fsdp", "tp"))

    def cluster(engine):
        with jax.set_mesh(mesh):
            model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
            nnx.update(model, weights(model, 0))
        settings = tunix.ClusterConfig(
            role_to_mesh=dict.fromkeys(tunix.Role, mesh),
            rollout_engine=engine,
            rollout_config=GREEDY,
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.1), eval_every_n_steps=1
            ),
        )
        return tunix.RLCluster(actor=model, tokenizer=Tokenizer(), cluster_config=settings)

    return cluster(recipe["Rollout"]), cluster("vanilla")


def assert_same(ours, theirs):
    assert ours.text == theirs.text
    assert (ours.left_padded_prompt_tokens == theirs.left_padded_prompt_tokens).all()
    assert (ours.prompt_lengths == theirs.prompt_lengths).all()
    assert [x.tolist() for x in ours.tokens] == [x.tolist() for x in theirs.tokens]
    assert_allclose(np.concatenate(ours.logprobs), np.concatenate(theirs.logprobs), atol=1e-4)


def test_greedy_rollouts_are_tunixs_after_each_update_of_the_weights(clusters):
    texts, lengths = set(), set()
    for seed in (1, 2, 3):
        for cluster in clusters:
            cluster.rollout.update_params(weights(cluster.rollout.model(), seed))
        ours, theirs = (cluster.generate(PROMPTS) for cluster in clusters)
        assert_same(ours, theirs)
        texts.add(tuple(ours.text))
        lengths.update(map(len, ours.tokens))
    assert clusters[0].rollout.roll_out._cache_size() == 1
    assert len(texts) == 3 and min(lengths) < max(lengths) == 8


def test_prompts_as_ids(clusters):
    ids = [[1, 0, 5], [3], [4, 4], [1, 9, 9, 9]]
    assert_same(*(cluster.generate(None, prompt_token_ids=ids) for cluster in clusters))


def test_sampled_rollouts_carry_the_trainers_log_probabilities(clusters):
    config = dataclasses.replace(GREEDY, temperature=3.0, top_p=0.9, top_k=8, seed=5)
    engine = clusters[0].rollout
    out, again = engine.generate(PROMPTS, config), engine.generate(PROMPTS, config)
    assert out.text != again.text

    completions = np.array([np.pad(row, (0, 8 - len(row))) for row in out.tokens])
    tokens = np.concatenate([out.left_padded_prompt_tokens, completions], 1)
    real = np.arange(14) >= 6 - out.prompt_lengths[:, None]
    visible = real[:, None] & np.tri(14, dtype=bool)
    model = engine.model()
    logits, _ = jax.jit(lambda: model(tokens, real.cumsum(1) - 1, None, visible))()
    expected = np.asarray(jax.nn.log_softmax(logits[:, 5:-1] / 3))
    for row, ids, logprobs in zip(expected, out.tokens, out.logprobs, strict=True):
        assert_allclose(logprobs, row[np.arange(len(ids)), ids], atol=1e-4)
