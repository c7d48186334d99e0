"""Lifts an automaton over bytes to one over tokens.

A token acts on the automaton as a function from states to states, the composition of its bytes'
functions. Tokens with the same function form a class, and each function is computed once. A state
stores successors only for the classes that it allows, and finds one by its rank among them.
"""

import dataclasses
import itertools

import numpy as np

from jaxdecode.constraints._compile.dfa import ByteAutomaton, too_large
from jaxdecode.constraints._compile.trie import DEAD, ENDED, START
from jaxdecode.constraints._compile.vocabulary import Vocabulary, pack

MAX_TRANSITIONS = 50_000_000
MAX_MASK_BYTES = 2**30

_EOS_CLASS = 1  # Class 0 is never allowed.


@dataclasses.dataclass(frozen=True)
class TokenTables:
    """States that allow the same tokens share a mask. The last token stands for all other ids."""

    token_class: np.ndarray  # [tokens + 1]
    accepting: np.ndarray  # bool [states]
    first: np.ndarray  # [states]: where the state's successors start
    successors: np.ndarray  # uint16 [transitions]
    mask_index: np.ndarray  # [states]
    masks: np.ndarray  # int32 [masks, words]: the allowed tokens
    class_sets: np.ndarray  # int32 [masks, class words]: the allowed classes
    class_ranks: np.ndarray  # [masks, class words]: how many of those come before each word


def _check_transitions(count: int) -> None:
    if count > MAX_TRANSITIONS:
        raise too_large(f"it has more than {MAX_TRANSITIONS:,} transitions")


class _Actions:
    """Numbers the distinct functions from states to states. 0 kills all; 1 is the identity."""

    def __init__(self, automaton: ByteAutomaton) -> None:
        self.automaton = automaton
        live = np.arange(1, len(automaton.accepting), dtype=np.uint16)
        self.functions = [b"", live.tobytes() * 2]
        self.numbers = {function: i for i, function in enumerate(self.functions)}
        self.composed: dict[tuple[int, int], int] = {}
        self.transitions = 0

    def __getitem__(self, action: int) -> np.ndarray:
        """`[2, n]`: the states that survive it, in order, and where they go."""
        return np.frombuffer(self.functions[action], np.uint16).reshape(2, -1)

    def from_start(self, action: int) -> int:
        sources, targets = self[action]
        return int(targets[0]) if len(sources) and sources[0] == 1 else 0

    def of(self, piece: bytes | None) -> int:
        if piece is None:
            return 0
        action = 1
        for byte_class in piece.translate(self.automaton.byte_class):
            key = (action, byte_class)
            action = self.composed[key] if key in self.composed else self._compose(*key)
            if not action:
                break
        return action

    def _compose(self, action: int, byte_class: int) -> int:
        sources, targets = self[action]
        targets = self.automaton.successors[byte_class].take(targets)
        alive = targets != 0
        function = sources[alive].tobytes() + targets[alive].tobytes()
        number = self.numbers.setdefault(function, len(self.functions))
        if number == len(self.functions):
            self.functions.append(function)
            self.transitions += int(np.count_nonzero(alive))
            _check_transitions(self.transitions)
        self.composed[action, byte_class] = number
        return number


def _transitions(
    automaton: ByteAutomaton, vocabulary: Vocabulary, accepting: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each token's class; then the source, class and target of each transition, in that order."""
    actions = _Actions(automaton)
    later, first = (list(map(actions.of, p)) for p in (vocabulary.pieces, vocabulary.first_pieces))
    opens = [actions.from_start(action) for action in range(len(actions.functions))]
    # A class is a token's action, and the state that it leads to when it opens the text.
    numbers = {(0, 0): 0, (0, -1): _EOS_CLASS}
    keys = zip(later, (opens[action] for action in first), strict=True)
    token_class = np.array([numbers.setdefault(key, len(numbers)) for key in keys] + [0])
    token_class[list(vocabulary.eos)] = _EOS_CLASS

    _check_transitions(sum(actions[action].shape[1] for action, _ in numbers))
    # State s of the byte automaton becomes START + s, and its start is 1.
    pairs = [
        np.insert(actions[action], 0, (0, opened), axis=1) if opened > 0 else actions[action]
        for action, opened in numbers
    ]
    pairs = [pair + START for pair in pairs]
    pairs[_EOS_CLASS] = np.array(np.broadcast_arrays(np.flatnonzero(accepting), ENDED), np.uint16)
    classes = np.repeat(np.arange(len(pairs), dtype=np.int32), [pair.shape[1] for pair in pairs])
    sources, targets = np.concatenate(pairs, axis=1)
    order = np.argsort(sources, kind="stable")
    return token_class, sources[order], classes[order], targets[order]


def _useful(first: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """bool `[states]`: on some path of tokens from the start to the end."""
    sources: dict[int, list[int]] = {START: []}
    reached = [START]
    for state in reached:
        for successor in set(targets[first[state] : first[state + 1]].tolist()):
            if successor not in sources:
                reached.append(successor)
            sources.setdefault(successor, []).append(state)
    useful = np.zeros(len(first) - 1, bool)
    pending = [ENDED]
    while pending:
        state = pending.pop()
        if not useful[state]:
            useful[state] = True
            pending += sources.get(state, [])
    return useful


def _tabulate(
    token_class: np.ndarray,
    accepting: np.ndarray,
    first: np.ndarray,
    classes: np.ndarray,
    targets: np.ndarray,
) -> TokenTables:
    distinct: dict[bytes, int] = {}
    lists = (classes[start:stop].tobytes() for start, stop in itertools.pairwise(first))
    mask_index = np.array([distinct.setdefault(key, len(distinct)) for key in lists])
    if len(distinct) * len(token_class) // 8 > MAX_MASK_BYTES:
        raise too_large(f"its masks take more than {MAX_MASK_BYTES >> 20} MiB")
    masks, sets, ranks = [], [], []
    word_starts = np.arange(0, token_class.max() + 1, 32)
    for key in distinct:
        members, allowed = np.frombuffer(key, np.int32), np.zeros(32 * len(word_starts), bool)
        allowed[members] = True
        masks.append(pack(allowed.take(token_class)))
        sets.append(pack(allowed))
        ranks.append(np.searchsorted(members, word_starts).astype(np.int32))
    tables = map(np.stack, (masks, sets, ranks))
    return TokenTables(token_class, accepting, first[:-1], targets, mask_index, *tables)


def lift(automaton: ByteAutomaton, vocabulary: Vocabulary) -> TokenTables:
    accepting = np.concatenate([[False, True], automaton.accepting[1:2], automaton.accepting[1:]])
    token_class, sources, classes, targets = _transitions(automaton, vocabulary, accepting)

    # A vocabulary that lacks some bytes can enter states that it cannot leave.
    states = np.arange(len(accepting) + 1, dtype=np.uint16)
    keep = _useful(np.searchsorted(sources, states), targets)
    if not keep[START]:
        raise ValueError("the tokenizer cannot spell any text that matches")
    kept = keep[sources] & keep[targets]
    renumber = np.cumsum(keep, dtype=np.uint16)
    keep[DEAD] = True
    first = np.searchsorted(renumber[sources[kept]], states[: keep.sum() + 1])
    return _tabulate(token_class, accepting[keep], first, classes[kept], renumber[targets[kept]])


def unconstrained(vocabulary: Vocabulary) -> TokenTables:
    """Stays at the start, which allows every token."""
    states, tokens = START + 1, 32 * (len(vocabulary.pieces) // 32 + 1)
    tables = _tabulate(
        token_class=np.zeros(tokens, np.int32),  # Whole words, so that every bit is set.
        accepting=np.ones(states, bool),
        first=np.arange(states + 1),
        classes=np.zeros(states, np.int32),
        targets=np.full(states, START, np.uint16),
    )
    return dataclasses.replace(tables, token_class=tables.token_class[: len(vocabulary.pieces) + 1])
