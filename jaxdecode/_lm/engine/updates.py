"""What the host knows of each slot, and the updates that it makes of a step's report."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxdecode._core.pytree import replaced
from jaxdecode._decoding.results import FinishReason, Generation
from jaxdecode._decoding.sampler.sampler import Sampler
from jaxdecode._decoding.sampler.state import Outputs, blank_outputs, collect
from jaxdecode._lm.engine.requests import Request
from jaxdecode._lm.engine.text import TextStream
from jaxdecode.constraints._compile.vocabulary import Vocabulary


class Update(NamedTuple):
    """What one sample gained in one `Engine.step`.

    Attributes:
        request: What `submit` returned.
        sample: Its number among the request's samples, from 0.
        tokens: The new ids.
        text: The new text, which may be empty. None if the engine has no tokenizer.
        result: None until the sample ends. Then its `Generation` in NumPy, with no batch axis.
    """

    request: int
    sample: int
    tokens: list[int]
    text: str | None
    result: Generation | None


class Row(NamedTuple):
    request: Request
    sample: int


class Rows:
    """The samples in the slots. The host keeps their records, so an ended one needs no fetch."""

    def __init__(self, sampler: Sampler, slots: int, vocabulary: Vocabulary | None) -> None:
        self.seated: dict[int, Row] = {}  # in the order in which they came
        self._vocabulary = vocabulary
        self._streams: dict[int, TextStream] = {}
        self.lengths = np.zeros(slots, np.int32)
        self._pad_id = np.asarray(sampler.pad_id).reshape(())
        sampler = replaced(sampler, num_samples=None)
        blank = jax.device_get(collect(sampler, blank_outputs(sampler, 1)))
        fields = {field.name: getattr(blank, field.name) for field in dataclasses.fields(blank)}
        self._blank = {name: x[0] for name, x in fields.items() if np.ndim(x) > 1}
        self._records = {n: np.empty((slots, *x.shape), x.dtype) for n, x in self._blank.items()}

    @property
    def running(self) -> np.ndarray:
        running = np.zeros(len(self.lengths), bool)
        running[list(self.seated)] = True
        return running

    @property
    def so_far(self) -> Outputs:
        """Each slot's tokens, with the records that a processor may read."""
        is_real = np.arange(len(self._blank["tokens"])) < self.lengths[:, None]
        kept = {n: np.where(is_real, self._records[n], 0) for n in ("logprobs", "raw_logprobs")}
        generated = np.where(is_real, self._records["tokens"], -1)
        return kept | {"generated": generated, "lengths": self.lengths.copy()}

    def seat(self, slot: int, row: Row) -> None:
        self.seated[slot], self.lengths[slot] = row, 0
        self.restart_text(slot)

    def restart_text(self, slot: int) -> None:
        """Puts the slot's stream where the last whole `read` left it."""
        if self._vocabulary is not None:
            request = self.seated[slot].request
            stream = TextStream(self._vocabulary, request.stop, request.markers)
            stream.add(self._records["tokens"][slot, : self.lengths[slot]].tolist())
            self._streams[slot] = stream

    def read(self, new: Generation, served: np.ndarray) -> list[Update]:
        """Takes a `Report.new` for the `served` slots, and empties those whose samples ended."""
        gains = np.where(served, new.lengths - self.lengths, 0)
        slots, offsets = np.nonzero(np.arange(new.tokens.shape[1]) < gains[:, None])
        columns = self.lengths[slots] + offsets
        for name, records in self._records.items():
            records[slots, columns] = getattr(new, name)[slots, offsets]

        updates, staying = [], {}
        ids, counts = new.tokens.tolist(), gains.tolist()
        reasons = np.where(served, new.finish_reason, 0).tolist()
        for slot, row in self.seated.items():
            tokens, stream, result = ids[slot][: counts[slot]], self._streams.get(slot), None
            if reason := reasons[slot]:
                is_stopped, result = reason == FinishReason.STOP, self._result(slot, new)
                spoken = tokens[:-1] if reason == FinishReason.EOS else tokens
                text = None if stream is None else stream.end(spoken, is_stopped)
            else:
                staying[slot], text = row, None if stream is None else stream.add(tokens)
            if tokens or reason:
                updates.append(Update(row.request.number, row.sample, tokens, text, result))
        # Last, so that an interrupt loses no update.
        self.seated, self.lengths = staying, self.lengths + gains
        return updates

    def _result(self, slot: int, new: Generation) -> Generation:
        fields, length = {n: blank.copy() for n, blank in self._blank.items()}, new.lengths[slot]
        fields["tokens"][:] = self.seated[slot].request.options.get("pad_id", self._pad_id)
        for name, records in self._records.items():
            fields[name][:length] = records[slot, :length]
        own = jax.tree.map(lambda x: np.array(x[slot]), new)
        return replaced(own, **fields, scores=np.array(fields["logprobs"].sum()))
