"""Text to token ids and back, with a checkpoint's chat template and EOS ids."""

import dataclasses
import datetime
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from jax.typing import ArrayLike

from jaxdecode.demo._checkpoint import Source, fetch, find, read_json, require


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A checkpoint's tokenizer.

    Attributes:
        backend: the `tokenizers.Tokenizer`, which `jaxdecode.constraints` takes.
        eos_id: the ids that end a text, for a strategy's `eos_id`. None if there are none.
        vocab_size: how many ids stand for a token. A model's logits may be wider.
        chat_template: the Jinja source, or None for a base model.
    """

    backend: Any = dataclasses.field(repr=False)
    eos_id: list[int] | None
    vocab_size: int
    chat_template: str | None = dataclasses.field(repr=False)
    _codec: Any = dataclasses.field(repr=False)
    _special_tokens: dict[str, str] = dataclasses.field(repr=False)

    @classmethod
    def load(cls, source: Source) -> "Tokenizer":
        """Loads the tokenizer of a checkpoint, by its name on Hugging Face or from a folder."""
        tokenizers, path = require("tokenizers"), fetch(source, "tokenizer.json")
        # A file saved after training can keep these settings, which would cut or pad a prompt.
        spec = read_json(path) | {"truncation": None, "padding": None}
        try:
            backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError(f"{path} is not a tokenizer: {error}") from error
        # From tokenizers 1.0 on, encoding and decoding belong to a compiled form.
        codec = backend.compile() if hasattr(backend, "compile") else backend
        settings = read_json(find(source, "tokenizer_config.json"))
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        vocab_size = max(codec.get_vocab().values()) + 1
        template = _chat_template(source, settings)
        return cls(backend, _eos_ids(source), vocab_size, template, codec, special_tokens)

    def encode(self, prompts: str | Sequence[str], *, chat: bool = True) -> np.ndarray:
        """int32 `[B, L]`, padded on the left with -1. One string gives a batch of one.

        With `chat`, a model that has a chat template gets each prompt as a user's message.
        """
        chat = chat and self.chat_template is not None
        rows = [
            # A template writes its own special tokens.
            self._codec.encode(self._as_chat(text) if chat else text, add_special_tokens=not chat)
            for text in _as_texts(prompts)
        ]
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

    def _as_chat(self, text: str) -> str:
        jinja = require("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return jinja.from_string(self.chat_template).render(
                messages=[{"role": "user", "content": text}],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
                **self._special_tokens,
            )
        except Exception as error:  # a template's expressions can raise anything
            raise ValueError(f"the model's chat template failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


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


def _chat_template(source: Source, settings: dict[str, Any]) -> str | None:
    if path := find(source, "chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _eos_ids(source: Source) -> list[int] | None:
    for filename in ("generation_config.json", "config.json"):
        ids = read_json(find(source, filename)).get("eos_token_id")
        if ids is not None:
            return np.atleast_1d(ids).tolist()
    return None
