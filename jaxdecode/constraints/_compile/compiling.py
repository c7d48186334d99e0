"""The way in: a pattern or a schema, and a vocabulary, become one table."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator

import numpy as np

from jaxdecode.constraints._compile.limits import Effort
from jaxdecode.constraints._compile.machine import Machine
from jaxdecode.constraints._compile.patterns.dfa import of_tree
from jaxdecode.constraints._compile.patterns.spelling import spell
from jaxdecode.constraints._compile.patterns.syntax import Dialect, parse
from jaxdecode.constraints._compile.schemas.builder import Builder
from jaxdecode.constraints._compile.schemas.loading import Json
from jaxdecode.constraints._compile.schemas.pruning import prune
from jaxdecode.constraints._compile.schemas.reader import read
from jaxdecode.constraints._compile.schemas.values import Values
from jaxdecode.constraints._compile.tables.packing import make_table
from jaxdecode.constraints._compile.tables.tokens import Tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    table: np.ndarray
    frames: int = 0
    narrowed: tuple[str, ...] = ()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many small objects that all stay alive. Scanning them took half its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def compile_pattern(pattern: str, flags: int, tokens: Tokens) -> Compiled:
    effort = Effort()
    texts = of_tree(parse(pattern, Dialect.PYTHON, effort, flags), effort)
    return Compiled(make_table(Machine.of(spell(texts, effort, quoted=False)), tokens))


@_collector_paused()
def compile_schema(
    schema: Json, tokens: Tokens, whitespace: int | None, max_depth: int, strict: bool
) -> Compiled:
    values = Values(Effort())
    root = values.resolve(read(schema))
    narrowed = prune(values.all, root, strict)
    machine = Builder(values, whitespace).build(root, max_depth)
    # Even a number gets a stack, so that its rows have the shape of any other schema's.
    return Compiled(make_table(machine, tokens), max(machine.frames, 1), narrowed)
