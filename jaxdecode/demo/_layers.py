"""What the architectures are made of: linear layers, and rotary attention over a KV cache."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxdecode as jd
from jaxdecode.demo._config import Config

Weights = dict[str, Any]
# Gives the tensor that a checkpoint stores under a name, which must have this shape.
Reader = Callable[[str, tuple[int, ...]], Array]
# One layer's keys and values, each [rows, kv_heads, slots, head_size]. With the heads ahead of
# the slots, both products of attention are batched matmuls on the cache as it lies.
KeysValues = tuple[Array, Array]


def read_affine(read: Reader, name: str, shape: tuple[int, ...], bias: bool) -> Weights:
    """The weights of a linear layer, `[outputs, inputs]`, or of a norm, `[features]`."""
    weights = {"weight": read(f"{name}.weight", shape)}
    if bias:
        weights["bias"] = read(f"{name}.bias", shape[:1])
    return weights


def linear(weights: Weights, x: Array) -> Array:
    y = jnp.einsum("...i,oi->...o", x, weights["weight"])
    return y + weights["bias"] if "bias" in weights else y


def unit_rms(x: Array, eps: float) -> Array:
    """`x` in float32, scaled so that its features have a root mean square of 1."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention for a run of new tokens."""

    slot: Array | int  # where the first new token goes in the cache: in all rows, or `[rows]`
    visible: Array  # bool [rows, tokens, slots]
    cos: Array  # [rows, tokens, 1, rotating pairs]
    sin: Array
    # Keys and values that an entry's rows share, at batch B, and their mask `[B, slots]`.
    prompt: tuple[KeysValues, Array] | None = None

    @classmethod
    def at(cls, config: Config, slot: Array | int, positions: Array, mask: Array) -> "Attention":
        """For tokens at `positions [rows, tokens]`. `mask [rows, slots]` is False on padding."""
        own_slot = jnp.reshape(slot, (-1, 1)) + jnp.arange(positions.shape[1])[None]
        causal = jnp.arange(mask.shape[1])[None, None] <= own_slot[:, :, None]
        frequencies = jnp.array(config.rotary_frequencies, jnp.float32)
        angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
        return cls(slot, mask[:, None] & causal, jnp.cos(angles), jnp.sin(angles))

    def after(self, prompt: KeysValues, mask: Array) -> "Attention":
        """The same for a layer whose cache follows a shared prompt."""
        return dataclasses.replace(self, prompt=(prompt, mask))

    def __call__(self, q: Array, k: Array, v: Array, past: KeysValues) -> tuple[Array, KeysValues]:
        """`[rows, tokens, heads, head_size]` in; the heads joined, and the new cache, out."""
        keys, values = self._write(past[0], self._rotate(k)), self._write(past[1], v)
        rows, tokens, _, size = q.shape
        if self.prompt is not None:
            shared, mask = self.prompt
            mixed = jd.shared_attention(
                self._rotate(q), *shared, keys, values, self.slot, prompt_mask=mask
            )
            return mixed.reshape(rows, tokens, -1), (keys, values)
        # Query heads that share a key head become one matmul, so the cache is not repeated.
        q = self._rotate(q).reshape(rows, tokens, keys.shape[1], -1, size)
        scores = jnp.einsum("btkgd,bksd->bktgs", q, keys, preferred_element_type=jnp.float32)
        # Finite, because a padding token sees nothing and must not put NaN in the cache.
        scores = jnp.where(self.visible[:, None, :, None], scores * size**-0.5, -1e30)
        mixed = jnp.einsum("bktgs,bksd->btkgd", jax.nn.softmax(scores).astype(v.dtype), values)
        return mixed.reshape(rows, tokens, -1), (keys, values)

    def _write(self, cache: Array, new: Array) -> Array:
        new = new.swapaxes(1, 2)
        if not jnp.ndim(self.slot):
            return lax.dynamic_update_slice_in_dim(cache, new, self.slot, axis=2)

        def write(past: Array, x: Array, slot: Array | int) -> Array:
            slots = slot + jnp.arange(len(x))
            return past.at[slots].set(x, mode="drop", unique_indices=True, indices_are_sorted=True)

        # Mapped over the heads too, or XLA would transpose the cache to put the slots before them.
        return jax.vmap(jax.vmap(write, (0, 0, None)))(cache, new, self.slot)

    def _rotate(self, x: Array) -> Array:
        pairs = self.cos.shape[-1]
        a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        parts = [a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest]
        return jnp.concatenate(parts, axis=-1).astype(x.dtype)
