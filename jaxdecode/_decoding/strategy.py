"""What `Sampler` and `BeamSearch` share: their common options, and being a pytree."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecode._core.checks import Parameter, as_int32, as_logits, require, static_int
from jaxdecode._core.placement import placed_like_rows
from jaxdecode._decoding import arguments
from jaxdecode._decoding.arguments import Option
from jaxdecode._decoding.rows import per_row
from jaxdecode._ffi import Implementation, check_implementation
from jaxdecode._ops.sampling.options import VOCAB_SIZE
from jaxdecode._ops.sampling.penalties import REPETITION


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Strategy:
    """A pytree whose fields are leaves, but for those named in `_STATIC`."""

    max_new_tokens: int
    eos_id: Any = None
    pad_id: Any = 0
    repetition_penalty: Any = None
    bias: Any = None
    vocab_size: Any = None
    constraint: Any = None
    processor: Callable[[Array, Any], Array] | None = None
    implementation: Implementation = None

    _STATIC: ClassVar[tuple[str, ...]] = ("max_new_tokens", "implementation")
    _OPTIONS: ClassVar[dict[str, Option]] = {
        "eos_id": arguments.id_set("eos_id"),
        "pad_id": Option(Parameter("pad_id", as_int32).check),
        "repetition_penalty": arguments.renamed(REPETITION, "repetition_penalty"),
        "bias": arguments.BIAS,
        "vocab_size": Option(VOCAB_SIZE.check),
    }

    def __post_init__(self) -> None:
        check_implementation(self.implementation)
        arguments.check_constraint(self.constraint)
        self._set("max_new_tokens", static_int("max_new_tokens", self.max_new_tokens, 0))
        self._set("processor", arguments.as_pytree("processor", self.processor))
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name, option in self._OPTIONS.items():
            value = getattr(self, name)
            self._set(name, option.normalise(name, defaults[name] if value is None else value))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @classmethod
    def _children(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name not in cls._STATIC]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in self._children()]
        return children, tuple(getattr(self, name) for name in self._STATIC)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Iterable[Any]) -> Self:
        # JAX passes placeholders and batched values here, which the checks would refuse.
        self = object.__new__(cls)
        for name, value in zip((*cls._STATIC, *cls._children()), (*static, *children), strict=True):
            self._set(name, value)
        return self

    @property
    def width(self) -> int:
        """The number of rows that each batch entry takes."""
        raise NotImplementedError

    def _per_row(self, name: str) -> Any:
        return per_row(getattr(self, name), self.width, self._OPTIONS[name].core_ndim)

    def _begin(
        self, batch_size: int, logits_width: int, prompt: Any, prompt_mask: Any
    ) -> tuple[Array | None, Any]:
        """Checks the options against the batch. Gives each row's prompt and constraint state."""
        static_int("batch_size", batch_size, 0)
        static_int("logits_width", logits_width, 1)
        for name, option in self._OPTIONS.items():
            option.check_batch(name, getattr(self, name), batch_size)
        width = f"the logits' width, {logits_width}"
        if self.eos_id is not None:
            require("eos_id", self.eos_id, lambda i: i < logits_width, f"below {width}")
        if self.vocab_size is not None:
            require("vocab_size", self.vocab_size, lambda n: n <= logits_width, f"at most {width}")
        if self.bias is not None and self.bias.shape[-1] != logits_width:
            raise ValueError(f"bias must have {width}, got shape {self.bias.shape}")

        prompt = arguments.as_prompt(prompt, prompt_mask, batch_size)
        return self._rows_of(prompt, batch_size=batch_size, logits_width=logits_width)

    # Not jitted, so that a constraint can check its host values.
    @placed_like_rows
    def _rows_of(
        self, prompt: Array | None, *, batch_size: int, logits_width: int
    ) -> tuple[Array | None, Any]:
        constraint_state = None
        if self.constraint is not None:
            constraint_state = self.constraint.init(
                batch_size, self.width, logits_width, prompt, self.max_new_tokens
            )
        if prompt is None or (self.repetition_penalty is None and self.processor is None):
            return None, constraint_state
        return jnp.repeat(prompt, self.width, axis=0), constraint_state

    def _check_step(self, state: Any, logits: Any, active: Any) -> tuple[Array, Any]:
        rows = len(state.tokens)
        logits = _checked_logits("logits", logits, (rows, state.logits_width))
        if active is not None:
            active = arguments.as_mask("active", active, (rows // self.width,))
        return logits, active

    def _process(self, logits: Array, state: Any) -> Array:
        if self.processor is None:
            return logits
        return _checked_logits("processor's result", self.processor(logits, state), logits.shape)

    def _bitmask(self, constraint_state: Any) -> Array | None:
        return None if self.constraint is None else self.constraint.bitmask(constraint_state)

    def _complete(self, constraint_state: Any, rows: int) -> Array:
        """bool `[rows]`: whether the constraint has ended the row."""
        if self.constraint is None:
            return jnp.zeros(rows, bool)
        return self.constraint.done(constraint_state)

    def _is_eos(self, tokens: Array) -> Array:
        """For tokens `[B, n]`."""
        if self.eos_id is None:
            return jnp.zeros(tokens.shape, bool)
        return (tokens[..., None] == jnp.atleast_2d(self.eos_id)[:, None]).any(-1)


def _checked_logits(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    logits = as_logits(value, name)
    if logits.shape != shape:
        raise ValueError(f"{name} must have shape [rows, V] = {shape}, got {logits.shape}")
    return jnp.asarray(logits)
