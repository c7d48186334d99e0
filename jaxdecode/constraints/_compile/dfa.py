"""Compiles a pattern to an automaton over bytes, with outlines-core.

The library has no size limit and cannot be interrupted, and a short pattern can need billions of
states. So it runs in a child process whose memory and time are capped.
"""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from jaxdecode.constraints._arguments import import_extra

MAX_STATES = 65_000
_COMPILER_BYTES = 256 * 2**20
_COMPILER_SECONDS = 10

# The bytes at which UTF-8's rules for what may follow change.
_UTF8_CUTS = (0, 0x80, 0x90, 0xA0, 0xC0, 0xC2, 0xE0, 0xE1, 0xED, 0xEE, 0xF0, 0xF1, 0xF4, 0xF5)


@dataclasses.dataclass(frozen=True)
class ByteAutomaton:
    """State 0 is dead and state 1 is the start. Bytes that act alike share a class."""

    byte_class: bytes  # [256]
    successors: np.ndarray  # uint16 [classes, states]
    accepting: np.ndarray  # bool [states]


def too_large(reason: str) -> ValueError:
    return ValueError(
        f"the automaton is too large: {reason}. Lower the largest counts and lengths, "
        "or use Grammar"
    )


def _alphabet(pattern: str) -> list[int]:
    """The first byte of each run of bytes that the pattern cannot tell apart."""
    named = {*pattern.encode(), *(int(code, 16) for code in re.findall(r"\\x(..)", pattern))}
    return sorted({*_UTF8_CUTS, *named, *(byte + 1 for byte in named)})


def compile_bytes(pattern: str) -> ByteAutomaton:
    """`pattern` is in the plain dialect of `_pattern`: no shorthand and no negated set."""
    import_extra("outlines_core", "regex")
    alphabet = _alphabet(pattern)
    request = {
        "pattern": pattern,
        "alphabet": alphabet,
        "path": [str(entry) for entry in sys.path],
        "states": MAX_STATES,
        "bytes": _COMPILER_BYTES,
        "seconds": _COMPILER_SECONDS,
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("dfa_worker.py"))],
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=6 * _COMPILER_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise too_large(f"compiling it takes more than {error.timeout:.0f} s") from None
    if child.returncode < 0 or b"MemoryError" in child.stderr:
        raise too_large(
            f"compiling it takes more than {_COMPILER_BYTES >> 20} MiB or {_COMPILER_SECONDS} s"
        )
    if child.returncode:
        raise ValueError(f"outlines-core failed: {child.stderr.decode(errors='replace').strip()}")
    output = np.frombuffer(child.stdout, np.int32)
    if output[0] > MAX_STATES:
        raise too_large(f"it has more than {MAX_STATES:,} states")

    rows = output[1:].reshape(output[0], -1)
    columns = rows[:, 1:].T.astype(np.uint16)
    seen: dict[bytes, int] = {}
    classes = np.array([seen.setdefault(column.tobytes(), len(seen)) for column in columns])
    successors = columns[np.unique(classes, return_index=True)[1]]
    byte_class = classes[np.searchsorted(alphabet, np.arange(256), side="right") - 1]
    return ByteAutomaton(bytes(byte_class.tolist()), successors, rows[:, 0] == 1)
