"""What a constraint adds to a step of `generate`, with a model that costs nothing.

`python -m benchmarks.constraints` also times the build of a trie of ten million sequences.
"""

import concurrent.futures
import functools
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import timing
from benchmarks.models import repeat_logits
from jaxdecode.constraints import (
    After,
    Choices,
    Each,
    Grammar,
    JsonSchema,
    Regex,
    StopStrings,
    Tools,
)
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
SET = {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 60}
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 8}, "uniqueItems": True}
SETS = {"type": "array", "items": WORDS | {"minItems": 20}, "minItems": 8}
PATTERN = "([a-z]{1,12} ){200}"
LARK = """
start: sum ("; " sum){99}
sum: term (" + " term)*
term: /[0-9]{1,4}/ | /[a-z]{1,8}/ | "(" sum ")"
"""
SCHEMA_STEPS, GRAMMAR_STEPS, ITEM_LENGTH = 128, 32, 8
BATCHES = (1, 32, 256)
_TIMED_RUNS = 9
# A special token of the tokenizer, which stands for `<tool_call>`. Noise alone would not write it.
_MARKER, _MARKER_ID = "<|padding|>", 1


def _runner(strategy: Any, batch: int, calls: int, favoured: int | None) -> Callable[[], object]:
    """A run that queues `calls` generations, so that the device does not wait for Python."""
    logits = jax.random.normal(jax.random.key(0), (batch, WIDTH), jnp.bfloat16)
    if favoured is not None:
        logits = logits.at[:, favoured].set(8)
    strategy, key = jax.device_put(strategy), jax.random.key(1)

    @jax.jit
    def decode(strategy: Any, logits: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        state = logits, jnp.zeros(batch, jnp.int32)
        out = jd.generate(strategy, repeat_logits, state, logits, key=key, state_axes=jd.Tiled(0))
        return out.tokens, out.lengths, out.model_state[1]

    if not (np.asarray(decode(strategy, logits, key)[1]) == strategy.max_new_tokens).all():
        raise RuntimeError("a row ended early, which would flatter the figure")
    return lambda: jax.block_until_ready([decode(strategy, logits, key) for _ in range(calls)])


def _compare(
    case: str, strategies: dict[str, Any], batch: int, calls: int, favoured: Mapping[str, int] = {}
) -> Iterator[dict]:
    """`favoured` gives some strategies, by name, a token that their logits make likely."""

    def runner(name: str) -> Callable[[], object]:
        return _runner(strategies[name], batch, calls, favoured.get(name))

    with concurrent.futures.ThreadPoolExecutor() as pool:  # Most of the time goes on compiling.
        runs = list(pool.map(runner, strategies))
    medians = timing.seconds_in_turns(runs, _TIMED_RUNS)
    for (name, strategy), seconds in zip(strategies.items(), medians, strict=True):
        us = seconds / calls / strategy.max_new_tokens * 1e6
        yield {"op": "generate step", "case": f"{case}, V={WIDTH}", "contender": name, "us": us}


def _items(count: int) -> np.ndarray:
    """Ids for generative retrieval: a codebook of 256 for each place, atop the vocabulary."""
    codes = np.random.default_rng(0).integers(0, 256, (count, ITEM_LENGTH), np.int32)
    return codes + (WIDTH - 256 * np.arange(ITEM_LENGTH, 0, -1, dtype=np.int32))


def _forest(label: int, tokenizer: Any) -> JsonSchema:
    """A recursive schema, which differs for each label."""
    trees = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
    members = {f"name{label}": {"type": "string", "maxLength": 12}, "children": trees}
    tree = {"type": "object", "properties": members, "required": list(members)}
    return JsonSchema({"$defs": {"tree": tree}, **trees, "minItems": 24}, tokenizer)


def _automata(tokenizer: Any, sampler: Callable[..., Any]) -> Iterator[dict]:
    forests = [_forest(label, tokenizer) for label in range(max(BATCHES))]
    shared = {
        "no constraint": None,
        "Regex": Regex(PATTERN, tokenizer),
        "JsonSchema": JsonSchema(SCHEMA, tokenizer),
        "JsonSchema, recursive": forests[0],
    }
    for batch in BATCHES:
        own = shared | {"Each, a recursive schema a row": Each(forests[:batch])}
        samplers = {n: sampler(max_new_tokens=SCHEMA_STEPS, constraint=c) for n, c in own.items()}
        yield from _compare(f"top-k, batch {batch}", samplers, batch=batch, calls=4)


def tool_definitions(count: int) -> list[dict]:
    """Tools of the size that agents have: five arguments each, whose names and limits differ."""
    verbs = ["get", "list", "create", "update", "delete", "search", "send"]
    nouns = ["issue", "file", "event", "invoice", "contact", "message", "branch", "order"]
    tools = []
    for i in range(count):
        verb, noun = verbs[i % len(verbs)], nouns[i % len(nouns)]
        members = {
            f"{noun}_id": {"type": "string", "description": f"Which {noun} to {verb}."},
            "limit": {"type": "integer", "minimum": 1, "maximum": 50 + i},
            "state": {"enum": ["open", "closed", f"{verb}_pending"]},
            f"{noun}_labels": {"type": "array", "items": {"type": "string"}},
            "note": {"type": "string", "maxLength": 100 + i},
        }
        schema = {"type": "object", "properties": members, "required": list(members)[:2]}
        function = {"name": f"{verb}_{noun}_v{i // 56 + 1}", "parameters": schema}
        tools.append({"type": "function", "function": function})
    return tools


def _tools(tokenizer: Any, sampler: Callable[..., Any], case: str) -> Iterator[dict]:
    definitions = tool_definitions(50)
    own = {
        "no constraint": None,
        "50 Tools, free text": Tools(definitions, tokenizer),
        "50 Tools, in calls": Tools(definitions, tokenizer, begin=_MARKER),
        # The worst case: thousands of tokens could begin a call, and each must be walked.
        "50 Tools, begun by one letter": Tools(definitions, tokenizer, begin="e"),
    }
    samplers = {n: sampler(max_new_tokens=SCHEMA_STEPS, constraint=c) for n, c in own.items()}
    favoured = {"50 Tools, in calls": _MARKER_ID}
    yield from _compare(f"{case}, tools", samplers, batch=32, calls=4, favoured=favoured)

    (seconds,) = timing.seconds_in_turns([lambda: Tools(definitions, tokenizer)], 3)
    yield {"op": "build", "case": "50 tools", "contender": "Tools", "us": seconds * 1e6}


def _text_constraints(tokenizer: Any, sampler: Callable[..., Any], case: str) -> Iterator[dict]:
    schema = JsonSchema(SCHEMA, tokenizer)
    stops = StopStrings(["\n\nQuestion:", "Observation:", "</answer>"], tokenizer)
    on_device = {
        "JsonSchema and eos_id": {"constraint": schema, "eos_id": 0},
        "JsonSchema, a set": {"constraint": JsonSchema(SET, tokenizer)},
        "JsonSchema, sets of short strings": {"constraint": JsonSchema(SETS, tokenizer)},
        "After, a string": {"constraint": After("</think>", schema, max_tokens=32)},
        "After, JsonSchema": {"constraint": After([1, 2], schema, max_tokens=32)},
        "StopStrings": {"constraint": stops},
    }
    samplers = {n: sampler(max_new_tokens=SCHEMA_STEPS, **own) for n, own in on_device.items()}
    yield from _compare(case, samplers, batch=32, calls=4)

    # An entry with no grammar still calls the host, so it shows the cost of the call alone.
    on_host = {"Grammar": SCHEMA, "Grammar, Lark": LARK, "Grammar, call alone": [None]}
    samplers = {
        name: sampler(max_new_tokens=GRAMMAR_STEPS, constraint=Grammar(grammar, tokenizer))
        for name, grammar in on_host.items()
    }
    yield from _compare(case, samplers, batch=32, calls=1)


def run() -> Iterator[dict]:
    tokenizer = Tokenizer.load("EleutherAI/pythia-14m").backend
    # With top-k a row is read once and few tokens are hashed, whatever the mask allows. Without it,
    # a mask would spare more hashes than it costs.
    sampler, case = functools.partial(jd.Sampler, top_k=50), "top-k, batch 32"
    yield from _automata(tokenizer, sampler)
    yield from _text_constraints(tokenizer, sampler, case)
    yield from _tools(tokenizer, sampler, case)

    # A run is as long as an item, so both figures include an eighth of the loop's set-up.
    search = functools.partial(jd.BeamSearch, num_beams=70, max_new_tokens=ITEM_LENGTH)
    tries = {"no constraint": None, "Choices, 1M items": Choices(_items(10**6))}
    searches = {name: search(constraint=trie) for name, trie in tries.items()}
    yield from _compare("beam search, 2 x 70", searches, batch=2, calls=32)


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
