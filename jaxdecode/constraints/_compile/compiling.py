"""The way in: a pattern or a schema, and a vocabulary, become one table."""

import contextlib
import dataclasses
import gc
import warnings
from collections.abc import Iterator

import numpy as np

from jaxdecode.constraints._compile.limits import Effort, TooLarge
from jaxdecode.constraints._compile.machine import Machine
from jaxdecode.constraints._compile.patterns.dfa import of_tree
from jaxdecode.constraints._compile.patterns.spelling import spell
from jaxdecode.constraints._compile.patterns.syntax import Dialect, parse
from jaxdecode.constraints._compile.schemas.builder import Builder
from jaxdecode.constraints._compile.schemas.forms import Value
from jaxdecode.constraints._compile.schemas.loading import Json
from jaxdecode.constraints._compile.schemas.pruning import prune
from jaxdecode.constraints._compile.schemas.reader import read
from jaxdecode.constraints._compile.schemas.values import Values
from jaxdecode.constraints._compile.tables.packing import make_table
from jaxdecode.constraints._compile.tables.tokens import Tokens

_DRAFT_ADVICE = (
    "The draft in '$schema' passes over keywords that this needs, as draft 4 does 'const'. "
    "Remove '$schema' to have them count"
)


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


def _resolve(schema: Json, strict: bool) -> tuple[Values, Value, tuple[str, ...]]:
    values = Values(Effort())
    root = values.resolve(read(schema))
    return values, root, prune(values.all, root, strict)


def _draft_is_to_blame(schema: Json) -> bool:
    """Whether all of a schema could be enforced if it named no draft."""
    if isinstance(schema, dict) and "$schema" in schema:
        with contextlib.suppress(ValueError):
            _resolve(schema | {"$schema": None}, strict=True)
            return True
    return False


@_collector_paused()
def compile_schema(
    schema: Json, tokens: Tokens, whitespace: int | None, max_depth: int, strict: bool
) -> Compiled:
    try:
        values, root, narrowed = _resolve(schema, strict)
    except ValueError as error:
        if isinstance(error, TooLarge) or not _draft_is_to_blame(schema):
            raise
        try:
            values, root, narrowed = _resolve(schema, strict=False)
        except ValueError:
            raise ValueError(f"{error}. {_DRAFT_ADVICE}") from None
        # By its own draft, the schema has no value there, so nothing valid is lost.
        warnings.warn(f"JsonSchema leaves out {', '.join(narrowed)}. {_DRAFT_ADVICE}", stacklevel=6)
    machine = Builder(values, whitespace).build(root, max_depth)
    # Even a number gets a stack, so that its rows have the shape of any other schema's.
    return Compiled(make_table(machine, tokens), max(machine.frames, 1), narrowed)
