"""`python -m jaxdecode`: what is installed, and which implementation will run."""

import platform

import jax
import jaxlib.version

import jaxdecode
from jaxdecode._ffi import extension


def main() -> None:
    built = extension.module
    toolkit, driver = extension.cuda_versions()
    # Only the extension can ask the driver.
    cuda = {"toolkit": toolkit, "driver": driver} if toolkit else {}
    report = {
        "jaxdecode": jaxdecode.__version__,
        "python": platform.python_version(),
        "jax": f"{jax.__version__} (jaxlib {jaxlib.version.__version__})",
        "devices": ", ".join(f"{d.platform}:{d.id} ({d.device_kind})" for d in jax.devices()),
        "architectures": built.architectures if built else "none",
        **{name: extension.cuda_name(version) for name, version in cuda.items()},
        "kernels": extension.problem() or "ready",
        "implementation": jaxdecode.default_implementation(),
    }
    for name, value in report.items():
        print(f"{name:15} {value}")


if __name__ == "__main__":
    main()
