"""`apply_penalties` on each part of a vocabulary."""

from collections.abc import Mapping

from jax import Array

from jaxdecode._core.checks import align
from jaxdecode._core.types import AnyArray, PyTree
from jaxdecode._ffi import Implementation
from jaxdecode._ops.sampling.penalties import apply_penalties
from jaxdecode._ops.split.axis import Split


def penalise(
    split: Split | None,
    logits: Array,
    history: Mapping[str, Array | None],
    penalties: Mapping[str, AnyArray],
    implementation: Implementation,
) -> Array:
    """For logits `[rows, V]`. `history` has the global ids `generated` and `prompt`."""

    def on_part(operands: dict[str, PyTree]) -> list[Array]:
        if split is not None:
            # An id outside the part is then padding, or past its end.
            offset = split.index() * operands["logits"].shape[-1]
            operands |= {n: operands[n] - offset for n in history if operands[n] is not None}
        return [apply_penalties(**operands, implementation=implementation)]

    values = {name: align(name, x, logits.shape[:1]) for name, x in penalties.items()}
    operands = {"logits": logits, **history, **values}
    if split is None:
        return on_part(operands)[0]
    return split.run(on_part, operands, 1, {"logits": -1}, gives_logits=True)[0]
