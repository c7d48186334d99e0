import dataclasses

import jax
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.drafters import Lookup


def oracle(prompt, output, corpus, num_drafts, max_match):
    own = [token for token in prompt if token >= 0] + list(output)
    text, best = [*own, -1, *corpus, -1], (0, 0)
    for place in range(1, len(text)):
        size = 0
        while size < min(max_match, place, len(own)) and text[place - 1 - size] == own[-1 - size]:
            size += 1
        if size and text[place] >= 0:
            best = max(best, (size, place))
    drafts = text[best[1] : text.index(-1, best[1])] if best[0] else []
    return (drafts + [-1] * num_drafts)[:num_drafts]


@jax.jit
def _propose(drafter, sampler, state):
    return drafter.propose(drafter.init(sampler, state, None), sampler, state, None)[1]


def propose(drafter, prompt, generated, lengths, implementation, num_samples=None):
    generated, lengths = np.array(generated, np.int32), np.array(lengths, np.int32)
    static = {"num_samples": num_samples, "implementation": implementation}
    sampler = jd.Sampler(max_new_tokens=generated.shape[1], temperature=0, **static)
    state = sampler.init(len(generated) // sampler.width, 100, prompt=prompt)
    state = dataclasses.replace(state, generated=generated, lengths=lengths)
    return _propose(drafter, sampler, state).tolist()


@pytest.mark.parametrize(
    ("prompt", "output", "corpus", "expected"),
    [
        ([1, 2, 7, 3, 2, 8], [1, 2], [], [7, 3, 2]),  # longer beats later
        ([1, 2, 7, 1, 2, 8], [1, 2], [], [8, 1, 2]),  # later wins a tie
        ([5, 1, 2, 9, 1, -1], [2, 9], [], [1, 2, 9]),  # padding parts nothing
        ([4, 4, 4, 4, 4, 4], [1, 1], [], [1, -1, -1]),  # the text ends
        ([1, 2, 3, 4, 5, 6], [7, 8], [], [-1, -1, -1]),
        ([1, 2, 3, 4, 5, 6], [9, 2], [2, 7, -1, 8, 9, 2], [7, -1, -1]),
    ],
)
def test_cases(prompt, output, corpus, expected, implementation):
    drafter = Lookup(3, corpus=np.array((corpus + [-1] * 6)[:6]))
    assert propose(drafter, [prompt], [[*output, -1]], [2], implementation) == [expected]


@pytest.mark.parametrize(
    ("sizes", "num_drafts", "max_match", "samples"),
    [
        ((0, 9, 0), 1, 1, None),
        ((7, 12, 9), 5, 4, 2),
        ((40, 1, 0), 70, 256, None),
        ((17001, 1030, 18000), 33, 12, None),
    ],
)
def test_matches_the_oracle(sizes, num_drafts, max_match, samples, implementation):
    rng, (length, budget, extra) = np.random.default_rng(0), sizes
    entries, width = (2 if length > 100 else 16), samples or 1
    for alphabet in (1, 2, 3, 100):

        def text(*shape, alphabet=alphabet, gaps=0.0):
            return np.where(rng.random(shape) < gaps, -1, rng.integers(0, alphabet, shape))

        prompt, corpus = text(entries, length, gaps=0.1), text(entries, extra, gaps=0.02)
        generated = text(entries * width, budget)
        lengths = rng.integers(0, budget + 1, len(generated))
        drafter = Lookup(num_drafts, max_match=max_match, corpus=corpus)
        found = propose(
            drafter, prompt if length else None, generated, lengths, implementation, samples
        )
        for row, drafts in enumerate(found):
            texts = prompt[row // width], generated[row, : lengths[row]], corpus[row // width]
            assert drafts == oracle(*(x.tolist() for x in texts), num_drafts, max_match)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_drafts": 0}, ValueError, "num_drafts"),
        ({"num_drafts": 2.0}, TypeError, "num_drafts"),
        ({"max_match": 257}, ValueError, "max_match"),
        ({"corpus": "text"}, TypeError, "corpus"),
        ({"corpus": [1, -2]}, ValueError, "corpus"),
        ({"corpus": np.ones((1, 2, 3), int)}, ValueError, "corpus"),
        ({"corpus": [[1], [2], [3]]}, ValueError, "corpus must hold .* each of the 2"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        propose(Lookup(**{"num_drafts": 2} | arguments), None, [[1], [2]], [1, 1], "xla")
