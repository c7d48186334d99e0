"""What `score` and `score_hidden` share: the checks of their arguments, and their result."""

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxdecode._core.checks import align, as_int32, as_padded_ids, require, static_int
from jaxdecode._core.options import Option
from jaxdecode._core.placement import run_sharded, spec_of
from jaxdecode._core.pytree import pytree
from jaxdecode._core.types import AnyArray, Bias, Nested, Numbers, TokenIds
from jaxdecode._ops.scoring.twin import SAVED
from jaxdecode._ops.split.axis import Split
from jaxdecode._ops.split.options import check_options, whole_width

MAX_LISTED = 2048  # the kernels sort this many in one block
_NUM_KEPT = Option("num_kept", as_int32, lambda n: n >= 0, "zero or more", off=0)


@pytree(result=True)
class Score:
    """What `score` and `score_hidden` return. A field that was not asked for is None.

    Attributes:
        logprob: The token's log-probability. It is `-inf` if the token is not kept, 0 on padding
            and NaN in an invalid row.
        entropy: That of the kept tokens, in nats. It is 0 on padding and NaN in an invalid row.
        top_tokens: The most probable tokens in rank order, and then -1.
        top_logprobs: Their log-probabilities, and then `-inf`.
        num_kept: The number of kept tokens, which comes with `top_tokens`.
    """

    logprob: Annotated[Array, "float32 [...]"]
    entropy: Annotated[Array, "float32 [...]"] | None = None
    top_tokens: Annotated[Array, "int32 [..., n]"] | None = None
    top_logprobs: Annotated[Array, "float32 [..., n]"] | None = None
    num_kept: Annotated[Array, "int32 [...]"] | None = None


def score_shapes(top_logprobs: int, **_: object) -> list[ShapeDtypeStruct]:
    """The kernel's results: `Saved`, then `top_tokens`, `top_logprobs` and `num_kept`."""
    number, count = ShapeDtypeStruct((), jnp.float32), ShapeDtypeStruct((), jnp.int32)
    listed = [ShapeDtypeStruct((top_logprobs,), dtype) for dtype in (jnp.int32, jnp.float32)]
    return [number] * (SAVED - 1) + [count] + ([*listed, count] if top_logprobs else [])


def as_score(results: Sequence[Array], entropy: int) -> Score:
    return Score(results[0], results[1] if entropy else None, *results[SAVED:])


def check_listed(name: str, count: int | None) -> int:
    """The length of a list of the best tokens. None is 0."""
    return 0 if count is None else static_int(name, count, 0, MAX_LISTED)


def check_operands(
    split: Split | None,
    logits: AnyArray,
    tokens: TokenIds,
    kept_tokens: Nested | None,
    num_kept: Numbers | None,
    **settings: Bias | None,
) -> dict[str, AnyArray | None]:
    """The kernel's operands after `logits`, of which only the shape and dtype are read."""
    rows, width = logits.shape[:-1], whole_width(split, logits)
    ids = as_int32("tokens", tokens)
    # Broadcasting would hide a token that is paired with the wrong row.
    if ids.shape not in (rows, ()):
        raise ValueError(f"tokens must have one id for each of the rows {rows}, got {ids.shape}")
    _require_ids("tokens", ids, width)
    operands = {
        "tokens": align("tokens", ids, rows),
        **check_options(split, logits, **settings),
        "kept_tokens": None,
        "num_kept": _NUM_KEPT.per_row(num_kept, rows),
    }
    if kept_tokens is None:
        if num_kept is not None:
            raise ValueError("num_kept needs kept_tokens, the list whose full length it gives")
        return operands
    listed = align("kept_tokens", as_padded_ids("kept_tokens", kept_tokens), rows, 1)
    if not listed.shape[-1]:
        raise ValueError(f"kept_tokens must have shape [..., n] with n > 0, got {listed.shape}")
    _require_ids("kept_tokens", listed, width)
    given = operands["tokens"], listed
    specs = [_row_spec(*given), spec_of(listed)[:-1]]
    ids, listed = run_sharded(_tidied, specs, *given, width=width)
    replaced = dict.fromkeys(("top_k", "top_p", "min_p"))
    return operands | replaced | {"tokens": ids, "kept_tokens": listed}


def _require_ids(name: str, ids: AnyArray, width: int) -> None:
    require(name, ids, lambda i: i < width, f"ids below {width}, or negative for padding")


def _row_spec(tokens: AnyArray, listed: AnyArray) -> tuple[object, ...]:
    return spec_of(tokens) if any(spec_of(tokens)) else spec_of(listed)[:-1]


def _tidied(tokens: Array, listed: Array, *, width: int) -> list[Array]:
    """Lists each id once, and makes a row invalid if it lists one past the vocabulary."""
    listed = jax.lax.sort(listed, is_stable=False)
    tokens = jnp.where((listed[..., -1] >= width) & (tokens >= 0), width, tokens)
    before = jnp.pad(listed[..., :-1], [(0, 0)] * tokens.ndim + [(1, 0)], constant_values=-1)
    return [tokens, jnp.where(listed == before, -1, listed)]
