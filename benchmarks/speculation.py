"""`CausalLM.generate` with a drafter and without, on seeded models that replay transcripts.

Seeded weights accept no draft. So each model runs in full, and then the token that a real model
gave at that place is made certain. `record_transcripts.py` records those.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdecode as jd
from benchmarks import models, record_transcripts, timing
from benchmarks.loops import TEMPERATURE, TOP_P
from benchmarks.record_transcripts import SAMPLES, Transcripts
from jaxdecode.demo import Model
from jaxdecode.drafters import DraftModel

LOOKUP_DRAFTS, MAX_MATCH, MODEL_DRAFTS = 8, 8, 4
UNMATCHED = "no draft accepted"
_QUEUE = 256
_SHIFT = 1009  # between the ids of a transcript and those of its next repeat


class Rows(NamedTuple):
    """A request for each sample, with -1 for padding. `drafts` are the draft model's tokens."""

    prompts: np.ndarray
    outputs: np.ndarray
    drafts: np.ndarray


def transcripts() -> dict[str, Rows]:
    """By kind. All have one width, so that they share their programs."""
    kinds = record_transcripts.load()
    # Its tokens are all different, so every match that its prompt offers goes on wrongly.
    ids = np.arange(2, 194, dtype=np.int32)[None, None]
    kinds[UNMATCHED] = Transcripts(ids[0, :, ::-1], ids, ids + 1)
    length, budget = (max(kind[i].shape[-1] for kind in kinds.values()) for i in range(2))

    def padded(ids: np.ndarray, width: int) -> np.ndarray:
        ids = ids.reshape(-1, ids.shape[-1])
        return np.pad(ids, [(0, 0), (0, width - ids.shape[1])], constant_values=-1)

    return {
        name: Rows(
            padded(prompts, length).repeat(outputs.shape[1], 0),
            padded(outputs, budget),
            padded(np.full_like(outputs, -1) if drafts is None else drafts, budget),
        )
        for name, (prompts, outputs, drafts) in kinds.items()
    }


def batches(rows: Rows, size: int, vocab: int) -> list[Rows]:
    """All the rows, so many at a time.

    A repeat that fills a batch has other ids, so no row finds its future or its prompt in another.
    """
    count = len(rows.prompts)
    index = np.arange(-(-count // size) * size)
    shift = np.int32(index // count * _SHIFT)[:, None]
    whole = [np.where(x < 0, -1, (x + shift) % vocab) for x in (x[index % count] for x in rows)]
    return [Rows(*(x[i : i + size] for x in whole)) for i in range(0, len(index), size)]


def _cut(rows: Rows, lengths: np.ndarray | int) -> Rows:
    is_kept = np.arange(rows.outputs.shape[1]) < np.reshape(lengths, (-1, 1))
    return rows._replace(outputs=np.where(is_kept, rows.outputs, -1))


def _sure(rows: Rows, logits: Array, state: jd.SamplerState) -> Array:
    """The draft model has fewer logits than its target, so its own end in padding."""
    at = state.request, state.lengths
    tokens = jnp.where(logits[:, -1] == -np.inf, rows.drafts[at], rows.outputs[at])
    return jnp.where(jnp.arange(logits.shape[1]) == tokens[:, None], 100, logits)


@functools.partial(jax.jit, static_argnames="slots")
def replay(
    lm: jd.CausalLM, drafter: jd.drafters.Drafter | None, rows: Rows, slots: int | None
) -> jd.Generation:
    sampler = jd.Sampler(
        max_new_tokens=rows.outputs.shape[1],
        max_lengths=(rows.outputs >= 0).sum(1),
        processor=functools.partial(_sure, rows),
        **record_transcripts.FILTERS,
    )
    return lm.generate(sampler, rows.prompts, key=jax.random.key(0), drafter=drafter, slots=slots)


def _compare(
    name: str,
    model: Model,
    drafter: jd.drafters.Drafter,
    kind: str,
    parts: list[Rows],
    slots: int | None = None,
) -> Iterator[dict]:
    """Each part is a batch, or with `slots` a queue.

    A batch's times leave out the prefill, which is a run for one token with no drafter.
    """
    seconds, calls = np.zeros(3), np.zeros(3, int)
    warm_up = _cut(parts[0], (parts[0].outputs >= 0).sum(1) // 8) if slots else parts[0]
    for each in (drafter, None):
        jax.block_until_ready(replay(model.lm, each, warm_up, slots))
    for rows in parts:
        jobs = [(drafter, rows), (None, rows)] + ([] if slots else [(None, _cut(rows, 1))])
        outs: list[jd.Generation] = []

        def run(each: jd.drafters.Drafter | None, rows: Rows, outs: list = outs) -> None:
            outs.append(jax.block_until_ready(replay(model.lm, each, rows, slots)))

        runs = [functools.partial(run, each, jax.device_put(own)) for each, own in jobs]
        repeats = 1 if slots or len(parts) > 3 else 3
        seconds[: len(jobs)] += timing.seconds_in_turns(runs, repeats)
        calls[: len(jobs)] += [int(out.model_calls) for out in outs[: len(jobs)]]
        for out, (_, own) in zip(outs, itertools.cycle(jobs)):
            np.testing.assert_array_equal(out.targets, own.outputs, err_msg=f"{name}, {kind}")
    if kind == UNMATCHED and calls[0] < calls[1]:
        raise AssertionError(f"{name}: a draft was accepted where none should be")
    first = 0 if slots else 1  # it comes with the prefill
    tokens = sum(int((rows.outputs[:, first:] >= 0).sum()) for rows in parts)
    times, steps = seconds[:2] - seconds[2], calls[:2] - calls[2]
    extras = [{"tokens_a_call": steps[1] / steps[0], "with_prefill": seconds[1] / seconds[0]}, {}]
    case = f"{kind}, a queue in {slots} slots" if slots else f"{kind}, batch {len(rows.prompts)}"
    for contender, time, extra in zip(_contenders("no drafter"), times, extras, strict=True):
        row = {"op": name, "case": case, "contender": contender}
        yield row | {"us": time / tokens * 1e6, "tokens_per_s": tokens / time} | extra


def _replays(tiny: bool) -> Iterator[dict]:
    small, large = [models.TINY_LLAMA] * 2 if tiny else [models.LLAMA_1B, models.LLAMA_8B]
    vocab, dtype = small["vocab_size"] - 128, jnp.float32 if tiny else jnp.bfloat16
    kinds, lookup = transcripts(), jd.drafters.Lookup(LOOKUP_DRAFTS, max_match=MAX_MATCH)
    if tiny:
        kinds = {kind: _cut(Rows(*(x[:2] for x in rows)), 40) for kind, rows in kinds.items()}

    model = models.seeded_llama(small, dtype)
    for size in (2,) if tiny else (1, 16, 64, 256):
        for kind, rows in kinds.items():
            if size > 1 or "rollouts" not in kind:
                yield from _compare("Lookup, 1B", model, lookup, kind, batches(rows, size, vocab))
    for slots in () if tiny else (16, 64):
        for kind in (kind for kind in kinds if kind not in ("open text", UNMATCHED)):
            queue = batches(kinds[kind], _QUEUE, vocab)
            yield from _compare("Lookup, 1B", model, lookup, kind, queue, slots)

    draft = models.seeded_llama(small | {"vocab_size": vocab}, dtype)
    model, drafter = (
        models.seeded_llama(large, dtype),
        DraftModel(draft.lm, num_drafts=MODEL_DRAFTS),
    )
    for size in (2,) if tiny else (1, 16, 64):
        for kind in ("open text", UNMATCHED):
            parts = batches(kinds[kind], size, vocab)
            yield from _compare("DraftModel, 1B for 8B", model, drafter, kind, parts)


def _contenders(peer: str) -> tuple[str, str]:
    return jd.default_implementation(), peer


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
    for contender, time, count in zip(_contenders("generate"), seconds, calls, strict=True):
        case = f"trivial model, {LOOKUP_DRAFTS} drafts, batch 1"
        yield {"op": "one round", "case": case, "contender": contender, "us": time / count * 1e6}


def _propose(key: Array, sampler: jd.Sampler, state: jd.SamplerState) -> Array:
    drafter = jd.drafters.Lookup(LOOKUP_DRAFTS, max_match=MAX_MATCH)
    return drafter.propose(drafter.init(sampler, state, None), sampler, state, None)[1]


def _other_samples(tiny: bool) -> Iterator[dict]:
    """What searching them adds to a step, on the transcripts laid end to end."""
    text = np.concatenate([x.outputs[x.outputs >= 0] for x in record_transcripts.load().values()])
    rows = SAMPLES if tiny else 256
    for length in (64,) if tiny else (600, 3000):
        generated = np.resize(text, (rows, length))
        for case, samples in (("own text", None), (f"{SAMPLES} samples", SAMPLES)):
            sampler = jd.Sampler(max_new_tokens=length, temperature=0, num_samples=samples)
            state = sampler.init(rows // sampler.width, 2**17)
            lengths = np.full(rows, length, np.int32)
            state = dataclasses.replace(state, generated=generated, lengths=lengths)
            yield {
                "op": f"Lookup, {rows} rows of {length} tokens",
                "case": case,
                "contender": jd.default_implementation(),
                "us": timing.call_us(_propose, sampler, state, calls=16 if tiny else timing.CALLS),
            }


def _lookup_alone(tiny: bool) -> Iterator[dict]:
    length = 256 if tiny else 32000
    text = (outputs := record_transcripts.load()["open text"].outputs)[outputs >= 0]
    texts = {
        "no match": np.arange(length),
        "the transcripts, repeated": np.resize(text, length),
        # Every other token is a hit, and none is a match of full length.
        "short matches everywhere": np.where(np.arange(length) % 2, 0, np.arange(length) + 1),
    }

    for implementation in dict.fromkeys([jd.default_implementation(), "xla"]):
        sampler = jd.Sampler(max_new_tokens=length, temperature=0, implementation=implementation)
        state = dataclasses.replace(sampler.init(1, 2**17), lengths=jnp.array([length], jnp.int32))
        loop = timing.Loop(_propose, sampler, state, calls=16 if tiny else timing.CALLS)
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
    for part in (_lookup_alone, _other_samples, _own_cost, _replays):
        yield from part(tiny)
