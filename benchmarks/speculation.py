"""`speculate` beside `generate`, on models of real shapes that replay real models' transcripts.

Seeded weights accept no draft. So each model runs in full, and then the token that a real model
gave at that place is made certain. `record_transcripts.py` records those. Prefill is not timed.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdecode as jd
from benchmarks import models, timing
from benchmarks.loops import TEMPERATURE, TOP_P
from benchmarks.record_transcripts import SETTINGS, TRANSCRIPTS
from jaxdecode.demo import Cache, Model

LOOKUP_DRAFTS, MODEL_DRAFTS = 8, 4
BUDGET = int(SETTINGS["max_new_tokens"])
_UNMATCHED = "no draft accepted"
_TIMED_RUNS = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Replay:
    """A model that is sure of `text [rows, T]`."""

    model: Model
    text: Array

    def sure(self, logits: Array, places: Array) -> Array:
        tokens = jnp.take_along_axis(self.text, places, 1, mode="clip")
        return jnp.where(jnp.arange(logits.shape[-1]) == tokens[..., None], 100, logits)

    def step(self, cache: Cache, tokens: Array, step: Array) -> tuple[Cache, Array]:
        cache, logits = self.model.step(cache, tokens, step)
        return cache, self.sure(logits[:, None], step[None, None] + 1)[:, 0]

    def extend(self, cache: Cache, tokens: Array, start: Array) -> tuple[Cache, Array]:
        cache, logits = self.model.extend(cache, tokens, start)
        return cache, self.sure(logits, start[:, None] + 1 + jnp.arange(tokens.shape[1]))


def _decode(
    speculates: bool, both: list[Model], caches: list[Cache], batch: dict[str, Array]
) -> tuple[jd.Generation, list[Cache]]:
    """`both` is the target, then the draft model if there is one."""
    target = _Replay(both[0], batch["output"])
    flat = jnp.zeros((len(target.text), 1, target.model.config.vocab_size), target.model.dtype)
    logits = target.sure(flat, jnp.zeros((1, 1), int))[:, 0]
    sampler = jd.Sampler(max_lengths=batch["lengths"], **SETTINGS)
    run = functools.partial(jd.generate, sampler, target.step)
    if speculates:
        drafter: jd.drafters.Drafter = jd.drafters.Lookup(LOOKUP_DRAFTS)
        if len(both) > 1:
            extend = _Replay(both[1], batch["drafts"]).extend
            drafter = jd.drafters.DraftModel(extend, caches[1], MODEL_DRAFTS)
        run = functools.partial(jd.speculate, sampler, target.extend, drafter=drafter)
    out = run(caches[0], logits, key=jax.random.key(0), prompt=batch["prompt"])
    return dataclasses.replace(out, model_state=None), [out.model_state, *caches[1:]]


def _transcripts(vocab: int) -> dict[str, list[dict]]:
    """By kind, padded. A tiny model folds their ids into its own."""
    rows = json.loads(TRANSCRIPTS.read_text())
    width = max(len(row["prompt"]) for row in rows)
    # Its tokens are all different, so every match that its prompt offers goes on wrongly.
    ids = list(range(BUDGET))
    rows.append({"kind": _UNMATCHED, "prompt": ids[:width][::-1], "output": ids, "drafts": ids})
    kinds: dict[str, list[dict]] = {}
    for row in rows:
        own = {name: np.int32(row[name]) % vocab for name in ("prompt", "output", "drafts")}
        spare = BUDGET - len(own["output"])
        padded = {name: np.pad(own[name], (0, spare)) for name in ("output", "drafts")}
        padded["prompt"] = np.pad(
            own["prompt"], (width - len(own["prompt"]), 0), constant_values=-1
        )
        kinds.setdefault(row["kind"], []).append(padded | {"lengths": np.int32(BUDGET - spare)})
    return kinds


def _batches(rows: list[dict], size: int) -> list[dict[str, Array]]:
    """Each row alone, or one batch in which they take turns."""
    groups = [[row] for row in rows] if size == 1 else [[rows[i % len(rows)] for i in range(size)]]
    return [jax.device_put(jax.tree.map(lambda *x: np.stack(x), *group)) for group in groups]


class _Program:
    def __init__(self, speculates: bool, both: list[Model], batch: dict[str, Array]) -> None:
        rows, length = batch["prompt"].shape
        # At other sizes XLA pads the cache again in every layer.
        sizes = (rows, length, -(-(length + BUDGET + LOOKUP_DRAFTS) // 128) * 128 - length)
        self._both = both if speculates else both[:1]
        self._caches = [models.seeded_cache(model, *sizes) for model in self._both]
        jitted = jax.jit(functools.partial(_decode, speculates), donate_argnums=1)
        self._compiled = jitted.lower(self._both, self._caches, batch).compile()

    def __call__(self, batches: list[dict[str, Array]]) -> list[jd.Generation]:
        results = []
        for batch in batches:
            out, self._caches = self._compiled(self._both, self._caches, batch)
            results.append(out)
        return jax.block_until_ready(results)


def _replays(tiny: bool) -> Iterator[dict]:
    configs = [models.TINY_LLAMA] * 2 if tiny else [models.LLAMA_1B, models.LLAMA_8B]
    kinds = _transcripts(configs[0]["vocab_size"])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        small, large = pool.map(lambda config: models.seeded_llama(config, jnp.bfloat16), configs)
        setups = {"Lookup, 1B": [small], "DraftModel, 1B for 8B": [large, small]}
        jobs = {
            (name, size): [
                pool.submit(_Program, speculates, both, _batches(kinds[_UNMATCHED], size)[0])
                for speculates in (True, False)
            ]
            for name, both in setups.items()
            for size in ((2,) if tiny else (1, 16, 64))
        }
    for (name, size), pair in jobs.items():
        programs = [job.result() for job in pair]
        for kind, rows in kinds.items():
            if kind == _UNMATCHED and len(setups[name]) > 1:
                continue
            batches = _batches(rows, size)
            ours = programs[0](batches)
            for out, batch in zip(ours, batches, strict=True):
                np.testing.assert_array_equal(out.tokens, batch["output"], err_msg=name)
            # The first token of each row comes from the prefill.
            tokens = sum(int((batch["lengths"] - 1).sum()) for batch in batches)
            longest = sum(int(batch["lengths"].max()) - 1 for batch in batches)
            calls = sum(int(out.model_calls) for out in ours)
            if kind == _UNMATCHED and calls != longest:
                raise AssertionError(f"{name}: a draft was accepted where none should be")
            runs = [functools.partial(program, batches) for program in programs]
            seconds = timing.seconds_in_turns(runs, _TIMED_RUNS)
            extras = [{"tokens_a_call": longest / calls}, {}]
            for contender, time, extra in zip(_contenders(), seconds, extras, strict=True):
                case = {"op": name, "case": f"{kind}, batch {size}", "contender": contender}
                yield case | {"us": time / tokens * 1e6, "tokens_per_s": tokens / time} | extra


def _contenders() -> tuple[str, str]:
    return jd.default_implementation(), "generate"


def _own_cost(tiny: bool) -> Iterator[dict]:
    """A round with a trivial model, beside a step of `generate`."""
    vocab, steps = (512, 16) if tiny else (models.TRIVIAL_VOCAB, 1024)
    table = models.Table(models.seeded_logits(64, vocab, jnp.bfloat16, seed=100))
    sampler = jd.Sampler(
        max_new_tokens=steps, temperature=TEMPERATURE, top_p=TOP_P, eos_id=models.EOS_ID
    )
    inputs = jax.device_put((None, table.logits[:1]))
    shared = {"key": jax.random.key(0), "prompt": jnp.arange(512)[None]}
    drafter = jd.drafters.Lookup(LOOKUP_DRAFTS)
    loops = [
        jax.jit(lambda m, s: jd.speculate(s, m.extend, *inputs, drafter=drafter, **shared)),
        jax.jit(lambda m, s: jd.generate(s, m.step, *inputs, **shared)),
    ]
    runs = [lambda loop=loop: jax.block_until_ready(loop(table, sampler)) for loop in loops]
    ours, plain = (run() for run in runs)
    np.testing.assert_array_equal(ours.tokens, plain.tokens)
    calls = int(ours.model_calls), int(plain.lengths[0]) - 1
    seconds = timing.seconds_in_turns(runs, 7)
    for contender, time, count in zip(_contenders(), seconds, calls, strict=True):
        case = f"trivial model, {LOOKUP_DRAFTS} drafts, batch 1"
        yield {"op": "one round", "case": case, "contender": contender, "us": time / count * 1e6}


def _lookup_alone(tiny: bool) -> Iterator[dict]:
    length = 256 if tiny else 32000
    text = [token for row in json.loads(TRANSCRIPTS.read_text()) for token in row["output"]]
    texts = {
        "no match": np.arange(length),
        "the transcripts, repeated": np.resize(text, length),
        # Every other token is a hit, and none is a match of full length.
        "short matches everywhere": np.where(np.arange(length) % 2, 0, np.arange(length) + 1),
    }
    drafter = jd.drafters.Lookup(LOOKUP_DRAFTS)

    def propose(key: Array, sampler: jd.Sampler, state: jd.SamplerState) -> Array:
        return drafter.propose(None, sampler, state, None)[1]

    for implementation in dict.fromkeys([jd.default_implementation(), "xla"]):
        sampler = jd.Sampler(max_new_tokens=length, temperature=0, implementation=implementation)
        state = dataclasses.replace(sampler.init(1, 2**17), lengths=jnp.array([length], jnp.int32))
        loop = timing.Loop(propose, sampler, state, calls=16 if tiny else timing.CALLS)
        for case, tokens in texts.items():
            inputs = sampler, dataclasses.replace(state, generated=np.int32(tokens)[None])
            us = loop(*jax.device_put(inputs))
            yield {
                "op": f"Lookup, {length} tokens",
                "case": case,
                "contender": implementation,
                "us": us,
            }


def run(tiny: bool = False) -> Iterator[dict]:
    """Yields a row for each case and contender. `tiny` shrinks the models, to try it on a CPU."""
    for part in (_lookup_alone, _own_cost, _replays):
        yield from part(tiny)
