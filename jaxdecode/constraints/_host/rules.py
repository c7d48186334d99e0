"""A grammar in Lark's syntax as a graph, read only as closely as its order and depth need."""

import itertools
from collections.abc import Iterator

from jaxdecode.constraints._host.graph import Node, walk

_CLOSERS = {"(": ")", "[": "]"}


def _definitions(words: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The words before and after the colon of each rule and terminal."""
    statements: list[list[str]] = [[]]
    for is_break, run in itertools.groupby(words, lambda word: word == "\n"):
        if not is_break:
            if (line := list(run))[0] != "|":
                statements.append([])
            statements[-1] += line
    for statement in statements:
        if ":" in statement:
            yield statement[: (colon := statement.index(":"))], statement[colon + 1 :]


def _is_name(word: str) -> bool:
    return word[0].isalpha() or word[0] == "_"


class Rules(dict[str, Node]):
    """Rules and terminals by name, from a grammar's words, line ends included."""

    def __init__(self, words: list[str]) -> None:
        self.stops: dict[str, str] = {}  # The word after `stop=`, for each rule that has one.
        for head, body in _definitions(words):
            name = next((word for word in head if _is_name(word)), "")
            self[name].parts = self.options(iter(body))
            for key, sign, value in zip(head, head[1:], head[2:], strict=False):
                if (key, sign) == ("stop", "="):
                    self.stops[name] = value

    def check_depth(self) -> None:
        # Each rule or group is two nodes here: a choice, and one of its sequences.
        walk(Node("choice", [self["start"], *self.values()]), nodes_per_level=2)

    def __missing__(self, name: str) -> Node:
        return self.setdefault(name, Node("choice", [Node("token")]))

    def item(self, word: str) -> Node:
        return self[word] if _is_name(word) else Node("text", lark=word)

    def options(self, words: Iterator[str], closer: str = "") -> list[Node]:
        options = [Node("sequence")]
        for word in words:
            items = options[-1].parts
            if word == closer:
                break
            if word == "|":
                options.append(Node("sequence"))
            elif word == ">":  # of an arrow, which names an option
                next(words, None)
            elif word in _CLOSERS:
                group = Node("choice", self.options(words, _CLOSERS[word]))
                items.append(group if word == "(" else Node("repeat", [group], most=1))
            elif word in ("*", "+", "?", "{", "~") and items:
                least = word == "+" or (word in "{~" and next(words, "") not in ("0", ","))
                most = 1 if word == "?" else None
                items[-1] = Node("repeat", items[-1:], least=int(least), most=most)
            elif _is_name(word) or word[0] in '"/<%':
                items.append(self.item(word))
        return options
