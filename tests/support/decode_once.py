"""Decodes with both strategies and in a scan, and prints the tokens and the cache's use."""

import collections
import json

import jax
import numpy as np

import jaxdecode as jd
from support.table_model import TableModel

MODEL = TableModel(vocab_size=20001)
COMMON = {"max_new_tokens": 16, "eos_id": 2, "repetition_penalty": 1.2}


@jax.jit
def decode(step_fn, states, logits, key):
    def body(carry, key):
        states, logits = carry
        tokens = jd.sample(key, logits, top_p=0.9).token
        return step_fn(states, tokens, 0), tokens

    strategies = jd.Sampler(top_k=50, **COMMON), jd.BeamSearch(num_beams=4, **COMMON)
    tokens = [jd.generate(s, step_fn, states, logits, key=key).tokens for s in strategies]
    return [*tokens, jax.lax.scan(body, (states, logits), jax.random.split(key, 16))[1]]


if __name__ == "__main__":
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
    inputs = MODEL.step_fn, *MODEL.prefill([[1, 2], [3]]), np.uint32([0, 1])
    # A graph is recorded by one run, and replayed or updated by those after it.
    runs = [[x.tolist() for x in decode(*inputs)] for _ in range(5)]
    print(
        json.dumps({"runs": runs, "hits": events["cache_hits"], "misses": events["cache_misses"]})
    )
