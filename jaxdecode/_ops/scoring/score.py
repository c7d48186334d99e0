"""Scores given tokens under the distribution that `sample` draws from."""

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecode._core.checks import as_logits, static_flag
from jaxdecode._core.types import Bias, Bitmask, Logits, Nested, Numbers, TokenIds
from jaxdecode._ffi import Implementation, Kernel
from jaxdecode._ops.scoring import arguments, twin
from jaxdecode._ops.scoring.arguments import Score
from jaxdecode._ops.scoring.twin import SAVED, Saved

_backward_kernel = Kernel(
    "score_backward",
    results=lambda logits, **_: [logits],
    twin=twin.score_backward,
    in_place="overwrite",
)


def backward(
    results: Sequence[Array],
    cotangents: Sequence[Array | None],
    wanted: Collection[str],
    *,
    implementation: Implementation,
    top_logprobs: int,
    overwrite: bool = False,
    **operands: Array,
) -> Mapping[str, Array]:
    """`Kernel`'s backward pass. With `overwrite`, the logits' cotangent may take their place.

    The kernel gives the usual case, from `logprob` and `entropy` to the logits. JAX does the rest.
    """
    d_logprob, d_entropy = cotangents[:2]
    found = {}
    if "logits" in wanted and all(x is None for x in cotangents[SAVED:]):
        # The cut stands for the filters.
        read = {n: x for n, x in operands.items() if n not in ("top_k", "top_p", "min_p")}
        read = {"logits": read.pop("logits"), **read, **Saved(*results[:SAVED])._asdict()}
        (found["logits"],) = _backward_kernel(
            read | {"d_logprob": d_logprob, "d_entropy": d_entropy},
            results[0].ndim,
            implementation,
            overwrite=int(overwrite),
        )
    rest = {
        name: operands[name].astype(jnp.float32) for name in sorted(wanted) if name not in found
    }
    if not rest:
        return found

    def smooth(moved: dict[str, Array]) -> list[Array | None]:
        again = twin.smooth_score(results, top_logprobs=top_logprobs, **operands | moved)
        return [None if c is None else x for x, c in zip(again, cotangents, strict=True)]

    return found | jax.vjp(smooth, rest)[1](list(cotangents))[0]


kernel = Kernel(
    "score",
    results=arguments.score_shapes,
    twin=twin.score,
    smooth=twin.smooth_score,
    backward=backward,
)


def score(
    logits: Logits,
    tokens: TokenIds,
    *,
    temperature: Numbers | None = 1.0,
    top_k: Numbers | None = None,
    top_p: Numbers | None = None,
    min_p: Numbers | None = None,
    bias: Bias | None = None,
    bitmask: Bitmask | None = None,
    vocab_size: Numbers | None = None,
    kept_tokens: Nested | None = None,
    num_kept: Numbers | None = None,
    entropy: bool = False,
    top_logprobs: int = 0,
    implementation: Implementation = None,
) -> Score:
    """The log-probability of each token, under the distribution that `sample` draws from.

    The kernel reads the logits once, and its gradient reads them once more. Its result is that of
    `sample` bit for bit.

    Args:
        logits: `[..., V]` in float32, bfloat16 or float16.
        tokens: `[...]`, one id a row. A negative one is padding: its row gives 0 and has no
            gradient, whatever its logits hold.
        temperature, top_k, top_p, min_p, bias, bitmask, vocab_size: As for `sample`.
        kept_tokens: `[..., n]`, padded with -1: the ids that the sampler kept. The distribution is
            then over these and the token, and `top_k`, `top_p` and `min_p` have no effect.
        num_kept: How many the sampler kept. Where that is more than n, the best `num_kept` of these
            logits stand in for the list.
        entropy: Whether to give the entropy too. Static.
        top_logprobs: How many of the most probable tokens to list, up to 2048. Static.
        implementation: `"cuda"`, `"xla"`, or None for the kernel wherever it can run.
    """
    logits = as_logits(logits)
    operands = arguments.check_operands(
        logits,
        tokens,
        kept_tokens,
        num_kept,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        bias=bias,
        bitmask=bitmask,
        vocab_size=vocab_size,
    )
    listed = arguments.check_listed("top_logprobs", top_logprobs)
    with_entropy = static_flag("entropy", entropy)
    operands = {"logits": logits, **operands}
    results = kernel(operands, logits.ndim - 1, implementation, top_logprobs=listed)
    return arguments.as_score(results, with_entropy)
