"""Gradients with respect to every float argument, against each operation's plain JAX form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from support.meshes import make_mesh, place
from support.operations import OPERATIONS, assert_agree, each_operation, reference, stack

each_differentiable = each_operation(lambda operation: operation.plain)


def loss(result):
    """Weighs each finite float of a result differently, and not linearly."""
    leaves = [x for x in jax.tree.leaves(result) if x.dtype == np.float32]
    weights = [np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) for x in leaves]
    finite = (jnp.where(jnp.isfinite(x), x, 0) for x in leaves)
    return sum((jnp.sin(x) * w).sum() for x, w in zip(finite, weights, strict=True))


def of_floats(function, inputs):
    """The loss as a function of the float inputs, and those inputs."""
    floats = {name: x for name, x in inputs.items() if x.dtype == np.float32}
    return lambda floats: loss(function(inputs | floats)), floats


def gradient(function, inputs):
    scalar, floats = of_floats(function, inputs)
    return jax.grad(scalar)(floats)


@functools.cache
def plain_gradient(name):
    operation = OPERATIONS[name]

    @jax.jit
    def compiled(result, inputs):
        return gradient(lambda x: operation.plain(result, **x, **operation.static), inputs)

    return lambda inputs: jax.device_get(compiled(reference(name)(inputs), inputs))


def assert_close(actual, expected):
    """A shared argument's gradient is a long sum, so its error scales with the largest term."""
    scales = {name: max(1, np.abs(x).max()) for name, x in expected.items()}
    assert_agree(
        *({n: np.asarray(x[n]) / np.float32(scales[n]) for n in x} for x in (actual, expected))
    )


@pytest.mark.slow
@each_differentiable
def test_reverse_mode_under_vmap_and_forward_mode(name, implementation):
    operation = OPERATIONS[name]
    call, batches = operation.bound(implementation), [operation.inputs(seed) for seed in range(2)]
    expected = [plain_gradient(name)(inputs) for inputs in batches]
    first = next(iter(operation.arguments))
    assert np.abs(expected[0][first]).max() > 0.01

    @jax.jit
    def both(batches, inputs, direction):
        scalar, floats = of_floats(call, inputs)
        slope = jax.jvp(lambda x: scalar(floats | {first: x}), [floats[first]], [direction])[1]
        return jax.vmap(functools.partial(gradient, call))(batches), slope

    direction = expected[0][first]
    gradients, slope = both(stack(batches), batches[0], direction)
    assert_close(gradients, stack(expected))
    np.testing.assert_allclose(slope, np.square(direction, dtype=np.float64).sum(), rtol=1e-5)


@pytest.mark.slow
@each_differentiable
def test_on_an_explicit_mesh(name, implementation):
    operation, mesh = OPERATIONS[name], make_mesh(AxisType.Explicit, implementation)
    inputs = operation.inputs()
    with jax.set_mesh(mesh):
        run = jax.jit(functools.partial(gradient, operation.bound(implementation)))
        got = run(place(inputs, mesh, operation.specs()))
    assert_close(got, plain_gradient(name)(inputs))


@each_operation(lambda operation: operation.plain and operation.local)
def test_through_shard_map(name, implementation):
    operation, mesh = OPERATIONS[name], make_mesh(AxisType.Auto, implementation)
    inputs, call = operation.inputs(), operation.mapped(implementation, mesh)
    got = jax.jit(functools.partial(gradient, call))(place(inputs, mesh, operation.specs()))
    assert_close(got, plain_gradient(name)(inputs))
