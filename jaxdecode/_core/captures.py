"""Finds the arrays that a function can read beside its arguments, and whether anything has changed.

`jit` would compile such an array in, and go on using it after it has been replaced. A needless yes
costs only a new trace, so the search says yes when in doubt.
"""

import array
import dataclasses
import dis
import functools
import gc
import hashlib
import inspect
import marshal
import sys
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

from jaxdecode._core.types import PyTree

_T = TypeVar("_T")
# The globals and classes of these packages hold no weights. Their objects are still searched.
_OURS = {"jax", "jaxlib", "jaxdecode", "numpy", "ml_dtypes", *sys.stdlib_module_names}
# In a test, pytest rewrites each `assert` to call its own module.
_LIBRARIES = _OURS | {"equinox", "flax", "haiku", "jaxtyping", "keras", "optax", "_pytest"}
_MOST_OBJECTS = 50_000
_MOST_BYTES = 2**27  # of NumPy arrays: a new trace is quicker than a checksum of more
_MOST_EDITS = 1024


class Opaque:
    """An object that no traced code reads arrays from."""


_ATOMS = {str, bytes, int, bool, float, type(None)}
_PLAIN = (*_ATOMS, CodeType, Opaque, jax.sharding.Mesh)
# A jitted function keeps the arrays of its own first trace, whatever its caller does.
_JITTED = type(jax.jit(abs))
# What these refer to says all about them, so a new one can stand for an old one.
_CONTAINERS = (tuple, list, dict, set, CellType, FunctionType, MethodType, functools.partial)
# For the digest of what a trace left behind, the digest of what it began with.
_EDITS: dict[bytes, bytes] = {}


def reaches_array(roots: Iterable[object]) -> bool:
    """Follows closures, the globals that code names, attributes, containers and pytrees' nodes."""
    return any(_is_array(item) for item, _ in _walk(roots))


def is_users(node: object) -> bool:
    """Whether a node of a pytree is of a class from outside this package, JAX and Python."""
    return _is_users_class(type(node))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _is_users_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _OURS


def static_names(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def jit_with_captures(function: Callable[..., _T]) -> Callable[..., _T]:
    """`jax.jit`, for a function that calls a user's constraint or processor in its first argument.

    If those can reach an array, it becomes part of its caller's trace. A loop in Python calls it at
    every step, so there it is traced again only when such an array has changed. The keyword-only
    arguments are static.
    """
    names = static_names(function)
    jitted = jax.jit(function, static_argnames=names)

    @functools.lru_cache(4)  # few, since each keeps its arrays
    def jitted_for(arrays: _Arrays) -> Callable[..., _T]:
        return jax.jit(functools.partial(function), static_argnames=names)

    @functools.wraps(function)
    def call(first: PyTree, *args: PyTree, **static: Hashable) -> _T:
        users = filter(is_users, jax.tree.leaves(first, is_users))
        if not (arrays := [x for x, _ in _walk(map(jax.tree.structure, users)) if _is_array(x)]):
            return jitted(first, *args, **static)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((first, args))):
            return function(first, *args, **static)
        return jitted_for(_Arrays(arrays))(first, *args, **static)

    return call


class _Arrays:
    """Equal to another while the arrays are the same ones, and none has been changed in place."""

    def __init__(self, arrays: list[object]) -> None:
        self._arrays = arrays  # kept alive, so that no other object takes an id
        self._key = tuple(map(_stamp, arrays))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arrays) and self._key == other._key


def _stamp(x: Any) -> Hashable:
    if not isinstance(x, np.ndarray):
        return id(x)
    return id(x), x.dtype.str, x.shape, zlib.crc32(x.tobytes())


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """All that some code can reach.

    Attributes:
        digests: One for each root. They hold ids, so they count only while `watch` is silent.
        arrays: Each with its stamp, as often as it was met.
    """

    digests: list[bytes]
    arrays: list[tuple[Hashable, object]]
    _by_id: dict[int, tuple[object, bool]]  # and whether each refers to others

    @classmethod
    def of(cls, roots: Iterable[object]) -> "Snapshot | None":
        """None if a change could go unseen."""
        self, size = cls([], [], {}), 0
        parts: list[object] = []
        for item, found in _walk(roots):
            kind = type(item)
            if item is _END:
                self.digests.append(_digest(parts))
                parts.clear()
            elif kind in _ATOMS or kind is _Again:
                parts.append([*item] if kind is _Again else item)
            elif issubclass(kind, np.generic):
                parts.append((item.dtype.str, id(kind), item.tobytes()))
            elif _is_array(item) or issubclass(kind, bytearray | memoryview | array.array):
                is_numpy = issubclass(kind, np.ndarray) and not item.dtype.hasobject
                size += item.nbytes if is_numpy else 0
                if size > _MOST_BYTES or not (is_numpy or _is_concrete(item)):
                    return None
                parts.append((None, stamp := _stamp(item)))
                self.arrays.append((stamp, item))
                self._by_id[id(item)] = item, False
            else:
                is_open = issubclass(kind, (*_CONTAINERS, jax.tree_util.PyTreeDef))
                name = kind if is_open or dataclasses.is_dataclass(kind) else item
                self._by_id[id(name)] = name, bool(found)
                parts.append((id(name), _digest(found) if _are_atoms(found) else len(found)))
        return self

    @property
    def key(self) -> list[bytes]:
        """Equal for two snapshots between which only traces have changed anything."""
        return [_EDITS.get(digest, digest) for digest in self.digests]

    def follows(self, before: "Snapshot") -> bool:
        """Puts the changes since `before` down to a trace, as with a counter or a cache.

        Refuses if an array has changed, which another thread may have done.
        """
        stamps = (stamp for stamp, _ in self.arrays)  # `in` consumes it, so the order counts
        if not all(stamp in stamps for stamp, _ in before.arrays):
            return False
        pairs = zip(self.digests, before.key, strict=True)
        _EDITS.update({new: old for new, old in pairs if new != old})
        for digest in list(_EDITS)[:-_MOST_EDITS]:
            _EDITS.pop(digest, None)
        return True

    def watch(self, forget: Callable[[object], object]) -> list[object]:
        """While the result lives, calls `forget` once an id is free. It keeps no array alive."""
        kept: list[object] = []
        for item, refers in self._by_id.values():
            if type(item).__weakrefoffset__:
                kept.append(weakref.ref(item, forget))
            elif not refers:
                kept.append(item)
        return kept


def _digest(values: list[object]) -> bytes:
    # Unlike `==`, this tells 1 from 1.0 and True. Later formats depend on reference counts.
    return hashlib.sha256(marshal.dumps(values, 2)).digest()


class _Again(tuple[int]):
    """Stands for an object that the walk has met before, by its number."""


_END, _GAVE_UP = object(), object()


def _is_array(item: object) -> bool:
    """Of any library."""
    return item is _GAVE_UP or hasattr(type(item), "__array__")


def _is_concrete(item: object) -> bool:
    return isinstance(item, jax.Array) and not isinstance(item, jax.core.Tracer)


def _are_atoms(items: list[object]) -> bool:
    return _ATOMS.issuperset(map(type, items))


def _walk(roots: Iterable[object]) -> Iterator[tuple[Any, list[object]]]:
    """Each object with those that it refers to, and `_END` after each root's."""
    pending = [x for root in roots for x in (root, _END)][::-1]
    seen: dict[int, tuple[int, object]] = {}
    # A module is searched only for the names that some code uses.
    names: dict[str, None] = {}
    modules: list[ModuleType] = []
    while pending and len(seen) <= _MOST_OBJECTS:
        item = pending.pop()
        found: list[object] = []
        if item is _END or _is_array(item) or issubclass(type(item), (*_PLAIN, _JITTED)):
            yield item, found
            continue
        if id(item) in seen:
            yield _Again(seen[id(item)][:1]), found
            continue
        seen[id(item)] = len(seen), item  # kept alive, so that no other object takes its id
        if isinstance(item, ModuleType):
            if not _in_library(vars(item).get("__name__")):
                modules.append(item)
                found += _named([item], names)
        elif isinstance(item, FunctionType):
            found += item.__code__, item.__defaults__, item.__kwdefaults__, vars(item)
            found += gc.get_referents(*item.__closure__ or ())
            if not _in_library(item.__globals__.get("__name__")):
                read, imported, attributes = _names(item.__code__)
                found += *map(item.__globals__.get, read), *map(sys.modules.get, imported)
                found += _named(modules, attributes)
                names.update(dict.fromkeys(attributes))
        else:
            found = _referents(item)
        yield item, found
        if not _are_atoms(found):
            pending += found
    if pending:
        yield _GAVE_UP, []


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _named(modules: list[ModuleType], names: Collection[str]) -> list[object]:
    return [vars(module).get(name) for module in modules for name in names]


def _referents(item: Any) -> list[object]:
    if isinstance(item, type):
        return [] if _in_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if isinstance(item, jax.tree_util.PyTreeDef):
        return [item.node_data(), *item.children()]
    if issubclass(type(item), dict):  # The collector leaves out keys that are strings.
        keys = item if type(item) is OrderedDict else dict.keys(item)
        return [*keys, *gc.get_referents(item)]
    return [item()] if type(item) is weakref.ref else gc.get_referents(item)


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals that it reads, the modules that it imports, and all the names that it uses."""
    codes = [code]
    for outer in codes:  # The list grows as it is read.
        codes += [x for x in outer.co_consts if isinstance(x, CodeType)]
    steps = [step for x in codes for step in dis.get_instructions(x)]
    return (
        {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")},
        {step.argval for step in steps if step.opname == "IMPORT_NAME"},
        {name for x in codes for name in x.co_names},
    )
