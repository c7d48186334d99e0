"""Whole loops: `generate` beside a plain-JAX loop, on the same model, cache and keys.

The model alone is timed too, as the floor for any loop's time and memory.
With beams, `generate` keeps each prompt's cache once, and the plain loop copies it to every beam.
Each is also timed the other way, which shows how much of the gap is due to that.
The weights and the prompt's cache are seeded noise, and prefill is neither run nor timed.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdecode as jd
from benchmarks import models, plain_jax, plain_loops, timing
from benchmarks.models import EOS_ID, Table
from jaxdecode.demo import Cache, Model

TEMPERATURE, TOP_P = 0.8, 0.95
PLAIN, ALONE = "plain JAX", "floor"  # the report does not count a floor as a peer
_LLAMAS = {"SmolLM2-135M": models.SMOLLM, "Llama 1B": models.LLAMA_1B}
_TIMED_RUNS = 7
_CHECKED_ROWS = 6


@dataclasses.dataclass(frozen=True)
class _Case:
    name: str
    model: Model | Table
    vocab: int
    dtype: Any
    batch: int
    beams: int | None
    prompt_length: int
    steps: int

    def inputs(self, seed: int) -> tuple[Array, Array]:
        return models.seeded_logits(self.batch, self.vocab, self.dtype, seed), jax.random.key(seed)

    @property
    def can_share(self) -> bool:
        return bool(self.beams) and isinstance(self.model, Model)

    def cache(self, shared: bool) -> Cache | None:
        if isinstance(self.model, Table):
            return None
        cache = models.seeded_cache(self.model, self.batch, self.prompt_length, self.steps)
        return models.with_shared_prompt(cache) if shared and self.can_share else cache

    def ours(self, model: Any, cache: Any, logits: Array, key: Array) -> tuple[Any, ...]:
        """The tokens, the cache if it can serve again, and the rest, so that XLA must make it."""
        shared = {"max_new_tokens": self.steps, "eos_id": EOS_ID}
        if self.beams:
            layout = {"state_axes": cache.axes, "cache_start": cache.start} if cache else {}
            search = jd.BeamSearch(num_beams=self.beams, **shared)
            out = jd.generate(search, model.step, cache, logits, **layout)
            return out.tokens, None, out.logprobs, out.scores
        sampler = jd.Sampler(temperature=TEMPERATURE, top_p=TOP_P, **shared)
        out = jd.generate(sampler, model.step, cache, logits, key=key)
        return out.tokens, out.model_state, out.logprobs, out.raw_logprobs

    def plain(self, draw: Any, model: Any, cache: Any, logits: Array, key: Array) -> Any:
        shared = {"steps": self.steps, "eos_id": EOS_ID}
        if self.beams:
            step, cache = _rows_apart(model, cache)
            found = plain_loops.beam_search(step, cache, logits, beams=self.beams, **shared)
            return found, None
        return plain_loops.sample(draw, model.step, cache, logits, key, **shared)

    def alone(self, model: Any, cache: Any, logits: Array, key: Array) -> Any:
        sizes = {"beams": self.beams or 1, "steps": self.steps}
        tokens, cache = plain_loops.model_alone(*_rows_apart(model, cache), logits, **sizes)
        return tokens, None if self.beams else cache


def _rows_apart(
    model: Model | Table, cache: Cache | None
) -> tuple[plain_loops.StepFn, Cache | None]:
    """A plain loop tiles its whole state, so its step closes over a shared prompt."""
    if cache is None or cache.prompt is None:
        return model.step, cache

    def step(own: Any, tokens: Array, t: Array) -> tuple[Cache, Array]:
        new: Any
        new, logits = model.step(dataclasses.replace(own, prompt=cache.prompt), tokens, t)
        return dataclasses.replace(new, prompt=None), logits

    return step, dataclasses.replace(cache, prompt=None)


class _Program:
    """A compiled loop. Sampling works in place on a donated cache; beams need a wider one."""

    def __init__(self, case: _Case, loop: Callable[..., Any], shared: bool) -> None:
        self._case, self._cache = case, case.cache(shared)
        jitted = jax.jit(loop, donate_argnums=() if case.beams else 1)
        self._compiled = jitted.lower(case.model, self._cache, *case.inputs(0)).compile()

    def __call__(self, inputs: tuple[Array, Array]) -> Array:
        tokens, cache, *_ = self._compiled(self._case.model, self._cache, *inputs)
        # The prompt's slots are never written, so the cache that comes back serves again.
        self._cache = cache or self._cache
        return tokens.block_until_ready()

    def peak_bytes(self) -> int:
        return models.peak_bytes(self._compiled)


def _check(case: _Case, ours: _Program, plain: _Program) -> None:
    """In float32 the loops must give the same tokens.

    In bfloat16, logits tie and the two programs may round differently, and a row that has parted
    stays apart. There the rows must start alike, which a wrong key, filter or cache would prevent.
    """
    inputs = [case.inputs(seed) for seed in range(-(-_CHECKED_ROWS // case.batch))]
    a, b = (np.concatenate([program(x) for x in inputs]) for program in (ours, plain))
    if case.dtype == jnp.float32:
        np.testing.assert_array_equal(a, b, err_msg=f"{case.name}: the loops disagree")
        return
    same = (a == b)[:, 0] if case.beams else a == b
    alike = same.cumprod(axis=1).sum(axis=1).mean()
    if alike < 3:
        raise AssertionError(f"{case.name}: rows part after {alike:.1f} tokens on average")
    if EOS_ID in a or EOS_ID in b:
        raise AssertionError(f"{case.name}: a row ended early, so its steps cannot be counted")


def _fastest_draws(pool: ThreadPoolExecutor, cases: list[_Case]) -> list[Any]:
    """Plain JAX's faster form of top-p for each sampling case."""
    forms = [
        functools.partial(form, temperature=TEMPERATURE, p=TOP_P)
        for form in (plain_jax.top_p_by_sort, plain_jax.top_p_by_bisection)
    ]
    logits = {i: case.inputs(0)[0] for i, case in enumerate(cases) if not case.beams}
    jobs = {
        (i, form): pool.submit(timing.Loop, form, x, calls=16, unroll=1)
        for i, x in logits.items()
        for form in forms
    }
    # Nothing is timed while a compiler is still tuning on the device.
    timers = {which: job.result() for which, job in jobs.items()}
    return [
        min(forms, key=lambda form: timers[i, form](logits[i])) if i in logits else None
        for i in range(len(cases))
    ]


def _cases(pool: ThreadPoolExecutor, tiny: bool) -> list[_Case]:
    """The float32 cases come first, and are there to be checked, not timed."""
    llamas, vocab = (
        ({"tiny Llama": models.TINY_LLAMA}, 512) if tiny else (_LLAMAS, models.TRIVIAL_VOCAB)
    )
    prompt_length, steps = (8, 16) if tiny else (512, 128)
    jobs = [("float32 check", models.TINY_LLAMA, jnp.float32, [(8, None), (8, 4)])]
    sizes = [(1, None)] if tiny else [(1, None), (64, None), (8, 4)]
    jobs += [(name, config, jnp.bfloat16, sizes) for name, config in llamas.items()]
    made = pool.map(lambda job: models.seeded_llama(job[1], job[2]), jobs)
    cases = [
        _Case(name, model, config["vocab_size"], dtype, *size, prompt_length, steps)
        for (name, config, dtype, sizes), model in zip(jobs, made, strict=True)
        for size in sizes
    ]
    table = Table(models.seeded_logits(64, vocab, jnp.bfloat16, seed=100))
    name = f"trivial model, V={vocab}"
    return cases + [_Case(name, table, vocab, jnp.bfloat16, 1, k, 0, steps) for k in (None, 4)]


def _contenders(
    pool: ThreadPoolExecutor, case: _Case, draw: Callable[[Array, Array], Array] | None
) -> dict[tuple[str, str], Future[_Program]]:
    """By what the case's name gains, and the contender."""
    name, plain = jd.default_implementation(), functools.partial(case.plain, draw)
    loops: dict[tuple[str, str], tuple[Callable[..., Any], bool]]
    loops = {("", name): (case.ours, True), ("", PLAIN): (plain, False)}
    if case.can_share:
        loops[", prompt copied", name] = case.ours, False
        loops[", prompt shared", PLAIN] = plain, True
    return {label: pool.submit(_Program, case, *loop) for label, loop in loops.items()}


def run(tiny: bool = False) -> Iterator[dict]:
    """Yields a row for each loop and contender. `tiny` shrinks the models, to try it on a CPU.

    `us` is the time of one step. `tokens_per_s` counts one token for each batch entry and step,
    whatever the number of beams.
    """
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cases = _cases(pool, tiny)
        # XLA remembers how it tuned a kernel. With the model compiled first, all three programs
        # get the same kernels for it, where compiling them at once would tune each apart.
        floors = list(pool.map(lambda case: _Program(case, case.alone, True), cases))
        draws = _fastest_draws(pool, cases)
        jobs = [_contenders(pool, *pair) for pair in zip(cases, draws, strict=True)]
    for case, submitted, alone in zip(cases, jobs, floors, strict=True):
        programs = {label: job.result() for label, job in submitted.items()}
        for label, program in programs.items():
            if label != ("", PLAIN):
                _check(case, program, programs["", PLAIN])
        if case.dtype == jnp.float32:
            continue
        size = f"{case.batch} x {case.beams} beams" if case.beams else f"batch {case.batch}"
        if isinstance(case.model, Model):  # the trivial one would time only its launches
            programs["", ALONE] = alone
        inputs = jax.block_until_ready(case.inputs(0))
        runs = [functools.partial(program, inputs) for program in programs.values()]
        medians = timing.seconds_in_turns(runs, _TIMED_RUNS)
        for ((variant, contender), program), seconds in zip(programs.items(), medians, strict=True):
            step_seconds = seconds / case.steps
            yield {
                "op": "beam search loop" if case.beams else "top-p loop",
                "case": f"{case.name}, {size}{variant}",
                "contender": contender,
                "us": step_seconds * 1e6,
                "tokens_per_s": case.batch / step_seconds,
                "peak_bytes": program.peak_bytes(),
            }
