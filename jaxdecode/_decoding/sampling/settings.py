"""A `Sampler`'s options, which its docstring describes."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxdecode._core.checks import as_int32, static_int
from jaxdecode._core.options import Ids, Option
from jaxdecode._core.pytree import static
from jaxdecode._core.types import IdSets, Numbers
from jaxdecode._decoding.strategy import Options
from jaxdecode._ops.sampling.decay import DECAY, MINIMUM
from jaxdecode._ops.sampling.options import MIN_P, TEMPERATURE, TOP_K, TOP_P
from jaxdecode._ops.sampling.penalties import FREQUENCY, PRESENCE

_MAX_LENGTHS = Option("max_lengths", as_int32, lambda n: n >= 0, "zero or more", off=2**31 - 1)


class Record(NamedTuple):
    """What is kept of each token beside its id: its shape, and what stands after a row's end."""

    shape: tuple[int, ...] = ()
    dtype: DTypeLike = np.float32
    fill: float = 0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Settings(Options):
    num_samples: int | None = static(default=None)
    temperature: Numbers | None = TEMPERATURE.field()
    top_k: Numbers | None = TOP_K.field()
    top_p: Numbers | None = TOP_P.field()
    min_p: Numbers | None = MIN_P.field()
    top_p_decay: Numbers | None = DECAY.field()
    top_p_min: Numbers | None = dataclasses.replace(MINIMUM, default=1e-6).field()
    top_p_reset_id: IdSets | None = Ids("top_p_reset_id").field()
    presence_penalty: Numbers | None = PRESENCE.field()
    frequency_penalty: Numbers | None = FREQUENCY.field()
    max_lengths: Numbers | None = _MAX_LENGTHS.field()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_samples is not None:
            self._set("num_samples", static_int("num_samples", self.num_samples, 1))
        if self.top_p_decay is not None and self.top_p is None:
            self._set("top_p", np.ones((), np.float32))

    @property
    def width(self) -> int:
        """The number of rows that each batch entry takes."""
        return self.num_samples or 1

    @property
    def _records(self) -> dict[str, Record]:
        """By the name of the field of `Generation` that each fills."""
        return {"logprobs": Record(), "raw_logprobs": Record()}
