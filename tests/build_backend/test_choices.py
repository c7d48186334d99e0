"""The cards that a build is for, and the jaxlib whose headers it takes."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("chosen", "release", "expected"),
    [
        ("", "12.6", "80-real;86-real;90"),
        ("", "12.8", "80-real;86-real;90;100-real;120-real"),
        ("80;90", "13.0", "80;90"),
    ],
)
def test_the_architectures(tmp_path, chosen, release, expected):
    script = tmp_path / "print.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        macro(enable_language)
          set(CMAKE_CUDA_COMPILER_VERSION {release})
        endmacro()
        include("{ROOT}/cmake/Cuda.cmake")
        message(STATUS "${{CMAKE_CUDA_ARCHITECTURES}}")
    """)
    environment = os.environ | {"CUDAARCHS": chosen}
    printed = subprocess.check_output(["cmake", "-P", script], env=environment, text=True)
    assert printed == f"-- {expected}\n"


@pytest.mark.parametrize(
    ("python", "oldest_wheel"),
    [("3.11", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1"), ("3.16", "0.12.9")],
)
def test_every_python_gets_headers_that_it_can_install(python, oldest_wheel):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    requirements = map(Requirement, groups["headers"])
    (chosen,) = (r for r in requirements if r.marker.evaluate({"python_version": python}))
    assert oldest_wheel in chosen.specifier
