"""Compiles a split vocabulary for four GPUs that are not there, and prints every collective.

Usage: python -m support.absent_parts VOCABULARY. Each collective is given as its kind and the bytes
of its results.
"""

import functools
import json
import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from support.absent_gpus import COLLECTIVE, four_gpus

ROWS, FEATURES, PARTS = 8, 64, 4


def programs(vocab):
    logits = (ROWS, vocab), jnp.bfloat16, P(None, "model")
    head, hidden = (
        ((vocab, FEATURES), jnp.bfloat16, P("model")),
        ((ROWS, FEATURES), jnp.bfloat16, P()),
    )
    ids, key = ((ROWS,), jnp.int32, P()), np.uint32([0, 1])
    bitmask = (ROWS, vocab // 32), jnp.int32, P()

    def draw(**options):
        return lambda x, bits: jd.sample(key, x, bitmask=bits, **options), (logits, bitmask)

    yield "no filter", *draw()
    yield "top-k", *draw(top_k=50, top_p=0.9, min_p=0.05)
    yield "traced top-k", *draw(top_k=jnp.int32(50), top_p=0.9)
    yield "min-p", *draw(min_p=0.05)
    yield "top-p", *draw(top_p=0.9)
    yield "top-p in float32", *draw(top_p=0.9, bias={7: 1.0})

    def loss(score, *arrays):
        result = score(*arrays, entropy=True)
        return (result.logprob + result.entropy).sum()

    yield "score", jax.value_and_grad(functools.partial(loss, jd.score)), (logits, ids)
    of_hidden = jax.value_and_grad(functools.partial(loss, jd.score_hidden), (0, 1))
    yield "score_hidden", of_hidden, (hidden, head, ids)

    def extend(head, state, tokens, start):
        states = jnp.sin(state[:, None] + tokens[..., None].astype(state.dtype))
        return state, jnp.einsum("rnd,vd->rnv", states, head)

    def prefill(head, prompts):
        state = jnp.cos(prompts[:, :1] + jnp.arange(FEATURES)[None]).astype(head.dtype)
        return state, state @ head.T

    options = {"max_new_tokens": 4, "num_samples": 2, "repetition_penalty": 1.2, "top_logprobs": 2}
    sampler = jd.Sampler(processor=lambda x, _: x * 2, **options)

    def loops(head, prompts):
        begin, step = (jax.tree_util.Partial(f, head) for f in (prefill, extend))
        drafter = jd.drafters.DraftModel(step, None, 2, prefill_fn=begin)
        return (
            jd.speculate(sampler, step, *begin(prompts), prompt=prompts, key=key, drafter=drafter),
            jd.generate_many(sampler, begin, step, prompts, slots=4, key=key),
        )

    yield "loops", loops, (head, ((ROWS, 3), jnp.int32, P()))


def collectives(text):
    """A start's first results are its operands, so the end of each is what counts."""
    ends = COLLECTIVE.replace("(?:-start)?", "(?:-done)?")
    found = re.findall(r"= (\(.*?\)|\S+)" + ends, text)

    def size(shapes):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
        return sum(
            int(b or 8) // 8 * math.prod(map(int, filter(None, s.split(",")))) for b, s in arrays
        )

    return sorted([kind, size(shapes)] for shapes, kind in found)


def main(vocab):
    mesh = Mesh(np.array(four_gpus()), ("model",), (AxisType.Explicit,))
    report = {}
    for name, function, inputs in programs(int(vocab)):
        abstract = [
            jax.ShapeDtypeStruct(s, t, sharding=NamedSharding(mesh, p)) for s, t, p in inputs
        ]
        text = jax.jit(function).lower(*abstract).compile().as_text()
        kernels = sorted(set(re.findall(r'custom_call_target="jaxdecode_(\w+)"', text)))
        report[name] = {"kernels": kernels, "collectives": collectives(text)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
