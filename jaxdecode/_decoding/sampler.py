"""Sampling and greedy decoding, a step at a time."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode._core.checks import Parameter, as_int32, require, static_int
from jaxdecode._core.placement import placed_like_rows
from jaxdecode._decoding import arguments
from jaxdecode._decoding.arguments import Option
from jaxdecode._decoding.results import FinishReason, Generation, is_running, reason_for
from jaxdecode._decoding.rows import append, select_rows, take
from jaxdecode._decoding.strategy import Strategy
from jaxdecode._ops.sampling import options
from jaxdecode._ops.sampling.decay import DECAY, MINIMUM, decay_top_p
from jaxdecode._ops.sampling.penalties import FREQUENCY, PRESENCE, apply_penalties
from jaxdecode._ops.sampling.sample import Sample, draw


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplerState:
    """A `Sampler` between two steps. Row `b * N + n` is sample `n` of entry `b`.

    Attributes:
        tokens: int32 `[rows]`, the model's next input. `pad_id` in a row that ended earlier.
        step: int32 scalar, the number of steps taken.
        generated: int32 `[rows, T]`, the tokens so far and then -1.
        lengths: int32 `[rows]`, the number of tokens so far.
        prompt: int32 `[rows, L]` padded with -1. Kept for a processor or a repetition penalty.
        finish_reason: int32 `[rows]`.
    """

    tokens: Array
    step: Array
    generated: Array
    lengths: Array
    prompt: Array | None
    finish_reason: Array
    logprobs: Array  # [rows, T]
    raw_logprobs: Array
    key: Array | None
    top_p: Array | None
    constraint: Any
    width: int = dataclasses.field(metadata={"static": True})
    logits_width: int = dataclasses.field(metadata={"static": True})

    @property
    def done(self) -> Array:
        """bool `[B]`: whether all of an entry's samples have ended."""
        return ~is_running(self.finish_reason).reshape(-1, self.width).any(1)

    @property
    def parents(self) -> Array:
        """int32 `[B, N]`. Every row is its own parent, so one loop can serve both strategies."""
        return jnp.zeros_like(self.reorder_start) + np.arange(self.width, dtype=np.int32)[None]

    @property
    def reorder_start(self) -> Array:
        """int32 `[B, N]`. No position differs from the parent's, so this is the row's length."""
        return self.lengths.reshape(-1, self.width)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sampler(Strategy):
    """Draws each token with `sample`. Pass it to `generate`, or call it from your own loop.

    It is a pytree. `max_new_tokens`, `num_samples` and `implementation` are static. Every other
    number is a leaf, one for the batch or one for each entry, so new values do not recompile.
    None turns an option off. The order is processor, penalties, bias, constraint, filters.

    Args:
        max_new_tokens: T, the width of the output.
        eos_id: One id, a set of ids, or a set for each entry as `[B, E]` padded with -1.
        pad_id: Fills the output after a sequence's end.
        num_samples: N sequences for each entry, as an axis after the batch's.
        temperature, top_k, top_p, min_p, bias, vocab_size, implementation: As for `sample`.
        top_p_decay, top_p_min, top_p_reset_id: After each token `top_p` is multiplied by the
            decay, down to the minimum. A reset id, given as `eos_id` is, restores it.
        repetition_penalty, presence_penalty, frequency_penalty: As for `apply_penalties`.
        constraint: One of `jaxdecode.constraints`, or any pytree with their four methods.
        stop_sequences: Lists of tokens, or `[S, L]` or `[B, S, L]` padded with -1. A row whose
            generated tokens end with one stops, and keeps it.
        max_lengths: Each entry's own token budget, capped by `max_new_tokens`.
        processor: `processor(logits[rows, V], state) -> logits`, with a `SamplerState`.
    """

    num_samples: int | None = None
    temperature: Any = 1.0
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    top_p_decay: Any = None
    top_p_min: Any = 1e-6
    top_p_reset_id: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    stop_sequences: Any = None
    max_lengths: Any = None

    _STATIC: ClassVar[tuple[str, ...]] = (*Strategy._STATIC, "num_samples")
    _OPTIONS: ClassVar[dict[str, Option]] = {
        **Strategy._OPTIONS,
        "temperature": Option(options.TEMPERATURE.check),
        "top_k": Option(options.TOP_K.check),
        "top_p": Option(options.TOP_P.check),
        "min_p": Option(options.MIN_P.check),
        "top_p_decay": arguments.renamed(DECAY, "top_p_decay"),
        "top_p_min": arguments.renamed(MINIMUM, "top_p_min"),
        "top_p_reset_id": arguments.id_set("top_p_reset_id"),
        "presence_penalty": arguments.renamed(PRESENCE, "presence_penalty"),
        "frequency_penalty": arguments.renamed(FREQUENCY, "frequency_penalty"),
        "stop_sequences": arguments.STOP_SEQUENCES,
        "max_lengths": Option(
            Parameter("max_lengths", as_int32, lambda n: n >= 0, "zero or more").check
        ),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_samples is not None:
            self._set("num_samples", static_int("num_samples", self.num_samples, 1))
        if self.top_p_decay is not None and self.top_p is None:
            self._set("top_p", np.ones((), np.float32))

    @property
    def width(self) -> int:
        return self.num_samples or 1

    def init(
        self,
        batch_size: int,
        logits_width: int,
        *,
        key: Any = None,
        prompt: Any = None,
        prompt_mask: Any = None,
    ) -> SamplerState:
        """The state before the first token.

        Args:
            batch_size: B, the number of entries.
            logits_width: V, the size of the logits' last axis.
            key: One key, or one for each entry. Only `temperature=0` needs none.
            prompt: Token ids `[B, L]` for penalties and constraints. Negative ids are padding.
            prompt_mask: `[B, L]`, False on padding.
        """
        prompt, constraint_state = self._begin(batch_size, logits_width, prompt, prompt_mask)
        if key is None:
            require("temperature", self.temperature, lambda t: t == 0, "0 when no key is given")
        else:
            key = arguments.as_keys(key, batch_size)
        return self._start(
            prompt, key, constraint_state, batch_size=batch_size, logits_width=logits_width
        )

    def step(self, state: SamplerState, logits: Any, active: Any = None) -> SamplerState:
        """Draws a token for each running row from logits `[rows, V]`.

        An entry whose `active` (bool `[B]`) is False stays as it is.
        """
        logits, active = self._check_step(state, logits, active)
        processed = None if self.processor is None else self._process(logits, state)
        return self._advance(logits, processed, state, active)

    def finalize(self, state: SamplerState) -> Generation:
        """The sequences so far. One that has not ended is marked `RUNNING`."""
        return self._collect(state.lengths, state)

    @functools.partial(jax.jit, static_argnames=("batch_size", "logits_width"))
    @placed_like_rows
    def _start(
        self, prompt: Any, key: Any, constraint_state: Any, *, batch_size: int, logits_width: int
    ) -> SamplerState:
        rows = batch_size * self.width
        shape = (rows, self.max_new_tokens)
        lengths = jnp.zeros(rows, jnp.int32)
        decays = self.top_p_decay is not None
        return SamplerState(
            tokens=jnp.broadcast_to(self._per_row("pad_id"), rows),
            step=jnp.zeros((), jnp.int32),
            generated=jnp.full(shape, -1, jnp.int32),
            lengths=lengths,
            prompt=prompt,
            finish_reason=reason_for(
                eos=False,
                stop=self._complete(constraint_state, rows),
                length=self._out_of_budget(lengths),
            ),
            logprobs=jnp.zeros(shape, jnp.float32),
            raw_logprobs=jnp.zeros(shape, jnp.float32),
            key=key,
            top_p=jnp.broadcast_to(self._per_row("top_p"), rows) if decays else None,
            constraint=constraint_state,
            width=self.width,
            logits_width=logits_width,
        )

    @jax.jit
    @placed_like_rows
    def _advance(
        self, logits: Array, processed: Array | None, state: SamplerState, active: Array | None
    ) -> SamplerState:
        if not self.max_new_tokens:
            return dataclasses.replace(state, step=state.step + 1)
        rows = len(logits)
        awake = jnp.ones(rows, bool) if active is None else jnp.repeat(active, self.width)
        running = awake & is_running(state.finish_reason)
        drawn = self._draw(logits, processed, state)
        emits = running & drawn.valid

        generated, logprobs, raw_logprobs = append(
            (state.generated, state.logprobs, state.raw_logprobs),
            state.lengths,
            emits,
            (drawn.token, drawn.logprob, drawn.raw_logprob),
        )
        lengths = state.lengths + emits
        constraint_state = state.constraint
        if self.constraint is not None:
            advanced = self.constraint.advance(constraint_state, drawn.token)
            constraint_state = select_rows(emits, advanced, constraint_state)
        reason = reason_for(
            eos=self._is_eos(drawn.token.reshape(-1, self.width)).reshape(rows),
            stop=self._complete(constraint_state, rows) | self._stopped(generated, lengths),
            length=self._out_of_budget(lengths),
            invalid=~drawn.valid,
        )
        reason = jnp.where(running, reason, state.finish_reason)
        # This equals `emits`. Read from `reason`, it puts a lone row's token in the same kernel.
        shown = running & (reason != np.int32(FinishReason.INVALID))
        tokens = jnp.where(shown, drawn.token, self._per_row("pad_id"))
        return dataclasses.replace(
            state,
            tokens=jnp.where(awake, tokens, state.tokens),
            step=state.step + 1,
            generated=generated,
            lengths=lengths,
            finish_reason=reason,
            logprobs=logprobs,
            raw_logprobs=raw_logprobs,
            top_p=select_rows(emits, self._decayed(state.top_p, drawn.token), state.top_p),
            constraint=constraint_state,
        )

    def _draw(self, logits: Array, processed: Array | None, state: SamplerState) -> Sample:
        adjusted = logits if processed is None else processed
        penalties = {
            name: self._per_row(f"{name}_penalty")
            for name in ("repetition", "presence", "frequency")
        }
        if any(penalty is not None for penalty in penalties.values()):
            adjusted = apply_penalties(
                adjusted,
                state.generated,
                prompt=state.prompt,
                **penalties,
                implementation=self.implementation,
            )
        temperature, vocab_size = self._per_row("temperature"), self._per_row("vocab_size")
        if state.key is None:
            # A traced temperature escaped the check in `init`. NaN makes its row invalid.
            temperature = jnp.where(temperature == 0, temperature, np.nan)
        keys, one_stream = self._noise(state)
        drawn = draw(
            keys,
            adjusted,
            one_stream=one_stream,
            temperature=temperature,
            top_k=self._per_row("top_k"),
            top_p=self._per_row("top_p") if state.top_p is None else state.top_p,
            min_p=self._per_row("min_p"),
            bias=self._per_row("bias"),
            bitmask=self._bitmask(state.constraint),
            vocab_size=vocab_size,
            implementation=self.implementation,
        )
        if adjusted is logits:
            return drawn
        raw = options.adjusted(logits, vocab_size=vocab_size)
        raw_logprob = take(raw, drawn.token) - jax.nn.logsumexp(raw, axis=-1)
        return dataclasses.replace(drawn, raw_logprob=raw_logprob)

    def _noise(self, state: SamplerState) -> tuple[Array, bool]:
        """Each row's key at its own length, and whether the rows began from one key."""
        key = jax.random.key(0) if state.key is None else state.key
        rows, fold = len(state.lengths), jax.vmap(jax.random.fold_in)
        if not key.ndim:
            return fold(jnp.broadcast_to(key, rows), state.lengths), True
        keys = fold(jnp.repeat(key, self.width), state.lengths)
        if self.num_samples is not None:
            keys = fold(keys, lax.iota(jnp.int32, rows) % self.width)
        return keys, False

    def _decayed(self, top_p: Array | None, tokens: Array) -> Array | None:
        if top_p is None:
            return None
        return decay_top_p(
            top_p,
            tokens,
            initial=self._per_row("top_p"),
            decay=self._per_row("top_p_decay"),
            minimum=self._per_row("top_p_min"),
            reset_id=self._per_row("top_p_reset_id"),
        )

    def _out_of_budget(self, lengths: Array) -> Array:
        spent = lengths >= self.max_new_tokens
        return (
            spent if self.max_lengths is None else spent | (lengths >= self._per_row("max_lengths"))
        )

    def _stopped(self, generated: Array, lengths: Array) -> Array | bool:
        """Whether each row's tokens end with a stop sequence."""
        if self.stop_sequences is None:
            return False
        stops = self._per_row("stop_sequences")
        stops = jnp.broadcast_to(stops, (len(lengths), *stops.shape[-2:]))
        real = stops >= 0
        position = lengths[:, None, None] - lax.cumsum(real.astype(jnp.int32), 2, reverse=True)
        found = take(generated, position.clip(0, self.max_new_tokens - 1))
        matches = (position >= 0) & (found == stops)
        return ((matches | ~real).all(2) & real.any(2)).any(1)

    @jax.jit
    @placed_like_rows
    def _collect(self, lengths: Array, state: SamplerState) -> Generation:
        pad_id = self._per_row("pad_id").reshape(-1, 1)
        result = Generation(
            tokens=jnp.where(state.generated >= 0, state.generated, pad_id),
            lengths=lengths,
            logprobs=state.logprobs,
            raw_logprobs=state.raw_logprobs,
            scores=state.logprobs.sum(1),
            finish_reason=state.finish_reason,
        )
        if self.num_samples is None:
            return result
        lead = (len(lengths) // self.width, self.width)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), result)
