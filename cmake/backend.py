"""The build backend: scikit-build-core, told whether there are kernels to compile.

A wheel's tag and its build requirements are fixed before CMake runs, so CMake cannot decide this.
Without nvcc the wheel is py3-none-any, and building it needs no CMake, compiler or jaxlib.
"""

import functools
import os
import tomllib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nvcc
from scikit_build_core import build

Settings = dict[str, Any] | None

_PURE = {"wheel.cmake": "false", "wheel.py-api": "py3"}


def _requirements(hook: Callable[..., list[str]], config_settings: Settings = None) -> list[str]:
    source = nvcc.source()
    if source is None:
        return hook(_PURE | (config_settings or {}))
    groups = tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]
    compiler = groups["nvcc"] if source == "pypi" else []
    return [*hook(config_settings), *groups["bindings"], *groups["headers"], *compiler]


def _choose_compiler() -> dict[str, str]:
    source = nvcc.source()
    if source is None:
        print("jaxdecode: building as pure Python, without the CUDA kernels")
        return _PURE
    compiler = nvcc.installed() if source == "toolkit" else nvcc.from_pypi()
    release = nvcc.checked_release(compiler)
    print("jaxdecode: building the kernels with {}, release {}.{}".format(compiler, *release))
    os.environ["CUDACXX"] = compiler
    if source == "pypi":
        # nvcc looks for its libraries in lib64, and PyPI has them in lib.
        libraries = [str(Path(compiler).parents[1] / "lib"), os.environ.get("LIBRARY_PATH")]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    # A build folder keeps the compiler that it first saw, whatever CUDACXX says later.
    identity = zlib.crc32(f"{compiler} {release}".encode())
    return {"build-dir": f"build/{{wheel_tag}}-{identity:08x}"}


def _build(
    hook: Callable[..., str], folder: str, config_settings: Settings = None, *rest: Any, **more: Any
) -> str:
    return hook(folder, _choose_compiler() | (config_settings or {}), *rest, **more)


build_sdist = build.build_sdist
build_wheel = functools.partial(_build, build.build_wheel)
build_editable = functools.partial(_build, build.build_editable)
prepare_metadata_for_build_wheel = functools.partial(_build, build.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = functools.partial(
    _build, build.prepare_metadata_for_build_editable
)
get_requires_for_build_wheel = functools.partial(_requirements, build.get_requires_for_build_wheel)
get_requires_for_build_editable = functools.partial(
    _requirements, build.get_requires_for_build_editable
)
