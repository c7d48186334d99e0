"""`score`, `score_hidden` and a `Sampler`'s records, beside plain JAX and the floors."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxdecode as jd
from benchmarks import timing, workloads
from benchmarks.sampling import VOCAB

Row = dict[str, Any]
Form = Callable[..., Any]

FILTERS = {
    "top-k + top-p": {"top_k": 50, "top_p": 0.95},
    "top-p": {"top_p": 0.95},
    "min-p": {"min_p": 0.05},
    "temperature alone": {},
    "greedy": {"temperature": 0.0},
}


class Sizes(NamedTuple):
    tokens: int = 16384
    vocab: int = VOCAB
    features: int = 2048
    chunk: int = 2048  # of the chunked plain form
    batch: int = 256  # of a sampler's step
    lengths: tuple[int, ...] = (128, 1024)
    modes: tuple[str, ...] = tuple(FILTERS)
    steps: int = timing.CALLS


FULL = Sizes()
TINY = Sizes(
    tokens=32,
    vocab=300,
    features=8,
    chunk=8,
    batch=2,
    lengths=(8,),
    modes=("temperature alone",),
    steps=8,
)
_QUEUED = 4  # calls that share the cost of starting a run and waiting for it


def by_log_softmax(logits: Array, tokens: Array) -> tuple[Array, Array]:
    log_p = jax.nn.log_softmax(logits.astype(jnp.float32))
    return jnp.take_along_axis(log_p, tokens[:, None], -1)[:, 0], -(jnp.exp(log_p) * log_p).sum(-1)


def by_sums(logits: Array, tokens: Array) -> tuple[Array, Array]:
    """A maximum, then three sums that XLA can take in one pass."""
    x = logits.astype(jnp.float32)
    x = x - lax.stop_gradient(x.max(-1, keepdims=True))
    weights, is_token = jnp.exp(x), lax.broadcasted_iota(jnp.int32, x.shape, 1) == tokens[:, None]
    mass = weights.sum(-1)
    logprob = jnp.where(is_token, x, 0).sum(-1) - jnp.log(mass)
    return logprob, jnp.log(mass) - (weights * x).sum(-1) / mass


_PLAIN = {"log_softmax": by_log_softmax, "sums": by_sums}


def _ours(function: Form, *args: Array) -> tuple[Array, Array]:
    result = function(*args, entropy=True)
    return result.logprob, result.entropy


def _whole(form: Form, hidden: Array, head: Array, tokens: Array) -> tuple[Array, Array]:
    return form(hidden @ head.T, tokens)


def _chunked(form: Form, size: int, hidden: Array, head: Array, tokens: Array) -> Any:
    one = jax.checkpoint(lambda chunk: form(chunk[0] @ head.T, chunk[1]))
    chunks = hidden.reshape(-1, size, hidden.shape[-1]), tokens.reshape(-1, size)
    return jax.tree.map(jnp.ravel, lax.map(one, chunks))


def _with_gradient(form: Form) -> Form:
    """The scores, and the gradient of a loss that is not linear in them, as a policy's is not."""

    def loss(floats: tuple[Array, ...], tokens: Array) -> tuple[Array, Any]:
        logprob, entropy = scores = form(*floats, tokens)
        return (jnp.exp(logprob / 8) - 0.1 * entropy).sum(), scores

    return lambda *args: jax.grad(loss, has_aux=True)(args[:-1], args[-1])[::-1]


def _two_reads_and_a_write(logits: Array, tokens: Array) -> Array:
    return logits - lax.optimization_barrier(logits.max(-1, keepdims=True))


def _four_matmuls(hidden: Array, head: Array, tokens: Array) -> Any:
    first, hidden, head = lax.optimization_barrier((hidden @ head.T, hidden, head))
    return first @ head, (hidden @ head.T).T @ hidden


def _cases(sizes: Sizes) -> Iterator[tuple[str, str, dict[str, Form]]]:
    on_logits = {"cuda": functools.partial(_ours, jd.score)}
    on_hidden = {"cuda": functools.partial(_ours, jd.score_hidden)}
    for name, form in _PLAIN.items():
        on_logits[f"JAX {name}"] = form
        on_hidden[f"JAX chunked {name}"] = functools.partial(_chunked, form, sizes.chunk)
    on_hidden["JAX whole"] = functools.partial(_whole, by_sums)
    for op, forms, floors in (
        ("score", on_logits, (lambda x, _: x.max(-1), _two_reads_and_a_write)),
        ("score_hidden", on_hidden, (lambda x, head, _: x @ head.T, _four_matmuls)),
    ):
        yield op, "forward", forms | {"floor": floors[0]}
        forms = {name: _with_gradient(form) for name, form in forms.items()}
        yield op, "with gradient", forms | {"floor": floors[1]}


def _inputs(sizes: Sizes, rows: Array) -> dict[str, tuple[Array, ...]]:
    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (sizes.tokens, sizes.features), jnp.bfloat16)
    head = jax.random.normal(keys[1], (sizes.vocab, sizes.features), jnp.bfloat16)
    tokens = jax.random.randint(keys[2], (sizes.tokens,), 0, sizes.vocab)
    return {
        "score": (jnp.tile(rows, (sizes.tokens // len(rows), 1)), tokens),
        "score_hidden": (hidden, head * (2 / sizes.features**0.5), tokens),
    }


@jax.jit
def _disagreement(ours: Any, theirs: Any) -> Array:
    """The largest relative difference, in the Euclidean norm, between two results' leaves."""

    def apart(a: Array, b: Array) -> Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.square(b).sum())

    return jnp.stack(jax.tree.leaves(jax.tree.map(apart, ours, theirs))).max()


def _queued(program: Form, args: tuple[Array, ...]) -> None:
    for _ in range(_QUEUED - 1):
        program(*args)
    jax.block_until_ready(program(*args))


def _scratch(program: Any) -> int:
    return program.memory_analysis().temp_size_in_bytes


def _compile_scores(sizes: Sizes, rows: Array, pool: Executor) -> list[tuple]:
    inputs, cases = jax.jit(_inputs, static_argnums=0)(sizes, rows), list(_cases(sizes))

    def compiled(form: Form, args: tuple[Array, ...], times: int = 1) -> Any:
        def shaped(x: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(x) * times, *x.shape[1:]), x.dtype)

        shapes = [shaped(args[0]), *args[1:-1], shaped(args[-1])]
        return jax.jit(form).lower(*shapes).compile()

    return [
        (
            op,
            case,
            inputs[op],
            {name: pool.submit(compiled, form, inputs[op]) for name, form in forms.items()},
            pool.submit(compiled, forms["cuda"], inputs[op], 10),
        )
        for op, case, forms in cases
    ]


def _time_scores(compiled: list[tuple]) -> Iterator[Row]:
    for op, case, args, futures, large in compiled:
        programs = {name: future.result() for name, future in futures.items()}
        ours = programs["cuda"](*args)
        for name in programs.keys() - {"cuda", "floor"}:
            # The chunked plain form sums the head's gradient in bfloat16.
            if not _disagreement(ours, programs[name](*args)) < 0.02:
                raise AssertionError(f"{op}, {case}: {name} disagrees")
        del ours
        runs = [functools.partial(_queued, program, args) for program in programs.values()]
        times = dict(zip(programs, timing.seconds_in_turns(runs, 3), strict=True))
        for name, program in programs.items():
            row = {"op": op, "case": case, "contender": name, "us": times[name] / _QUEUED * 1e6}
            if name == "cuda":
                row["floors"] = times[name] / times["floor"]
                row["scratch_bytes_at_10"] = _scratch(large.result())
            yield row | ({} if name == "floor" else {"scratch_bytes": _scratch(program)})


def _step_timer(sizes: Sizes, rows: Array, **options: Any) -> Callable[[], float]:
    sampler = jd.Sampler(**{"temperature": 0.8} | options)

    def step(state: jd.SamplerState, sampler: jd.Sampler, logits: Array) -> jd.SamplerState:
        return sampler.step(state, logits)

    state = sampler.init(*rows.shape, key=jax.random.key(0))
    return timing.carry_timer(step, state, sampler, rows, calls=sizes.steps)


def run(sizes: Sizes = FULL) -> Iterator[Row]:
    rows = jnp.asarray(workloads.logits("broad", sizes.batch, sizes.vocab).astype(jnp.bfloat16))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        scores, steps = _compile_scores(sizes, rows, pool), {}
        for length, mode in itertools.product(sizes.lengths, sizes.modes):
            options = FILTERS[mode] | {"max_new_tokens": length}
            steps[f"{mode}, T = {length}"] = [
                pool.submit(_step_timer, sizes, rows, **options, **records)
                for records in ({}, {"top_logprobs": 5, "entropies": True})
            ]

    for case, timers in steps.items():
        floor, us = (timer.result()() for timer in timers)  # the floor is the step without them
        row = {"op": "step with top_logprobs and entropies", "case": case}
        yield row | {"contender": "cuda", "us": us, "floors": us / floor}
        yield row | {"contender": "floor", "us": floor}
    yield from _time_scores(scores)
