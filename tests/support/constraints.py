"""Tokenizers, and ways to drive a constraint through its protocol alone."""

import collections
import functools
import json
import weakref

import jax
import numpy as np
import pytest

from jaxdecode.constraints import Grammar
from jaxdecode.constraints._host import matchers

PYTHIA = "EleutherAI/pythia-14m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"

EOS, FIRST_BYTE = 2, 3
PIECES = [
    "▁",
    "▁▁",
    "▁a",
    "ab",
    "▁yes",
    "yes",
    "no",
    "é",
    "▁é",
    "日本",
    '{"',
    '":',
    '",',
    '"}',
    "12",
]


@functools.cache
def hub_tokenizer(name):
    tokenizers, hub = pytest.importorskip("tokenizers"), pytest.importorskip("huggingface_hub")
    return tokenizers.Tokenizer.from_file(hub.hf_hub_download(name, "tokenizer.json"))


def build_tokenizer(pieces, decoder="llama", eos="</s>"):
    """A SentencePiece tokenizer laid out as Llama 2's."""
    special = ["<unk>", "<s>", eos]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    llama = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": name, "special": True, **flags} for i, name in enumerate(special)
        ],
        "decoder": {"type": "Sequence", "decoders": llama} if decoder == "llama" else decoder,
        "model": {
            "type": "BPE",
            "vocab": {name: i for i, name in enumerate([*special, *pieces])},
            "merges": [],
            "unk_token": "<unk>",
            "byte_fallback": "<0x00>" in pieces,
        },
    }
    return pytest.importorskip("tokenizers").Tokenizer.from_str(json.dumps(spec))


@functools.cache
def fallback_tokenizer():
    """A token for each byte, and a few longer ones."""
    return build_tokenizer([*(f"<0x{byte:02X}>" for byte in range(256)), *PIECES])


FALLBACK_SIZE = FIRST_BYTE + 256 + len(PIECES)


@functools.cache
def codec(tokenizer):
    """What encodes and decodes: from tokenizers 1.0 on, a compiled form."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def spell(text):
    """Byte tokens of `fallback_tokenizer` that decode to `text`, then EOS."""
    return [*(FIRST_BYTE + byte for byte in b" " + text.encode()), EOS]


def unpack(bitmask, width):
    words = np.ascontiguousarray(bitmask).view(np.uint8)
    return np.unpackbits(words, axis=-1, bitorder="little")[..., :width].astype(bool)


@functools.partial(jax.jit, static_argnames="width")
def _masks(constraint, tokens, prompt, width):
    def step(state, column):
        return constraint.advance(state, column), (
            constraint.bitmask(state),
            constraint.done(state),
        )

    return jax.lax.scan(
        step, constraint.init(len(tokens), 1, width, prompt, tokens.shape[1]), tokens.T
    )[1]


def masks_along(constraint, sequences, width, prompt=None):
    """What is allowed `[rows, T + 1, V]` and done `[rows, T + 1]` after each prefix."""
    tokens = np.full((len(sequences), max(map(len, sequences)) + 1), -1, np.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    masks, done = _masks(constraint, tokens, prompt, width)
    assert masks.dtype == np.int32
    assert masks.shape[-1] == -(-width // 32)
    return unpack(masks, width).swapaxes(0, 1), np.asarray(done).T


def accepts(constraint, sequences, width=FALLBACK_SIZE):
    allowed, _ = masks_along(constraint, sequences, width)
    return [
        all(row[t, token] for t, token in enumerate(sequence))
        for row, sequence in zip(allowed, sequences, strict=True)
    ]


def verdicts(grammar, texts):
    """Whether `Grammar` allows each text."""
    return accepts(Grammar(grammar, fallback_tokenizer()), list(map(spell, texts)))


def host_allows(grammar):
    """Whether `Grammar` allows a text. It asks the host alone, and so compiles nothing."""
    built = Grammar(grammar, fallback_tokenizer())
    key = built._entries[1:].tobytes()
    return lambda text: built._matchers.answers([key + np.int32(spell(text)).tobytes()])[0].whole


def ids(allowed):
    return set(np.flatnonzero(allowed).tolist())


def forget_matchers(monkeypatch):
    """Has `Grammar` begin as it would in a new process."""
    monkeypatch.setattr(matchers, "_ALIVE", weakref.WeakValueDictionary())
    monkeypatch.setattr(matchers, "_LATEST", collections.deque(maxlen=matchers._LATEST.maxlen))
