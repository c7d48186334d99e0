"""Reads a model's `config.json`, as Transformers 4 or 5 spells it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

# Each architecture's activation, and what Transformers assumes where the file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_act": "silu", "attention_bias": False, "rms_norm_eps": 1e-6},
    "gpt_neox": {
        "hidden_act": "gelu",
        "attention_bias": True,
        "layer_norm_eps": 1e-5,
        "rotary_pct": 0.25,
    },
}


_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's sizes and switches. Hashable, so that it can be static under `jit`."""

    model_type: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    parallel_residual: bool
    rotary_frequencies: tuple[float, ...] = dataclasses.field(repr=False)


def parse_config(given: Mapping[str, Any]) -> Config:
    """Refuses what the models here do not implement, rather than computing something else."""
    model_type = given.get("model_type")
    if model_type not in _DEFAULTS:
        raise ValueError(f"model_type must be {' or '.join(_DEFAULTS)}, got {model_type!r}")
    defaults = _DEFAULTS[model_type]
    config = defaults | {name: value for name, value in given.items() if value is not None}
    if config["hidden_act"] != defaults["hidden_act"]:
        raise ValueError(
            f"hidden_act must be {defaults['hidden_act']!r} for {model_type}, "
            f"got {config['hidden_act']!r}"
        )
    if "quantization_config" in config:
        raise ValueError("quantized checkpoints are not supported, got a quantization_config")
    for name in _SIZES:
        if name in config and (type(size := config[name]) is not int or size < 1):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
    try:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim", config["hidden_size"] // heads)
        return Config(
            model_type=model_type,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            mlp_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=config.get("num_key_value_heads", heads),
            head_size=head_size,
            max_positions=config.get("max_position_embeddings", 2048),
            norm_eps=config["rms_norm_eps" if model_type == "llama" else "layer_norm_eps"],
            attention_bias=config["attention_bias"],
            mlp_bias=config.get("mlp_bias", model_type == "gpt_neox"),
            tied_embeddings=config.get("tie_word_embeddings", False),
            parallel_residual=config.get("use_parallel_residual", model_type == "gpt_neox"),
            rotary_frequencies=tuple(_rotary_frequencies(config, head_size).tolist()),
        )
    except KeyError as error:
        raise ValueError(f"the model's config has no {error}") from error


def _rotary_frequencies(config: Mapping[str, Any], head_size: int) -> np.ndarray:
    """Radians per position, for each pair of a head's features that rotates."""
    rope = {
        "rope_theta": config.get("rope_theta", config.get("rotary_emb_base", 10000)),
        "partial_rotary_factor": config.get("rotary_pct", 1),
        **(config.get("rope_scaling") or config.get("rope_parameters", {})),
    }
    size = int(head_size * rope["partial_rotary_factor"])
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":
            # Features that turn often within the training context keep their pace.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            ends = [rope["low_freq_factor"], rope["high_freq_factor"]]
            return frequencies * np.interp(turns, ends, [1 / rope["factor"], 1])
        case other:
            raise ValueError(f"rope scaling must be default, linear or llama3, got {other!r}")
