"""Registers the dataclasses that hold a result of several parts."""

from typing import TypeVar

import jax

_T = TypeVar("_T", bound=type)


def register_result(cls: _T) -> _T:
    """Makes a dataclass of arrays a pytree, which an exported program can be saved with."""
    jax.tree_util.register_dataclass(cls)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxdecode.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
    return cls
