"""The check of registers and spills, on a small kernel that nvcc really compiles."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# 1024 threads in each of two blocks leave 32 registers, too few for 64 values at once.
SOURCE = """
namespace project {
namespace {
template <int kCount>
__global__ void __launch_bounds__(1024, 2) Reverse(volatile float* x) {
  float held[kCount];
  for (int i = 0; i < kCount; ++i) held[i] = x[i];
  for (int i = 0; i < kCount; ++i) x[i] = held[kCount - 1 - i];
}
}
void* kernels[] = {(void*)Reverse<2>, (void*)Reverse<64>};
}
"""


def compile_with_report(nvcc, source, target):
    launcher = [sys.executable, ROOT / "cmake/record_ptxas.py"]
    command = [*launcher, nvcc, "-arch=sm_90", "-cubin", source, "-o", target]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def built_checkout(nvcc, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    objects = root / "build/tag/CMakeFiles/_cuda.dir/ffi_src"
    for folder in (objects, root / "ffi_src", root / "scripts"):
        folder.mkdir(parents=True)
    (root / "ffi_src/reverse.cu").write_text(SOURCE)
    done = compile_with_report(nvcc, root / "ffi_src/reverse.cu", objects / "reverse.cu.o")
    assert (done.returncode, done.stderr) == (0, "")
    return root


@pytest.fixture
def checkout(built_checkout, tmp_path):
    return shutil.copytree(built_checkout, tmp_path / "checkout")


def check(checkout, budgets):
    lines = [f'"{name}" = {{registers = {r}, spills = {s}}}' for name, (r, s) in budgets.items()]
    (checkout / "scripts/budgets.toml").write_text("\n".join(lines))
    command = [sys.executable, ROOT / "scripts/budgets.py", checkout]
    return subprocess.run(command, capture_output=True, text=True)


def test_kernels_within_their_budgets_pass(checkout):
    done = check(checkout, {"Reverse": (32, 0), "Reverse<64>": (32, 1000)})
    assert done.returncode == 0, done.stderr
    assert "Reverse<2>" in done.stdout


@pytest.mark.parametrize(
    ("budgets", "fault"),
    [
        ({"Reverse": (32, 0)}, "Reverse<64> is over its budget of spills"),
        ({"Reverse": (24, 1000)}, "Reverse<64> is over its budget of registers: 32 > 24"),
        ({"Reverse<64>": (32, 1000)}, "Reverse<2> has no budget"),
        ({"Reverse": (32, 1000), "Gone": (32, 0)}, "Gone has a budget, but was not built"),
    ],
)
def test_a_fault_fails_by_name(checkout, budgets, fault):
    done = check(checkout, budgets)
    assert done.returncode == 1
    assert fault in done.stderr


def test_a_source_that_was_not_built_fails(checkout):
    (checkout / "ffi_src/new.cu").touch()
    done = check(checkout, {"Reverse": (32, 1000)})
    assert done.returncode == 1
    assert "new.cu has not been built" in done.stderr


def test_the_recorder_passes_on_a_compilers_error(nvcc, tmp_path):
    (tmp_path / "broken.cu").write_text("#error no good")
    done = compile_with_report(nvcc, tmp_path / "broken.cu", tmp_path / "broken.o")
    assert done.returncode != 0
    assert "no good" in done.stderr
