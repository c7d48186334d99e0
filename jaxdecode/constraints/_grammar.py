"""Text that a context-free grammar accepts, through a host callback."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecode._core.pytree import pytree, static
from jaxdecode.constraints._arguments import blaming, read_vocabulary
from jaxdecode.constraints._bits import is_among
from jaxdecode.constraints._compile.schema_reader import is_schema, load_schema
from jaxdecode.constraints._host.matchers import Matchers
from jaxdecode.constraints._protocol import Builtin, State
from jaxdecode.constraints._sequences import push

# As in JsonSchema. Given free white space, a model can spend its whole budget on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@pytree
class Grammar(Builtin):
    """Allows the text of a Lark grammar or a JSON schema, which may be recursive.

    llguidance fills the masks on the host, so the device waits for Python at every step, and the
    loop cannot be exported or captured as one CUDA graph. Each `Grammar` compiles a program of its
    own: build it once.

    Args:
      grammar: a grammar in llguidance's Lark syntax, or a schema in any form that `JsonSchema`
        takes. Text that starts with `{` is a schema.
      tokenizer: a `tokenizers.Tokenizer` or a Transformers tokenizer.
      eos_id: the id or ids that end the text. By default, the tokenizer's.
    """

    _matchers: Matchers = static()

    def __init__(self, grammar: Any, tokenizer: Any, *, eos_id: Any = None) -> None:
        vocabulary = read_vocabulary(tokenizer, eos_id)
        with blaming("grammar"):
            self._matchers = Matchers(_as_lark(grammar), vocabulary)

    def _start(self, prompt: Array, logits_width: int, max_new_tokens: int) -> Array:
        self._check_width(self._matchers.vocabulary.largest_id, logits_width)
        return jnp.full((len(prompt), max(max_new_tokens, 1)), -1, jnp.int32)

    def _bitmask(self, state: State) -> Array:
        shape = jax.ShapeDtypeStruct((len(state.rows), state.words), jnp.int32)
        fill = functools.partial(self._matchers, words=state.words)
        return jax.pure_callback(fill, shape, state.rows, vmap_method="expand_dims")

    def _advance(self, state: State, tokens: Array) -> Array:
        return push(state.rows, tokens)

    def _done(self, state: State) -> Array:
        """True after EOS, so that the row ends even if the strategy does not know that id."""
        return is_among(state.rows[:, -1], self._matchers.vocabulary.eos)

    def _may_stop(self, state: State) -> Array:
        word, bit = divmod(self._matchers.vocabulary.eos[0], 32)
        return (self._bitmask(state)[:, word] >> bit) & 1 == 1


def _as_lark(grammar: Any) -> str:
    if isinstance(grammar, bytes):
        grammar = grammar.decode()
    if isinstance(grammar, str):
        grammar = grammar.removeprefix("\ufeff")
        if not grammar.lstrip().startswith("{"):
            return grammar
    elif not is_schema(grammar):
        raise TypeError(
            "expected one Lark grammar or JSON schema (text, a dict or a Pydantic model) for the "
            f"whole batch, got {grammar!r:.60}"
        )
    schema = load_schema(grammar)
    if not isinstance(schema, dict):
        schema = {"allOf": [schema]}
    return f"start: %json {json.dumps({'x-guidance': _LAYOUT} | schema)}"
