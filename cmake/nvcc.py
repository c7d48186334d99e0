"""Chooses the CUDA compiler. As a script, prints the major version of the installed toolkit."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

# The oldest that passes the tests. 12.1 and 12.4 put a warp's reduction in the wrong register,
# and give wrong tokens.
OLDEST = (12, 6)
_WAYS_OUT = (
    "Set CUDACXX to the path of nvcc {}.{} or later, JAXDECODE_CUDA=pypi to build with PyPI's, "
    "or JAXDECODE_CUDA=0 to install without the kernels."
).format(*OLDEST)
_IN_SITE_PACKAGES = "nvidia/cu13/bin/nvcc"


def installed() -> str | None:
    """The nvcc of this machine's CUDA toolkit."""
    if named := os.environ.get("CUDACXX"):
        if found := shutil.which(named):
            return found
        raise SystemExit(f"jaxdecode: CUDACXX is {named}, which is not a program. {_WAYS_OUT}")
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which(f"{home}/bin/nvcc") or shutil.which("nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def source() -> str | None:
    """Where nvcc comes from: "toolkit", "pypi", or None for a pure-Python install."""
    wanted = os.environ.get("JAXDECODE_CUDA", "")
    if wanted not in ("", "0", "1", "pypi"):
        raise SystemExit(f"jaxdecode: JAXDECODE_CUDA must be 0, 1 or pypi, got {wanted!r}.")
    if wanted == "0":
        return None
    if wanted != "pypi" and installed():
        return "toolkit"
    # pip's isolation hides site-packages from sys.path, but not from sysconfig. uv's hides both.
    if wanted == "pypi" or Path(sysconfig.get_path("platlib"), _IN_SITE_PACKAGES).exists():
        return "pypi"
    if wanted == "1":
        raise SystemExit(f"jaxdecode: JAXDECODE_CUDA=1, but no nvcc was found. {_WAYS_OUT}")
    return None


def from_pypi() -> str:
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "jaxdecode: PyPI's nvcc is not installed. Build with isolation, "
            "or run `pip install --group nvcc` first."
        ) from None
    return str(package.locate_file(_IN_SITE_PACKAGES))


def checked_release(nvcc: str) -> tuple[int, int]:
    """The CUDA release of `nvcc`, which must be able to compile the kernels."""
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not (match := re.search(r"release (\d+)\.(\d+)", banner)):
        raise SystemExit(f"jaxdecode: `{nvcc} --version` names no CUDA release. {_WAYS_OUT}")
    release = int(match[1]), int(match[2])
    if release < OLDEST:
        raise SystemExit(f"jaxdecode: {nvcc} is {match[0]}, too old for the kernels. {_WAYS_OUT}")
    return release


if __name__ == "__main__":
    if toolkit := installed():
        print(checked_release(toolkit)[0])
