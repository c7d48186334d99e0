"""What the loops know of a strategy, and the options that both strategies share."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxdecode._core.checks import as_int32, as_logits, require, static_int
from jaxdecode._core.options import Ids, Option, options_of
from jaxdecode._core.placement import placed_like_rows
from jaxdecode._core.pytree import static
from jaxdecode._core.rounding import as_stored
from jaxdecode._core.types import (
    AnyArray,
    Bias,
    Flags,
    IdSets,
    Keys,
    Logits,
    Numbers,
    Prompts,
    PyTree,
    Sequences,
)
from jaxdecode._decoding import arguments
from jaxdecode._decoding.results import Generation
from jaxdecode._ffi import Implementation, check_implementation
from jaxdecode._ops.sampling.bias import BIAS, TokenBias, require_width
from jaxdecode._ops.sampling.options import VOCAB_SIZE, require_within
from jaxdecode._ops.sampling.penalties import REPETITION
from jaxdecode.constraints._launched import using
from jaxdecode.constraints._protocol import Constraint, guarded_bitmask


class StrategyState(Protocol):
    """What a loop reads between two steps. `SamplerState` and `BeamState` define the fields."""

    @property
    def tokens(self) -> Annotated[Array, "int32 [rows]"]: ...
    @property
    def step(self) -> Annotated[Array, "int32 []"]: ...
    @property
    def done(self) -> Annotated[Array, "bool [B]"]: ...
    @property
    def parents(self) -> Annotated[Array, "int32 [B, width]"]: ...
    @property
    def reorder_start(self) -> Annotated[Array, "int32 [B, width]"]: ...
    @property
    def logits_width(self) -> int: ...


State = TypeVar("State", bound=StrategyState)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """The options of both strategies. `__post_init__` turns each `Option` into an array."""

    max_new_tokens: int = static()
    eos_id: IdSets | None = Ids("eos_id").field()
    pad_id: Numbers | None = Option("pad_id", as_int32, default=0).field()
    repetition_penalty: Numbers | None = REPETITION.field()
    bias: Bias | None = BIAS.field()
    vocab_size: Numbers | None = VOCAB_SIZE.field()
    stop_sequences: Sequences | None = Ids("stop_sequences", ndim=2).field()
    constraint: Constraint | None = None
    processor: Callable[[Array, Any], Array] | None = None  # each strategy names its state
    implementation: Implementation = static(default=None)

    def __post_init__(self) -> None:
        check_implementation(self.implementation)
        arguments.check_constraint(self.constraint)
        if self.implementation is not None:
            self._set("constraint", using(self.implementation, self.constraint))
        self._set("max_new_tokens", static_int("max_new_tokens", self.max_new_tokens, 0))
        self._set("processor", arguments.as_pytree("processor", self.processor))
        for name, option in options_of(self).items():
            self._set(name, option.per_entry(getattr(self, name)))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def width(self) -> int:
        """The number of rows that each batch entry takes."""
        raise NotImplementedError

    @property
    def _parts(self) -> int:
        """Under `shard_map` or `vmap`, the number of parts of which the logits are one."""
        return 1

    @property
    def _vocab_axes(self) -> tuple[Hashable, ...]:
        return ()

    @property
    def _reads_tokens(self) -> bool:
        """Whether an option reads each row's prompt and tokens so far."""
        return self.processor is not None or self.repetition_penalty is not None

    def _array(self, name: str) -> Any:
        """An option's array, or None."""
        return getattr(self, name)

    def _per_row(self, name: str, rows: int) -> Any:
        return options_of(self)[name].for_rows(self._array(name), rows)

    def _begin(
        self, batch_size: int, logits_width: int, prompt: Prompts | None, mask: Flags | None
    ) -> tuple[Array | None, PyTree]:
        """Checks the options against the batch. Gives each row's prompt and constraint state."""
        static_int("batch_size", batch_size, 0)
        static_int("logits_width", logits_width, 1)
        for name, option in options_of(self).items():
            option.check_batch(self._array(name), batch_size)
        self._check_width(logits_width)
        ids = arguments.as_prompt(prompt, mask, batch_size)
        return self._rows_of(ids, batch_size=batch_size, logits_width=logits_width)

    def _check_width(self, width: int) -> None:
        if self.eos_id is not None:
            expected = f"below the logits' width, {width}"
            require("eos_id", self._array("eos_id"), lambda i: i < width, expected)
        if self.vocab_size is not None:
            require_within(self._array("vocab_size"), width)
        if (bias := self._array("bias")) is not None:
            require_width(bias, width if isinstance(bias, TokenBias) else width // self._parts)

    # Not jitted, so that a constraint can check its host values.
    @placed_like_rows
    def _rows_of(
        self, prompt: AnyArray | None, *, batch_size: int, logits_width: int
    ) -> tuple[Array | None, PyTree]:
        prompt, constraint_state = None if prompt is None else jnp.asarray(prompt), None
        if self.constraint is not None:
            constraint_state = self.constraint.init(
                batch_size, self.width, logits_width, prompt, self.max_new_tokens
            )
        return None if prompt is None else jnp.repeat(prompt, self.width, axis=0), constraint_state

    def _check_active(self, state: StrategyState, active: Flags | None) -> Any:
        entries = (len(state.tokens) // self.width,)
        return None if active is None else arguments.as_mask("active", active, entries)

    def _logits_width(self, state: StrategyState) -> int:
        """That of the logits which a step takes. The state has the whole vocabulary's."""
        if state.logits_width % self._parts:
            raise ValueError(
                f"vocab_axis has {self._parts} parts, which must divide the state's width, "
                f"{state.logits_width}. Outside the map, init takes the whole width"
            )
        return state.logits_width // self._parts

    def _check_logits(self, state: StrategyState, logits: Logits) -> Array:
        return checked_logits("logits", logits, (len(state.tokens), self._logits_width(state)))

    def _process(self, logits: Array, state: StrategyState) -> Array:
        if self.processor is None:
            return logits
        processed = self.processor(as_stored(logits), state)
        return checked_logits("processor's result", processed, logits.shape)

    def _bitmask(self, constraint_state: PyTree, rows: int) -> Array | None:
        if self.constraint is None:
            return None
        if (eos_id := self._per_row("eos_id", rows)) is None:
            return self.constraint.bitmask(constraint_state)
        eos_id = jnp.broadcast_to(eos_id, (rows, eos_id.shape[-1]))
        return guarded_bitmask(self.constraint, constraint_state, eos_id)

    def _complete(self, constraint_state: PyTree, rows: int) -> Array:
        """bool `[rows]`: whether the constraint has ended the row."""
        if self.constraint is None:
            return jnp.zeros(rows, bool)
        return self.constraint.done(constraint_state)

    def _is_eos(self, tokens: Array) -> Array:
        """For tokens `[B, n]`."""
        if self.eos_id is None:
            return jnp.zeros(tokens.shape, bool)
        return (tokens[..., None] == jnp.atleast_2d(self._array("eos_id"))[:, None]).any(-1)


class Strategy(Options, abc.ABC, Generic[State]):
    """All that `generate` knows of a way to decode."""

    # Whether a step can give a row another row's past, which the model's state must then follow.
    _reorders: ClassVar[bool] = False

    @abc.abstractmethod
    def init(
        self,
        batch_size: int,
        logits_width: int,
        *,
        key: Keys | None = None,
        prompt: Prompts | None = None,
        prompt_mask: Flags | None = None,
    ) -> State: ...

    @abc.abstractmethod
    def step(self, state: State, logits: Logits, active: Flags | None = None) -> State: ...

    @abc.abstractmethod
    def finalize(self, state: State) -> Generation: ...


def checked_logits(name: str, value: Logits, shape: tuple[int, ...]) -> Array:
    logits = as_logits(value, name)
    if logits.shape != shape:
        axes = "[rows, V]" if len(shape) == 2 else "[rows, tokens, V]"
        raise ValueError(f"{name} must have shape {axes} = {shape}, got {logits.shape}")
    return jnp.asarray(logits)
