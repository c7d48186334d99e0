"""Checks a request on the host, so that nothing can go wrong with it once it is among others."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdecode._core.checks import as_int32, static_int
from jaxdecode._core.options import options_of
from jaxdecode._core.pytree import replaced
from jaxdecode._core.types import AnyArray
from jaxdecode._decoding import arguments
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.stages.processors import as_processors
from jaxdecode._lm.engine.parts import FIELDS, Parts, Placed
from jaxdecode._ops.sampling.bias import TokenBias
from jaxdecode.constraints import Tools
from jaxdecode.constraints._protocol import check_ids

MOST_SAMPLES = 4096


@dataclasses.dataclass(slots=True, eq=False)
class Request:
    """One that has been checked.

    Attributes:
        limit: The most tokens that a sample stores.
        key: Its words. Until the next step they may be on their way from the device.
        options: Those that it sets, in NumPy and with no axis for entries.
        parts: For each of `FIELDS` that it sets.
        markers: The strings around its tool calls.
        started: How many of its samples have had a slot.
    """

    number: int
    prompt: np.ndarray
    limit: int
    key: AnyArray
    num_samples: int | None
    options: dict[str, Any]
    parts: dict[str, Placed]
    stop: tuple[bytes, ...]
    markers: list[str]
    started: int = 0

    @property
    def width(self) -> int:
        return self.num_samples or 1


def read_prompt(prompt: Any, longest: int, logits_width: int) -> np.ndarray:
    ids = np.asarray(as_int32("prompt", arguments.on_host(prompt)))
    if ids.ndim not in (1, 2) or ids.size != ids.shape[-1]:
        raise ValueError(f"prompt must be one list of ids, got shape {ids.shape}")
    ids = ids[ids >= 0]
    if not 0 < len(ids) <= longest:
        raise ValueError(f"prompt must have 1 to max_prompt_tokens={longest} ids, got {len(ids)}")
    if ids.max() >= logits_width:
        raise ValueError(f"prompt's ids must be below {logits_width}, got {ids.max()}")
    return ids


class KeySource:
    """Reads each request's key, or makes one. The first request's sets the `kind` of all."""

    def __init__(self) -> None:
        self.kind: Any = None
        self._size, self._random = 0, np.random.default_rng()

    def words(self, key: Any) -> AnyArray:
        if key is None:
            size = self._size or self.words(jax.random.key(0)).size
            return self._random.integers(2**32, size=size, dtype=np.uint32)
        key = arguments.as_keys(key.copy() if isinstance(key, np.ndarray) else key, 1)
        words, kind = jax.random.key_data(key), jax.random.key_impl(key)
        if isinstance(words, jax.core.Tracer):
            raise TypeError("key must not be traced. Call submit outside jit and vmap")
        if self._size and kind != self.kind:
            raise TypeError(f"key must be of the first request's kind, {self.kind}, got {kind}")
        self.kind, self._size = kind, words.size
        # Waiting for a GPU would take longer than all the rest of a `submit`.
        return jax.copy_to_host_async(words)


def read_samples(value: Any) -> int | None:
    return None if value is None else static_int("num_samples", value, 1, MOST_SAMPLES)


def read_options(sampler: Sampler, given: Mapping[str, Any], logits_width: int) -> dict[str, Any]:
    """`Request.options`."""
    declared, options = options_of(sampler), {}
    for name, value in given.items():
        if name in declared:
            option = declared[name]
            array = option.per_entry(_on_host(value))
            option.check_batch(array, 1)
            options[name] = array[0] if option.has_entries(array) else array
        elif name not in (*FIELDS, "num_samples"):
            hint = ". A request's own budget is max_lengths" if name == "max_new_tokens" else ""
            raise TypeError(
                f"submit takes only options that may differ by request, got {name}{hint}"
            )
    own = replaced(sampler, **options)
    if own.top_p_decay is not None and own.top_p is None:
        options["top_p"] = np.ones((), np.float32)
    if options.keys() & {"eos_id", "vocab_size", "bias"}:
        own._check_ids(logits_width)
    return options


def _on_host(value: Any) -> Any:
    """A copy of any array in it. Only in NumPy can a value be checked."""
    if isinstance(value, TokenBias):
        return jax.tree.map(np.array, value)
    if isinstance(value, Mapping):
        return {name: x if type(x) is float else _on_host(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_on_host, value))
    return np.array(value) if hasattr(value, "__array__") else value


def markers_of(constraint: Any) -> list[str]:
    parts = jax.tree.leaves(constraint, lambda part: isinstance(part, Tools))
    return [marker for part in parts if isinstance(part, Tools) for marker in part._markers]


def read_items(sampler: Sampler, parts: Parts, value: Any, logits_width: int) -> list[Any]:
    """For `Parts.plan`."""
    if parts.field == "constraint":
        arguments.check_constraint(value)
        check_ids(value, logits_width)
        return parts.items(value)
    items = parts.items(as_processors(parts.field, value))
    for item in items:
        if hasattr(item, "_check_ids"):
            item._check_ids(logits_width)
    is_switched = parts.field == "truncation" and bool(items) != bool(parts.defaults)
    if is_switched and sampler.kept_tokens:
        raise ValueError(
            "with kept_tokens, a request must have a truncation just if the sampler has one, since "
            "that changes how every request's lists are marked"
        )
    return items
