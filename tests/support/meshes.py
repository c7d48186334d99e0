"""Meshes over the four virtual CPU devices, or over the GPUs that there are."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

each_axis_type = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def make_mesh(axis_type, implementation="xla"):
    devices = jax.devices(None if implementation == "cuda" else "cpu")
    count = 4 if len(devices) >= 4 else 1
    return jax.make_mesh((count,), ("rows",), (axis_type,), devices=devices[:count])


def make_grid(axis_type):
    """Two by two, for a model that is split as well as its batch."""
    return jax.make_mesh((2, 2), ("rows", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def assert_sharded(tree, mesh, spec):
    for leaf in jax.tree.leaves(tree):
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, spec), leaf.ndim), leaf.sharding
