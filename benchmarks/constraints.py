"""What a constraint adds to a step of `generate`, with a model that costs nothing.

`python -m benchmarks.constraints` also times the build of a trie of ten million sequences.
"""

import resource
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from jaxdecode.constraints import Choices, Grammar, JsonSchema
from jaxdecode.demo import Tokenizer

WIDTH = 151936
# It takes more tokens than a run has, so no row ends.
SCHEMA = {
    "type": "array",
    "minItems": 24,
    "maxItems": 24,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 24},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "editor", "viewer"]},
        },
        "required": ["name", "age", "role"],
        "additionalProperties": False,
    },
}
SCHEMA_STEPS, GRAMMAR_STEPS, ITEM_LENGTH = 128, 32, 8


def _model(logits: jax.Array, tokens: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The barrier stops XLA from hoisting work on unchanging logits out of the loop.
    logits, _ = jax.lax.optimization_barrier((logits, tokens))
    return logits, logits


def _step_us(strategy: Any, batch: int, calls: int) -> float:
    """Queues `calls` generations at a time, so that the device does not wait for Python."""
    logits = jax.random.normal(jax.random.key(0), (batch, WIDTH), jnp.bfloat16)
    strategy, key = jax.device_put(strategy), jax.random.key(1)

    @jax.jit
    def decode(strategy: Any, logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        out = jd.generate(strategy, _model, logits, logits, key=key, state_axes=jd.Tiled(0))
        return out.tokens, out.lengths

    if not (np.asarray(decode(strategy, logits, key)[1]) == strategy.max_new_tokens).all():
        raise RuntimeError("a row ended early, which would flatter the figure")
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready([decode(strategy, logits, key) for _ in range(calls)])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / calls / strategy.max_new_tokens * 1e6


def _items(count: int) -> np.ndarray:
    """Ids for generative retrieval: a codebook of 256 for each place, atop the vocabulary."""
    codes = np.random.default_rng(0).integers(0, 256, (count, ITEM_LENGTH), np.int32)
    return codes + (WIDTH - 256 * np.arange(ITEM_LENGTH, 0, -1, dtype=np.int32))


def run() -> Iterator[dict]:
    tokenizer = Tokenizer.load("EleutherAI/pythia-14m").backend
    case = {"op": "generate step", "case": f"sampling, batch 32, V={WIDTH}"}
    for name, constraint, steps, calls in (
        ("no constraint", None, SCHEMA_STEPS, 4),
        ("JsonSchema", JsonSchema(SCHEMA, tokenizer), SCHEMA_STEPS, 4),
        ("Grammar", Grammar(SCHEMA, tokenizer), GRAMMAR_STEPS, 1),
    ):
        sampler = jd.Sampler(max_new_tokens=steps, constraint=constraint)
        yield case | {"contender": name, "us": _step_us(sampler, 32, calls)}

    # A run is as long as an item, so both figures include an eighth of the loop's set-up.
    case = {"op": "generate step", "case": f"beam search, 2 x 70, V={WIDTH}"}
    for name, trie in (("no constraint", None), ("Choices, 1M items", Choices(_items(10**6)))):
        search = jd.BeamSearch(num_beams=70, max_new_tokens=ITEM_LENGTH, constraint=trie)
        yield case | {"contender": name, "us": _step_us(search, 2, 32)}


def build_trie() -> str:
    items = _items(10**7)
    start = time.perf_counter()
    tables = jax.block_until_ready(jax.tree.leaves(Choices(items)))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"Choices of {len(items):,} x {ITEM_LENGTH}: {seconds:.1f} s, {len(tables[0]):,} nodes, "
        f"tables {sum(table.nbytes for table in tables) / 1e9:.2f} GB, "
        f"the process's peak {peak * 1024 / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    print(build_trie())
    for row in run():
        print("{case:36} {contender:20} {us:10.1f} us".format(**row))
