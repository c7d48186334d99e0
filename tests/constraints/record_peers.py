"""Writes `peers_record.json`: Transformers' beams for a table model, and XGrammar's masks.

Needs torch, transformers and xgrammar. From the repository's root:

    PYTHONPATH=.:tests python tests/constraints/record_peers.py
"""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import transformers
import xgrammar
from support.table_model import TableModel

MODEL = {"vocab_size": 6, "seed": 3}
PROMPTS = [[1, 2, 1, 2], [3, 3, 4, 5], [5, 1, 4, 2], [2, 4, 4, 3]]
SEARCH = {"num_beams": 3, "max_new_tokens": 12, "length_penalty": 1.5}
BANNED = [[5], [2, 1], [4, 3, 3], [1, 2, 4], [3, 0]]
CASES = [
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 3},
    {"min_new_tokens": 9},
    {"bad_words_ids": BANNED},
    {"no_repeat_ngram_size": 3, "min_new_tokens": 6, "bad_words_ids": BANNED},
    {},
]


class Table(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = transformers.PretrainedConfig

    def __init__(self):
        super().__init__(transformers.PretrainedConfig(vocab_size=MODEL["vocab_size"]))
        self.model = TableModel(**MODEL)
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, **_):
        logits = np.stack([self.model.logits(row) for row in input_ids.tolist()])
        return transformers.modeling_outputs.CausalLMOutput(logits=torch.tensor(logits)[:, None])


def beams(options):
    out = Table().generate(
        torch.tensor(PROMPTS),
        **SEARCH,
        **options,
        num_return_sequences=SEARCH["num_beams"],
        eos_token_id=0,
        pad_token_id=0,
        use_cache=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    rows = out.sequences[:, len(PROMPTS[0]) :].tolist()
    return {
        "options": options,
        "tokens": [row[: row.index(0) + 1] if 0 in row else row for row in rows],
        "scores": out.sequences_scores.tolist(),
    }


def masks():
    """Each step's mask, and the tokens that XGrammar's own kernel leaves."""
    pieces = ["</s>", *map(chr, range(32, 127)), "ab", "12", "-1", "b-"]
    info = xgrammar.TokenizerInfo(pieces, vocab_size=len(pieces), stop_token_ids=[0])
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_regex("[>-b]+-[0-9]+"))
    path = [pieces.index(piece) for piece in ("ab", "-", "12")]
    bitmask = xgrammar.allocate_token_bitmask(len(path) + 1, len(pieces))
    for row, token in enumerate([*path, 0]):
        matcher.fill_next_token_bitmask(bitmask, row)
        assert matcher.accept_token(token)
    logits = torch.zeros(len(bitmask), len(pieces))
    xgrammar.apply_token_bitmask_inplace(logits, bitmask)
    return {
        "vocab_size": len(pieces),
        "dtype": str(bitmask.numpy().dtype),
        "bitmask": bitmask.tolist(),
        "allowed": [row.isfinite().nonzero()[:, 0].tolist() for row in logits],
    }


if __name__ == "__main__":
    record = {
        "versions": {name: version(name) for name in ("transformers", "xgrammar")},
        "model": MODEL,
        "prompts": PROMPTS,
        "search": SEARCH,
        "beams": [beams(options) for options in CASES],
        "xgrammar": masks(),
    }
    Path(__file__).with_name("peers_record.json").write_text(json.dumps(record) + "\n")
