"""The script that runs outlines-core, in a process of its own that has limits.

Reads a JSON request from standard input. Writes int32s: the number of states and, unless there are
too many, a row for each: whether it accepts, then its successor on each byte of the alphabet.
State 0 is dead and state 1 is the start.
"""

import array
import functools
import json
import sys

# The library also builds the automaton that searches from every position, which can be
# exponentially larger. A first character that no set holds keeps that one small.
_OPENER = "\U0010ffff"


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    from outlines_core import Index, Vocabulary

    if sys.platform == "linux":
        import resource

        for kind, limit in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, request["seconds"]),
            (resource.RLIMIT_DATA, request["bytes"]),
        ):
            hard = resource.getrlimit(kind)[1]
            limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
            resource.setrlimit(kind, (limit, limit))

    alphabet = request["alphabet"]
    tokens = {bytes([byte]): [byte] for byte in {*alphabet, *_OPENER.encode()}}
    # Without \z the first alternative to match wins, and `a|ab` never reaches "ab".
    index = Index(rf"{_OPENER}(?:{request['pattern']})\z", Vocabulary(256, tokens))
    start = functools.reduce(index.get_next_state, _OPENER.encode(), index.get_initial_state())

    states, numbers = [start], {None: 0, start: 1}
    rows = array.array("i", [0] * (1 + len(alphabet)))
    for state in states:
        rows.append(index.is_final_state(state))
        for byte in alphabet:
            successor = index.get_next_state(state, byte)
            if successor not in numbers:
                numbers[successor] = len(numbers)
                states.append(successor)
            rows.append(numbers[successor])
        if len(numbers) > request["states"]:
            del rows[:]
            break
    sys.stdout.buffer.write(array.array("i", [len(numbers)]) + rows)


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(str(error)[:300])
