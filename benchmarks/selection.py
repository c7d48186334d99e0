"""`beam_candidates` and `softmax` beside plain JAX and FlashInfer."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import peers, plain_jax, timing, workloads
from benchmarks.sampling import BATCHES, VOCAB

BEAM_SHAPES = ((1, 4), (32, 4), (8, 16), (2, 128), (1, 1024))
_BEAMS = {
    "cuda": lambda x, scores: jax.tree.leaves(jd.beam_candidates(x, scores, 2 * x.shape[1])),
    "JAX in two stages": plain_jax.beam_candidates,
    "JAX at once": plain_jax.beam_candidates_at_once,
}
_SOFTMAX = {
    "cuda": lambda x: [jd.softmax(x)],
    "jax.nn.softmax": lambda x: [jax.nn.softmax(x.astype(jnp.float32))],
}


def _compile(form: Callable[..., Any], args: tuple) -> timing.Loop:
    # The plain forms take milliseconds at wide beams.
    wide = form is not _BEAMS["cuda"] and args[0].ndim == 3 and args[0].shape[1] >= 128
    size = {"calls": 32, "unroll": 1} if wide else {}
    return timing.Loop(lambda _, *args: form(*args), *args, **size)


def run() -> Iterator[dict]:
    rows = jnp.asarray(workloads.logits("broad", 1024, VOCAB).astype(jnp.bfloat16))
    cases: list[tuple[str, str, dict, tuple]] = []
    for batch, beams in BEAM_SHAPES:
        scores = -jnp.arange(batch * beams, dtype=jnp.float32).reshape(batch, beams) / beams
        logits = rows[: batch * beams].reshape(batch, beams, VOCAB)
        cases.append(("beam_candidates", f"{batch} x {beams}", _BEAMS, (logits, scores)))
    for dtype in ("bfloat16", "float32"):
        for batch in BATCHES:
            logits = rows[:batch].astype(dtype)
            cases.append(("softmax", f"batch {batch}, {dtype}", _SOFTMAX, (logits,)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = [
            {name: pool.submit(_compile, form, args) for name, form in forms.items()}
            for _, _, forms, args in cases
        ]

    for (op, case, _, args), loops in zip(cases, compiled, strict=True):
        ours = loops["cuda"].result().result(*args)[0]
        for name, future in loops.items():
            loop = future.result()
            if not jnp.allclose(loop.result(*args)[0], ours, rtol=1e-4, atol=1e-5):
                raise AssertionError(f"{op}, {case}: {name} disagrees")
            yield {"op": op, "case": case, "contender": name, "us": loop(*args)}
        for name, form in (peers.flashinfer_beams(*args) if len(args) == 2 else {}).items():
            np.testing.assert_allclose(form().cpu(), ours, rtol=1e-4, atol=1e-5)
            us = timing.torch_us(form, 32)
            yield {"op": op, "case": case, "contender": f"FlashInfer {name}", "us": us}
