"""Runs each test against both implementations, and skips the CUDA half without a GPU."""

import os

# Parallel workers share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


def pytest_runtest_setup(item):
    # On a GPU with no extension these tests run, and fail.
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param
