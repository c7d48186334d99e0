"""The kernels over a million steps, and from several threads at once."""

import concurrent.futures
import functools
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.arrays import assert_same
from support.selection import mixed_settings, varied_rows

import jaxdecode as jd

pytestmark = pytest.mark.gpu
CUDA = {"implementation": "cuda"}
VOCAB = 9001  # two blocks share a row


@functools.partial(jax.jit, static_argnames="steps")
def soak(logits, settings, steps):
    """A digest of every step's results. Each step's rows and settings follow from the last."""

    def step(digest, index):
        chosen = {name: x[digest % len(x)] for name, x in settings.items()}
        key = jnp.stack([digest, jnp.broadcast_to(index, digest.shape)], -1)
        drawn = jd.sample(key, logits[(digest >> 16) % len(logits)], **chosen, **CUDA)
        bits = lax.bitcast_convert_type(drawn.logprob + drawn.raw_logprob, jnp.uint32)
        digest = (digest ^ drawn.token.astype(jnp.uint32) ^ bits) * np.uint32(2654435761) + index
        return digest ^ digest >> 15, drawn.valid.all()

    start = jnp.zeros(1, jnp.uint32)
    digest, valid = lax.scan(step, start, jnp.arange(steps, dtype=jnp.uint32), unroll=10)
    return digest, valid.all()


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_huge_soak_repeats_exactly_in_flat_memory():
    """A million steps, as twenty repeats of fifty thousand."""
    inputs = jax.device_put((varied_rows(VOCAB, jnp.bfloat16), mixed_settings(251, VOCAB)))
    digests, device, host = set(), [], []
    for _ in range(20):
        # Held while memory is read, since XLA frees a dropped result in its own time.
        results = soak(*inputs, steps=50_000)
        digest, valid = jax.device_get(results)
        assert valid
        digests.add(digest.tobytes())
        device.append(jax.devices()[0].memory_stats()["bytes_in_use"])
        host.append(resident_bytes())
    assert len(digests) == 1
    assert max(device[10:]) <= max(device[:10]), str(device)
    # The smallest allocation, leaked at each step of the last ten repeats, would be 16 MB.
    assert host[-1] - host[9] < 8 * 2**20


def test_calls_from_several_threads():
    """The threads trace, compile and launch together, and each gets what it would alone."""
    threads, vocab = 8, VOCAB + 2
    logits = varied_rows(vocab, jnp.bfloat16)[:4]
    together = threading.Barrier(threads)

    def work(seed):
        x, settings = np.roll(logits, seed, 1), mixed_settings(4, vocab, seed)
        best = jd.beam_candidates(x[None], np.zeros((1, 4)), 4, **CUDA)
        return jax.device_get(
            [
                jd.sample(np.uint32([0, seed]), x, **settings, **CUDA),
                jd.top_k(x, 50, **CUDA),
                jd.apply_penalties(x, [seed], repetition=2, **CUDA),
                jd.reorder_beams(x, best.parent, **CUDA),
            ]
        )

    def repeat(seed):
        together.wait(timeout=60)
        return [work(seed) for _ in range(10)]

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(repeat, range(threads)))
    for seed, repeats in enumerate(results):
        assert_same(repeats, [work(seed)] * len(repeats))
