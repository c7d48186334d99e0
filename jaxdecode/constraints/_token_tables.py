"""Lifts an automaton over bytes to one over tokens.

A token acts on the automaton as a function from states to states, the composition of its bytes'
functions. A vocabulary has few distinct ones, so tokens fall into classes, each function is
computed once, and the transitions take states x classes, not states x tokens.
"""

import dataclasses

import numpy as np

from jaxdecode.constraints._bits import pack
from jaxdecode.constraints._dfa import MAX_TABLE_BYTES, ByteAutomaton, distinct_rows, too_large
from jaxdecode.constraints._protocol import DEAD, ENDED, START
from jaxdecode.constraints._vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class TokenTables:
    """The last of the tokens stands for every id outside the vocabulary."""

    token_class: np.ndarray  # [tokens + 1]
    successors: np.ndarray  # [states, classes]
    mask_index: np.ndarray  # [states]
    masks: np.ndarray  # int32 [distinct masks, ceil((tokens + 1) / 32)]
    accepting: np.ndarray  # bool [states]


def _check_size(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise too_large(f"its tables take more than {MAX_TABLE_BYTES >> 20} MiB")


class _Actions:
    """Numbers the distinct functions from states to states. 0 kills all; 1 is the identity."""

    def __init__(self, automaton: ByteAutomaton) -> None:
        self.automaton = automaton
        identity = np.arange(len(automaton.accepting), dtype=np.uint16)
        self.functions = [np.zeros_like(identity).tobytes(), identity.tobytes()]
        self.numbers = {function: i for i, function in enumerate(self.functions)}
        self.composed: dict[tuple[int, int], int] = {}

    def __getitem__(self, action: int) -> np.ndarray:
        return np.frombuffer(self.functions[action], np.uint16)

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
        function = self.automaton.successors[byte_class].take(self[action]).tobytes()
        number = self.numbers.setdefault(function, len(self.functions))
        if number == len(self.functions):
            self.functions.append(function)
            _check_size(len(self.functions) * len(function))
        self.composed[action, byte_class] = number
        return number


def _useful(successors: np.ndarray) -> np.ndarray:
    """bool `[states]`: on some path of tokens from the start to the end."""
    sources: dict[int, list[int]] = {START: []}
    reached = [START]
    for state in reached:
        for successor in np.unique(successors[state]).tolist():
            if successor not in sources:
                reached.append(successor)
            sources.setdefault(successor, []).append(state)
    useful = np.zeros(len(successors), bool)
    pending = [ENDED]
    while pending:
        state = pending.pop()
        if not useful[state]:
            useful[state] = True
            pending += sources.get(state, [])
    return useful


def lift(automaton: ByteAutomaton, vocabulary: Vocabulary) -> TokenTables:
    actions = _Actions(automaton)
    # A class is a token's action and the state that it leads to when it opens the text.
    keys = [
        (actions.of(piece), actions.of(first))
        for piece, first in zip(vocabulary.pieces, vocabulary.first_pieces, strict=True)
    ]
    opens = [int(actions[action][1]) for action in range(len(actions.functions))]
    classes = {(0, 0): 0, (0, -1): 1}  # never allowed; EOS
    token_class = np.array(
        [classes.setdefault((action, opens[first]), len(classes)) for action, first in keys] + [0]
    )
    token_class[list(vocabulary.eos)] = 1

    # The byte automaton's live states follow DEAD, ENDED and START.
    accepting = np.concatenate([[False, True], automaton.accepting[1:2], automaton.accepting[1:]])
    _check_size(2 * len(accepting) * len(classes))
    columns = np.zeros((len(classes), len(accepting)), np.uint16)
    for column, (action, opened) in zip(columns, classes, strict=True):
        column[START], column[START + 1 :] = max(opened, 0), actions[action][1:]
        column[column > 0] += START
    columns[1] = np.where(accepting, ENDED, DEAD)
    successors = np.ascontiguousarray(columns.T)
    del actions, columns

    # A vocabulary that lacks some bytes can enter states that it cannot leave.
    keep = _useful(successors)
    if not keep[START]:
        raise ValueError("the tokenizer cannot spell any text that matches")
    renumber = np.where(keep, np.cumsum(keep), DEAD).astype(np.uint16)
    keep[DEAD] = True
    successors = renumber[successors[keep]]

    allowed, mask_index = distinct_rows(successors != DEAD)
    _check_size(successors.nbytes + len(allowed) * len(token_class) // 8)
    masks = np.stack([pack(row.take(token_class)) for row in allowed])
    return TokenTables(token_class, successors, mask_index, masks, accepting[keep])


def unconstrained(vocabulary: Vocabulary) -> TokenTables:
    """Stays at the start, which allows every token."""
    tokens = len(vocabulary.pieces) + 1
    return TokenTables(
        token_class=np.zeros(tokens, np.int32),
        successors=np.full((START + 1, 1), START, np.uint16),
        mask_index=np.zeros(START + 1, np.int32),
        masks=np.full((1, -(-tokens // 32)), -1, np.int32),
        accepting=np.ones(START + 1, bool),
    )
