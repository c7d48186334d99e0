"""`max_tokens`, `whitespace` and `max_depth`, and `Each`, through the strategies."""

import functools
import json
import re

import jax
import numpy as np
import pytest
from support.automata import (
    INT,
    NULL,
    SELF,
    STR,
    WORDY_WIDTH,
    dumps,
    reader,
    record,
    texts_of,
    wander,
    wordy_tokenizer,
)
from support.constraints import EOS, build_tokenizer

import jaxdecode as jd
from jaxdecode.constraints import Each, JsonSchema, Regex
from jaxdecode.constraints._entries import with_entries

PIECES = [*'[]{}",:0123456789abcdeilnstux', " ", "  ", "\n"]
WIDTH, ROWS, STEPS = 3 + len(PIECES), 4, 48
NUMBERS = {"type": "array", "items": INT}
NODE = record(next={"anyOf": [SELF, NULL]})


@functools.cache
def tokenizer():
    return build_tokenizer(PIECES, {"type": "Fuse"})


def schema(source, **options):
    return JsonSchema(source, tokenizer(), **options)


def preferring(order):
    logits = np.zeros(WIDTH, np.float32)
    logits[[3 + PIECES.index(piece) for piece in order]] = np.arange(len(order), 0, -1)
    return np.tile(logits, (ROWS, 1))


@jax.jit
def generate(strategy, logits):
    return jd.generate(
        strategy, lambda _, tokens, step: ((), logits[:1].repeat(len(tokens), 0)), (), logits
    )


def spelled(out):
    assert (out.finish_reason == jd.FinishReason.EOS).all()
    rows = np.asarray(out.tokens).reshape(-1, STEPS).tolist()
    return ["".join(PIECES[token - 3] for token in row[: row.index(EOS)]) for row in rows]


@pytest.fixture
def greedy(implementation):
    """The texts of a model with an order of preference. All calls share one program."""

    def texts(parts, order):
        each = parts if isinstance(parts, Each) else Each((parts * ROWS)[:ROWS])
        options = {"max_new_tokens": STEPS, "eos_id": EOS, "implementation": implementation}
        sampler = jd.Sampler(temperature=0, constraint=each, **options)
        return spelled(generate(sampler, preferring(order)))

    return texts


@pytest.mark.slow
def test_the_text_is_steered_to_end_in_time(greedy):
    parts = [schema(NUMBERS, max_tokens=n) for n in (6, 5, 4, 3)]
    assert greedy(parts, ",1]") == ["[1,1]", "[11]", "[1]", "[]"]


@pytest.mark.slow
def test_a_budget_that_is_too_small_takes_the_shortest_way(greedy):
    assert greedy([schema(record(a=NUMBERS), max_tokens=2)], ",1")[0] == '{"a":[]}'


def test_a_budget_of_the_shortest_match_suffices(greedy):
    options = [
        record(a=record(b={"const": "b"}), needless=INT),
        record(a=record(b={"const": "cd"})),
    ]
    shortest = ['{"a":{"b":"cd"}}', '{"a":[]}', "ab", '"aaa"']
    parts = [
        schema({"anyOf": options}, max_tokens=len(shortest[0]) + 1),
        schema(
            record(a={"type": ["null", "array"], "items": SELF}), max_tokens=len(shortest[1]) + 1
        ),
        Regex("a+b", tokenizer(), max_tokens=3),
        schema({**STR, "minLength": 3}, max_tokens=6),
    ]
    assert greedy(parts, "anb ") == shortest


def test_white_space_is_counted_across_tokens(greedy):
    pair = {**NUMBERS, "minItems": 2, "maxItems": 2, "items": {"const": 1}}
    parts = [schema(pair, whitespace=n) for n in (2, 3, 0, None)]
    expected = ["  [  1  ,  1  ]  ", "   [   1   ,   1   ]   ", "[1,1]", "[1, 1]"]
    assert greedy(parts, ["  ", " "]) == greedy(parts, [" ", "  "]) == expected


def test_indented_text_is_allowed():
    text = json.dumps({"a": [1, {"b": None}]}, indent=2)
    assert [reader({}, whitespace=n)(text) for n in (7, 6, None)] == [True, False, False]


def test_only_recursion_counts_towards_the_depth(greedy):
    links = {str(i): record(a={"$ref": f"#/$defs/{i + 1}"}) for i in range(5)}
    chain = {"$defs": links | {"5": NULL}, "$ref": "#/$defs/0"}
    parts = [schema(source, max_depth=3) for source in (NODE, chain, {}, record(a={}))]
    texts = greedy(parts, "[]")[1:]
    assert texts == ['{"a":' * 5 + "null" + "}" * 5, "[[[]]]", '{"a":[[[]]]}']
    assert greedy(parts[:1], "{")[0] == '{"next":' * 3 + "null" + "}" * 3


def test_a_member_that_would_nest_too_deep_is_never_begun(greedy):
    parts = [schema(record([], a=SELF), max_depth=n) for n in (1, 2)]
    assert greedy(parts, '"')[:2] == ["{}", '{"a":{}}']
    with pytest.raises(ValueError, match="nests 2 deep, but max_depth is 1"):
        schema(record(a={"type": "array", "items": SELF}), max_depth=1)


def test_a_budget_may_be_traced_and_per_entry():
    @jax.jit
    def first_masks(budgets):
        constraint = Regex("a|bb", tokenizer(), max_tokens=budgets)
        return jd.unpack_bitmask(constraint.bitmask(constraint.init(2, 1, WIDTH, None, 4)), WIDTH)

    assert first_masks(np.array([2, 3])).sum(1).tolist() == [1, 2]


@pytest.mark.slow
def test_beams_end_in_time(implementation):
    options = {"max_new_tokens": STEPS, "eos_id": EOS, "implementation": implementation}
    search = jd.BeamSearch(num_beams=3, constraint=schema({}, max_tokens=9), **options)
    texts = spelled(generate(search, preferring("[,1")))
    assert len({json.dumps(json.loads(text)) for text in texts}) == 3


def test_new_schemas_have_the_same_shapes():
    def shapes(constraint):
        return jax.tree.structure(constraint), [x.shape for x in jax.tree.leaves(constraint)]

    first, *others = (shapes(schema(source)) for source in (NODE, NUMBERS, {}, STR, INT))
    assert others == [first] * 4


@pytest.mark.slow
@pytest.mark.parametrize("start", [lambda: [None] * ROWS, lambda: [schema(INT)] * ROWS])
def test_entries_are_replaced(greedy, start):
    old = Each(start())
    new = jax.jit(with_entries)(old, np.array([0, 1, 2, 3]), schema(NUMBERS, max_tokens=4))
    new = with_entries(new, np.array([2, 9, 1]), Regex(["ab", "c", "d"], tokenizer()))
    assert jax.tree.structure(new) == jax.tree.structure(old)
    assert greedy(new, "1") == ["[1]", "d", "ab", "[1]"]


def test_a_row_does_not_depend_on_another_entry():
    before, after = (schema([first, NODE]) for first in (INT, record(a=NUMBERS, b=STR)))
    step = jax.jit(lambda c, state, token: (c.bitmask(state), c.advance(state, token.repeat(2))))
    state = before.init(2, 1, WIDTH, None, 8)
    for piece in '{"next":{"':
        token = np.int32(3 + PIECES.index(piece))
        (mask, following), (other, _) = (step(c, state, token) for c in (before, after))
        assert mask[1].any()
        np.testing.assert_array_equal(mask[1], other[1])
        state = following


def test_what_does_not_fit_says_what_to_enlarge():
    small, slots = Each([schema(INT), None], capacity=8), np.array([1])
    with pytest.raises(ValueError, match="capacity=4096"):
        with_entries(small, slots, schema({}))
    with pytest.raises(ValueError, match="capacity=4096"):
        Each([schema({})], capacity=8)
    with pytest.raises(ValueError, match="max_depth"):
        with_entries(Each([None, None]), slots, schema({}, max_depth=100))
    other = Regex("a", tokenizer(), eos_id=1)
    with pytest.raises(ValueError, match="tokenizer and eos_id"):
        with_entries(small, slots, other)
    with pytest.raises(ValueError, match=r"constraints\[1\] must have the tokenizer"):
        Each([schema(INT), other])
    with pytest.raises(ValueError, match=r"constraints\[0\] must have one pattern"):
        Each([schema([INT, STR])])
    with pytest.raises(TypeError, match=r"constraints\[0\] must be a Regex"):
        Each([INT])


@pytest.mark.slow
def test_the_budget_of_the_fewest_bytes_suffices_whatever_the_spelling():
    """The dearer ways have fewer characters, or take a token for the space that is dropped."""
    words = {**STR, "pattern": "^(日+|[ab]{2,})$", "maxLength": 9}
    either = {"anyOf": [{"const": "ab"}, {**STR, "pattern": "^日+$", "maxLength": 3}]}
    parts = [JsonSchema(source, wordy_tokenizer(), max_tokens=5) for source in (words, either)]
    parts += [Regex(" a+", wordy_tokenizer(), max_tokens=3), JsonSchema(words, wordy_tokenizer())]
    tokens = wander(Each(parts), jax.random.key(0), WORDY_WIDTH, 16, 32)[2]
    early, texts = (texts_of(tokens[:n], wordy_tokenizer()) for n in (5, 32))
    assert all(re.fullmatch('"([ab]{2,9}|日)"', text) for text in early[:32])
    assert all(re.fullmatch(" a+", text) for text in texts_of(tokens[:3], wordy_tokenizer())[32:48])
    assert all(re.fullmatch('"([ab]{2,9}|日{1,9})"', text) for text in texts[48:])
    assert list(map(reader(words), ['"日日日"', dumps("a" * 9), dumps("a" * 10)])) == [1, 1, 0]
