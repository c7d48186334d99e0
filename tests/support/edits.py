"""Checks a `Sampler`'s penalties on wide rows, a step at a time, against the float64 oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from support import oracle
from support.copy_oracle import penalised
from support.selection import KEY, assert_best_or_tied, gumbel

PENALTIES = {"repetition": 2.0, "presence": 0.5, "frequency": 0.25}


def check_steps(logits, implementation, penalties, steps, allowed=None, **options):
    """Every step gets the same logits, and the prompt holds many of the best, so penalties bite."""
    (rows, vocab), rng = logits.shape, np.random.default_rng(0)
    ids = [oracle.rank(logits)[:, 1:60:2], rng.integers(-20, vocab + 20, (rows, vocab // 16))]
    prompt = np.concatenate(ids, 1).astype(np.int32)
    sampler = jd.Sampler(
        max_new_tokens=steps,
        constraint=None if allowed is None else _Allowed(oracle.pack(allowed)),
        implementation=implementation,
        **{f"{name}_penalty": value for name, value in penalties.items()},
        **options,
    )
    state = sampler.init(rows, vocab, key=KEY, prompt=prompt)
    for _ in range(steps):
        state = sampler.step(state, logits)
    out = jax.device_get(sampler.finalize(state))
    assert (out.lengths == steps).all()

    bias = np.zeros(logits.shape, np.float32)
    for row, own in enumerate(options.pop("bias", ())):
        bias[row, list(own or ())] = list((own or {}).values())
    if allowed is not None:
        options["bitmask"] = oracle.pack(allowed)
    raw = oracle.log_softmax(oracle.adjust(logits, vocab_size=options.get("vocab_size")))
    for step in range(steps):
        values = [
            penalised(
                logits[row],
                out.tokens[row, :step],
                prompt[row],
                **{name: np.broadcast_to(x, rows)[row] for name, x in penalties.items()},
            )
            for row in range(rows)
        ]
        filtered = oracle.filter_logits(np.float32(values), bias=bias, **options)
        token = out.tokens[:, step]
        assert_best_or_tied(filtered + gumbel(jax.random.fold_in(KEY, step), logits.shape), token)
        for found, expected in [
            (out.logprobs, oracle.log_softmax(filtered)),
            (out.raw_logprobs, raw),
        ]:
            np.testing.assert_allclose(found[:, step], expected[range(rows), token], 1e-5, 1e-5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Allowed:
    words: jax.Array

    def init(self, batch_size, *_):
        return jnp.zeros(batch_size, bool)

    def bitmask(self, state):
        return self.words

    def advance(self, state, tokens):
        return state

    def done(self, state):
        return state
