"""The table of every public operation, from which the tests of JAX's transforms are built."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from jaxdecode import runtime
from support import plain_forms as plain

B, K, V = 8, 3, 40


@dataclasses.dataclass(frozen=True)
class Argument:
    """Random values from `low` to `high`, with the rows put among the axes of `core` at `axis`."""

    dtype: type
    core: tuple[int, ...]
    low: float
    high: float
    axis: int | None = 0  # None if all rows share it
    beams: int = 1  # rows for each entry
    converted: bool = True  # whether a list or a 64-bit array means the same

    def make(self, rows, rng):
        shape = self.core
        if self.axis is not None:
            rows = (rows[0] * self.beams, *rows[1:]) if rows else ()
            shape = shape[: self.axis] + rows + shape[self.axis :]
        draw = rng.uniform if self.dtype == np.float32 else rng.integers
        return np.asarray(draw(self.low, self.high, shape)).astype(self.dtype)


def floats(*core, low=-3, high=3, **options):
    return Argument(np.float32, core, low, high, **options)


def ints(*core, low=0, high=5, dtype=np.int32, **options):
    return Argument(dtype, core, low, high, **options)


def words(*core, **options):
    return ints(*core, high=2**32, dtype=np.uint32, converted=False, **options)


def data(*core, **options):
    """What an operation only moves, and gives back in the dtype that it came in."""
    return floats(*core, converted=False, **options)


@dataclasses.dataclass(frozen=True)
class Operation:
    function: Callable
    arguments: dict[str, Argument]
    static: dict = dataclasses.field(default_factory=dict)
    plain: Callable | None = None  # see plain_forms.py
    axis: int | None = 0  # of the rows in every result
    any_rows: bool = True  # whether any leading axes will do, or there must be one
    kernel: bool = True
    local: bool = True  # whether a row's result is the same wherever in the batch it lies

    def inputs(self, seed=0, rows=(B,)):
        rng = np.random.default_rng(seed)
        return {name: argument.make(rows, rng) for name, argument in self.arguments.items()}

    def bound(self, implementation):
        """The operation as a function of what `inputs` returns."""
        options = self.static | ({"implementation": implementation} if self.kernel else {})

        def call(inputs):
            # Left alone, a GPU multiplies float32 with 10 bits of mantissa.
            with jax.default_matmul_precision("highest"):
                return self.function(**inputs, **options)

        return call

    def specs(self):
        return {name: by_row(argument.axis) for name, argument in self.arguments.items()}

    def mapped(self, implementation, mesh):
        """`bound`, under `shard_map` by row."""
        specs = {"in_specs": (self.specs(),), "out_specs": by_row(self.axis)}
        return jax.shard_map(self.bound(implementation), mesh=mesh, **specs)


def by_row(axis):
    return P() if axis is None else P(*[None] * axis, "rows")


def shared(arguments):
    return {name: dataclasses.replace(x, axis=None) for name, x in arguments.items()}


def one_axis(*args, **options):
    return Operation(*args, any_rows=False, **options)


LOGITS, TOKENS = {"logits": floats(V)}, ints(5, converted=False)
FRACTION, FLAGS = floats(low=0.5, high=1), ints(V, high=2, dtype=bool)
TEMPERED = {"temperature": FRACTION, "bias": floats(V), "vocab_size": ints(low=V - 9, high=V)}
FILTERS = TEMPERED | {
    "top_k": ints(low=4, high=20),
    "top_p": floats(low=0.9, high=1),
    "min_p": floats(low=0, high=0.02),
    "bitmask": words(2),
}
PENALTIES = {
    "prompt": ints(3, high=V),
    "repetition": floats(low=1, high=2),
    "presence": FRACTION,
    "frequency": FRACTION,
}
HISTORY = LOGITS | {"generated": ints(6, low=-1)}
FINISHED = {"finished": ints(high=2, dtype=bool), "eos_id": ints()}
DECAY = {"initial": FRACTION, "decay": FRACTION, "minimum": floats(low=0, high=0.5)}
SCORED = {"tokens": ints(low=-1, high=V)}
REPLAYED = {"kept_tokens": ints(6, low=-1, high=V), "num_kept": ints(high=12)}
PROJECTED = {"hidden": floats(4, low=-1, high=1), "head": floats(V, 4, axis=None)}
BEAMS = {"logits": floats(K, V), "scores": floats(K)}
BEAM_OPTIONS = {"bias": floats(V), "bitmask": words(2), "diversity_rate": FRACTION}
PARENTS = {"parents": ints(K, high=K), "stop": ints(low=3, axis=None)}
LAYOUT = {"max_length": 7, "num_beams": 2}
PROMPTS = {"tokens": TOKENS, "lengths": ints(), "pad_id": ints(axis=None)}


def packed_prompts(lengths, **options):
    offsets = runtime.offsets_from_lengths(lengths)
    return runtime.layout_packed_prompts(offsets=offsets, max_input_length=4, **options)


OPERATIONS = {
    "sample": Operation(jd.sample, LOGITS | {"key": words(2)} | FILTERS, plain=plain.sample),
    "sample-shared": Operation(
        jd.sample, LOGITS | shared({"key": words(2)} | FILTERS), plain=plain.sample, local=False
    ),
    "filter_logits": Operation(
        jd.filter_logits, LOGITS | shared(FILTERS), plain=plain.filter_logits
    ),
    "top_k": Operation(jd.top_k, {"x": floats(V)}, {"k": 5}, plain.top_k),
    "softmax": Operation(jd.softmax, LOGITS | FINISHED | shared(TEMPERED), plain=plain.softmax),
    "score": Operation(
        jd.score, LOGITS | SCORED | FILTERS, {"entropy": True, "top_logprobs": 3}, plain.score
    ),
    "score-replay": Operation(
        jd.score, LOGITS | SCORED | REPLAYED | shared(TEMPERED), {"entropy": True}, plain.score
    ),
    "score_hidden": Operation(
        jd.score_hidden,
        PROJECTED | SCORED | {"soft_cap": floats(low=3, high=9)} | shared(TEMPERED),
        {"entropy": True, "chunk_size": 3},
        plain.score_hidden,
    ),
    "apply_penalties": Operation(
        jd.apply_penalties, HISTORY | shared(PENALTIES), plain=plain.apply_penalties
    ),
    "decay_top_p": Operation(
        jd.decay_top_p,
        {"top_p": FRACTION, "token": ints(), "reset_id": ints(2, axis=None)} | shared(DECAY),
        plain=plain.decay_top_p,
        kernel=False,
    ),
    "apply_bitmask": Operation(
        jd.apply_bitmask, LOGITS | {"bitmask": words(2)}, plain=plain.apply_bitmask
    ),
    "apply_bitmask-indices": one_axis(
        jd.apply_bitmask,
        LOGITS | shared({"bitmask": words(2), "indices": ints(3, high=B)}),
        local=False,
    ),
    "pack_bitmask": Operation(jd.pack_bitmask, {"allowed": FLAGS}, kernel=False),
    "unpack_bitmask": Operation(
        jd.unpack_bitmask, {"bitmask": words(2)}, {"vocab_size": V}, kernel=False
    ),
    "beam_candidates": Operation(
        jd.beam_candidates,
        BEAMS | shared(BEAM_OPTIONS),
        {"num_candidates": 2 * K},
        plain.beam_candidates,
    ),
    "reorder_beams": one_axis(
        jd.reorder_beams,
        {"tree": data(2, 5, 4, axis=1, beams=K), "start": ints(K, high=3)} | PARENTS,
        {"axes": jd.KVCache(1, 2)},
        plain.reorder_beams,
        axis=1,
    ),
    "reorder_beams-time_major": one_axis(
        jd.reorder_beams,
        {"tree": data(5, 2, 4, axis=2, beams=K), "start": ints(high=3)} | PARENTS,
        {"axes": jd.KVCache(2, 0)},
        axis=2,
    ),
    "shared_attention": one_axis(
        jd.shared_attention,
        {"query": floats(2, 4, 3, beams=K), "start": ints(high=3, beams=K)}
        | {"prompt_mask": ints(5, high=2, dtype=bool)}
        | dict.fromkeys(["prompt_keys", "prompt_values"], floats(2, 5, 3))
        | dict.fromkeys(["keys", "values"], floats(2, 4, 3, beams=K)),
        plain=plain.shared_attention,
        kernel=False,  # not in float32
    ),
    "attention_mask": Operation(runtime.attention_mask, {"tokens": ints(37), "pad_id": ints()}),
    "token_mask": Operation(
        runtime.token_mask, {"lengths": ints()}, {"max_input_length": 5, "max_length": 7}
    ),
    "extend_attention_mask": Operation(runtime.extend_attention_mask, {"mask": FLAGS}),
    "offsets_from_lengths": one_axis(
        runtime.offsets_from_lengths, {"lengths": ints()}, axis=None, kernel=False, local=False
    ),
    "layout_prompts": one_axis(runtime.layout_prompts, PROMPTS, LAYOUT),
    "layout_prompts-time_major": one_axis(
        runtime.layout_prompts, PROMPTS, LAYOUT | {"time_major": True}, axis=1
    ),
    "layout_packed_prompts": one_axis(
        packed_prompts,
        PROMPTS | {"tokens": ints(4 * B, axis=None, converted=False)},
        LAYOUT,
        axis=None,
        local=False,
    ),
    "write_transposed": one_axis(
        runtime.write_transposed,
        {"buffer": data(7), "block": data(3, axis=1), "offset": ints(axis=None)},
        plain=plain.write_transposed,
        kernel=False,
    ),
    "read_transposed": one_axis(
        runtime.read_transposed,
        {"buffer": data(7), "offset": ints(axis=None)},
        {"size": 3},
        plain.read_transposed,
        axis=1,
        kernel=False,
    ),
    "tile_beams": one_axis(
        runtime.tile_beams,
        {"tree": data(2, 5, axis=1)},
        {"num_beams": K, "axes": 1},
        plain.tile_beams,
        axis=1,
    ),
    "tile_beams-vector": one_axis(runtime.tile_beams, {"tree": data()}, {"num_beams": K}),
    "scatter_beams": one_axis(
        runtime.scatter_beams,
        {"x": data(5), "fill": floats()},
        {"num_beams": K},
        plain.scatter_beams,
    ),
    "broadcast_first_beam": one_axis(
        runtime.broadcast_first_beam,
        {"x": data(2, beams=K)},
        {"num_beams": K},
        plain.broadcast_first_beam,
    ),
}


def each_operation(where=lambda operation: True):
    """Parametrises `name` and `implementation`. An operation with no kernel has only "xla"."""
    cases = []
    for name, operation in OPERATIONS.items():
        if where(operation):
            cases.append(pytest.param(name, "xla"))
            cases += [pytest.param(name, "cuda", marks=pytest.mark.gpu)] * operation.kernel
    return pytest.mark.parametrize(("name", "implementation"), cases)


@functools.cache
def reference(name):
    """The pure-JAX form, which each operation's own tests compare with an oracle."""
    compiled = jax.jit(OPERATIONS[name].bound("xla"))
    return lambda inputs: jax.device_get(compiled(inputs))


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def assert_agree(actual, expected):
    """Equal in structure, shape and dtype; floats to rounding, and all else exactly."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
