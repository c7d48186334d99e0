"""Runs a function on the parts of a vocabulary, under `vmap` with an axis name."""

import jax
import jax.numpy as jnp
import numpy as np

AXIS = "vocab"


def in_parts(x, parts, axis=-1):
    """`[parts, ...]`, with `axis` split into equal, consecutive parts."""
    return jnp.stack(jnp.split(x, parts, axis))


def over_parts(function, parts, *arrays, axis=-1):
    """`function` of each part of `arrays`. Its result must be the same on all of them."""
    mapped = jax.vmap(function, axis_name=AXIS, out_axes=None)
    return mapped(*(in_parts(x, parts, axis) for x in arrays))


def assert_alike(actual, expected, tolerance=2e-5):
    """Equal integers, and floats that differ by no more than the order of a sum explains."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(want.dtype, jnp.floating):
            got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)
