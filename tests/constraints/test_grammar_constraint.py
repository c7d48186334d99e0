"""`Grammar`: its masks, its matchers' lives and its errors."""

import json
import sys

import jax
import numpy as np
import pytest
from support.constraints import (
    EOS,
    FALLBACK_SIZE,
    FIRST_BYTE,
    PYTHIA,
    T5,
    accepts,
    codec,
    fallback_tokenizer,
    hub_tokenizer,
    ids,
    masks_along,
    spell,
)
from support.table_model import TableModel

import jaxdecode as jd
from jaxdecode.constraints import Grammar, Regex
from jaxdecode.constraints._host import matchers as _matchers

pytest.importorskip("llguidance")

BRACKETS = 'start: item+\nitem: "(" item* ")" | "[" item* "]" | "é"'
TREE = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}, "kids": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["n", "kids"],
    "additionalProperties": False,
}


def test_a_lark_grammar():
    texts = {"()": 1, "([é])[]": 1, "(" * 20 + ")" * 20: 1, "": 0, "(]": 0, "(()": 0, " ()": 0}
    for source in (BRACKETS, ("\ufeff" + BRACKETS.replace("\n", "\r\n")).encode()):
        constraint = Grammar(source, fallback_tokenizer())
        assert accepts(constraint, list(map(spell, texts))) == list(texts.values())


def test_a_recursive_schema():
    tree = {"n": 1, "kids": []}
    for _ in range(6):
        tree = {"n": 2, "kids": [tree]}
    good = json.dumps(tree)
    texts = [good, good.replace(" ", ""), good.replace("1", "3"), good[:-1]]
    for source in (TREE, "\ufeff" + json.dumps(TREE, indent=1).replace("\n", "\r\n")):
        constraint = Grammar(source, fallback_tokenizer())
        assert accepts(constraint, list(map(spell, texts))) == [True, True, False, False]


@pytest.mark.hub
@pytest.mark.parametrize("name", [PYTHIA, T5])
def test_masks_equal_those_of_regex(name):
    pytest.importorskip("outlines_core")
    tokenizer, pattern = hub_tokenizer(name), "the (café|cat)s?: [0-9a-z<>|]{1,12}"
    texts = ["the café: 12", "the cats: x"]
    paths = [codec(tokenizer).encode(text, add_special_tokens=False).ids for text in texts]
    got, _ = masks_along(Grammar(f"start: /{pattern}/", tokenizer), paths, 50400)
    expected, _ = masks_along(Regex(pattern, tokenizer), paths, 50400)
    for row, path in enumerate(paths):
        for t in range(len(path) + 1):
            assert ids(got[row, t]) == ids(expected[row, t]) != set()


def test_special_tokens_by_name_and_several_eos_ids():
    constraint = Grammar('start: "a" <s>', fallback_tokenizer(), eos_id=[0, EOS])
    allowed, done = masks_along(constraint, [[FIRST_BYTE + ord("a"), 1, EOS]], FALLBACK_SIZE)
    assert [ids(step) for step in allowed[0, 1:3]] == [{1}, {0, EOS}]
    assert done[0].tolist() == [False, False, False, True]


def test_forbidden_tokens_leave_nothing_allowed():
    paths = [[token, FIRST_BYTE + ord("(")] for token in (0, EOS, FIRST_BYTE, 400, 2**31 - 1)]
    allowed, _ = masks_along(Grammar(BRACKETS, fallback_tokenizer()), paths, 400)
    assert not allowed[:, 1:].any()


def test_matchers_fork_with_beams_and_are_freed(implementation, monkeypatch):
    pytest.importorskip("outlines_core")
    pattern = "(ab|ba|c[ab]c){4,9}"
    model, tokenizer = TableModel(FALLBACK_SIZE), fallback_tokenizer()
    grammar = Grammar(f"start: /{pattern}/", tokenizer)
    matchers, fed = grammar._matchers, []
    extend = matchers._extend

    def counting(matcher, history, seen):
        fed.append(len(history) - seen)
        return extend(matcher, history, seen)

    monkeypatch.setattr(matchers, "_extend", counting)
    # The test fires the timer itself.
    monkeypatch.setattr(_matchers, "IDLE_SECONDS", 3600)

    def search(constraint):
        strategy = jd.BeamSearch(
            num_beams=4,
            max_new_tokens=30,
            eos_id=EOS,
            constraint=constraint,
            implementation=implementation,
        )
        return jax.device_get(jd.generate(strategy, model.step_fn, *model.prefill([[1], [2]])))

    got, expected = search(grammar), search(Regex(pattern, tokenizer))
    assert (got.finish_reason == jd.FinishReason.EOS).all()
    np.testing.assert_array_equal(got.tokens, expected.tokens)
    assert max(fed) == 1  # No history was replayed.

    assert 0 < len(matchers._cache) <= 16 * 8
    for _ in range(2):
        matchers._timer.cancel()
        matchers._timer.function()
    assert not matchers._cache
    assert matchers._timer is None


def test_a_lost_matcher_is_replayed():
    constraint = Grammar(BRACKETS, fallback_tokenizer())
    state = constraint.init(1, 1, FALLBACK_SIZE, None, 8)
    for token in spell("([")[:-1]:
        state = constraint.advance(state, [token])
    allowed = ids(jd.unpack_bitmask(constraint.bitmask(state), FIRST_BYTE + 128)[0])
    assert allowed == {FIRST_BYTE + byte for byte in b"([]"}


@pytest.mark.parametrize(
    ("grammar", "error", "message"),
    [
        ("start: missing", ValueError, "grammar: .*missing"),
        ('start: "a" (', ValueError, r"grammar: .*1\("),
        ({"type": "array", "uniqueItems": True}, ValueError, "grammar: .*uniqueItems"),
        ('{"type": }', ValueError, "grammar: not valid JSON"),
        (3, TypeError, "grammar: expected"),
        (['start: "a"'] * 2, TypeError, "grammar: expected one Lark grammar .* whole batch"),
    ],
)
def test_bad_grammars_are_named(grammar, error, message):
    with pytest.raises(error, match=f"(?s){message}"):
        Grammar(grammar, fallback_tokenizer())


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"jaxdecode\[grammar\]"):
        Grammar(BRACKETS, fallback_tokenizer())
