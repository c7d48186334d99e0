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
    CHAT_PROMPT,
    CHATS,
    NEW_TOKENS,
    ODD,
    PROMPTS,
    PYTHIA,
    RECORD,
    SMOLLM,
    TINY,
    TINY_PROMPTS,
    write_chat,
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


def shapes_of(config):
    with tempfile.TemporaryDirectory() as folder:
        # Transformers writes into the nested dicts that it is given.
        described = AutoConfig.for_model(**json.loads(json.dumps(config)))
        AutoModelForCausalLM.from_config(described).save_pretrained(folder)
        return {name: t.shape for name, t in load_file(Path(folder, "model.safetensors")).items()}


def seeded(config, shapes):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(Path(scratch), config, shapes)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model


def tiny(config):
    shapes = shapes_of(config)
    model = seeded(config, shapes)
    return {"shapes": shapes, "rows": [greedy(model, ids, None) for ids in TINY_PROMPTS]}


def odd():
    shapes, logits = {}, {}
    for name, config in ODD.items():
        kind = config["model_type"]
        shapes[kind] = shapes_of(config | {"tie_word_embeddings": False})
        found = seeded(config, shapes[kind])(torch.tensor(TINY_PROMPTS[1:])).logits
        logits[name] = found[0, -1].double().round(decimals=5).tolist()
    return {"shapes": shapes, "logits": logits}


def chat(files):
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = AutoTokenizer.from_pretrained(write_chat(Path(scratch), files))
    messages = [{"role": "user", "content": CHAT_PROMPT}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


if __name__ == "__main__":
    record = {"transformers": transformers.__version__}
    record |= {name: tiny(config) for name, config in TINY.items()}
    record |= {"odd": odd(), "chats": {name: chat(files) for name, files in CHATS.items()}}
    record |= {name: real(name) for name in (PYTHIA, SMOLLM)}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
