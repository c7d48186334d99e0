"""`StopStrings` against a search of the decoded text."""

import jax
import numpy as np
import pytest
from support.constraints import (
    EOS,
    FIRST_BYTE,
    PYTHIA,
    build_tokenizer,
    codec,
    fallback_tokenizer,
    hub_tokenizer,
    masks_along,
)

import jaxdecode as jd
from jaxdecode.constraints import After, AllOf, Regex, StopStrings


def stops(strings, tokenizer, paths):
    """For each path, the lengths at which it is done."""
    allowed, done = masks_along(StopStrings(strings, tokenizer), paths, 64)
    assert allowed.all()
    return [np.flatnonzero(row[: len(p) + 1]).tolist() for row, p in zip(done, paths, strict=True)]


def test_a_string_is_found_however_it_is_spelled():
    pieces = ["xE", "N", "D!", "<", "s", ">", "aENDb", "<0xC3>", "<0xA9>"]
    # The tokenizer has no EOS that we know by name, and needs none.
    tokenizer = build_tokenizer(pieces, eos="<stop>")
    paths = [[10, 11], [3, 4, 5], [2], [6, 7, 8], [1], [9, 4], [3, 63, 4, 5], [3, 1, 4, 5], [10, 4]]
    found = stops(["é", "END", "<stop>", "<s>"], tokenizer, paths)
    assert found == [[2], [3], [1], [3], [1], [1], [4], [2], []]


@pytest.mark.parametrize("longest", [3, 40, 150])
def test_random_texts(longest):
    random, rows = np.random.default_rng(longest), 100

    def word(most):
        return "".join(
            random.choice([*"ab▁é"], random.integers(1, most + 1), p=[0.7, 0.1, 0.1, 0.1])
        )

    pieces = list(dict.fromkeys(word(most) for most in [1, 2, 5, 90] * 10))
    tokenizer = build_tokenizer(pieces)
    paths = random.integers(1, 3 + len(pieces), (rows, 10)).tolist()

    def text(tokens):
        return codec(tokenizer).decode(tokens, skip_special_tokens=False)

    def part(whole):
        start = random.integers(len(whole))
        return whole[start : start + random.integers(1, longest + 1)]

    strings = [[part(text(path)), word(longest).replace("▁", " ")] for path in paths]
    for path, own, found in zip(paths, strings, stops(strings, tokenizer, paths), strict=True):
        ends = [len(text(path[:n])) for n in range(11)]
        # A string that ends in token n starts no earlier than this.
        new = [[text(path[:n])[max(ends[n - 1] - len(s) + 1, 0) :] for s in own] for n in range(11)]
        assert found == [n for n in range(1, 11) if any(map(str.__contains__, new[n], own))] != []


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_tokenizer():
    tokenizer = hub_tokenizer(PYTHIA)
    texts = ["Answer: 4\n\nQuestion", "naïve 日本語 text", "a" + " " * 100 + "\n\n"]
    paths = [codec(tokenizer).encode(text).ids for text in texts]
    for path, found in zip(paths, stops(["\n\n", "本語"], tokenizer, paths), strict=True):
        before, after = (codec(tokenizer).decode(path[:n]) for n in (found[0] - 1, found[0]))
        assert ["\n\n" in text or "本語" in text for text in (before, after)] == [False, True]


def test_the_work_is_linear_in_the_length():
    def cost(length):
        stop = StopStrings("a" * length, fallback_tokenizer())
        state, tokens = stop.init(64, 1, 300, None, 4), np.zeros(64, np.int32)
        step = jax.jit(StopStrings.advance).lower(stop, state, tokens).compile()
        return np.array([step.cost_analysis()["flops"], step.memory_analysis().temp_size_in_bytes])

    # For a GPU, XLA keeps two buffers of the state's size at one length, and three at another.
    with jax.default_device(jax.devices("cpu")[0]):
        assert (cost(1000) < 5 * cost(250)).all()


def test_a_long_string_is_found_in_rows_that_shard_map_splits():
    pieces = ["a" * 70, "a" * 33 + "b" + "a" * 9, "a" * 29 + "b"]
    stop = StopStrings("a" * 100 + "b", build_tokenizer(pieces))
    mesh, rows = jax.make_mesh((1,), ("rows",)), jax.P("rows")

    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows)
    def found(tokens):
        state = stop.init(len(tokens), 1, 6, None, 2)
        return stop.done(stop.advance(stop.advance(state, tokens[:, 0]), tokens[:, 1]))

    tokens = jax.device_put(np.array([[3, 4], [3, 5]], np.int32), jax.NamedSharding(mesh, rows))
    assert jax.jit(found)(tokens).tolist() == [True, False]


def test_new_strings_keep_the_shapes():
    a, b = (StopStrings(s, fallback_tokenizer()) for s in ("\n", ["Observation:", "</a>", "é"]))
    assert jax.tree.all(jax.tree.map(lambda x, y: x.shape == y.shape, a, b))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "length"),
    [
        (lambda: Regex(r"\(.*\).*", fallback_tokenizer()), 6),
        (lambda: After(FIRST_BYTE + ord(")"), eos_id=EOS), 6),
        (lambda: After(FIRST_BYTE + ord(")"), required=False), 2),
    ],
)
def test_it_is_forgotten_where_another_part_may_not_stop(other, length, implementation):
    text = FIRST_BYTE + np.frombuffer(b"(;a)b;c;;", np.uint8).astype(np.int32)
    logits = 9 * jax.nn.one_hot(text, 300)
    both = AllOf(StopStrings(";", fallback_tokenizer()), other())
    options = {"max_new_tokens": 8, "eos_id": EOS, "implementation": implementation}

    def step(state, tokens, t):
        return state, logits[t + 1][None].repeat(len(tokens), 0)

    for strategy in (
        jd.Sampler(temperature=0, constraint=both, **options),
        jd.BeamSearch(num_beams=1, constraint=both, **options),
    ):
        out = jd.generate(strategy, step, (), logits[:1])
        assert (out.lengths.item(), out.finish_reason.item()) == (length, jd.FinishReason.STOP)


@pytest.mark.parametrize(
    ("strings", "error", "message"),
    [
        ([""], ValueError, "strings: each must have 1 to 1024 bytes, got one of 0"),
        ("a" * 1025, ValueError, "got one of 1025"),
        ("\ud800", ValueError, "strings: .*surrogates"),
        ([[5, 6]], TypeError, "strings: expected a str"),
        (b"a", TypeError, "strings: expected a str"),
        ([["a"]] * 3, ValueError, "strings must be shared or have one item for each of the 2"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_bad_arguments_are_named(strings, error, message):
    with pytest.raises(error, match=message):
        StopStrings(strings, fallback_tokenizer()).init(2, 1, 300, None, 4)
