"""What building a constraint takes: its arguments, and its extra."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdecode._core.checks import as_padded_ids, require
from jaxdecode._core.types import AnyArray


def per_entry(name: str, array: AnyArray, batch_size: int, core_ndim: int = 0) -> Array:
    """Broadcasts a value that is shared, or given for each batch entry, to the batch."""
    split = array.ndim - core_ndim
    if array.shape[:split] not in ((), (batch_size,)):
        raise ValueError(
            f"{name} must be shared or have one item for each of the {batch_size} batch entries, "
            f"got shape {array.shape}"
        )
    return jnp.broadcast_to(array, (batch_size, *array.shape[split:]))


def eos_ids(eos_id: Any) -> tuple[int, ...]:
    """The EOS ids of a constraint that builds them into its tables."""
    array = as_padded_ids("eos_id", eos_id)
    if isinstance(array, jax.core.Tracer):
        raise TypeError("eos_id must be known when the constraint is built, got a traced value")
    array = np.asarray(array)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"eos_id must be one id or a list of ids, got shape {array.shape}")
    require("eos_id", array, lambda ids: ids >= 0, "zero or more")
    return tuple(np.unique(array).tolist())


@contextlib.contextmanager
def blaming(argument: str) -> Iterator[None]:
    """Puts the argument's name before the errors that come of compiling it."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{argument}: it is nested too deeply") from None
    except TypeError as error:
        raise TypeError(f"{argument}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{argument}: {error}") from None


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this constraint needs {module}: pip install 'jaxdecode[{extra}]'"
        ) from error
