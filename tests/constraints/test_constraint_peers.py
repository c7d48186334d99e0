"""Transformers' beams, and masks that XGrammar and llguidance filled. See `record_peers.py`."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from support.constraints import ids
from support.table_model import TableModel

import jaxdecode as jd
from jaxdecode.constraints import AllOf, BannedSequences, MinNewTokens, NoRepeatNgram

RECORD = json.loads(Path(__file__).with_name("peers_record.json").read_text())
*CONSTRAINED, FREE = RECORD["beams"]
BUILD = {
    "no_repeat_ngram_size": NoRepeatNgram,
    "min_new_tokens": lambda n: MinNewTokens(n, eos_id=0),
    "bad_words_ids": BannedSequences,
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CONSTRAINED, ids=lambda case: "+".join(case["options"]))
def test_beams_equal_transformers(case, implementation):
    assert case["tokens"] != FREE["tokens"]
    model = TableModel(**RECORD["model"])
    constraint = AllOf(*(BUILD[name](value) for name, value in case["options"].items()))
    search = jd.BeamSearch(
        **RECORD["search"], eos_id=0, constraint=constraint, implementation=implementation
    )
    prompts = np.array(RECORD["prompts"])
    out = jax.device_get(
        jd.generate(search, model.step_fn, *model.prefill(prompts), prompt=prompts)
    )
    rows = zip(out.tokens.reshape(out.lengths.size, -1), out.lengths.ravel(), strict=True)
    assert [row[:length].tolist() for row, length in rows] == case["tokens"]
    np.testing.assert_allclose(out.scores.ravel(), case["scores"], rtol=1e-5)


def check_masks(bitmask, width, expected, implementation):
    logits = np.zeros((len(bitmask), width), np.float32)
    masked = jd.apply_bitmask(logits, bitmask, implementation=implementation)
    assert [ids(row) for row in np.isfinite(masked)] == expected
    many = np.broadcast_to(logits, (1000, *logits.shape))
    drawn = jd.sample(jax.random.key(0), many, bitmask=bitmask, implementation=implementation)
    assert [set(column) for column in drawn.token.T.tolist()] == expected


def test_xgrammars_masks_work_unchanged(implementation):
    record = RECORD["xgrammar"]
    bitmask = np.array(record["bitmask"], record["dtype"])
    assert (bitmask < 0).any()
    check_masks(bitmask, record["vocab_size"], list(map(set, record["allowed"])), implementation)


def test_llguidances_masks_work_unchanged(implementation):
    llguidance = pytest.importorskip("llguidance")
    kernels = pytest.importorskip("llguidance.numpy")

    class Bytes:
        tokens = (*(bytes([byte]) for byte in range(128)), b"<eos>")
        eos_token_id, bos_token_id, special_token_ids = 128, None, (128,)

        def __call__(self, text):
            return list(text)

    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))
    matcher = llguidance.LLMatcher(tokenizer, "start: /[?_a]+-[0-2]+/")
    bitmask = kernels.allocate_token_bitmask(4, 129)
    for row, token in enumerate([*b"a-1", 128]):
        kernels.fill_next_token_bitmask(matcher, bitmask, row)
        assert matcher.consume_token(token)
    expected = [{*b"?_a"}, {*b"?_a-"}, {*b"012"}, {*b"012", 128}]
    check_masks(bitmask, 129, expected, implementation)
