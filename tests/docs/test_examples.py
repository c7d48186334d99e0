"""Runs the ```python blocks of the README and of each page in docs/, in one namespace a page."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
LOADS_FROM_HUB = re.compile(r"(Model|Tokenizer)\.load\(|hf_hub_download|from_pretrained")


def blocks(page):
    """The page's code, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in BLOCK.finditer(text)
    ]


def pages_with_code():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        if "```python" in page.read_text(encoding="utf-8"):
            loads = LOADS_FROM_HUB.search("".join(blocks(page)))
            marks = [pytest.mark.hub, pytest.mark.slow] if loads else []
            yield pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_the_code_runs(page, tmp_path, monkeypatch):
    code = blocks(page)
    assert len(code) == page.read_text(encoding="utf-8").count("```python")
    # dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for block in code:
        if "from flax import nnx" in block:  # which may not import with the newest JAX
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, page, "exec"), vars(module))
