"""Builds the strategy that a generation config describes."""

from __future__ import annotations

import numpy as np
from jax.tree_util import Partial

import jaxdecode as jd
from jaxdecode.integrations._transformers.keys import Keys, Source, read_keys
from jaxdecode.integrations._transformers.rules import Rules

_DEFAULT_NEW_TOKENS = 20


def from_generation_config(
    config: Source, *, prompt_length: int | None = None, **overrides: object
) -> jd.Sampler | jd.BeamSearch:
    """The strategy that decodes as Transformers 5 does with this config.

    It has their defaults: greedy unless `do_sample`, `top_k=50`, and 20 new tokens. Pass `prompt=`
    when you decode, since their penalty and bans see the prompt.

    Args:
        config: The path of a `generation_config.json` or of its folder, a dict of its keys, or a
            `transformers.GenerationConfig`.
        prompt_length: The width of the `input_ids` that Transformers would get, or for an
            encoder-decoder model of the decoder's. The keys that count the prompt need it.
        overrides: Transformers' keys, which replace the config's. None turns a key off.
            `stop_strings` also needs `tokenizer=`.

    Raises:
        ValueError: A key needs `prompt_length`, or would change the output and has no counterpart.

    Example:
        >>> search = jd.from_generation_config({"num_beams": 4, "max_length": 30}, prompt_length=10)
        >>> search.num_beams, search.max_new_tokens
        (4, 20)
    """
    keys = read_keys(config, {**overrides, "prompt_length": prompt_length})
    _check_lengths(keys)
    beams, returned = keys.get("num_beams", 1), keys.get("num_return_sequences", 1)
    samples = keys.get("do_sample", False)
    if samples and beams > 1:
        raise ValueError(
            "do_sample with num_beams above 1 is sampled beam search, and jaxdecode has no "
            "counterpart. Pass do_sample=False or num_beams=1"
        )
    if not samples and returned > beams:
        raise ValueError(
            f"num_return_sequences must be at most num_beams, {beams}, unless do_sample is set, "
            f"got {returned}"
        )
    options = _shared_options(keys)
    if beams > 1:
        options |= {name: keys[name] for name in keys.keys() & {"length_penalty", "early_stopping"}}
        return jd.BeamSearch(num_beams=beams, num_return=returned, **options)
    if not samples:
        return jd.Sampler(temperature=0, **options)
    return jd.Sampler(
        num_samples=returned if returned > 1 else None,
        temperature=keys.get("temperature", 1.0),
        top_k=keys.get("top_k") or None,
        top_p=keys["top_p"] if keys.get("top_p", 1) < 1 else None,
        min_p=keys.get("min_p"),
        **options,
    )


def _check_lengths(keys: Keys) -> None:
    """Checks `prompt_length` against the keys that count the prompt."""
    counts = {
        "max_length": "max_length" in keys and "max_new_tokens" not in keys,
        "min_length": keys.get("min_length") and "min_new_tokens" not in keys,
        "forced_bos_token_id": "forced_bos_token_id" in keys,
        "forced_decoder_ids": keys.get("forced_decoder_ids"),
    }
    length = keys.get("prompt_length")
    if length is None:
        if names := [name for name, counted in counts.items() if counted]:
            raise ValueError(f"prompt_length is needed for {' and '.join(names)}, got None")
    elif counts["max_length"] and keys["max_length"] <= length:
        raise ValueError(
            f"max_length must be above prompt_length, {length}, got {keys['max_length']}. "
            "Pass max_new_tokens to count the new tokens alone"
        )
    elif (last := max(keys.get("forced_decoder_ids", ()), default=0)) >= length:
        raise ValueError(
            f"forced_decoder_ids reaches position {last}, past a prompt_length of {length}. "
            "Put those tokens in the decoder's prompt, as Transformers does"
        )


def _shared_options(keys: Keys) -> Keys:
    """The options that both strategies take."""
    rules, length = _rules(keys), keys.get("prompt_length", 0)
    budget = keys["max_length"] - length if "max_length" in keys else _DEFAULT_NEW_TOKENS
    options = {
        "max_new_tokens": keys.get("max_new_tokens", budget),
        "eos_id": list(rules.eos) or None,
        "pad_id": keys.get("pad_token_id", rules.eos[0] if rules.eos else 0),
    }
    parts: list[jd.constraints.Constraint] = []
    if rules.need_processor:
        options["processor"] = Partial(Rules.apply, rules)
    else:
        options["repetition_penalty"] = rules.repetition_penalty
        parts += rules.bans
        if rules.min_new_tokens and rules.eos:
            parts.append(jd.constraints.MinNewTokens(rules.min_new_tokens, list(rules.eos)))
    if keys.get("stop_strings"):
        if "tokenizer" not in keys:
            raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
        parts.append(jd.constraints.StopStrings(keys["stop_strings"], keys["tokenizer"]))
    if parts:
        options["constraint"] = jd.constraints.AllOf(*parts)
    return options


def _rules(keys: Keys) -> Rules:
    length, eos = keys.get("prompt_length", 0), keys.get("eos_token_id", ())
    bans: list[jd.constraints.Constraint] = []
    if size := keys.get("no_repeat_ngram_size"):
        bans.append(jd.constraints.NoRepeatNgram(size))
    # Transformers does not let a bad word ban EOS outright.
    if words := [list(w) for w in keys.get("bad_words_ids", ()) if len(w) > 1 or w[0] not in eos]:
        bans.append(jd.constraints.BannedSequences(words))
    biases, penalty = keys.get("sequence_bias", {}), keys.get("repetition_penalty", 1)
    forces_first = "forced_bos_token_id" in keys and length == 1
    return Rules(
        biased=tuple(biases),
        biases=np.array(list(biases.values()), np.float32),
        repetition_penalty=None if penalty == 1 else penalty,
        bans=bans,
        eos=eos,
        min_new_tokens=keys.get("min_new_tokens", max(keys.get("min_length", 0) - length, 0)),
        forced_first=(keys["forced_bos_token_id"],) if forces_first else (),
        forced_last=keys.get("forced_eos_token_id", ()),
        removes_invalid=keys.get("remove_invalid_values", False),
        eos_decay=keys.get("exponential_decay_length_penalty"),
        suppressed=keys.get("suppress_tokens", ()),
        suppressed_at_begin=keys.get("begin_suppress_tokens", ()),
        # A sampler normalises anyway.
        renormalizes=keys.get("renormalize_logits", False) and keys.get("num_beams", 1) > 1,
    )
