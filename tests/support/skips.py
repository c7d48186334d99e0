"""A pytest plugin that fails every skip but those listed here.

A machine may lack any of `NEEDS`, unless `--require` names it.
"""

import importlib
import sys

import jax
import pytest

# What a test may need, and the words in the reason that it gives when it skips.
NEEDS = {
    "gpu": "needs an NVIDIA GPU",
    "extension": "needs the CUDA extension",
    "plugin": "needs JAX's CUDA plugin",
    "nvcc": "needs nvcc",
    "cmake": "needs CMake",
    # It holds tokenizers back, so the test extra leaves it out. CI picks its tests by that word.
    "transformers": "could not import 'transformers'",
    # These are too large for the test extra. CI gives them an environment of their own.
    **{name: f"could not import '{name}'" for name in ("keras_hub", "gemma", "tunix")},
    "packages": "could not import",  # from pytest.importorskip
    "hub": "needs a file that the offline Hugging Face cache lacks",
}
UNAVOIDABLE = [
    "needs a machine with no GPU",
    # Flax NNX, up to 0.12.12, does not import with JAX 0.12.2.
    "could not import 'flax.nnx': cannot import name '_registry'",
]


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        choices=NEEDS,
        default=[],
        help="fail the tests that would skip for lack of this. May be repeated",
    )


def pytest_sessionstart(session):
    if "gpu" in session.config.option.require and jax.default_backend() != "gpu":
        raise pytest.UsageError(f"a GPU is required, but JAX runs on the {jax.default_backend()}")


def pytest_runtest_setup(item):
    # On a GPU with no extension these tests run, and fail.
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip(NEEDS["gpu"])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and item.get_closest_marker("hub") and _missed_offline(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (str(item.path), 1, NEEDS["hub"])
    return _judged(report, item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _missed_offline(error):
    errors = sys.modules.get("huggingface_hub.errors")
    if errors is None or not importlib.import_module("huggingface_hub.constants").HF_HUB_OFFLINE:
        return False
    while error is not None and not isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__
    return error is not None


def _judged(report, config):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        need = next((need for need, words in NEEDS.items() if words in reason), None)
        excused = need is not None and need not in config.option.require
        if not excused and not any(words in reason for words in UNAVOIDABLE):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nThis skip is not allowed here: see support/skips.py."
    return report
