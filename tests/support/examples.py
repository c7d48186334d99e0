"""Imports the libraries that the `test` extra leaves out, and reads the code of a docs page."""

import os
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
# What an example may import, and the module whose absence skips it.
_OPTIONAL = {
    "keras_hub": "keras_hub",
    "gemma": "gemma",
    "tunix": "tunix",
    "flax import nnx": "flax.nnx",  # which may not import with the newest JAX
}


def require(name):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip(name, exc_type=ImportError)


def require_imports_of(code):
    for words, module in _OPTIONAL.items():
        if re.search(rf"(import|from) (jaxdecode\.integrations\.)?{words}\b", code):
            require(module)


def blocks(page):
    """The page's code, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in _BLOCK.finditer(text)
    ]
