"""`generate_many` beside `generate` over fixed batches, on a queue with a long tail of lengths.

Both run the same seeded model, prefill included. Budgets set the lengths, since no EOS comes.
"""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdecode as jd
from benchmarks import models, timing
from benchmarks.loops import TEMPERATURE, TOP_P
from jaxdecode.demo import Model


@dataclasses.dataclass(frozen=True)
class Workload:
    requests: int = 1024
    slots: int = 64
    prompt_length: int = 128
    median: int = 200
    cap: int = 2048

    def queue(self, vocab: int, sigma: float) -> tuple[Array, Array, Array]:
        """Prompts, log-normal lengths and keys."""
        rng = np.random.default_rng(0)
        prompts = rng.integers(0, vocab, (self.requests, self.prompt_length), np.int32)
        lengths = np.rint(self.median * np.exp(sigma * rng.standard_normal(self.requests)))
        keys = jax.random.split(jax.random.key(0), self.requests)
        return jax.device_put((prompts, np.int32(lengths.clip(1, self.cap)), keys))

    def _sampler(self, lengths: Array) -> jd.Sampler:
        options = {"temperature": TEMPERATURE, "top_p": TOP_P, "eos_id": models.EOS_ID}
        return jd.Sampler(max_new_tokens=self.cap, max_lengths=lengths, **options)

    def refilled(self, model: Model, prompts: Array, lengths: Array, keys: Array) -> jd.Generation:
        prefill = functools.partial(model.prefill, max_new_tokens=self.cap)
        sampler = self._sampler(lengths)
        return jd.generate_many(sampler, prefill, model.extend, prompts, slots=self.slots, key=keys)

    def batch(self, model: Model, prompts: Array, lengths: Array, keys: Array) -> jd.Generation:
        inputs = model.prefill(prompts, self.cap)
        out = jd.generate(self._sampler(lengths), model.step, *inputs, key=keys)
        return dataclasses.replace(out, model_state=None)


def run(tiny: bool = False) -> Iterator[dict]:
    """Yields a row for each case and contender. `tiny` shrinks the job, to try it on a CPU."""
    load = Workload(8, 4, 4, 4, 16) if tiny else Workload()
    config = models.TINY_LLAMA if tiny else models.LLAMA_1B
    model = models.seeded_llama(config, jnp.float32 if tiny else jnp.bfloat16)
    vocab = config["vocab_size"]

    def batches(queue: tuple[Array, ...]) -> list[list[Array]]:
        return [[x[i : i + load.slots] for x in queue] for i in range(0, load.requests, load.slots)]

    queue = load.queue(vocab, 0)
    longer = dataclasses.replace(load, requests=10 * load.requests).queue(vocab, 0)
    programs = [(load.refilled, queue), (load.batch, batches(queue)[0]), (load.refilled, longer)]
    with ThreadPoolExecutor() as pool:
        ours, fixed, at_10 = pool.map(
            lambda p: jax.jit(p[0]).lower(model, *p[1]).compile(), programs
        )
    # A first run loads the kernels. A whole one is too long to spend on that.
    brief = queue[0], jnp.minimum(queue[1], 2 * (jnp.arange(load.requests) < load.slots)), queue[2]
    jax.block_until_ready([ours(model, *brief), fixed(model, *batches(brief)[0])])

    for case, sigma in (("log-normal lengths", 1), ("equal lengths", 0)):
        queue = load.queue(vocab, sigma)
        results: dict[str, list[jd.Generation]] = {}

        def timed(
            name: str, program: jax.stages.Compiled, parts: list, results: dict = results
        ) -> None:
            results[name] = jax.block_until_ready([program(model, *part) for part in parts])

        contenders = {
            jd.default_implementation(): (ours, [queue]),
            "generate": (fixed, batches(queue)),
        }
        runs = [functools.partial(timed, name, *how) for name, how in contenders.items()]
        seconds = timing.seconds_in_turns(runs, 1)
        _check(*results.values(), queue[1], exact=tiny)
        tokens = int(queue[1].sum())
        for (name, (program, _)), time in zip(contenders.items(), seconds, strict=True):
            row = {"op": "a queue", "case": case, "contender": name, "us": time / tokens * 1e6}
            row |= {"tokens_per_s": tokens / time, "peak_bytes": models.peak_bytes(program)}
            if program is ours:
                row["peak_bytes_at_10"] = models.peak_bytes(at_10)
                row["tokens_a_call"] = (tokens - load.requests) / int(results[name][0].model_calls)
            yield row


def _check(
    ours: list[jd.Generation], fixed: list[jd.Generation], lengths: Array, exact: bool
) -> None:
    """In bfloat16 two programs round differently and rows part, but they must start alike."""
    a, b = (np.concatenate([out.tokens for out in outs]) for outs in (ours, fixed))
    for outs in (ours, fixed):
        np.testing.assert_array_equal(np.concatenate([out.lengths for out in outs]), lengths)
    alike = np.minimum((a == b).cumprod(axis=1).sum(axis=1), lengths).mean()
    if (a != b).any() if exact else alike < 3:
        raise AssertionError(f"the loops' rows part after {alike:.1f} tokens on average")
