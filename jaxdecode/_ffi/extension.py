"""The compiled extension: whether it is there, whether it fits this jaxlib, and its handlers."""

import functools
import importlib
import importlib.util
import re
import warnings
from typing import Literal

import jax
import jaxlib.version

_MODULE = "jaxdecode._ffi._cuda"
_MISSING = (
    "jaxdecode was installed without its CUDA kernels, because no nvcc was found. "
    "Reinstall it with nvcc on the PATH"
)

# Only absence is tolerated: an extension that is there and fails to import is a broken build.
module = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None

_targets: list[str] = []


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def problem() -> str | None:
    """Why the kernels cannot be used in this process, or None if they can."""
    if module is None:
        return _MISSING
    if _release(module.jaxlib_version) > _release(jaxlib.version.__version__):
        return (
            f"jaxdecode's CUDA kernels were built against jaxlib {module.jaxlib_version}, but "
            f"jaxlib {jaxlib.version.__version__} is installed. Upgrade jaxlib or rebuild jaxdecode"
        )
    return None


def register(name: str) -> str:
    """Registers the handler `name` with XLA, and returns its custom call's target."""
    target = f"jaxdecode_{name}"
    _targets.append(target)
    # A handler built on newer headers than jaxlib's would stop JAX's whole backend from starting.
    if module is not None and problem() is None:
        jax.ffi.register_ffi_target(target, module.handlers[name], platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return target


@functools.cache
def _warn_missing() -> None:
    warnings.warn(f"{_MISSING}. Until then it runs as pure JAX, which is slower.", stacklevel=2)


def usable(*, required: bool) -> bool:
    """Whether a GPU program can call the kernels. Where it cannot, this warns once or raises."""
    if module is None and not required:
        _warn_missing()
        return False
    if reason := problem():
        raise RuntimeError(f'{reason}, or pass implementation="xla".')
    return True


def default_implementation() -> Literal["cuda", "xla"]:
    """What `implementation=None` runs on JAX's default backend."""
    on_nvidia = "cuda" in jax.devices()[0].client.platform_version.lower()
    return "cuda" if on_nvidia and problem() is None else "xla"


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` serialise jaxdecode's custom calls."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in _targets]
