"""Runs code that loads the extension, under conditions that a test sets up."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import jaxdecode as jd
from jaxdecode._ffi import extension

built = pytest.mark.skipif(extension.module is None, reason="needs the CUDA extension")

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


def parse(report):
    return dict(line.split(maxsplit=1) for line in report.splitlines())


def report_after(*parts):
    return parse(run(*parts, 'runpy.run_module("jaxdecode", run_name="__main__")'))


def pretend_card(kind, capability):
    return f"""
    from types import SimpleNamespace
    client = SimpleNamespace(platform_version="PJRT C API\\ncuda 13000")
    card = SimpleNamespace(client=client, device_kind={kind!r}, compute_capability={capability!r})
    jax.local_devices = lambda: [card]
    """
