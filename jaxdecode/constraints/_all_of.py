"""Several constraints at once."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdecode._core.pytree import pytree
from jaxdecode._ops.sampling.options import as_bitmask
from jaxdecode.constraints._protocol import Builtin, Constraint


@pytree
class AllOf:
    """Allows the tokens that all of `constraints` allow.

    A row is done once one of them is, provided that no pattern, schema, grammar or choice among
    the others is left half written.
    """

    constraints: tuple[Constraint, ...]

    def __init__(self, *constraints: Constraint) -> None:
        if not constraints:
            raise ValueError("AllOf needs at least one constraint, got none")
        self.constraints = ()
        for i, item in enumerate(constraints):
            if not isinstance(item, Constraint) or isinstance(item, type):
                raise TypeError(f"AllOf's argument {i} must be a constraint, got {item!r:.60}")
            self.constraints += item.constraints if isinstance(item, AllOf) else (item,)

    def init(
        self, batch_size: int, width: int, logits_width: int, prompt: Any, max_new_tokens: int
    ) -> tuple[Any, ...]:
        """See `Constraint.init`."""
        sizes = (batch_size, width, logits_width, prompt, max_new_tokens)
        return tuple(constraint.init(*sizes) for constraint in self.constraints)

    def _with(self, state: tuple[Any, ...]) -> list[tuple[Constraint, Any]]:
        return list(zip(self.constraints, state, strict=True))

    def bitmask(self, state: tuple[Any, ...]) -> Array:
        """See `Constraint.bitmask`."""
        masks = [as_bitmask(constraint.bitmask(own)) for constraint, own in self._with(state)]
        words = min(mask.shape[-1] for mask in masks)  # Tokens beyond a short mask are banned.
        signed = (lax.bitcast_convert_type(mask[..., :words], jnp.int32) for mask in masks)
        return functools.reduce(operator.and_, signed)

    def advance(self, state: tuple[Any, ...], tokens: Array) -> tuple[Any, ...]:
        """See `Constraint.advance`."""
        return tuple(constraint.advance(own, tokens) for constraint, own in self._with(state))

    def done(self, state: tuple[Any, ...]) -> Array:
        """See `Constraint.done`."""
        parts = self._with(state)
        ends = []
        for i, (constraint, own) in enumerate(parts):
            if isinstance(constraint, Builtin) and type(constraint)._done is Builtin._done:
                continue  # It is never done, and asking a Grammar would cost a callback.
            others = parts[:i] + parts[i + 1 :]
            agreed = (
                other._run("_may_stop", its) for other, its in others if isinstance(other, Builtin)
            )
            ends.append(functools.reduce(operator.and_, agreed, constraint.done(own)))
        return functools.reduce(operator.or_, ends) if ends else parts[0][0].done(parts[0][1])
