"""The running batch on the device, and the programs that change it.

It is the scheduler's, over a queue with one request for each slot, which a new request overwrites.
A step's program has no loop or branch, so the host need not wait for it.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxdecode._core.packed import Packed
from jaxdecode._core.placement import RowSplit
from jaxdecode._core.pytree import pytree, replaced
from jaxdecode._core.types import AnyArray, PyTree
from jaxdecode._decoding.binding import Bound
from jaxdecode._decoding.compiling import InPlace, compiled
from jaxdecode._decoding.results import FinishReason, Generation, is_running
from jaxdecode._decoding.rows import append_run, put_rows, take
from jaxdecode._decoding.runners.paged import Paged, PagedRunner, pages_for
from jaxdecode._decoding.runners.protocol import Arrivals
from jaxdecode._decoding.sampler.admission import Waiting, own_options, resumed
from jaxdecode._decoding.sampler.noise import Noise
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.sampler.state import Outputs, collect, outputs_of
from jaxdecode._decoding.scheduler.drafting import BuiltIn, propose
from jaxdecode._decoding.scheduler.queue import Queue
from jaxdecode._decoding.scheduler.rounds import Progress, Rounds
from jaxdecode._decoding.scheduler.slots import Slots
from jaxdecode._decoding.stages.protocol import Batch
from jaxdecode._lm.beginning import empty
from jaxdecode._lm.engine.requests import MOST_SAMPLES
from jaxdecode._lm.engine.updates import Row
from jaxdecode._lm.engine.weights import home_of
from jaxdecode._lm.model import Model
from jaxdecode._lm.outline import Outline
from jaxdecode._lm.pool import Pool
from jaxdecode._lm.sizes import Sizes, Step
from jaxdecode._lm.steps import Steps, unread_of


class Outlook(NamedTuple):
    """What the host needs in order to choose the next step."""

    size: Any  # the best once all prompts are read, from 1
    active: Any  # rows that can read
    backlog: Any  # their unread tokens
    waiting: Any  # rows with no pages
    is_short: Any
    safe_steps: Any  # how many more cannot run out of free pages, up to 2


@pytree
class Report:
    """Of one step.

    Attributes:
        new: Each slot's new tokens and their records. Its `lengths` are those of the whole texts.
        outlook: The fields of an `Outlook`.
    """

    new: Generation
    outlook: AnyArray


class RunningBatch:
    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        drafter: Bound,
        key: Array,
        outline: Outline,
        sizes: Sizes,
    ) -> None:
        """All slots are empty. Requests will have keys of the kind of `key`."""
        sampler = replaced(sampler, num_samples=None)
        self._model, self._sampler, self._drafter, self._sizes = model, sampler, drafter, sizes
        self._prepared: dict[Hashable, Callable[..., Any]] = {}
        self._home = home_of(model)
        is_inferred = isinstance(self._home, NamedSharding) and bool(self._home.mesh.auto_axes)
        self._at, self._pool = _begin(
            model,
            sampler,
            drafter,
            self._at_home(key),
            outline=outline,
            sizes=sizes,
            steps=is_inferred,
        )
        self._change_pages(_forget)  # compiled now, so that new weights need not wait for it

    def release(self, running: np.ndarray) -> None:
        """Ends the rows that are not `running`. Their pages stay until they are needed."""
        self._change_pages(_release, running)

    def admit(self, sampler: Sampler, slots: np.ndarray, rows: Sequence[Row]) -> None:
        """Seats the `rows` in the first of `slots`, where `sampler` has their options."""
        self._sampler = self._at_home(sampler)
        prompts = np.full((len(slots), self._sizes.longest_prompt), -1, np.int32)
        keys = np.zeros((len(slots), rows[0].request.key.size), np.uint32)
        limits, samples = np.zeros((2, len(slots)), np.int32)
        for i, (request, sample) in enumerate(rows):
            prompts[i, -len(request.prompt) :], keys[i] = request.prompt, request.key
            limits[i], samples[i] = request.limit, -1 if request.num_samples is None else sample
        packed = Packed.of((slots, prompts, limits, keys, samples))
        self._at = self._call(_admit, packed)

    def assign(self) -> None:
        """Gives pages to the rows, enough for one step."""
        self._change_pages(_assign, sizes=self._sizes)

    def change_model(self, model: Model) -> None:
        """Empties the pool."""
        self._model, self._prepared = model, {}
        self._change_pages(_forget)

    def change_sampler(self, sampler: Sampler, so_far: Outputs) -> None:
        """To one of new shapes. The rows keep their pages, and stand still until `resume`."""
        self._sampler, self._prepared = self._at_home(sampler), {}
        self.resume(so_far, np.zeros(self._sizes.slots, bool))
        self._prepared = {}  # the state has new shapes too
        # Each size of step runs once on no rows, so that none compiles later.
        for size in range(1, len(self._sizes.steps) + 1):
            self.step(size)

    def resume(self, so_far: Outputs, running: np.ndarray) -> None:
        """The `running` rows go on from their tokens `so_far`, wherever the device had got to."""
        self._at = self._call(_resume, so_far, running)

    def _at_home(self, tree: PyTree) -> PyTree:
        """Beside the weights. A program would compile again for arrays that had moved there."""
        return tree if self._home is None else jax.device_put(tree, self._home)

    def _change_pages(self, change: Any, *args: Any, **static: Any) -> None:
        # Kept apart from the sampler's state, these need no new program when that grows.
        at = self._at
        state = at.model_state, self._pool, at.state.finish_reason
        paged, self._pool, reason = change(state, *args, **static)
        self._at = replaced(at, model_state=paged, state=replaced(at.state, finish_reason=reason))

    def step(self, size: int) -> Packed:
        """Starts a step, and its `Report`'s journey to the host."""
        sizes = self._sizes
        self._at, report = self._call(
            _step, self._pool.is_short, step=sizes.steps[size - 1], sizes=sizes
        )
        return jax.copy_to_host_async(report)

    def _call(self, program: InPlace, *more: Any, **static: Hashable) -> Any:
        if (key := (program, *static.values())) not in self._prepared:
            rounds = _rounds(self._model, self._sampler, self._drafter)
            self._prepared[key] = program.prepare(self._at, rounds, self._sampler, *more, **static)
        return self._prepared[key](self._at, self._sampler, *more)


def _queue(sampler: Sampler, prompts: Array, noise: Noise, logits_width: int) -> Queue:
    begun = sampler._begin(Batch(prompts, len(prompts), logits_width))
    count = np.array(len(prompts), np.int32)
    return Queue(sampler, Waiting(prompts, noise, begun, logits_width), prompts, count)


def _rounds(model: Model, sampler: Sampler, drafter: Bound) -> Rounds:
    return Rounds(
        PagedRunner(model, jnp.zeros(1, jnp.int32), sampler.implementation),
        drafter,
        shows_model=False,
    )


@compiled
def _begin(
    model: Model,
    sampler: Sampler,
    drafter: Bound,
    key: Array,
    *,
    outline: Outline,
    sizes: Sizes,
    steps: bool,
) -> tuple[Progress, Pool]:
    """If it `steps`, on no rows, XLA sees how the model splits the pool before it makes one."""
    prompts = jnp.full((sizes.slots, sizes.longest_prompt), -1, jnp.int32)
    noise = Noise.of(jnp.broadcast_to(key, sizes.slots), sizes.slots, 1, outline.logits_width)
    queue = _queue(
        sampler, prompts, replaced(noise, num_samples=MOST_SAMPLES), outline.logits_width
    )
    paged, pool = empty(outline, sizes)
    rounds = _rounds(model, sampler, drafter)
    at = Slots.empty(queue, rounds, paged, sizes.slots, RowSplit()).at
    at = Steps(rounds, sizes).take(sizes.steps[-1], sampler, at) if steps else at
    # Later programs consume the state, which must therefore hold no array of the user's.
    return replaced(at, draft_state=jax.tree.map(jnp.copy, at.draft_state)), pool


def try_drafter(
    model: Model, sampler: Sampler, drafter: Bound, outline: Outline, sizes: Sizes
) -> None:
    """Traces it, so that a bad one raises before any step."""
    sampler = replaced(sampler, num_samples=None)
    # A built-in one's options must suit one request. A user's state may be made for all the slots.
    sizes = replaced(sizes, slots=1) if isinstance(drafter.tree, BuiltIn) else sizes

    def drafts(key: Array) -> Array:
        at, _ = _begin(model, sampler, drafter, key, outline=outline, sizes=sizes, steps=False)
        own = _rounds(model, sampler, drafter).drafter
        return propose(own, at.draft_state, sampler, at.state, None)[1]

    jax.eval_shape(drafts, jax.random.key(0))


_Pages = tuple[Paged, Pool, Array]  # and each row's finish reason


@functools.partial(jax.jit, donate_argnums=0)
def _release(state: _Pages, running: Array) -> _Pages:
    paged, pool, reason = state
    reason = jnp.where(running, reason, np.int32(FinishReason.LENGTH))
    pool, paged = pool.release(paged, is_running(reason))
    return paged, pool, reason


@functools.partial(jax.jit, donate_argnums=0, static_argnames="sizes")
def _assign(state: _Pages, *, sizes: Sizes) -> _Pages:
    paged, pool, reason = state
    pool, paged = pool.assign(paged, is_running(reason), sizes)
    return paged, pool, reason


@functools.partial(jax.jit, donate_argnums=0)
def _forget(state: _Pages) -> _Pages:
    paged, pool, reason = state
    pool, paged = pool.forget(paged)
    return paged, pool, reason


@InPlace
def _admit(at: Progress, rounds: Rounds, sampler: Sampler, packed: Packed) -> Progress:
    slots, prompts, limits, keys, samples = packed.unpack()
    state, count = at.state, len(at.state.tokens)
    held = state.prompt, state.noise.key, state.noise.sample
    texts, keys, samples = put_rows(held, slots, (prompts, keys, samples))
    noise = replaced(state.noise, key=keys, sample=samples)
    queue = _queue(sampler, texts, noise, state.logits_width)
    arrivals = Arrivals(slots, None, lax.iota(jnp.int32, len(slots)), prompts)
    seated = Slots(at, lax.iota(jnp.int32, count), jnp.zeros((), jnp.int32))
    rounds = replaced(rounds, runner=replaced(rounds.runner, limits=limits))
    return seated.admit(queue, rounds, slots, arrivals).at


@InPlace
def _resume(
    at: Progress, rounds: Rounds, sampler: Sampler, so_far: Outputs, running: Array
) -> Progress:
    old, rows = at.state, at.model_state.sequences
    assert old.prompt is not None
    queue = _queue(sampler, old.prompt, old.noise, old.logits_width)
    state = resumed(sampler, queue.start(lax.iota(jnp.int32, len(running))), so_far)
    reason = jnp.where(running, state.finish_reason, np.int32(FinishReason.LENGTH))
    texts = append_run(rows.texts, {}, rows.prompt_lengths, state.generated, {})[0]
    paged = replaced(at.model_state, sequences=replaced(rows, texts=texts))
    return replaced(
        at,
        state=replaced(state, finish_reason=reason, step=old.step),
        model_state=rounds.runner.rewind(paged, state.lengths - 1),
    )


@InPlace
def _step(
    at: Progress,
    rounds: Rounds,
    sampler: Sampler,
    is_short: Array,
    *,
    step: Step,
    sizes: Sizes,
) -> tuple[Progress, Packed]:
    steps, before = Steps(rounds, sizes), at.state.lengths

    def run(at: Progress, slots: Array) -> Progress:
        return steps.take(step, replaced(sampler, **own_options(sampler, slots)), at)

    at = steps.narrowed(step, at, lax.iota(jnp.int32, sizes.slots), run)

    run_length = 1 if rounds.drafter is None else 1 + rounds.drafter.num_drafts
    columns = before[:, None] + lax.iota(jnp.int32, run_length)[None]
    columns = jnp.minimum(columns, sampler.max_new_tokens - 1)
    new = jax.tree.map(lambda x: take(x, columns) if x.ndim > 1 else x, outputs_of(at.state))
    result = replaced(collect(sampler, new), cached_tokens=at.model_state.sequences.reused.clip(0))
    outlook = _outlook(steps, at, is_short, run_length)
    report = Report(result, jnp.stack([x.astype(jnp.int32) for x in outlook]))
    return at, Packed.of(report, on_device=True)


def _outlook(steps: Steps, at: Progress, is_short: Array, run_length: int) -> Outlook:
    paged, rows, unread = at.model_state, at.model_state.sequences, unread_of(at)

    def can_read(tokens: int) -> Array:
        wanted = pages_for(jnp.minimum(rows.lengths + tokens - 1, rows.limits)) - rows.held
        lacking = jnp.where(unread > 0, wanted.clip(0), 0).sum(dtype=jnp.int32)
        return paged.taken + lacking <= paged.spare

    return Outlook(
        size=steps.choose(at, jnp.minimum(unread, 1)),
        active=(unread > 0).sum(),
        backlog=unread.sum(),
        waiting=(is_running(at.state.finish_reason) & (rows.held == 0)).sum(),
        is_short=is_short,
        safe_steps=jnp.where(can_read(2 * run_length), 2, can_read(1).astype(jnp.int32)),
    )
