"""JSON that a schema accepts."""

from typing import Any

from jaxdecode._core.pytree import pytree
from jaxdecode.constraints._automaton import Automaton
from jaxdecode.constraints._compile.schema_pattern import schema_pattern
from jaxdecode.constraints._compile.schema_reader import load_schema, resolve


@pytree
class JsonSchema(Automaton):
    """Allows JSON that is valid under `schema`, and EOS only once it is complete.

    A keyword that cannot be enforced raises a `ValueError` with its name and path. Properties come
    in the schema's order. For a recursive schema, use `Grammar`.

    Args:
      schema: a dict, JSON text (str or bytes) or a Pydantic model. A list gives each batch entry
        its own, and None in it leaves that entry free.
      tokenizer: a `tokenizers.Tokenizer` or a Transformers tokenizer.
      eos_id: the id or ids that end the text. By default, the tokenizer's.
    """

    def __init__(self, schema: Any, tokenizer: Any, *, eos_id: Any = None) -> None:
        super().__init__("schema", schema, _translate, tokenizer, eos_id)


def _translate(schema: Any) -> str:
    return schema_pattern(resolve(load_schema(schema)))
