"""Walks tokens through a table in pure JAX, as `ffi_src/kernels/constraints/walk.h` does.

A *lane* is one token, tried from one row's state. All lanes take their bytes in step. They lie
along the last axis, and operands are read as flat arrays, which is what XLA makes quick code of.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdecode.constraints._compile.machine import Action
from jaxdecode.constraints._compile.tables.layout import (
    ACTION_BITS,
    DEAD,
    ENDED,
    EOS,
    FAR,
    NO_TEXT,
    OPENING,
    TOKEN_FRAMES,
    Record,
    Row,
    Table,
    Words,
)
from jaxdecode.constraints._protocol import lookup


class View(NamedTuple):
    """Each lane's own part of an operand. No address reads outside it."""

    flat: Array
    size: int
    offset: Array  # [lanes]

    def at(self, address: Array) -> Array:
        """For addresses `[..., lanes]`."""
        offset = self.offset.reshape(*[1] * (address.ndim - 1), -1)
        return lookup(self.flat, offset + address.clip(0, self.size - 1))

    def run(self, address: Array, count: int) -> Array:
        """`[count, lanes]`: the words from `address [lanes]` on."""
        return self.at(address[None] + np.arange(count, dtype=np.int32)[:, None])


class Origin(NamedTuple):
    """What a walk needs to know of its row, for each lane."""

    free: Array
    accepts: Array
    takes_eos: Array
    plan: Array
    spans: Array
    vocabulary_size: Array
    max_spaces: Array
    max_depth: Array
    allowance: Array  # The greatest distance to the end that a token may leave.
    state: Array  # Where its first byte is read.
    counted: Array
    spaces: Array
    height: Array
    depth: Array
    beyond: Array


def _distance(record: Array, room: Array) -> Array:
    """From the words `[Record.PLAN, lanes]` of a state or a site."""
    shortest = record[Record.SHORTEST_DEPTH] <= room
    found = jnp.where(shortest, record[Record.SHORTEST], record[Record.SHALLOWEST])
    return jnp.where(record[Record.SHALLOWEST_DEPTH] <= room, found, FAR)


class Lanes(NamedTuple):
    operands: tuple[tuple[Array, int], ...]  # The states, tables and vocabularies, as in a `View`.
    facts: Array  # Their offsets, then the `Origin`. XLA runs one array faster than many.

    @staticmethod
    def of(state: Array, tables: Array, entries: Array, vocabulary: Array) -> "Lanes":
        """A lane for each row, from a kernel's operands."""

        def view(x: Array, core_ndim: int = 1) -> View:
            lead, size = x.shape[:-core_ndim], math.prod(x.shape[-core_ndim:])
            offsets = size * np.arange(math.prod(lead), dtype=np.int32).reshape(lead)
            return View(x.ravel(), size, jnp.broadcast_to(offsets, state.shape[:-1]).ravel())

        row = state.reshape(-1, state.shape[-1])[:, : Row.END].T
        count, size = tables.shape[-2:]
        which = view(entries).at(row[Row.ENTRY]).clip(0, count - 1) if count > 1 else 0
        table = View(tables.ravel(), size, view(tables, 2).offset + size * which)
        words, zero = view(vocabulary), jnp.zeros_like(row[0])
        head, known = table.run(zero, Table.END), words.run(zero, Words.END)
        # A table that was made for another vocabulary allows nothing.
        at = jnp.where(head[Table.DIGEST] == known[Words.DIGEST], row[Row.STATE], DEAD)
        record = table.run(at, Record.END)
        now = row[Row.BEYOND] + _distance(record, head[Table.MAX_DEPTH] - row[Row.DEPTH])
        origin = Origin(
            free=(head[Table.START] == 0).astype(jnp.int32),
            accepts=record[Record.HEAD] >> 16 & 1,
            takes_eos=(record[Record.HEAD] >> 16 & 1) * (at != ENDED),
            plan=record[Record.PLAN],
            spans=jnp.where(at == OPENING, known[Words.FIRST_SPANS], known[Words.SPANS]),
            vocabulary_size=known[Words.SIZE],
            max_spaces=head[Table.SPACES],
            max_depth=head[Table.MAX_DEPTH],
            allowance=jnp.minimum(jnp.maximum(row[Row.LEFT] - 2, now - 1), FAR - 1),
            state=jnp.where(at == OPENING, head[Table.START], at),
            counted=row[Row.COUNT],
            spaces=row[Row.SPACES],
            height=row[Row.HEIGHT],
            depth=row[Row.DEPTH],
            beyond=row[Row.BEYOND],
        )
        views = view(state), table, words
        facts = jnp.stack([*(own.offset for own in views), *origin])
        return Lanes(tuple(own[:2] for own in views), facts)

    def take(self, lanes: Array) -> "Lanes":
        return self._replace(facts=self.facts.take(lanes, 1, mode="clip"))

    @property
    def row(self) -> View:
        return View(*self.operands[0], self.facts[0])

    @property
    def table(self) -> View:
        return View(*self.operands[1], self.facts[1])

    @property
    def vocabulary(self) -> View:
        return View(*self.operands[2], self.facts[2])

    @property
    def origin(self) -> Origin:
        return Origin(*self.facts[len(self.operands) :])


class Walk(NamedTuple):
    """Where each lane is. The first six fields are those of `Row`, from `STATE` on."""

    state: Array
    counted: Array
    spaces: Array
    height: Array
    depth: Array
    beyond: Array
    held: Array  # How many of the top frames the token pushed itself.


def _take_byte(
    lanes: Lanes, walk: Walk, frames: Array, byte: Array, going: Array
) -> tuple[Walk, Array]:
    """`frames [2 * TOKEN_FRAMES, lanes]` are the held ones, the lowest first."""
    table, origin = lanes.table, lanes.origin
    head, cap = table.run(walk.state, 2)
    low, high = head & 255, head >> 8 & 255
    edge = table.at(walk.state + Record.END + byte - low)
    edge = jnp.where(going & (low <= byte) & (byte <= high), edge, 0)
    action, target = edge & (1 << ACTION_BITS) - 1, edge >> ACTION_BITS
    count = walk.counted + (action == Action.COUNT)
    spaces = jnp.where(action == Action.SPACE, walk.spaces + 1, jnp.where(going, 0, walk.spaces))
    good = (edge != 0) & (spaces <= origin.max_spaces) & (walk.counted <= cap)
    after = walk._replace(state=target, counted=count, spaces=spaces)
    if capacity := (lanes.row.size - Row.END) // 2:
        calls, returns = action == Action.CALL, action == Action.RETURN
        pair, slot = (np.arange(n, dtype=np.int32)[:, None] for n in (2, 2 * TOKEN_FRAMES))
        own = jnp.take_along_axis(frames, 2 * walk.held[None] - 2 + pair, 0, mode="clip")
        top = jnp.where(walk.held[None] > 0, own, lanes.row.run(Row.END + 2 * walk.height - 2, 2))
        # The site's own words, with the state that it leads to in place of its head.
        fields = np.arange(Record.PLAN, dtype=np.int32)[:, None]
        wanted = jnp.where(returns[None] & (fields == 0), Record.END + target[None], fields)
        site = table.at(jnp.where(calls, target, top[0])[None] + wanted)
        rise = calls.astype(jnp.int32) - returns
        depth = walk.depth + rise * site[Record.CAP]
        tail = _distance(site, origin.max_depth - jnp.minimum(depth, walk.depth))
        after = Walk(
            jnp.where(rise == 0, target, site[Record.HEAD]),
            jnp.where(calls, 0, jnp.where(returns, top[1], count)),
            spaces,
            walk.height + rise,
            depth,
            walk.beyond + rise * tail,
            jnp.maximum(walk.held + rise, 0),
        )
        pushed = calls[None] & (slot // 2 == walk.held[None])
        frames = jnp.where(pushed, jnp.where(slot % 2 == 0, target[None], count[None]), frames)
        good &= (~calls | (tail < FAR)) & (depth <= origin.max_depth)
        good &= (after.height >= 0) & (after.height <= capacity) & (after.held <= TOKEN_FRAMES)
    state = jnp.where(good, after.state, jnp.where(going, DEAD, walk.state))
    return after._replace(state=state), frames


def walk_tokens(lanes: Lanes, tokens: Array) -> tuple[Walk, Array, Array]:
    """Where each lane's token leads, with its frames and whether the text is then whole.

    The state is `DEAD` if the token is not allowed.
    """
    origin = lanes.origin
    span = lanes.vocabulary.run(origin.spans + 2 * tokens, 2)
    length = jnp.where((tokens >= 0) & (tokens < origin.vocabulary_size), span[1], NO_TEXT)
    start = jnp.where(length < 0, DEAD, origin.state)

    def going(i: Array, registers: Array) -> Array:
        return (i < length) & (registers[0] != DEAD)

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, registers, frames = carry
        byte = lanes.vocabulary.at((span[0] + i) >> 2) >> 8 * ((span[0] + i) & 3) & 255
        walk, frames = _take_byte(lanes, Walk(*registers), frames, byte, going(i, registers))
        return i + 1, jnp.stack(walk), frames

    registers = jnp.stack(Walk(start, *origin[-5:], jnp.zeros_like(start)))
    begun = jnp.int32(0), registers, jnp.zeros((2 * TOKEN_FRAMES, len(tokens)), jnp.int32)
    _, registers, frames = lax.while_loop(lambda carry: going(*carry[:2]).any(), step, begun)
    walk = Walk(*registers)
    record = lanes.table.run(walk.state, Record.PLAN)
    good = _distance(record, origin.max_depth - walk.depth) <= origin.allowance - walk.beyond
    good &= walk.counted <= record[Record.CAP]
    state = jnp.where((length == EOS) & (origin.takes_eos == 1), ENDED, DEAD)
    whole = good & (record[Record.HEAD] >> 16 & 1 == 1)
    return walk._replace(state=jnp.where(good, walk.state, state)), frames, whole


def advance_twin(
    state: Array, tokens: Array, tables: Array, entries: Array, vocabulary: Array
) -> list[Array]:
    lanes, old = Lanes.of(state, tables, entries, vocabulary), state.reshape(-1, state.shape[-1]).T
    walk, frames, _ = walk_tokens(lanes, jnp.broadcast_to(tokens, state.shape[:-1]).ravel())
    new = jnp.stack([old[Row.ENTRY], jnp.maximum(old[Row.LEFT] - 1, 0), *walk[:6]])
    # An empty stack is left out: under shard_map, an empty array crashes the XLA of JAX 0.11.
    if stack_size := len(old) - Row.END:
        slot = np.arange(stack_size, dtype=np.int32)[:, None] - 2 * (walk.height - walk.held)[None]
        own = jnp.take_along_axis(frames, slot.clip(0), 0, mode="clip")
        held = (slot >= 0) & (slot < 2 * walk.held[None])
        new = jnp.concatenate([new, jnp.where(held, own, old[Row.END :])])
    changes = (walk.state != DEAD)[None] | (np.arange(len(old)) == Row.STATE)[:, None]
    return [jnp.where(changes & (lanes.origin.free == 0)[None], new, old).T.reshape(state.shape)]
