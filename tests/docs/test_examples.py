"""Runs the ```python blocks of the README and of each page in docs/, in one namespace a page."""

import re
import sys
import types

import pytest
from support.examples import ROOT, blocks, require_imports_of

LOADS_FROM_HUB = re.compile(r"(Model|Tokenizer)\.load\(|hf_hub_download|from_pretrained")


def pages_with_code():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        if "```python" in page.read_text(encoding="utf-8"):
            loads = LOADS_FROM_HUB.search("".join(blocks(page)))
            marks = [pytest.mark.hub] if loads else []
            yield pytest.param(page, marks=marks, id=page.name)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(pages_with_code()))
def test_the_code_runs(page, tmp_path, monkeypatch):
    code = blocks(page)
    assert len(code) == page.read_text(encoding="utf-8").count("```python")
    # dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for block in code:
        require_imports_of(block)
        exec(compile(block, page, "exec"), vars(module))
