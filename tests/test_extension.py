"""What happens when the extension is there, missing, too new or broken, or the card is too old."""

import importlib.machinery
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxdecode as jd
from jaxdecode._ffi import extension

built = pytest.mark.skipif(extension.module is None, reason="needs the CUDA extension")

MISSING = 'sys.modules["jaxdecode._ffi._cuda"] = None'
OLD_CARD = """
from types import SimpleNamespace
client = SimpleNamespace(platform_version="PJRT C API\\ncuda 13000")
card = SimpleNamespace(client=client, device_kind="Tesla T4", compute_capability="7.5")
jax.local_devices = lambda: [card]
"""
PRELUDE = """
import runpy, sys, warnings
import jax, numpy as np, pytest

def lower_for_cuda(op, **options):
    traced = jax.jit(lambda x: op(x, **options)).trace(np.zeros((2, 64), np.float32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()
"""


def python(*args):
    """Runs a new interpreter, since the extension is loaded once, at import."""
    paths = [str(Path(jd.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(*parts):
    return python("-c", "\n".join(map(textwrap.dedent, (PRELUDE, *parts))))


def load_extension_from(path):
    return f"""
    import importlib.util

    class Finder:
        def find_spec(self, name, *_):
            if name == "jaxdecode._ffi._cuda":
                return importlib.util.spec_from_file_location(name, {str(path)!r})

    sys.meta_path.insert(0, Finder())
    """


def parse(report):
    return dict(line.split(maxsplit=1) for line in report.splitlines())


def report_after(*parts):
    return parse(run(*parts, 'runpy.run_module("jaxdecode", run_name="__main__")'))


def test_the_report_describes_this_install():
    report = parse(python("-m", "jaxdecode"))
    assert report["jaxdecode"] == jd.__version__
    assert report["jax"].startswith(jax.__version__)
    assert jax.devices()[0].device_kind in report["devices"]
    assert report["implementation"] == ("cuda" if jax.default_backend() == "gpu" else "xla")
    if extension.module is not None:
        assert report["kernels"] == "ready"
        assert report["architectures"] == extension.module.architectures


def test_cuda_on_a_cpu_says_why_not():
    traced = jax.jit(lambda x: jd.softmax(x, implementation="cuda")).trace(jnp.zeros((2, 64)))
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU, but softmax .* for cpu"):
        traced.lower(lowering_platforms=("cpu",))


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        pytest.param(MISSING, "without its CUDA kernels", id="no extension"),
        pytest.param(OLD_CARD, "8.0 or later, but this Tesla T4 has 7.5", id="old card"),
    ],
)
def test_without_kernels_the_default_warns_once_and_cuda_raises(setup, reason):
    report = report_after(
        setup,
        f"""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import jaxdecode as jd
            twin = lower_for_cuda(jd.filter_logits, top_p=0.5, implementation="xla")
            assert not caught, caught[0]
            assert lower_for_cuda(jd.filter_logits, top_p=0.5) == twin
            assert "@jaxdecode_" not in lower_for_cuda(jd.filter_logits, top_k=3)
        assert [{reason!r} in str(warning.message) for warning in caught] == [True]

        with pytest.raises(RuntimeError, match={reason!r} + '.*implementation="xla"'):
            lower_for_cuda(jd.filter_logits, top_p=0.5, implementation="cuda")
        """,
    )
    assert reason in report["kernels"]
    assert report["implementation"] == "xla"


def test_an_extension_from_a_newer_jaxlib_is_refused_and_jax_still_starts(tmp_path):
    # It has no `handlers`, so the import fails if jaxdecode tries to register one.
    newer = tmp_path / "newer.py"
    newer.write_text('jaxlib_version, architectures = "0.100.0", "90"')
    report = report_after(
        load_extension_from(newer),
        """
        import jaxdecode as jd
        assert jd.softmax(np.zeros(2, np.float32), implementation="xla").tolist() == [0.5, 0.5]
        for implementation in (None, "cuda"):
            with pytest.raises(RuntimeError, match="built against jaxlib 0.100.0.*Upgrade jaxlib"):
                lower_for_cuda(jd.filter_logits, top_p=0.5, implementation=implementation)
        """,
    )
    assert "built against jaxlib 0.100.0" in report["kernels"]
    assert report["implementation"] == "xla"


def test_a_broken_extension_fails_the_import(tmp_path):
    broken = tmp_path / f"_cuda{importlib.machinery.EXTENSION_SUFFIXES[0]}"
    broken.write_bytes(b"not a shared library")
    printed = run(
        load_extension_from(broken),
        """
        with pytest.raises(ImportError) as raised:
            import jaxdecode
        print(raised.value)
        """,
    )
    assert str(broken) in printed


@built
def test_every_kernel_has_a_handler_and_every_handler_a_kernel():
    # Other tests may define kernels of their own, so ask a new interpreter.
    printed = run("import jaxdecode", "print(*jaxdecode._ffi.extension._targets)")
    assert sorted(printed.split()) == sorted(f"jaxdecode_{h}" for h in extension.module.handlers)


@built
def test_lowering_for_cuda_calls_the_kernel():
    traced = jax.jit(lambda x: jd.filter_logits(x, top_p=0.5)).trace(jnp.zeros((2, 64)))
    assert "@jaxdecode_filter_logits" in traced.lower(lowering_platforms=("cuda",)).as_text()
