"""The queue on the host, and what to run next."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdecode._core.checks import static_int
from jaxdecode._core.options import options_of
from jaxdecode._core.packed import Packed
from jaxdecode._core.pytree import replaced
from jaxdecode._core.types import Keys, PyTree, TokenIds
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.scheduler.drafting import Drafter, bind_drafter, check_drafter
from jaxdecode._decoding.scheduler.rounds import check_sampler
from jaxdecode._decoding.stages.protocol import Batch
from jaxdecode._lm.causal_lm import CausalLM
from jaxdecode._lm.engine import requests
from jaxdecode._lm.engine.batch import Outlook, Report, RunningBatch, try_drafter
from jaxdecode._lm.engine.parts import Plan
from jaxdecode._lm.engine.requests import Request
from jaxdecode._lm.engine.slot_sampler import SlotSampler
from jaxdecode._lm.engine.updates import Row, Rows, Update
from jaxdecode._lm.engine.vetting import vet
from jaxdecode._lm.engine.weights import in_place_of
from jaxdecode._lm.mirror import draft_token_bytes, mirror_of
from jaxdecode._lm.outline import Outline
from jaxdecode._lm.sizes import Sizes
from jaxdecode._lm.turns import Outset
from jaxdecode.constraints._arguments import TokenizerLike, blaming, read_tokens
from jaxdecode.constraints._stop_strings import StopStrings, encoded


class Engine:
    """Decodes requests as they arrive, and streams their tokens. Use it from one thread.

    A request's result is that of `lm.generate` on it alone, with `key[None]`. An ended request's
    pages stay until the pool needs them, so the next turn of a conversation reads only what is new.

    Args:
        lm: The model.
        sampler: The static options, and the defaults of the others.
        slots: The most samples that run at once.
        max_prompt_tokens: The length of the longest prompt.
        cache_tokens, drafter: As for `CausalLM.generate`.
        tokenizer: As constraints take it. It gives updates a `text`, and requests a `stop`.

    Example:
        >>> def forward(params, tokens, positions, cache):
        ...     x = params["tokens"][tokens] + params["positions"][positions]
        ...     y, cache = cache.attend(0, x[:, :, None], x[:, :, None], x[:, :, None])
        ...     return x + y[:, :, 0], cache
        >>> lm = jd.CausalLM(forward, {"tokens": jnp.eye(4), "positions": jnp.zeros((9, 4))})
        >>> engine = jd.Engine(lm, jd.Sampler(max_new_tokens=2), slots=1, max_prompt_tokens=4)
        >>> request = engine.submit([3], temperature=0)
        >>> while engine.busy:
        ...     for update in engine.step():
        ...         print(update.tokens, update.result is None)
        [3] True
        [3] False
    """

    def __init__(
        self,
        lm: CausalLM,
        sampler: Sampler,
        *,
        slots: int,
        max_prompt_tokens: int,
        cache_tokens: int | None = None,
        drafter: Drafter | None = None,
        tokenizer: TokenizerLike | None = None,
    ) -> None:
        if not isinstance(lm, CausalLM):
            raise TypeError(f"lm must be a CausalLM, got {lm!r:.60}")
        check_sampler(sampler)
        static_int("the sampler's max_new_tokens", sampler.max_new_tokens, 1)
        slots = static_int("slots", slots, 1)
        longest = static_int("max_prompt_tokens", max_prompt_tokens, 1)
        self._lm, self._sampler, self._model = lm, sampler, lm._model
        self._outline = Outline.of(self._model, np.zeros((slots, 1), np.int32))
        self._sizes = Sizes.of(
            replaced(sampler, num_samples=None),
            (slots, longest),
            slots,
            cache_tokens,
            token_bytes=self._outline.token_bytes + draft_token_bytes(drafter),
            params=(self._model.params, drafter),
            num_drafts=None if drafter is None else check_drafter(drafter, "admit"),
        )
        self._drafter = bind_drafter(drafter)
        self._vocabulary = None if tokenizer is None else read_tokens(tokenizer)
        self._stop_strings = functools.lru_cache(64)(StopStrings._of)

        self._alone = Batch(np.zeros((1, longest), np.int32), 1, self._outline.logits_width)
        own = {name: getattr(sampler, name) for name in options_of(sampler)}
        self._defaults = requests.read_options(sampler, own, self._alone.logits_width)
        requests.read_samples(sampler.num_samples)
        jax.eval_shape(lambda: sampler._begin(self._alone))
        if drafter is not None and mirror_of(drafter) is None:
            try_drafter(self._model, sampler, self._drafter, self._outline, self._sizes)
        self._slot_sampler = SlotSampler(sampler, self._defaults, slots)
        self._rows = Rows(sampler, slots, self._vocabulary)

        self._keys = requests.KeySource()
        self._submitted = self._queued = 0  # requests, and samples with no slot
        self._waiting: collections.OrderedDict[int, Request] = collections.OrderedDict()
        self._new: dict[int, Request] = {}  # since the last step
        self._batch: RunningBatch | None = None
        self._ahead: Packed | None = None  # of a step that has started, and was not asked for yet
        self._outlook: Outlook | None = None  # None until the report of a turn's step is read
        self._taken = 0  # slots, at the last turn
        self._has_cancelled = False  # a row, since then
        # False while the device's state is changing, and so after an error or an interrupt.
        self._is_sound = True

    @property
    def busy(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self._waiting or self._rows.seated)

    @property
    def params(self) -> PyTree:
        """The model's weights. Set them to others of the same shapes at any time.

        Nothing that was cached is then used again. Running requests keep the tokens that they have
        streamed, and go on under the new weights.
        """
        return self._lm.params

    @params.setter
    def params(self, params: PyTree) -> None:
        lm = replaced(self._lm, params=params)
        model = in_place_of(self._model, lm._model)
        was_sound, self._is_sound = self._is_sound, False
        self._lm, self._model, self._ahead, self._outlook = lm, model, None, None
        if was_sound and self._batch is not None:
            self._batch.change_model(model)
            self._batch.resume(self._rows.so_far, self._rows.running)
        self._is_sound = was_sound

    def submit(
        self,
        prompt: TokenIds,
        *,
        key: Keys | None = None,
        stop: str | Sequence[str] | None = None,
        **options: Any,
    ) -> int:
        """Queues a request, and gives its number. A bad one raises here, and disturbs no other.

        Args:
            prompt: Its ids. Negative ones are padding.
            key: By default a new one. All keys must be of one kind. It is read at the next `step`,
                which cancels the request and raises if the key was donated before.
            stop: Strings that end a sample, as `StopStrings` does. Its text leaves them out.
            options: `num_samples`, `constraint`, or any option that a `Sampler` can have for each
                entry. Each replaces the sampler's, and None turns it off. The first use of a kind
                of option compiles, and every later step pays for that kind.
        """
        sampler, slot_sampler, width = self._sampler, self._slot_sampler, self._alone.logits_width
        ids = requests.read_prompt(prompt, self._sizes.longest_prompt, width)
        own = requests.read_options(sampler, options, width)
        samples = requests.read_samples(options.get("num_samples", sampler.num_samples))
        limit = self._limit(len(ids), own.get("max_lengths", self._defaults["max_lengths"]))
        stops = self._read_stops(stop)
        blanks, plans = slot_sampler.plan(own), self._plan_parts(options, stops)
        words = self._keys.words(key)

        # Nothing raises from here on.
        slot_sampler.make_room(blanks)
        for field, plan in plans.items():
            slot_sampler.parts[field].make_room(plan)
        placed = {field: plan.placed for field, plan in plans.items()}
        markers = requests.markers_of(options.get("constraint", sampler.constraint))
        request = Request(self._submitted, ids, limit, words, samples, own, placed, stops, markers)
        self._waiting[request.number] = self._new[request.number] = request
        self._submitted, self._queued = self._submitted + 1, self._queued + request.width
        return request.number

    def cancel(self, request: int) -> None:
        """Drops a request, which then gets no more updates. One that has ended is left alone."""
        number = static_int("request", request, 0)
        if number >= self._submitted:
            raise ValueError(f"request must be a number that submit gave, got {number}")
        self._new.pop(number, None)
        if (waiting := self._waiting.pop(number, None)) is not None:
            self._queued -= waiting.width - waiting.started
        for slot, row in list(self._rows.seated.items()):
            if row.request.number == number:
                del self._rows.seated[slot]
                self._has_cancelled = True

    def step(self) -> list[Update]:
        """Runs the model once. Gives an update for each sample that got tokens or ended.

        If it raises or is interrupted, the next call goes on from the last updates that it gave.
        """
        if not self.busy:
            return []
        self._fetch_keys()
        if not self._is_sound:
            self._drop_batch()
        self._is_sound = False
        packed = self._ahead or self._start_step()
        self._ahead, served = None, self._rows.running
        has_turned = self._run_ahead()
        report: Report = jax.tree.map(np.asarray, packed).unpack()
        self._outlook = None if has_turned else Outlook(*report.outlook.tolist())
        updates = self._rows.read(report.new, served)
        if not self._rows.seated:
            self._ahead = self._outlook = None
        self._is_sound = True
        return updates

    def _fetch_keys(self) -> None:
        for number, request in list(self._new.items()):
            if isinstance(request.key, jax.Array) and request.key.is_deleted():
                self.cancel(number)
                raise ValueError(
                    f"request {number} is cancelled: its key was donated or deleted before the "
                    "next step"
                )
            request.key = np.array(request.key).ravel()
        self._new.clear()

    def _start_step(self) -> Packed:
        batch, outlook = self._batch, self._outlook
        if batch is None or outlook is None or self._needs_turn(outlook):
            return self._turn_and_step()
        return batch.step(self._size(outlook, outlook.active))

    def _run_ahead(self) -> bool:
        """Starts a second step, so that the device goes on while the host and its caller work.

        The outlook is from before the first. Gives whether a turn came between the two.
        """
        batch, outlook = self._batch, self._outlook
        if batch is None or outlook is None:
            return False
        if not self._needs_turn(outlook):
            if outlook.safe_steps > 1:
                self._ahead = batch.step(self._size(outlook, self._sizes.steps[-1].places))
        # A sampler that grows goes on from the host's tokens, which lack the first step's.
        elif not self._slot_sampler.has_grown:
            self._ahead = self._turn_and_step()
            return True
        return False

    def _size(self, outlook: Outlook, read: int) -> int:
        """The step that reads prompts, unless the backlog is at most `read` tokens."""
        return len(self._sizes.steps) if outlook.backlog > read else outlook.size

    def _drop_batch(self) -> None:
        """The host has all that is needed to make it again."""
        self._batch = self._ahead = self._outlook = None
        for slot in self._rows.seated:
            self._rows.restart_text(slot)

    def _needs_turn(self, outlook: Outlook) -> bool:
        if self._has_cancelled or not outlook.active or not outlook.safe_steps:
            return True
        live, is_short = len(self._rows.seated), np.bool_(outlook.is_short)
        outset = Outset(self._taken, outlook.waiting, self._queued, is_short)
        return bool(outset.can_start(live, outlook.backlog, self._sizes))

    def _turn_and_step(self) -> Packed:
        """Frees the pages of rows that ended, seats waiting ones and assigns pages."""
        rows, outlook = self._rows, self._outlook
        batch = self._batch = self._batch or self._new_batch()
        batch.release(rows.running)
        if self._slot_sampler.has_grown:
            self._slot_sampler.build()
            for group in self._groups():
                self._write(group)
            batch.change_sampler(self._slot_sampler.sampler, rows.so_far)
            batch.resume(rows.so_far, rows.running)
        free = np.flatnonzero(~rows.running)[: min(self._queued, self._sizes.seekers)].tolist()
        for slot in free:
            self._seat_next(slot)
        if free:
            self._admit(batch, free)
        batch.assign()
        self._taken, self._has_cancelled, self._outlook = len(rows.seated), False, None
        if outlook is None or outlook.waiting or free:
            return batch.step(len(self._sizes.steps))
        return batch.step(self._size(outlook, outlook.active))

    def _empty_batch(self) -> RunningBatch:
        key = jax.random.key(0, impl=self._keys.kind)
        return RunningBatch(
            self._model, self._sampler, self._drafter, key, self._outline, self._sizes
        )

    def _new_batch(self) -> RunningBatch:
        """With the rows that the last one had, if it was dropped."""
        rows, batch = self._rows, self._empty_batch()
        self._slot_sampler.build()
        batch.change_sampler(self._slot_sampler.sampler, rows.so_far)
        for group in self._groups():
            self._admit(batch, group)
        batch.resume(rows.so_far, rows.running)
        return batch

    def _groups(self) -> list[list[int]]:
        """The slots that have rows, as many at a time as `_write` takes."""
        seated, size = list(self._rows.seated), self._sizes.seekers
        return [seated[start : start + size] for start in range(0, len(seated), size)]

    def _seat_next(self, slot: int) -> None:
        request = next(iter(self._waiting.values()))
        row = Row(request, request.started)
        request.started += 1
        self._queued -= 1
        if request.started == request.width:
            del self._waiting[request.number]
        self._rows.seat(slot, row)

    def _admit(self, batch: RunningBatch, slots: list[int]) -> None:
        padded = self._write(slots)
        batch.admit(self._slot_sampler.sampler, padded, [self._rows.seated[i] for i in slots])

    def _write(self, slots: list[int]) -> np.ndarray:
        """Sets these slots' options. Gives the slots, padded to the one size that programs take."""
        padded = np.full(self._sizes.seekers, self._sizes.slots, np.int32)
        padded[: len(slots)] = slots
        self._slot_sampler.write(padded, [self._rows.seated[slot].request for slot in slots])
        return padded

    def _plan_parts(self, options: Mapping[str, Any], stops: tuple[bytes, ...]) -> dict[str, Plan]:
        """For each field of constraints or processors that the request changes."""
        sampler, plans = self._sampler, {}
        for field, parts in self._slot_sampler.parts.items():
            has_stops = stops and field == "constraint"
            if field in options:
                items = requests.read_items(
                    sampler, parts, options[field], self._alone.logits_width
                )
            elif has_stops:
                items = list(parts.defaults.values())
            else:
                continue
            if has_stops:
                items.append(self._stop_strings(stops, self._vocabulary))
            plans[field] = parts.plan(items)
            vet(plans[field], parts, sampler, self._alone, self._outline.logits.dtype)
        return plans

    def _limit(self, length: int, max_length: np.ndarray | None) -> int:
        """The most tokens that a sample stores. Its last is never read."""
        budget = self._sampler.max_new_tokens
        if max_length is not None:
            budget = min(budget, int(max_length))
        limit = length + max(budget - 1, 0)
        if limit > self._sizes.cache_tokens:
            raise ValueError(
                f"cache_tokens must be at least {limit} for this prompt and its new tokens, got "
                f"{self._sizes.cache_tokens}. Give the request a smaller max_lengths"
            )
        return limit

    def _read_stops(self, stop: object) -> tuple[bytes, ...]:
        if stop is None:
            return ()
        with blaming("stop"):
            stops = encoded(stop)
        if stops and self._vocabulary is None:
            raise ValueError("stop needs an engine with a tokenizer. stop_sequences takes ids")
        return stops
