"""Runs each test against both implementations, and skips the CUDA half without a GPU."""

import os
import shutil

# Parallel workers share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite("support")

# An example that meets a new shape waits for the compiler.
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
# `--hypothesis-profile long` tries many more examples, new each time.
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=1500, derandomize=False, print_blob=True
)


def pytest_runtest_setup(item):
    # On a GPU with no extension these tests run, and fail.
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def nvcc():
    return shutil.which("nvcc") or pytest.skip("needs nvcc")
