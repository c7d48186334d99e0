"""Automata over bytes: the UTF-8 of a set of texts, bare or as the inside of a JSON string."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable

from jaxdecode.constraints._compile.limits import MAX_STATES, Effort, TooLarge
from jaxdecode.constraints._compile.patterns import characters
from jaxdecode.constraints._compile.patterns.characters import Ranges
from jaxdecode.constraints._compile.patterns.dfa import Dfa, Edges

QUOTE = ord('"')
_ESCAPED = characters.of([*map(chr, range(0x20)), '"', "\\"])
_LONG_ESCAPES = characters.without(_ESCAPED, characters.of('"\\\b\f\n\r\t'))

# By the bytes that follow the first: the first's marker, and the code points of that length.
_UTF8 = [(0, 0, 0x7F), (0xC0, 0x80, 0x7FF), (0xE0, 0x800, 0xFFFF), (0xF0, 0x10000, 0x10FFFF)]

# An edge is (lowest byte, highest byte, target, whether it counts a character). A character
# counts at its first byte, or at the last byte of its escape.
ByteEdges = tuple[tuple[int, int, int, bool], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Spelling:
    """State 0 is the start. In a JSON string's, only the closing quote leads to a match."""

    edges: list[ByteEdges]
    accepting: list[bool]

    @functools.cached_property
    def characters_to_go(self) -> list[int]:
        """For each state, the fewest characters that are still to count."""
        sources = collections.defaultdict(set)
        for state, row in enumerate(self.edges):
            for _, _, target, counts in row:
                sources[target].add((state, counts))
        fewest = [-1] * len(self.edges)
        queue = collections.deque((s, 0) for s, accepts in enumerate(self.accepting) if accepts)
        while queue:
            state, count = queue.popleft()
            if fewest[state] < 0:
                fewest[state] = count
                for source, counts in sources[state]:
                    (queue.append if counts else queue.appendleft)((source, count + counts))
        return fewest

    def fewest_bytes(self, limit: float) -> tuple[int, int] | None:
        """The bytes and characters of the shortest match of at most `limit` characters."""
        least, level, size = {0: 0}, {0: 0}, 0
        while level:
            if ends := [count for state, count in level.items() if self.accepting[state]]:
                return size, min(ends)
            level, before, size = {}, level, size + 1
            for state, count in before.items():
                for _, _, target, counts in self.edges[state]:
                    if count + counts < least.get(target, limit + 1):
                        least[target] = level[target] = count + counts
        return None


def in_json(ranges: Ranges) -> Ranges:
    """Leaves out the characters that need a `\\u` escape, unless nothing else will do."""
    plain = characters.without(ranges, _ESCAPED)
    return characters.without(ranges, _LONG_ESCAPES) if plain else ranges


def json_text(value: object) -> bytes:
    # A lone surrogate has no UTF-8 form, and Python's escape for it is JSON's.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def spell_texts(texts: Iterable[bytes], effort: Effort) -> Spelling:
    """A trie. It counts no characters."""
    children: list[dict[int, int]] = [{}]
    ends = set()
    for text in texts:
        effort.spend(2 * len(text))
        state = 0
        for byte in text:
            state = children[state].setdefault(byte, len(children))
            if state == len(children):
                children.append({})
        ends.add(state)
    edges = [tuple((b, b, to, False) for b, to in sorted(row.items())) for row in children]
    return Spelling(edges, [state in ends for state in range(len(edges))])


class _Template:
    """The bytes of one character. A target of `i >= 0` is a given one, and `~i` is `nodes[i]`."""

    def __init__(self, edges: Edges, quoted: bool) -> None:
        self.nodes: dict[ByteEdges, int] = {}
        special = [(low, high, -1) for low, high in _ESCAPED] if quoted else []
        plain = []
        escapes: dict[bytes, int] = {}
        for low, high, targets in characters.overlay([*edges, *special]):
            if (target := max(targets)) < 0:
                continue
            if len(targets) == 1:
                plain.append((low, high, target))
            else:
                escapes |= {json_text(chr(code))[1:-1]: target for code in range(low, high + 1)}
        row = list(self.escapes(escapes))
        for following, (marker, first, last) in enumerate(_UTF8):
            inside = [(max(a, first), min(b, last), to) for a, b, to in plain]
            digits = self.digits([edge for edge in inside if edge[0] <= edge[1]], following)
            row += [(marker | low, marker | high, to, True) for low, high, to in digits]
        self.first: ByteEdges = tuple(sorted(row))

    def node(self, edges: ByteEdges) -> int:
        return ~self.nodes.setdefault(edges, len(self.nodes))

    def escapes(self, texts: dict[bytes, int]) -> ByteEdges:
        row = []
        for byte in sorted({text[0] for text in texts}):
            rests = {text[1:]: to for text, to in texts.items() if text[0] == byte}
            last = b"" in rests
            row.append((byte, byte, rests[b""] if last else self.node(self.escapes(rests)), last))
        return tuple(row)

    def digits(self, edges: list[tuple[int, int, int]], following: int) -> Edges:
        """Edges on the leading digit, in base 64, of numbers with `following` more digits."""
        if not following:
            return tuple(edges)
        size, parts = 64**following, collections.defaultdict(list)
        for low, high, target in edges:
            for digit in range(low // size, high // size + 1):
                base = digit * size
                parts[digit].append((max(low - base, 0), min(high - base, size - 1), target))
        row: list[tuple[int, int, int]] = []
        known: dict[Edges, int] = {}
        for digit, part in parts.items():
            if (key := tuple(part)) not in known:
                rest = self.digits(part, following - 1)
                known[key] = self.node(tuple((0x80 | a, 0x80 | b, to, False) for a, b, to in rest))
            joined = row and row[-1][1:] == (digit - 1, known[key])
            row.append((row.pop()[0] if joined else digit, digit, known[key]))
        return tuple(row)


_template = functools.lru_cache(maxsize=256)(_Template)


def spell(dfa: Dfa, effort: Effort, quoted: bool) -> Spelling:
    """With `quoted`, escapes what JSON must, and ends each match with a quote."""
    closed = len(dfa.edges)
    edges: list[ByteEdges] = [()] * (closed + quoted)
    inner: dict[ByteEdges, int] = {}
    for state, row in enumerate(dfa.edges):
        order: dict[int, int] = {}
        shape = tuple((low, high, order.setdefault(to, len(order))) for low, high, to in row)
        template, given = _template(shape, quoted), list(order)
        made: list[int] = []
        for node in (*template.nodes, template.first):
            effort.spend(1 + len(node))
            filled = tuple((a, b, given[to] if to >= 0 else made[~to], n) for a, b, to, n in node)
            if node is template.first:
                quote = [(QUOTE, QUOTE, closed, False)] * (quoted and dfa.accepting[state])
                edges[state] = tuple(sorted([*filled, *quote]))
            else:
                made.append(inner.setdefault(filled, len(edges)))
                if made[-1] == len(edges):
                    edges.append(filled)
        if len(edges) > MAX_STATES:
            raise TooLarge(f"it has more than {MAX_STATES:,} states")
    accepting = [False] * closed + [True] if quoted else dfa.accepting
    return Spelling(edges, accepting + [False] * (len(edges) - len(accepting)))
