"""Holds XLA to the rounding that a program asks for."""

from jax import Array, lax


def as_stored(x: Array) -> Array:
    """`x` as a kernel would read it from memory.

    On a GPU, XLA skips a rounding to 16 bits if the value is then widened. That can change a token.
    """
    return lax.optimization_barrier(x) if x.dtype.itemsize == 2 else x
