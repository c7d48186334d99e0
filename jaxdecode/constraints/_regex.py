"""Text that matches a regular expression."""

import re
from typing import Any

from jaxdecode._core.pytree import pytree
from jaxdecode.constraints._automaton import Automaton
from jaxdecode.constraints._compile.pattern import translate


@pytree
class Regex(Automaton):
    """Allows the text that `re.fullmatch(pattern, text)` accepts, and EOS only at a match.

    Args:
      pattern: a pattern of Python's `re`, as a string or compiled, without look-around,
        back-references or word boundaries. A list gives each batch entry its own, and None in it
        leaves that entry free.
      tokenizer: a `tokenizers.Tokenizer` or a Transformers tokenizer.
      eos_id: the id or ids that end the text. By default, the tokenizer's.
    """

    def __init__(self, pattern: Any, tokenizer: Any, *, eos_id: Any = None) -> None:
        super().__init__("pattern", pattern, _translate, tokenizer, eos_id)


def _translate(pattern: Any) -> str:
    flags = 0
    if isinstance(pattern, re.Pattern):
        pattern, flags = pattern.pattern, pattern.flags
    if not isinstance(pattern, str):
        raise TypeError(f"expected a str or a compiled str pattern, got {pattern!r:.60}")
    try:
        return translate(pattern, flags)
    except ValueError as error:
        raise ValueError(f"{error}, in {pattern!r:.200}") from None
