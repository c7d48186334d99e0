"""Records what real models write, for the speculation benchmark to replay.

    python -m benchmarks.record_transcripts

For each prompt it keeps the target's sampled output, and the token that the draft model draws at
each place of that output under the same noise. A draft counts only while those before it were
accepted, so that one pass decides every round.
"""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

import jaxdecode as jd
from jaxdecode.demo import Model, Tokenizer

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
SETTINGS = {"max_new_tokens": 192, "temperature": 0.7, "top_p": 0.9}
TRANSCRIPTS = Path(__file__).with_name("transcripts.json")

_TEXTS = [
    "The comittee met on Tuesday to discus the new bridge. Several members was worried about the "
    "cost, which has risen by a third since the spring. The engineer explaned that the river bed "
    "is softer then the first survey showed, and that deeper piles are needed. After a long "
    "debate they agreed to ask the county for more money and to meet again in two weeks.",
    "To make the soup, first chop two onions and fry them slowly in butter untill they are soft. "
    "Add the carots, a bay leaf and a litre of stock, then let it simmer for twenty minuets. When "
    "the vegetables is tender, remove the leaf and blend everything. Season with salt and peper, "
    "and serve it hot with a spoon of cream and some fresh bread.",
    "Dear customer, thank you for you're letter of 3 March. We are sorry that the parcel arived "
    "late and that the lamp inside were broken. A replacement was sent this morning and should "
    "reach you by Friday. You do not need to return the damaged one. If their is anything else we "
    "can do, please call our office between nine and five.",
    "Honey bees live in colonys of up to sixty thousand insects. Each colony have one queen, who "
    "lays all of the eggs, and many workers, who gathers nectar and pollen. A worker that finds "
    "good flowers returns to the hive and preforms a dance, which tells the others how far to fly "
    "and in witch direction. In winter the bees huddle together to keep warm.",
]
_PROGRAMS = [
    (
        "Rename the variable `d` to `counts`",
        "def count_words(text):\n    d = {}\n    for word in text.lower().split():\n"
        "        word = word.strip('.,!?')\n        if word not in d:\n            d[word] = 0\n"
        "        d[word] += 1\n    return sorted(d.items(), key=lambda item: -item[1])",
    ),
    (
        "Add type hints",
        "def binary_search(items, target):\n    low, high = 0, len(items) - 1\n"
        "    while low <= high:\n        middle = (low + high) // 2\n"
        "        if items[middle] == target:\n            return middle\n"
        "        if items[middle] < target:\n            low = middle + 1\n        else:\n"
        "            high = middle - 1\n    return -1",
    ),
    (
        "Add a method `peek` that returns the top item",
        "class Stack:\n    def __init__(self):\n        self.items = []\n\n"
        "    def push(self, item):\n        self.items.append(item)\n\n    def pop(self):\n"
        "        if not self.items:\n            raise IndexError('the stack is empty')\n"
        "        return self.items.pop()",
    ),
    (
        "Make it skip empty lines",
        "def read_settings(path):\n    settings = {}\n    with open(path) as file:\n"
        "        for line in file:\n            name, value = line.split('=', 1)\n"
        "            settings[name.strip()] = value.strip()\n    return settings",
    ),
]
PROMPTS = {
    "editing text": [
        f"Correct the spelling and grammar. Reply with the whole corrected text.\n\n{text}"
        for text in _TEXTS
    ],
    "editing code": [
        f"{change}. Reply with the whole new code.\n\n```python\n{code}\n```"
        for change, code in _PROGRAMS
    ],
    "open text": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Explain why the seasons change.",
        "What should I think about before adopting a dog?",
        "Describe a busy market on a rainy morning.",
    ],
}


@jax.jit
def _write(model: Model, sampler: jd.Sampler, prompt: jax.Array, keys: jax.Array) -> jd.Generation:
    out = jd.generate(sampler, model.step, *model.prefill(prompt, sampler.max_new_tokens), key=keys)
    return dataclasses.replace(out, model_state=None)


@jax.jit
def _draws(model: Model, prompt: jax.Array, tokens: jax.Array, key: jax.Array) -> jax.Array:
    """What `model` draws after each prefix of one row's `tokens`."""
    hidden = model.hidden(jax.numpy.concatenate([prompt, tokens])[None])[0, len(prompt) - 1 : -1]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(len(tokens)))
    filters = {name: SETTINGS[name] for name in ("temperature", "top_p")}
    return jd.sample(keys, hidden @ model.head.T, **filters).token


def main() -> None:
    tokenizer = Tokenizer.load(TARGET)
    kinds = [kind for kind, texts in PROMPTS.items() for _ in texts]
    prompts = tokenizer.encode([text for texts in PROMPTS.values() for text in texts])
    keys = jax.random.split(jax.random.key(0), len(prompts))
    sampler = jd.Sampler(eos_id=tokenizer.eos_id, **SETTINGS)
    out, draft = _write(Model.load(TARGET), sampler, prompts, keys), Model.load(DRAFT)
    rows = [
        {
            "kind": kind,
            "prompt": prompt[prompt >= 0].tolist(),
            "output": tokens[:length].tolist(),
            "drafts": _draws(draft, prompt, tokens, key)[:length].tolist(),
        }
        for kind, prompt, tokens, length, key in zip(
            kinds, prompts, out.tokens, out.lengths, keys, strict=True
        )
    ]
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    TRANSCRIPTS.write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
