"""Models for the whole-loop benchmarks: real shapes with seeded weights, and a trivial one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxdecode.demo import Cache, Model

EOS_ID = 1
# With this deviation, top-p keeps about a thousand tokens, as on a broad step of a real model.
_LOGIT_DEVIATION = 3.0


def _llama(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict:
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "initializer_range": hidden**-0.5,
    }


SMOLLM = _llama(49152, 576, 1536, 30, 9, 3)
LLAMA_1B = _llama(128256, 2048, 8192, 16, 32, 8)
LLAMA_8B = _llama(128256, 4096, 14336, 32, 32, 8)
TINY_LLAMA = _llama(512, 32, 64, 1, 4, 2)
TRIVIAL_VOCAB = 151936


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """The trivial model: it looks its logits up, and has no state."""

    logits: Array

    def step(self, state: None, tokens: Array, step: Array) -> tuple[None, Array]:
        return state, self.logits[(tokens + step) % len(self.logits)]

    def extend(self, state: None, tokens: Array, start: Array) -> tuple[None, Array]:
        return self.step(state, tokens, start[:, None] + jnp.arange(tokens.shape[1]))


def repeat_logits(
    state: tuple[Array, Array], tokens: Array, step: Array
) -> tuple[tuple[Array, Array], Array]:
    """A model that costs nothing. It still reads its inputs, and adds them up in its state.

    Otherwise XLA would drop the kernels that make them. An unconstrained step would then have too
    few to be captured as a CUDA graph, and would be slower than a constrained one.
    """
    logits, total = state
    # The barrier stops XLA from hoisting work on unchanging logits out of the loop.
    logits, total = jax.lax.optimization_barrier((logits, total + tokens + step))
    return (logits, total), logits


def seeded_logits(rows: int, vocab: int, dtype: DTypeLike, seed: int) -> Array:
    logits = _LOGIT_DEVIATION * np.random.default_rng(seed).standard_normal((rows, vocab), "f")
    logits[:, EOS_ID] = 0  # far too unlikely to come, so that every loop runs to its end
    return jax.device_put(logits.astype(dtype))


def seeded_llama(config: dict, dtype: DTypeLike) -> Model:
    """A model whose logits are distributed as `seeded_logits` are."""
    model = Model.random(config, jax.random.key(0), dtype=dtype)
    weights = {
        "norm": {"weight": _LOGIT_DEVIATION * model.weights["norm"]["weight"]},
        "embedding": {"weight": model.weights["embedding"]["weight"].at[EOS_ID].set(0)},
    }
    return dataclasses.replace(model, weights=model.weights | weights)


def seeded_cache(model: Model, rows: int, prompt_length: int, room: int) -> Cache:
    """Noise in place of a prefill."""
    config, slots = model.config, prompt_length + room
    shape = (rows, config.num_kv_heads, slots, config.head_size)
    keys = [jax.random.key(i) for i in range(2 * config.num_layers)]
    noise = [jax.random.normal(key, shape, model.dtype) for key in keys]
    layers = list(zip(noise[::2], noise[1::2], strict=True))
    return Cache(layers, jax.device_put(np.ones((rows, slots), bool)), prompt_length)


def with_shared_prompt(cache: Cache) -> Cache:
    """The same slots, as `prefill` gives them with `share_prompt=True`."""

    def part(slots: slice) -> tuple[list, Array]:
        return jax.tree.map(lambda x: x[:, :, slots], cache.layers), cache.mask[:, slots]

    prompt = Cache(*part(slice(cache.start)), cache.start)
    return Cache(*part(slice(cache.start, None)), 0, prompt)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Weights, cache, results and scratch."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return held - memory.alias_size_in_bytes + memory.temp_size_in_bytes
