"""The kernels that move memory, each beside its twin: layout, bitmasks, penalties and the reorder.

`bytes` is the traffic that an operation needs, reads and writes together, so `bytes / us` compares
with the first row's, the card's copy bandwidth.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import peers
from benchmarks.timing import call_us, carry_us
from jaxdecode import runtime

Row = dict[str, Any]

VOCAB = 151936
BEAMS = 4
# Entries and their width. The large width is odd, so its rows are unaligned.
SMALL, LARGE = (8, 512), (16384, 8191)
CACHE_LEAVES, CACHE_SHAPE = 24, (32, 1024, 8, 128)


def _compare(
    op: str, case: str, fn: Callable[..., Any], *args: Any, moved: int | None, carry: bool = False
) -> Iterator[Row]:
    """Checks that the implementations of `fn(*args)` agree, then times each."""
    args = jax.device_put(args)
    cuda, xla = (functools.partial(fn, implementation=name) for name in ("cuda", "xla"))

    def agree(*args: Any) -> jax.Array:
        return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, cuda(*args), xla(*args))))

    if not jax.jit(agree)(*args).all():
        raise AssertionError(f"{op}, {case}: the kernel and its twin disagree")
    # Long calls hide the cost of a launch, and a short loop compiles sooner.
    slow = max(moved or 0, sum(x.nbytes for x in jax.tree.leaves(args))) > 2**28
    loop = {"calls": 256, "unroll": 1} if slow else {}
    for name, contender in (("cuda", cuda), ("xla", xla)):
        if carry:
            us = carry_us(contender, *args, **loop)
        else:
            us = call_us(lambda _, *args, fn=contender: fn(*args), *args, **loop)
        yield {"op": op, "case": case, "contender": name, "us": us} | (
            {"bytes": moved} if moved else {}
        )


def _bandwidth() -> Iterator[Row]:
    x = jnp.zeros(2 * np.prod(LARGE), jnp.int32)
    us = call_us(lambda _, x: x + 1, x, calls=256, unroll=1)
    case = f"{x.nbytes / 2**20:.0f} MiB"
    yield {"op": "copy", "case": case, "contender": "xla", "us": us, "bytes": 2 * x.nbytes}


def _runtime(batch: int, width: int, rng: np.random.Generator) -> Iterator[Row]:
    def compare(op: Any, *args: Any, moved: int, case: str = "", **options: Any) -> Iterator[Row]:
        carry = op is runtime.broadcast_first_beam
        case = f"{batch} x {width}{case}"
        fn = functools.partial(op, **options)
        return _compare(op.__name__, case, fn, *args, moved=int(moved), carry=carry)

    host = rng.integers(0, 100, (batch, width), np.int32)
    tokens, size = jnp.asarray(host), host.nbytes
    lengths = rng.integers(width // 2, width + 1, batch, np.int32)
    beams = {"num_beams": BEAMS}
    yield from compare(runtime.tile_beams, tokens, moved=size * (1 + BEAMS), **beams)
    yield from compare(runtime.scatter_beams, tokens, moved=size * (1 + BEAMS), **beams)
    tiled = np.tile(host, (BEAMS, 1))
    yield from compare(runtime.broadcast_first_beam, tiled, moved=size * BEAMS, **beams)

    layout = {"max_length": width + 128, "pad_id": 0, **beams}
    moved = 4 * (lengths.sum() + batch * BEAMS * layout["max_length"])
    for case, time_major in (("", False), (", time-major", True)):
        options = {"moved": moved, "case": case, "time_major": time_major, **layout}
        yield from compare(runtime.layout_prompts, tokens, lengths, **options)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    options = {"moved": moved, "max_input_length": width, **layout}
    yield from compare(runtime.layout_packed_prompts, host.ravel(), offsets, **options)

    # A mask has one byte an element, so these take a row for each beam.
    case = f", {BEAMS} beams"
    yield from compare(runtime.attention_mask, tiled, moved=5 * tiled.size, case=case, pad_id=0)
    yield from compare(runtime.extend_attention_mask, tiled > 0, moved=2 * tiled.size, case=case)
    options = {"case": case, "max_input_length": width, "max_length": 2 * width + 1}
    yield from compare(runtime.token_mask, lengths.repeat(BEAMS), moved=2 * tiled.size, **options)


def _logits(rng: np.random.Generator) -> Iterator[Row]:
    # With powers of two both implementations are exact, so their results are equal.
    penalise = functools.partial(jd.apply_penalties, repetition=2, presence=0.5, frequency=0.25)
    for batch in (1, 32, 256):
        logits = rng.standard_normal((batch, VOCAB), np.float32)
        narrow = logits.astype(jnp.bfloat16)
        mask = rng.integers(0, 2**32, (batch, VOCAB // 32), np.uint32)
        moved = 2 * narrow.nbytes + mask.nbytes
        case = f"batch {batch}"
        yield from _compare(
            "apply_bitmask", case, jd.apply_bitmask, narrow, mask, moved=moved, carry=True
        )
        generated = rng.integers(0, VOCAB, (batch, 1024), np.int32)
        if (us := peers.xgrammar_us(narrow, mask)) is not None:
            yield {"op": "apply_bitmask", "case": case, "contender": "XGrammar", "us": us}
        case, moved = f"batch {batch}, 1024 tokens", narrow.nbytes + logits.nbytes
        yield from _compare("apply_penalties", case, penalise, narrow, generated, moved=moved)


def _reorder() -> Iterator[Row]:
    rows, slots = CACHE_SHAPE[:2]
    keys = jax.random.split(jax.random.key(0), CACHE_LEAVES)
    cache = [jax.random.uniform(key, CACHE_SHAPE, jnp.bfloat16) for key in keys]
    parents = np.tile(np.roll(np.arange(BEAMS, dtype=np.int32), 1), (rows // BEAMS, 1))
    traffic = 2 * sum(leaf.nbytes for leaf in cache)

    def reorder(cache: Any, parents: Any, start: Any, stop: Any) -> Any:
        options = {"axes": jd.KVCache(0, 1), "start": start, "stop": stop}
        return jd.reorder_beams(cache, parents, implementation="cuda", **options)

    def gather(cache: Any, parents: Any) -> Any:
        index = (parents + BEAMS * jnp.arange(len(parents))[:, None]).ravel()
        return [leaf[index] for leaf in cache]

    @jax.jit
    def right(cache: Any, start: Any, stop: Any) -> jax.Array:
        slot = jnp.arange(slots)[:, None, None]
        results = zip(
            cache, gather(cache, parents), reorder(cache, parents, start, stop), strict=True
        )
        inside = (slot >= start) & (slot < stop)
        return jnp.stack([(jnp.where(inside, new, old) == out).all() for old, new, out in results])

    row = {"op": "reorder_beams"}
    for case, start, count, calls in (("8 slots", slots // 2, 8, 256), ("all slots", 0, slots, 16)):
        bounds = np.int32(start), np.int32(start + count)
        if not right(cache, *bounds).all():
            raise AssertionError(f"reorder_beams, {case}: the kernel and the gather disagree")
        us = carry_us(reorder, cache, parents, *bounds, calls=calls)
        yield row | {"case": case, "contender": "cuda", "us": us, "bytes": traffic * count // slots}
    us = carry_us(gather, cache, parents, calls=16, unroll=1)
    yield row | {"case": "all slots", "contender": "gather", "us": us, "bytes": traffic}


def run() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    yield from _bandwidth()
    yield from _reorder()
    yield from _logits(rng)
    for size in (SMALL, LARGE):
        yield from _runtime(*size, rng)
