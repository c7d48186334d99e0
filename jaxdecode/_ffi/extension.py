"""The compiled extension: whether it is there, whether it can run here, and its handlers."""

import functools
import importlib
import importlib.util
import re
import warnings
from typing import Any, Literal

import jax
import jaxlib.version

_MODULE = "jaxdecode._ffi._cuda"
_MISSING = (
    "jaxdecode was installed without its CUDA kernels. For an NVIDIA GPU, reinstall it with nvcc "
    "on the PATH, or with JAXDECODE_CUDA=pypi to fetch one"
)

# Only absence is tolerated: an extension that is there and fails to import is a broken build.
module = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None

_targets: list[str] = []


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _nvidia_cards() -> list[Any]:
    return [d for d in jax.local_devices() if "cuda" in d.client.platform_version.lower()]


def has_tensor_cores() -> bool:
    """Whether JAX's cards are NVIDIA's, and multiply bfloat16."""
    return min((_release(card.compute_capability) for card in _nvidia_cards()), default=[]) >= [8]


def _mismatch() -> str | None:
    """Why the extension does not fit this jaxlib. This starts no backend, so it suits an import."""
    if module is not None and _release(module.jaxlib_version) > _release(
        jaxlib.version.__version__
    ):
        return (
            f"jaxdecode's CUDA kernels were built against jaxlib {module.jaxlib_version}, but "
            f"jaxlib {jaxlib.version.__version__} is installed. Upgrade jaxlib or rebuild jaxdecode"
        )
    return None


def cuda_versions() -> tuple[int, int]:
    """The CUDA of the build, and the newest that the driver supports: 12010 is 12.1, and 0 none."""
    if module is None:
        return 0, 0
    return module.cuda_version, module.driver_version()


def cuda_name(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}" if version else "none"


def _old_driver() -> str | None:
    built, driver = cuda_versions()
    # A driver runs code from any toolkit of its own major version.
    major = driver // 1000
    if not major or major >= built // 1000:
        return None
    rebuild = f" or rebuild jaxdecode with an nvcc of CUDA {major}" if major >= 12 else ""
    return (
        f"jaxdecode's CUDA kernels were built with {cuda_name(built)}, but the NVIDIA driver "
        f"supports only {cuda_name(driver)}. Update the driver{rebuild}"
    )


def _code_for(architectures: str, capability: str) -> set[str]:
    """The kinds of code in a build for these CMake architectures that may run on such a card."""
    major, minor = _release(capability)[:2]
    kinds = set()
    for architecture in architectures.split():
        number, _, kind = architecture.partition("-")
        if not number.isdigit():  # "native" and the like, where only a launch can tell
            kinds.add("machine")
        elif int(number) <= 10 * major + minor:
            # Machine code serves the rest of its own major version, and PTX every later card.
            if kind != "virtual" and int(number) // 10 == major:
                kinds.add("machine")
            if kind != "real":
                kinds.add("ptx")
    return kinds


def _no_code(architectures: str, capabilities: list[str]) -> str | None:
    # Among mixed cards, the kernels stay on for those that have code.
    kinds = set().union(*(_code_for(architectures, each) for each in capabilities))
    built, driver = cuda_versions()
    has = f"this machine has compute capability {' and '.join(capabilities)}"
    flag = f"CUDAARCHS='{';'.join(capabilities).replace('.', '')}'"
    if not kinds:
        return (
            f"jaxdecode's CUDA kernels were built for {architectures}, but {has}. "
            f"Rebuild with {flag}"
        )
    # A driver compiles no PTX from a later toolkit than its own, even of the same major version.
    if kinds == {"ptx"} and 0 < driver < built:
        return (
            f"jaxdecode's CUDA kernels were built for {architectures} and {has}, so the driver "
            f"must compile their PTX. That needs {cuda_name(built)}, but it supports only "
            f"{cuda_name(driver)}. Update the driver or rebuild with {flag}"
        )
    return None


def _absence() -> str | None:
    """Why there are no kernels for this machine's cards."""
    cards = _nvidia_cards()
    for card in cards:
        if _release(card.compute_capability) < [8]:
            return (
                f"jaxdecode's CUDA kernels need compute capability 8.0 or later, but this "
                f"{card.device_kind} has {card.compute_capability}. Use a newer card"
            )
    if module is None:
        return _MISSING
    if not cards:
        return None
    capabilities = sorted({card.compute_capability for card in cards})
    return _old_driver() or _no_code(module.architectures, capabilities)


def problem() -> str | None:
    """Why the kernels cannot be used in this process, or None if they can."""
    return _absence() or _mismatch()


def register(name: str) -> str:
    """Registers the handler `name` with XLA, and returns its custom call's target."""
    target = f"jaxdecode_{name}"
    _targets.append(target)
    # A handler built on newer headers than jaxlib's would stop JAX's whole backend from starting.
    if module is not None and not _mismatch():
        jax.ffi.register_ffi_target(target, module.handlers[name], platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return target


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason}. Until then jaxdecode runs as pure JAX, which is slower.", stacklevel=2
    )


def usable(*, required: bool) -> bool:
    """Whether a GPU program can call the kernels. Where it cannot, this warns once or raises."""
    if not required and (reason := _absence()):
        _warn_once(reason)
        return False
    if reason := problem():
        raise RuntimeError(f'{reason}, or pass implementation="xla".')
    return True


def default_implementation() -> Literal["cuda", "xla"]:
    """What `implementation=None` runs on JAX's default backend.

    Example:
        >>> jd.default_implementation() in ("cuda", "xla")
        True
    """
    return "cuda" if _nvidia_cards() and problem() is None else "xla"


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` serialise jaxdecode's custom calls.

    - The process that loads the program must import the same version of jaxdecode, which registers
      the kernels. A program exported with `implementation="xla"` holds none.
    - With `platforms=("cpu", "cuda")`, one export holds the kernels and their twins.
    - `serialize()` needs the `flatbuffers` package. A serialised program may return a `Sample`,
      `Score`, `BeamCandidates` or `Generation`. It cannot take a strategy, so close over that.
    - Symbolic dimensions are not supported.
    - `on_token` and `Grammar` call back to the host, and cannot be exported.

    Example:
        >>> best = jax.jit(lambda x: jd.top_k(x, 1)[1])
        >>> x = jnp.array([1.0, 3.0, 2.0])
        >>> jax.export.export(best, disabled_checks=jd.export_checks())(x).call(x).tolist()
        [1]
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in _targets]
