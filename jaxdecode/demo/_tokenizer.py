"""Text to token ids and back, with a checkpoint's chat template and EOS ids."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxdecode.demo._chat import read_chat_settings, render
from jaxdecode.demo._checkpoint import Source, fetch, find, read_json, require

if TYPE_CHECKING:
    import tokenizers


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A checkpoint's tokenizer.

    Attributes:
        backend: the `tokenizers.Tokenizer`, which `jaxdecode.constraints` takes.
        eos_id: the ids that end a text, for a strategy's `eos_id`. None if there are none.
        vocab_size: how many ids stand for a token. A model's logits may be wider.
        chat_template: the Jinja source, or None for a base model.
    """

    backend: "tokenizers.Tokenizer" = dataclasses.field(repr=False)
    eos_id: list[int] | None
    vocab_size: int
    chat_template: str | None = dataclasses.field(repr=False)
    _codec: Any = dataclasses.field(repr=False)  # its type depends on the version of tokenizers
    _special_tokens: dict[str, str] = dataclasses.field(repr=False)

    @classmethod
    def load(cls, source: Source) -> "Tokenizer":
        """Loads the tokenizer of a checkpoint, by its name on Hugging Face or from a folder."""
        library, path = require("tokenizers"), fetch(source, "tokenizer.json")
        # A file saved after training can keep these settings, which would cut or pad a prompt.
        spec = read_json(path) | {"truncation": None, "padding": None}
        try:
            backend = library.Tokenizer.from_str(json.dumps(spec))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError(f"{path} is not a tokenizer: {error}") from error
        # From tokenizers 1.0 on, encoding and decoding belong to a compiled form.
        codec = backend.compile() if hasattr(backend, "compile") else backend
        vocab_size = max(codec.get_vocab().values()) + 1
        template, special_tokens = read_chat_settings(source)
        return cls(backend, _eos_ids(source), vocab_size, template, codec, special_tokens)

    def encode(self, prompts: str | Sequence[str], *, chat: bool = True) -> np.ndarray:
        """int32 `[B, L]`, padded on the left with -1. One string gives a batch of one.

        With `chat`, a model that has a chat template gets each prompt as a user's message.
        """
        texts, template = _as_texts(prompts), self.chat_template if chat else None
        if template is not None:
            texts = [render(template, self._special_tokens, text) for text in texts]
        # A template writes its own special tokens.
        rows = [self._codec.encode(text, add_special_tokens=template is None) for text in texts]
        if not rows or not all(row.ids for row in rows):
            raise ValueError(f"a prompt must have at least one token, got {prompts!r}")
        length = max(len(row.ids) for row in rows)
        return np.array([[-1] * (length - len(row.ids)) + row.ids for row in rows], np.int32)

    def decode(self, tokens: ArrayLike | Sequence[int]) -> str:
        """The text of `tokens [T]`, without special tokens and negative ids."""
        ids = np.asarray(tokens, np.int32)
        if ids.ndim != 1:
            raise ValueError(f"tokens must have shape [T], got {ids.shape}")
        return self._codec.decode(ids[ids >= 0].tolist())


def _as_texts(prompts: str | Sequence[str]) -> list[str]:
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    for text in texts:
        # A chat template would print any other object into the prompt.
        if not isinstance(text, str):
            raise TypeError(f"prompts must be a string or a list of strings, got {prompts!r:.60}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a prompt must be valid Unicode: {error}") from None
    return texts


def _eos_ids(source: Source) -> list[int] | None:
    for filename in ("generation_config.json", "config.json"):
        ids = read_json(find(source, filename)).get("eos_token_id")
        if ids is not None:
            listed = ids if isinstance(ids, list) else [ids]
            if not all(type(token) is int for token in listed):
                raise ValueError(f"eos_token_id in {filename} must be token ids, got {ids!r}")
            return listed
    return None
