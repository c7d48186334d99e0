"""What a strategy returns."""

import dataclasses
import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.pytree import register_result


class FinishReason(enum.IntEnum):
    """Why a sequence ended. Where several reasons hold, EOS wins, then STOP, then LENGTH."""

    RUNNING = 0
    EOS = 1
    LENGTH = 2
    STOP = 3
    INVALID = 4


@register_result
@dataclasses.dataclass(frozen=True)
class Generation:
    """Generated sequences. `...` is `B`, or `B, N` for beams and for `num_samples`.

    Attributes:
        tokens: int32 `[..., T]`. The generated tokens alone, EOS included, then `pad_id`.
        lengths: int32 `[...]`.
        logprobs: float32 `[..., T]`, 0 on padding.
        raw_logprobs: float32 `[..., T]`, the model's own. None for beam search.
        scores: float32 `[...]`. The summed `logprobs`, length-normalised for beam search.
        finish_reason: int32 `[...]`, values of `FinishReason`.
        model_state: From `generate`, the state after the last model call. With beams it belongs to
            the beams then live, not to the sequences returned.
    """

    tokens: Array
    lengths: Array
    logprobs: Array
    raw_logprobs: Array | None
    scores: Array
    finish_reason: Array
    model_state: Any = None


def reason_for(*, eos: Any, stop: Any, length: Any, invalid: Any = False) -> Array:
    """The `FinishReason` of each sequence, from boolean arrays that broadcast together."""
    reason: Any = np.int32(FinishReason.RUNNING)
    for holds, code in (
        (length, FinishReason.LENGTH),
        (stop, FinishReason.STOP),
        (eos, FinishReason.EOS),
        (invalid, FinishReason.INVALID),
    ):
        reason = jnp.where(holds, np.int32(code), reason)
    return reason


def is_running(reason: Array) -> Array:
    return reason == np.int32(FinishReason.RUNNING)
