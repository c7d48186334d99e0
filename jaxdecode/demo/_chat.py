"""Finds a checkpoint's chat template, and renders it to the text that Transformers gives."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

from jaxdecode.demo._checkpoint import Source, find, read_json, require

if TYPE_CHECKING:
    import jinja2.parser

# Such a checkpoint can still continue a plain text, so it fails only when asked to chat.
_NO_DEFAULT = "{{ raise_exception('none of the chat_template list is named default') }}"


def read_chat_settings(source: Source) -> tuple[str | None, dict[str, str]]:
    """The template, if there is one, and the special tokens that it may use, by name."""
    settings = read_json(find(source, "tokenizer_config.json"))
    template = _template(source, settings.get("chat_template"))
    # Files from before `added_tokens_decoder` keep their special tokens apart.
    if template is not None and "added_tokens_decoder" not in settings:
        settings |= read_json(find(source, "special_tokens_map.json"))
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        tokens |= extra
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in tokens.items()}
    return template, {name: text for name, text in texts.items() if isinstance(text, str)}


def _template(source: Source, given: object) -> str | None:
    if path := find(source, "chat_template.jinja"):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8: {error}") from error
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {entry.get("name"): entry.get("template") for entry in given}
    if isinstance(given, dict):
        given = given.get("default", _NO_DEFAULT) if given else None
    if given is None or isinstance(given, str):
        return given
    raise ValueError(f"chat_template in tokenizer_config.json must be text, got {given!r:.60}")


def render(template: str, special_tokens: Mapping[str, str], text: str) -> str:
    """`text` as a user's message, with what opens the model's answer."""
    environment = _environment()
    try:
        return environment.from_string(template).render(
            special_tokens,
            messages=[{"role": "user", "content": text}],
            tools=None,
            documents=None,
            add_generation_prompt=True,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
        )
    except Exception as error:  # a template's expressions can raise anything
        raise ValueError(f"the model's chat template failed: {error}") from error


@functools.cache
def _environment() -> "jinja2.Environment":
    require("jinja2")
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the model's own words for training, and prints as its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: "jinja2.parser.Parser") -> nodes.Node:
            parser.stream.skip()
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    # Jinja's own filter writes for HTML: it sorts keys, and escapes `<` and all but ASCII.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
