"""Whole generations over varied schemas and patterns: each output that ends in EOS is valid."""

import json
import os
import re

import jax
import numpy as np
import pytest
from support.constraints import PYTHIA, codec, hub_tokenizer

import jaxdecode as jd
from jaxdecode.constraints import AllOf, JsonSchema, Regex
from jaxdecode.demo import Model

jsonschema = pytest.importorskip("jsonschema")
pytestmark = pytest.mark.hub


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = [
    record(
        name={"type": "string", "maxLength": 8},
        age={"type": "integer", "minimum": 0, "maximum": 120},
    ),
    record(größe={"enum": ["klein", "groß", "特大"]}, ok={"type": ["boolean", "null"]}),
    {"type": "array", "items": {"type": "number", "minimum": -1, "maximum": 1}, "maxItems": 3},
    {"$defs": {"day": {"type": "string", "format": "date"}}, **record(on={"$ref": "#/$defs/day"})},
    {"oneOf": [record(id={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}), {"const": [None]}]},
]
PATTERNS = [
    r"(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])(\.(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])){3}",
    r"\w{1,6}@\w{1,6}\.(com|org)",
    "[\u3041-\u3096]{2,5}(です|ですか)。",
    "(?i)(oui|non|peut-être) [😀-😏]{1,2}",
    r"[^\n]{1,260}\.",  # Too long for the budget, as a rule.
]
ENTRIES, STEPS = len(SCHEMAS) + len(PATTERNS), 36


def is_valid(entry, text):
    if entry >= len(SCHEMAS):
        return re.fullmatch(PATTERNS[entry - len(SCHEMAS)], text)
    checker = jsonschema.FormatChecker()
    return jsonschema.Draft202012Validator(SCHEMAS[entry], format_checker=checker).is_valid(
        json.loads(text)
    )


@pytest.fixture(scope="module")
def constraint():
    tokenizer = hub_tokenizer(PYTHIA)
    return AllOf(
        JsonSchema(SCHEMAS + [None] * len(PATTERNS), tokenizer),
        Regex([None] * len(SCHEMAS) + PATTERNS, tokenizer),
    )


def noise_step(table, states, tokens, step):
    states = (states * 31 + tokens) % len(table)
    return states, table[states]


@pytest.fixture(scope="module", params=["noise", "pythia"])
def model(request):
    """`generate`'s arguments after the strategy. The logits are wider than the vocabulary."""
    if request.param == "noise":
        table = 2 * np.random.default_rng(0).standard_normal((97, 50304), np.float32)
        step = jax.tree_util.Partial(noise_step, table)
        return (step, np.arange(ENTRIES, dtype=np.int32), table[:ENTRIES]), {}
    pythia = Model.load(PYTHIA)
    prompt = np.tile(codec(hub_tokenizer(PYTHIA)).encode("The answer is:\n").ids, (ENTRIES, 1))
    cache, logits = jax.jit(Model.prefill, static_argnums=2)(pythia, prompt, STEPS)
    return (pythia.step, cache, logits), {"state_axes": cache.axes, "cache_start": cache.start}


def check(out):
    """Returns how many outputs of each entry ended in EOS."""
    out = jax.device_get(out)
    ended = out.finish_reason == jd.FinishReason.EOS
    assert (out.finish_reason[~ended] == jd.FinishReason.LENGTH).all()
    assert (out.lengths[~ended] == STEPS).all()
    assert (out.tokens[~ended] != 0).all()
    for entry, n in np.argwhere(ended):
        text = codec(hub_tokenizer(PYTHIA)).decode(out.tokens[entry, n].tolist())
        assert is_valid(entry, text), text
    return ended.sum(axis=1)


@pytest.mark.slow
def test_samples(constraint, model, implementation):
    # A thousand outputs over 50,304 tokens are slow on a CPU, which gets fewer unless asked.
    count = 100 if implementation == "cuda" else int(os.environ.get("JAXDECODE_TEST_SAMPLES", 5))
    sampler = jd.Sampler(
        max_new_tokens=STEPS,
        eos_id=0,
        num_samples=count,
        constraint=constraint,
        implementation=implementation,
    )
    ended = check(jd.generate(sampler, *model[0], **model[1], key=jax.random.key(0)))
    assert (ended[:-1] > count // 2).all()
    assert ended[-1] < count


@pytest.mark.slow
def test_beams(constraint, model, implementation):
    search = jd.BeamSearch(
        num_beams=3,
        max_new_tokens=STEPS,
        eos_id=0,
        constraint=constraint,
        implementation=implementation,
    )
    assert check(jd.generate(search, *model[0], **model[1]))[:-1].all()
