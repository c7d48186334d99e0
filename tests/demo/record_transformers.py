"""Records what Transformers computes in float32, one unpadded prompt at a time.

Run it where PyTorch and Transformers 5 are installed:

    PYTHONPATH=tests python tests/demo/record_transformers.py
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import (
    NEW_TOKENS,
    PROMPTS,
    PYTHIA,
    RECORD,
    SMOLLM,
    TINY,
    TINY_PROMPTS,
    write_checkpoint,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def greedy(model, prompt, eos_id):
    """The greedy tokens, and the logits of some ids across the vocabulary at each step."""
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        eos_token_id=eos_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.cat(out.logits).double()
    probes = torch.linspace(0, logits.shape[1] - 1, 6).long()
    tokens = out.sequences[0, len(prompt) :]
    return {
        "prompt": prompt,
        "tokens": tokens.tolist(),
        "logprobs": logits.log_softmax(1)[range(len(tokens)), tokens].round(decimals=5).tolist(),
        "probes": probes.tolist(),
        "logits": logits[:, probes].round(decimals=5).tolist(),
    }


def real(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = []
    for text in PROMPTS:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        else:
            encoded = tokenizer(text)
        row = greedy(model, encoded["input_ids"], model.generation_config.eos_token_id)
        rows.append(row | {"text": tokenizer.decode(row["tokens"], skip_special_tokens=True)})
    return {"rows": rows}


def tiny(config):
    with tempfile.TemporaryDirectory() as scratch:
        blank, seeded = Path(scratch, "blank"), Path(scratch, "seeded")
        # Transformers writes into the nested dicts that it is given.
        described = AutoConfig.for_model(**json.loads(json.dumps(config)))
        AutoModelForCausalLM.from_config(described).save_pretrained(blank)
        shapes = {name: t.shape for name, t in load_file(blank / "model.safetensors").items()}
        write_checkpoint(seeded, config, shapes)
        model = AutoModelForCausalLM.from_pretrained(seeded, dtype=torch.float32)
        model.generation_config.eos_token_id = None
        return {"shapes": shapes, "rows": [greedy(model, ids, None) for ids in TINY_PROMPTS]}


if __name__ == "__main__":
    record = {"transformers": transformers.__version__}
    record |= {name: tiny(config) for name, config in TINY.items()}
    record |= {name: real(name) for name in (PYTHIA, SMOLLM)}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
