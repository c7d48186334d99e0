"""Writes an automaton as a pattern in Rust's syntax, by taking its states out one at a time."""

from jaxdecode.constraints._compile.patterns.dfa import Dfa

_MOST_STATES, _LONGEST = 500, 100_000
_BEFORE, _AFTER = -1, -2


def _either(old: str | None, new: str) -> str:
    return new if old is None else f"(?:{old}|{new})"


def as_pattern(texts: Dfa) -> str | None:
    """One that matches just these texts, of which there must be some. None if it is too large."""
    if len(texts.edges) > _MOST_STATES:
        return None
    # The pattern that leads from one state to another, both by its start and by its end.
    out: dict[int, dict[int, str]] = {_BEFORE: {0: ""}}
    into: dict[int, set[int]] = {0: {_BEFORE}}
    for state, edges in enumerate(texts.edges):
        ranges: dict[int, list[str]] = {}
        for low, high, target in edges:
            ranges.setdefault(target, []).append(rf"\x{{{low:x}}}-\x{{{high:x}}}")
        out[state] = {target: f"[{''.join(own)}]" for target, own in ranges.items()}
        out[state] |= {_AFTER: ""} if texts.accepting[state] else {}
        for target in out[state]:
            into.setdefault(target, set()).add(state)

    def growth(state: int) -> int:
        entering = sum(len(out[source][state]) for source in into[state])
        leaving = sum(map(len, out[state].values()))
        return entering * (len(out[state]) - 1) + leaving * (len(into[state]) - 1)

    while len(out) > 1:
        state = min(out.keys() - {_BEFORE}, key=growth)
        leaving = out.pop(state)
        loop = f"(?:{leaving.pop(state)})*" if state in leaving else ""
        for target in leaving:
            into[target].remove(state)
        for source in sorted(into.pop(state) - {state}):
            opening = out[source].pop(state) + loop
            for target, rest in leaving.items():
                out[source][target] = _either(out[source].get(target), opening + rest)
                into[target].add(source)
                if len(out[source][target]) > _LONGEST:
                    return None
    return f"^{out[_BEFORE][_AFTER]}$"
