"""The settings that every test runs under, and the fixture that gives both implementations."""

import gc
import os
import shutil

import jax
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")
pytest_plugins = ["pytester", "support.skips"]

# Parallel workers share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)

# On a CPU the tests spend most of their time compiling, and these flags cut that by up to three
# quarters. To compile as users do, set XLA_FLAGS to an empty string.
if not shutil.which("nvidia-smi"):
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(50_000)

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


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Keeps earlier tests' programs from slowing later ones, and from filling the memory."""
    if nextitem is None or nextitem.path == item.path:
        return
    if nextitem.path.parent != item.path.parent:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def nvcc():
    return shutil.which("nvcc") or pytest.skip("needs nvcc")
