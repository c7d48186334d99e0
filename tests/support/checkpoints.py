"""The checkpoints and prompts that the demo's tests share with their record of Transformers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORD = Path(__file__).parents[1] / "demo/transformers_record.json"
PYTHIA, SMOLLM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Name three colours of the rainbow, s'il vous plaît."]
NEW_TOKENS = 16
TINY_PROMPTS = [[5, 9, 2], [7, 1, 30, 4, 4, 18, 11]]

_SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Between them, these take every switch that the two real checkpoints leave alone.
TINY = {
    "llama3": {
        "model_type": "llama",
        **_SIZES,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_theta": 500.0, **_LLAMA3_ROPE},
    },
    "linear_rope": {
        "model_type": "llama",
        **_SIZES,
        "tie_word_embeddings": True,
        "rope_theta": 100.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2": {
        "model_type": "qwen2",
        **_SIZES,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "sliding_window": 4,
        "use_sliding_window": False,
    },
    "qwen3": {
        "model_type": "qwen3",
        **_SIZES,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_theta": 1e6,
        "rope_scaling": None,
        "sliding_window": None,
    },
    "sequential_neox": {
        "model_type": "gpt_neox",
        **_SIZES,
        "use_parallel_residual": False,
        "attention_bias": False,
        "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5},
    },
}
_LLAMA = {"model_type": "llama", **_SIZES, "num_hidden_layers": 1}
_NEOX = _LLAMA | {"model_type": "gpt_neox"}
_QWEN = _LLAMA | {"num_key_value_heads": 1, "mlp_bias": True, "partial_rotary_factor": 0.5}
_NO_CONTEXT = {k: v for k, v in _LLAMA3_ROPE.items() if not k.startswith("original")}
# Keys that disagree, or belong to another architecture. The files hold a head of their own.
ODD = {
    "tied llama": _LLAMA | {"tie_word_embeddings": True},
    "tied neox": _NEOX | {"tie_word_embeddings": True},
    "partial llama": _LLAMA | {"partial_rotary_factor": 0.5},
    "partial llama, nested": _LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}},
    "llama with neox's keys": _LLAMA | {"rotary_pct": 0.5, "rotary_emb_base": 20},
    "neox with two bases": _NEOX | {"rope_theta": 9, "rotary_emb_base": 50, "rotary_pct": 1.0},
    "neox with llama's keys": _NEOX
    | {"rope_theta": 9, "partial_rotary_factor": 1.0, "mlp_bias": False, "num_key_value_heads": 2},
    "neox with an odd rotary size": _NEOX | {"rotary_pct": 0.7},
    "llama3 with two contexts": _LLAMA
    | {"rope_scaling": _LLAMA3_ROPE, "original_max_position_embeddings": 512},
    "llama3 with no context": _LLAMA | {"rope_scaling": _NO_CONTEXT, "max_position_embeddings": 64},
    "qwen2 with llama's keys": _QWEN | {"model_type": "qwen2", "attention_bias": False},
    "qwen3 with biases and no head_dim": _QWEN | {"model_type": "qwen3", "attention_bias": True},
    "two scalings": _LLAMA
    | {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_parameters": {"rope_theta": 9.0}},
}

CHAT_PROMPT = "é< 'x' & 日本"
_NAMES = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}"


def _chat(template, special_tokens_map=None, **settings):
    files = {"tokenizer_config.json": {"chat_template": template, **settings}}
    return files | ({"special_tokens_map.json": special_tokens_map} if special_tokens_map else {})


# The JSON files that lie beside a tokenizer.
CHATS = {
    "generation": _chat(
        "{% set n = 1 %}{% for m in messages %}\n  {% generation %}\n{{ m.content }}"
        "{{ loop.index }}{% endgeneration %}\n{% break %}{% endfor %}"
        "{%- generation -%} {% set n = 2 %}{{ n }} {%- endgeneration %}{{ n }}"
    ),
    "tools": _chat("{{ tools is not none }} {{ documents is none }} {{ tools is defined }}"),
    "tojson": _chat(
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) + '<' }}"
        "{{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}"
    ),
    "tokens in the map": _chat(_NAMES, {"bos_token": "<s>", "eos_token": {"content": "</s>"}}),
    "tokens in both": _chat(_NAMES, {"bos_token": "<s>"}, bos_token="</s>", pad_token="</s>"),
    "an outdated map": _chat(
        _NAMES, {"bos_token": "<s>", "eos_token": "<s>"}, bos_token="</s>", added_tokens_decoder={}
    ),
    "extra tokens": _chat(_NAMES, extra_special_tokens={"image_token": "<s>"}, pad_token=None),
}


def write_chat(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return write_byte_tokenizer(folder)


def write_checkpoint(folder, config, shapes, shards=1):
    """Saves seeded tensors of these names and shapes, as `save_pretrained` lays them out."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    random = np.random.RandomState(0)  # its stream is frozen across NumPy versions
    tensors = {
        name: np.float32(name.endswith("norm.weight") + 0.25 * random.randn(*shapes[name]))
        for name in sorted(shapes)
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write_byte_tokenizer(folder):
    """Saves a tokenizer whose ids are bytes, with `<s>` at 256 and `</s>` at 257."""
    # Byte-level BPE spells a printable byte as itself, and the others from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + i, "content": text, "special": True, **flags}
            for i, text in enumerate(["<s>", "</s>"])
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
