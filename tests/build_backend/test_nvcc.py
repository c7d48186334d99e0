"""Which CUDA compilers the build accepts."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture
def check(tmp_path):
    """The build's verdict on an nvcc that names this release."""
    checked_release = runpy.run_path(Path(__file__).parents[2] / "cmake/nvcc.py")["checked_release"]

    def check(release):
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}'")
        nvcc.chmod(0o755)
        return checked_release(str(nvcc))

    return check


@pytest.mark.parametrize("release", ["11.8", "12.1", "12.4", "12.5"])
def test_a_compiler_that_may_give_wrong_tokens_is_refused(check, release):
    with pytest.raises(SystemExit, match=f"release {release}, too old .*JAXDECODE_CUDA=pypi"):
        check(release)


@pytest.mark.parametrize(("major", "minor"), [(12, 6), (12, 10), (13, 0)])
def test_a_later_compiler_is_accepted(check, major, minor):
    assert check(f"{major}.{minor}") == (major, minor)
