"""The derivative of a `Kernel` that has a backward pass of its own.

`jax.custom_vjp` would rule out forward mode. So the tangents come from a linear primitive, `push`,
which runs as the derivative of the kernel's smooth form. Reverse mode transposes it to `pull`,
which runs as the backward pass. Second derivatives go through the smooth form.

Both take the kernel's operands, its results and then their own inputs: `push` a tangent for each
moving operand, and `pull` a cotangent for each live result.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdecode._ffi import lowering
from jaxdecode._ffi.signature import Signature, reshaped, with_row_axis

# From a signature, the results and the operands to the results again.
Smooth = Callable[[Signature, Sequence[Array], Sequence[Array]], Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class _Call:
    signature: Signature
    num_results: int
    moving: tuple[int, ...]  # the operands that are differentiated
    live: tuple[int, ...]  # the results that have a tangent, or a cotangent

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first = len(self.signature.names)
        last = first + self.num_results
        return values[:first], values[first:last], values[last:]


class Derivative:
    """`backward` is as `Kernel` describes it. `context` gives it more keywords at lowering."""

    def __init__(
        self,
        name: str,
        smooth: Smooth,
        backward: Callable[..., Mapping[str, Array]],
        context: Callable[[Any, Signature], Mapping[str, object]],
    ) -> None:
        self._smooth, self._backward, self._context = smooth, backward, context
        self._push = self._define(f"{name}_push", self._plain_push, self._lower_push)
        self._pull = self._define(f"{name}_pull", self._plain_pull, self._lower_pull)

    def __call__(
        self,
        signature: Signature,
        operands: Sequence[Array],
        results: Sequence[Array],
        tangents: Mapping[int, Array],
    ) -> dict[int, Array]:
        """The tangents of the float results, from those of some operands. Both are by index."""
        live = tuple(i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.floating))
        call = _Call(signature, len(results), tuple(tangents), live)
        pushed = self._push.bind(*operands, *results, *tangents.values(), call=call)
        return dict(zip(live, pushed, strict=True))

    def _define(
        self, name: str, plain: Callable[..., list[Array]], lower: Callable[..., Any]
    ) -> Primitive:
        primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(jax.disable_jit(False)(jax.jit(primitive.bind, static_argnames="call")))
        primitive.def_abstract_eval(functools.partial(self._abstract_eval, primitive))
        batching.primitive_batchers[primitive] = functools.partial(self._batch, primitive)
        ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive, plain)
        ad.primitive_transposes[primitive] = functools.partial(self._transpose, primitive)
        mlir.register_lowering(primitive, lower)
        return primitive

    def _abstract_eval(self, primitive: Primitive, *avals: Any, call: _Call) -> list[Any]:
        operands, results, _ = call.split(avals)
        like, which = (results, call.live) if primitive is self._push else (operands, call.moving)
        return [reshaped(like[i], like[i].shape) for i in which]

    def _batch(
        self, primitive: Primitive, arrays: Sequence[Array], axes: Sequence[Any], *, call: _Call
    ) -> tuple[Sequence[Array], list[int]]:
        arrays = with_row_axis(arrays, axes)
        size = next(len(x) for x, axis in zip(arrays, axes, strict=True) if axis is not None)

        def spread(x: Array) -> Array:
            return jnp.broadcast_to(x, (size, *x.shape[1:]))

        operands, results, inputs = map(list, call.split(arrays))
        if primitive is self._push:
            # An operand that the map shares stays shared, so its cotangent is summed as it is made.
            for j, i in enumerate(call.moving):
                operands[i], inputs[j] = jnp.broadcast_arrays(operands[i], inputs[j])
        else:
            operands = [spread(x) if i in call.moving else x for i, x in enumerate(operands)]
            inputs = list(map(spread, inputs))
        call = dataclasses.replace(call, signature=call.signature.with_row_axis())
        outputs = primitive.bind(*operands, *map(spread, results), *inputs, call=call)
        return outputs, [0] * len(outputs)

    def _transpose(
        self, primitive: Primitive, cotangents: Sequence[Any], *values: Any, call: _Call
    ) -> list[Any]:
        operands, results, inputs = call.split(values)
        taken, given = ("moving", "live") if primitive is self._push else ("live", "moving")
        linear = [j for j, x in enumerate(inputs) if ad.is_undefined_primal(x)]
        known = [j for j, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
        outputs: dict[int, Array] = {}
        if known:
            kept: dict[str, Any] = {
                taken: tuple(getattr(call, taken)[j] for j in linear),
                given: tuple(getattr(call, given)[j] for j in known),
            }
            other = self._pull if primitive is self._push else self._push
            arrays = *operands, *results, *(cotangents[j] for j in known)
            bound = other.bind(*arrays, call=dataclasses.replace(call, **kept))
            outputs = dict(zip(linear, bound, strict=True))
        return [None] * (len(values) - len(inputs)) + [outputs.get(j) for j in range(len(inputs))]

    def _linearised(
        self, arrays: Sequence[Array], call: _Call
    ) -> tuple[Callable[..., list[Array]], list[Array], Sequence[Array]]:
        """The live results as a function of the moving operands, those operands, and the inputs."""
        operands, results, inputs = call.split(arrays)

        def function(*moved: Array) -> list[Array]:
            new = dict(zip(call.moving, moved, strict=True))
            arrays = [new.get(i, x) for i, x in enumerate(operands)]
            again = self._smooth(call.signature, results, arrays)
            return [again[i] for i in call.live]

        return function, [operands[i] for i in call.moving], inputs

    def _plain_push(self, *arrays: Array, call: _Call) -> list[Array]:
        function, moving, tangents = self._linearised(arrays, call)
        return jax.jvp(function, moving, list(tangents))[1]

    def _plain_pull(self, *arrays: Array, call: _Call) -> list[Array]:
        function, moving, cotangents = self._linearised(arrays, call)
        return list(jax.vjp(function, *moving)[1](list(cotangents)))

    def _lower_push(self, ctx: Any, *values: Any, call: _Call) -> Any:
        return lowering.inline(functools.partial(self._plain_push, call=call), ctx, values)

    def _lower_pull(self, ctx: Any, *values: Any, call: _Call) -> Any:
        signature = call.signature
        wanted = tuple(signature.names[i] for i in call.moving)

        def pull(*arrays: Array) -> list[Array]:
            operands, results, inputs = call.split(arrays)
            given = dict(zip(call.live, inputs, strict=True))
            found = self._backward(
                results,
                [given.get(i) for i in range(len(results))],
                wanted,
                **signature.keywords(signature.broadcast_first(operands)),
                **self._context(ctx, signature),
            )
            return [_summed_like(found[signature.names[i]], operands[i]) for i in call.moving]

        return lowering.inline(pull, ctx, values)


def _summed_like(x: Array, like: Array) -> Array:
    shared = tuple(axis for axis, size in enumerate(like.shape) if size != x.shape[axis])
    return (x.sum(shared, keepdims=True) if shared else x).astype(like.dtype)


def _jvp(
    primitive: Primitive,
    plain: Callable[..., list[Array]],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    call: _Call,
) -> tuple[Sequence[Array], Sequence[Array]]:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def function(moved: dict[int, Array]) -> list[Array]:
        return plain(*(moved.get(i, x) for i, x in enumerate(primals)), call=call)

    slopes = jax.jvp(function, [{i: primals[i] for i in moving}], [moving])[1]
    return primitive.bind(*primals, call=call), slopes
