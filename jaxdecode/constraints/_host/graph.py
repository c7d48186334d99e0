"""A grammar as a graph, and what may follow what in it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Kind = Literal["text", "token", "lexeme", "sequence", "choice", "repeat"]
_DEEPEST = 2000  # llguidance recurses as deep as `walk` goes, and crashes not far past this.


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An expression. A rule is a choice that all its uses share, so recursion makes a cycle.

    The leaves are a text, a token, and a lexeme, whose one part llguidance reads as a whole.
    """

    kind: Kind
    parts: list["Node"] = dataclasses.field(default_factory=list)
    lark: str = ""  # a text or a token, as Lark writes it
    least: int = 0
    most: int | None = None
    # These are known for leaves, and for all that reaches neither a cycle nor a token.
    is_regular: bool = False
    may_be_empty: bool = False
    first_bytes: int = 0  # a bit for each byte with which it may begin

    @property
    def is_leaf(self) -> bool:
        return self.kind in ("text", "token", "lexeme")


def depth_first(root: T, below: Callable[[T], Iterable[T]], deepest: int, limit: str) -> list[T]:
    """Each object once, after those below it unless they are in a cycle with it."""
    order, seen, path = [], {id(root)}, [(root, iter(below(root)))]
    while path:
        part = next(path[-1][1], None)
        if part is None:
            order.append(path.pop()[0])
        elif id(part) not in seen:
            seen.add(id(part))
            path.append((part, iter(below(part))))
            if len(path) > deepest:
                raise ValueError(f"it is nested too deeply: more than {limit}")
    return order


def walk(root: Node, *, into_lexemes: bool = False, nodes_per_level: int = 1) -> list[Node]:
    """The nodes in the order of `depth_first`."""
    return depth_first(
        root,
        lambda node: node.parts if into_lexemes or not node.is_leaf else (),
        _DEEPEST * nodes_per_level,
        f"{_DEEPEST} rules and groups",
    )


def opening(node: Node, is_empty: list[bool], firsts: list[int]) -> tuple[bool, int]:
    """Whether a node may be empty, and the set that it begins with, from the same of its parts."""
    first = 0
    for empty, each in zip(is_empty, firsts, strict=True):
        first |= each
        if node.kind == "sequence" and not empty:
            return False, first
    optional = node.kind == "repeat" and not node.least
    return node.kind == "sequence" or optional or any(is_empty), first


class Order(NamedTuple):
    """Which leaves may open a grammar and follow each node. A set has a bit for each leaf."""

    leaves: list[Node]
    start: int
    after: dict[Node, int]

    def members(self, bits: int) -> Iterator[Node]:
        while bits:
            yield self.leaves[(lowest := bits & -bits).bit_length() - 1]
            bits ^= lowest

    @classmethod
    def of(cls, root: Node) -> "Order":
        nodes = walk(root)
        leaves = [node for node in nodes if node.is_leaf]
        inner = [node for node in nodes if not node.is_leaf]
        empty = {node: node.is_leaf and node.may_be_empty for node in nodes}
        first = dict.fromkeys(inner, 0) | {leaf: 1 << i for i, leaf in enumerate(leaves)}
        changed = True
        while changed:
            changed = False
            for node in inner:
                found = opening(
                    node, [empty[p] for p in node.parts], [first[p] for p in node.parts]
                )
                changed |= found != (empty[node], first[node])
                empty[node], first[node] = found

        after, changed = dict.fromkeys(nodes, 0), True
        while changed:
            changed = False
            for node in reversed(inner):
                following = after[node]
                if node.kind == "repeat" and node.most != 1:
                    following |= first[node]
                for part in reversed(node.parts):
                    changed |= bool(following & ~after[part])
                    after[part] |= following
                    if node.kind == "sequence":
                        following = first[part] | (following if empty[part] else 0)
        return cls(leaves, first[root], after)
