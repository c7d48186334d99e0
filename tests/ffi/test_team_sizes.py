"""The size of a row's team, on a mock card that refuses some sizes of cluster."""

import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "ffi_src"


@pytest.fixture(scope="module")
def planner(nvcc, tmp_path_factory):
    program = tmp_path_factory.mktemp("planner") / "plan_teams"
    mock = Path(__file__).with_name("plan_teams.cc")
    flags = ["-std=c++17", "-x", "c++", "--cudart=none", "--no-device-link", "-I", SOURCES]
    real = SOURCES / "kernels/selection/team_launch.cu"
    subprocess.run([nvcc, *flags, mock, real, "-o", program], check=True)
    return program


@pytest.mark.parametrize(
    ("rows", "refused", "size"),
    [
        (1, [], 16),
        (32, [], 8),
        (1, range(9, 17), 8),
        (1, [3], 16),
        (32, [8], 7),
        (1, range(2, 17), 1),
    ],
)
def test_a_refused_size_is_passed_over(planner, rows, refused, size):
    printed = subprocess.check_output([planner, str(rows), *map(str, refused)], text=True)
    assert printed.split() == ["0", str(size), "0"]
