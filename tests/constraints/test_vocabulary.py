"""Each token's bytes, against what the tokenizer decodes it to."""

import json

import pytest
import tokenizers
from support.constraints import T5, codec, hub_tokenizer

from jaxdecode.constraints._arguments import read_vocabulary

pytestmark = [pytest.mark.hub, pytest.mark.slow]


@pytest.mark.parametrize("name", ["openai-community/gpt2", T5])
def test_added_tokens_read_as_they_decode(name):
    spec = json.loads(hub_tokenizer(name).to_str())
    size = max(codec(hub_tokenizer(name)).get_vocab().values()) + 1
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    added = [("kuća", False), ("señor!", False), ("Kućb", True), ("日本 語", True), ("▁a▁b", False)]
    spec["normalizer"] = {"type": "Lowercase"}
    spec["added_tokens"] += [
        {"id": size + i, "content": content, "normalized": normalized, **flags}
        for i, (content, normalized) in enumerate(added)
    ]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    vocabulary, decode = read_vocabulary(tokenizer, None), codec(tokenizer).decode
    word = codec(tokenizer).token_to_id("the")
    for i in range(size, size + len(added)):
        assert vocabulary.first_pieces[i].decode(errors="replace") == decode([i])
        assert "the" + vocabulary.pieces[i].decode(errors="replace") == decode([word, i])


def test_whispers_timestamps_are_no_text():
    tokenizer = hub_tokenizer("openai/whisper-tiny")
    vocabulary, first = read_vocabulary(tokenizer, None), codec(tokenizer).token_to_id("<|0.00|>")
    assert vocabulary.pieces[first:] == vocabulary.first_pieces[first:] == [None] * 1501
    assert vocabulary.special[first + 1] == "<|0.02|>"
