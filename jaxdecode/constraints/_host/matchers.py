"""The host's half of `Grammar`: the mask that follows a history of tokens, from llguidance.

The mask is a pure function of the history, which lives on the device and follows its beam there.
Matchers are only a cache: a history takes over its parent's matcher, or a copy where the beam has
forked, and any that is missing is replayed from the start.
"""

import collections
import dataclasses
import functools
import threading
from typing import Any

import numpy as np

from jaxdecode.constraints._arguments import import_extra
from jaxdecode.constraints._compile.vocabulary import Vocabulary, pack

# A compiled loop gives no sign that it has ended, so matchers are freed once they lie unused.
IDLE_SECONDS = 2.0
# Rows may come in several calls a step, one for each device; the rest is for beams that died.
_KEPT_PER_ROW = 16

History = tuple[int, ...]


class _Spelling:
    """A vocabulary as llguidance takes it, with more ids for tokens as they read at the start."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        # To llguidance, a token that starts with 0xFF is special.
        self.tokens = [
            piece or b"\xff" + vocabulary.special.get(i, f"<[{i}]>").encode()
            for i, piece in enumerate(vocabulary.pieces)
        ]
        self.eos_token_id = vocabulary.eos[0]
        self.first_ids = np.arange(len(self.tokens))
        self.silent = np.array([piece == b"" for piece in vocabulary.first_pieces])
        for i, piece in enumerate(vocabulary.first_pieces):
            if piece and piece != vocabulary.pieces[i]:
                self.first_ids[i] = len(self.tokens)
                self.tokens.append(piece)

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes text only to force tokens, which `Grammar` turns off."""
        return []


@functools.lru_cache(maxsize=4)
def _tokenizer(vocabulary: Vocabulary) -> tuple[_Spelling, Any]:
    llguidance, spelling = import_extra("llguidance", "grammar"), _Spelling(vocabulary)
    return spelling, llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling))


@dataclasses.dataclass(frozen=True)
class _Entry:
    matcher: Any  # None after EOS
    mask: np.ndarray


class Matchers:
    """Maps histories `[rows, T]`, padded on the left with -1, to masks `[rows, words]`."""

    def __init__(self, lark: str, vocabulary: Vocabulary) -> None:
        llguidance = import_extra("llguidance", "grammar")
        self.vocabulary = vocabulary
        self._spelling, tokenizer = _tokenizer(vocabulary)
        # Forcing would allow just one tokenization of text that the grammar fixes.
        lark += '\n%llguidance {"no_forcing": true}\n'
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._fresh = llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        self._size = len(vocabulary.pieces)
        self._in_vocabulary = pack(np.ones(self._size, bool))
        self._eos = pack(np.isin(np.arange(self._size), vocabulary.eos))
        self._opening = self._mask(self._fresh, opening=True)
        if self._fresh.is_error():
            raise ValueError(self._fresh.get_error().strip())
        self._cache: collections.OrderedDict[History, _Entry] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._used = False
        self._timer: threading.Timer | None = None

    def __call__(self, histories: Any, words: int) -> np.ndarray:
        histories = np.asarray(histories)
        *rows, length = histories.shape
        flat = histories.reshape(np.prod(rows), length)
        keys = [tuple(row[row >= 0].tolist()) for row in flat]
        masks = np.zeros((len(keys), words), np.int32)
        with self._lock:
            entries = self._entries(keys)
            self._used = True
            if self._timer is None:
                self._watch()
        for mask, key in zip(masks, keys, strict=True):
            mask[: len(self._eos)] = entries[key].mask[:words]
        return masks.reshape(*rows, words)

    def _entries(self, keys: list[History]) -> dict[History, _Entry]:
        cache = self._cache
        entries = {key: cache.pop(key) for key in dict.fromkeys(keys) if key in cache}
        missing = [key for key in dict.fromkeys(keys) if key not in entries]
        heirs = collections.Counter(key[:-1] for key in missing)
        for key in missing:
            parent = key[:-1]
            heirs[parent] -= 1
            if parent not in cache:
                entries[key] = self._extend(self._fresh.deep_copy(), key, 0)
                continue
            matcher = cache[parent].matcher if heirs[parent] else cache.pop(parent).matcher
            if heirs[parent] and matcher is not None:
                matcher = matcher.deep_copy()
            entries[key] = self._extend(matcher, key, len(parent))
        cache.update(entries)
        while len(cache) > _KEPT_PER_ROW * len(keys):
            cache.popitem(last=False)
        return entries

    def _extend(self, matcher: Any, history: History, seen: int) -> _Entry:
        """Feeds `matcher`, which has had `seen` tokens, the rest of `history`."""
        nothing = _Entry(None, np.zeros_like(self._eos))
        for i, token in enumerate(history[seen:], seen):
            if matcher is None or token >= self._size:
                return nothing
            if token in self.vocabulary.eos:
                return _Entry(None, self._eos) if matcher.is_accepting() else nothing
            if i == 0 and self._spelling.silent[token]:
                continue
            if not matcher.consume_token(token if i else int(self._spelling.first_ids[token])):
                return nothing
        return _Entry(matcher, self._mask(matcher) if history else self._opening)

    def _mask(self, matcher: Any, opening: bool = False) -> np.ndarray:
        mask = np.frombuffer(matcher.compute_bitmask(), "<i4")
        if matcher.is_error():  # It met one of llguidance's limits.
            return np.zeros_like(self._eos)
        if opening:
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)
            mask = pack(allowed[self._spelling.first_ids] | self._spelling.silent)
        mask = mask[: len(self._eos)] & self._in_vocabulary
        return mask | self._eos if matcher.is_accepting() else mask & ~self._eos

    def _watch(self) -> None:
        self._timer = threading.Timer(IDLE_SECONDS, self._free_if_idle)
        self._timer.daemon = True
        self._timer.start()

    def _free_if_idle(self) -> None:
        with self._lock:
            if self._used:
                self._used = False
                self._watch()
            else:
                self._cache.clear()
                self._timer = None
