"""The types of the public signatures. The string in each gives its dtype and shape.

`B` counts a batch's entries, `rows` their beams or samples, `V` the vocabulary, `L` a prompt's
tokens and `T` the generated ones.
"""

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from jax import Array
from jax.typing import ArrayLike

# A checked argument. It stays in NumPy if it came from the host, where its values can be read.
AnyArray: TypeAlias = Array | np.ndarray
# An array, or nested lists of numbers. Were it recursive, `typing.get_type_hints` would look for
# its name in every module that uses an alias below, and fail.
Nested: TypeAlias = ArrayLike | Sequence[ArrayLike | Sequence[object] | None]
# Python's types cannot describe the containers that JAX has been taught.
PyTree: TypeAlias = Annotated[Any, "pytree of arrays"]
# Any pytree, where a function gives back one of the same structure.
Tree = TypeVar("Tree")
# A model's state: any pytree, so long as each of its functions takes and gives the same.
ModelState = TypeVar("ModelState")

Logits: TypeAlias = Annotated[Nested, "float32, bfloat16 or float16 [..., V]"]
Bias: TypeAlias = Annotated[
    Nested | Mapping[int, ArrayLike] | Sequence[Mapping[int, ArrayLike] | None],
    "float [V] or [..., V], or a dict from id to value",
]
Bitmask: TypeAlias = Annotated[Nested, "int32 or uint32 [..., ceil(V / 32)]"]
AxisName: TypeAlias = Annotated[Hashable, "the name of a mesh or vmap axis, or a tuple of them"]
Keys: TypeAlias = Annotated[ArrayLike, "PRNG key [] or [...]"]
Numbers: TypeAlias = Annotated[Nested, "[] for all, or [...] with one each"]
Flags: TypeAlias = Annotated[Nested, "bool [...]"]
TokenIds: TypeAlias = Annotated[Nested, "int [...]"]
Prompts: TypeAlias = Annotated[Nested, "int [B, L], negative on padding"]
IdSets: TypeAlias = Annotated[
    Nested | Set[int] | Sequence[Set[int] | None], "int [], [E] or [B, E], padded with -1"
]
Sequences: TypeAlias = Annotated[Nested, "int [S, L] or [B, S, L], padded with -1"]
