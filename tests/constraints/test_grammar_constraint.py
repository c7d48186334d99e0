"""`Grammar`: its forms, its masks and its errors."""

import itertools
import json
import pickle
import re
import sys
import typing

import jax
import jsonschema
import numpy as np
import pydantic
import pytest
from support.constraints import (
    EOS,
    FALLBACK_SIZE,
    FIRST_BYTE,
    PYTHIA,
    T5,
    accepts,
    build_tokenizer,
    codec,
    fallback_tokenizer,
    forget_matchers,
    host_allows,
    hub_tokenizer,
    ids,
    masks_along,
    spell,
    verdicts,
)

import jaxdecode as jd
from jaxdecode.constraints import Grammar, Regex
from jaxdecode.constraints._entries import with_entries
from jaxdecode.constraints._host import sources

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


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", [PYTHIA, T5])
def test_masks_equal_those_of_regex(name):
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


def allowed_along(grammar, pieces, path):
    """The names of the tokens allowed after each prefix of `path`, and whether it is done."""
    names = ["<unk>", "<s>", "</s>", *pieces]
    path = list(map(names.index, path))
    allowed, done = masks_along(Grammar(grammar, build_tokenizer(pieces)), [path], len(names))
    return [{names[i] for i in ids(step)} for step in allowed[0]], done[0].tolist()


@pytest.mark.parametrize("eos", ["</s>", "<[2]>"])
def test_a_rule_may_name_eos(eos):
    allowed, done = allowed_along(f'start: "a" {eos} "b" {eos}', "ab", ["a", "</s>", "b", "</s>"])
    assert allowed[:4] == [{"a"}, {"</s>"}, {"b"}, {"</s>"}]
    assert done == [False] * 4 + [True]


def test_a_rule_may_name_a_token_that_is_not_special():
    pieces = ["a", "<think>", "</think>", "<", "b"]
    lark = 'start: <think> /[^b]*/ </think> "b" // <a>\n | "<think>" "<"'
    allowed, _ = allowed_along(lark, pieces, ["<think>", "a", "</think>", "b"])
    assert allowed[0] == {"<think>", "<"}
    assert allowed[2:] == [set(pieces) - {"b"}, {"b"}, {"</s>"}]


@pytest.mark.parametrize(
    ("lark", "path", "expected"),
    [
        ('start: <[4]> "a"', ["▁yes", "a"], [{"▁", "▁yes"}, {"a"}, {"</s>"}]),
        ('start: <[3]> "a"', ["▁", "a"], [{"▁"}, {"a"}, {"</s>"}]),
        ('start: <[^0-2,4]> "a"', ["a", "a"], [{"▁", "a"}, {"a"}, {"</s>"}]),
        # After a lone "▁", which spells nothing there, no token could go on.
        ('start: "yes" "a"', ["▁yes", "a"], [{"▁yes"}, {"a"}, {"</s>"}]),
    ],
)
def test_the_first_sentencepiece_token(lark, path, expected):
    assert allowed_along(lark, ["▁", "▁yes", "a"], path)[0] == expected


def test_the_lexer_does_not_back_up_between_lexemes():
    assert verdicts('start: ("in" | "inner") "net"?', ["innet"]) == [False]
    assert verdicts('start: WORD\nWORD: ("in" | "inner") "net"?', ["innet"]) == [True]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        ("date-time", ["2024-02-29t10:00:59.5Z"], ["2023-02-29T10:00:00Z", "2023-01-01T10:00:60Z"]),
        ("time", ["23:59:59+01:00"], ["10:00:60Z"]),
        ("hostname", [".".join(["a" * 49] * 5)], [".".join(["a" * 50] * 5)]),
    ],
)
def test_formats_wherever_a_schema_stands(name, good, bad):
    value = {"type": "string", "format": name, "pattern": "[0-9a]"}
    schema = {"properties": {"enum": {"$ref": "#/$defs/const"}}, "$defs": {"const": value}}
    texts = [f'{{"enum":"{text}"}}' for text in good + bad]
    lark = f"start: body # %json\nbody: %json {json.dumps(schema, indent=1)}"
    for grammar in (schema, lark, {"grammars": [{"json_schema": schema}]}):
        assert verdicts(grammar, texts) == [True] * len(good) + [False] * len(bad)


def test_bounds_on_numbers_are_exact():
    marks = ["0", "0.001", "0.05", "0.2", "0.25", "0.5", "0.55", "1", "1.2", "1.25", "1.5", "12"]
    texts = [sign + text for sign in ("", "-") for text in [*marks, "0.0", "1.0", "1.21", "0.51"]]
    values, random = sorted({json.loads(text) for text in texts}), np.random.default_rng(0)
    cases = [(0, 0.5), (1, 1.25), (-0.25, 0), (-1.5, -1), (0, None), (None, 0)]
    cases += [sorted(random.choice(values, 2, replace=False).tolist()) for _ in range(12)]
    sides = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
    for bounds, names in itertools.product(cases, itertools.product(*sides)):
        parts = [{name: x} for name, x in zip(names, bounds, strict=True) if x is not None]
        schema = {"type": "number", "allOf": parts}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        for text, verdict in zip(texts, verdicts(schema, texts), strict=True):
            # Another spelling of a number, such as -0 or 1.0, may be banned.
            assert verdict == is_valid(json.loads(text)) or (not verdict and text[-1] == "0")
            assert verdict or text not in marks or not is_valid(json.loads(text))


@pytest.mark.parametrize("nested", [False, True])
def test_hundreds_of_optional_properties(nested):
    properties = {f"p{i}": {"type": "integer"} for i in range(800)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    texts = ['{"p0":1,"p519":2,"p799":3}', "{}", '{"p519":2,"p0":1}']
    if nested:
        schema, texts = {"type": "array", "items": schema}, [f"[{text}]" for text in texts]
    assert verdicts(schema, texts) == [True, True, False]


def test_ignored_text_may_open_and_close_the_text():
    lark = '?start: "start" start_? "b"\nstart_: "(" start ")"\n%ignore " "'
    texts = ["  start b", "start( startb )b ", " ", "st art b", "startb b"]
    assert verdicts(lark, texts) == [True, True, False, False, False]
    assert verdicts(lark + '\n%llguidance {"allow_initial_skip": false}', texts[:1]) == [False]


@pytest.mark.parametrize(
    ("rules", "stop"),
    [
        ('start: a "K:" /[0-9]/', '"K:"'),
        ('start: (a -> named\n  | "x") "!"? tail\ntail: NEXT\nNEXT: "K: "', '"K:"'),
        ('start: ("\\n\\n" a)+', r"/\n+/"),
        ('start: a /K\\.[0-9]/\nEND: "K."', "END"),
    ],
)
def test_a_stop_that_the_next_lexeme_repeats_is_refused(rules, stop):
    with pytest.raises(ValueError, match=r"grammar: the rule a has stop=.* Write suffix="):
        Grammar(f"{rules}\na[capture, stop={stop}]: /.*/", fallback_tokenizer())


@pytest.mark.parametrize(
    ("lark", "text"),
    [
        ('start: "K:" a "b" "K:"\na[stop="K:"]: /.*/', "K:xK:bK:"),
        ('start: a "K" "b"\na[stop="K"]: /.*/', "xKb"),
        ('start: a /[0-9]/\na[suffix="K:"]: /.*/', "xK:1"),
    ],
)
def test_other_stops_are_followed(lark, text):
    assert verdicts(lark, [text, text + "x"]) == [True, False]


def test_a_token_that_is_too_long_for_llguidance_is_named():
    assert Grammar("start: /a+/", build_tokenizer(["a", "a" * 1024]))
    with pytest.raises(ValueError, match=r"at most 1024 bytes .* token 4 has 1025"):
        Grammar("start: /a+/", build_tokenizer(["a", "a" * 1025]))


def test_llguidances_list_of_grammars():
    parts = [{"lark_grammar": 'start: "n=" @n'}, {"name": "n", "json_schema": {"type": "integer"}}]
    for source in ({"grammars": parts}, json.dumps({"grammars": parts})):
        assert verdicts(source, ["n=12", "12", "n=x"]) == [True, False, False]


def test_a_schemas_own_options_keep_the_bound_on_white_space():
    schema, texts = {"type": "array", "items": {"const": 1}}, ["[1,1]", "[1, 1]", "[1,   1]"]
    assert verdicts(schema | {"x-guidance": {"lenient": True}}, texts) == [True, True, False]
    assert verdicts(schema | {"x-guidance": {"item_separator": ","}}, texts) == [True, False, False]
    assert verdicts(schema | {"x-guidance": {"whitespace_flexible": True}}, texts) == [True] * 3


class Leaf(pydantic.BaseModel):
    kind: typing.Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: typing.Literal["branch", "root"]
    next: typing.Annotated[typing.Union[Leaf, "Branch"], pydantic.Field(discriminator="kind")]


def test_a_tagged_one_of_of_references():
    nested = '{"kind":"root","next":{"kind":"branch","next":%s}}'
    texts = [nested % inner for inner in ('{"kind":"leaf"}', "{}", '{"kind":"root"}')]
    assert verdicts(Branch, texts) == [True, False, False]
    overlapping = Branch.model_json_schema()
    overlapping["$defs"]["Leaf"]["properties"]["kind"] = {"const": "root"}
    with pytest.raises(ValueError, match="oneOf"):
        Grammar(overlapping, fallback_tokenizer())


PAIR = {"additionalProperties": {"const": 1}, "minProperties": 2}


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"items": {"$ref": "#/$defs/pair"}, "$defs": {"pair": PAIR}}, "#/$defs/pair"),
        ({"$ref": "#/components/pair", "components": {"pair": PAIR}}, "#/components/pair"),
        ({"anyOf": [{"required": ["a"]}, {}], "allOf": [PAIR]}, "#/allOf/0"),
    ],
)
def test_a_count_that_a_repeated_name_could_meet_is_refused(schema, path):
    for grammar in (schema, "start: %json " + json.dumps(schema)):
        with pytest.raises(ValueError, match=re.escape(f"'minProperties' at {path}:")):
            Grammar(grammar, fallback_tokenizer())


@pytest.mark.parametrize(
    "schema",
    [
        PAIR | {"required": ["a"], "$defs": {"unused": dict(PAIR)}},
        {"allOf": [{"required": ["a"]}, PAIR]},
        PAIR | {"$ref": "#/$defs/a", "$defs": {"a": {"required": ["a"]}}},
        PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["c"]}]},
        {"enum": [{"a": 1, "b": 1}], "minProperties": 2},
    ],
)
def test_a_required_name_does_not_repeat_in_any_spelling(schema):
    texts = ['{"a":1,"b":1}', '{"a":1,"a":1}', r'{"a":1,"\u0061":1}']
    assert verdicts(schema, texts) == [True, False, False]


@pytest.mark.parametrize("schema", [{"const": "\x1b"}, {"type": "string", "pattern": r"^\x1b$"}])
def test_a_control_character_that_a_schema_demands_is_escaped(schema):
    assert verdicts(schema, [r'"\u001b"', r'"\u001c"']) == [True, False]


def chain_of_rules(n, name="r", start="start: r0"):
    rules = "".join(f'{name}{i}: "b" | "a" {name}{i + 1}\n' for i in range(n))
    return f'{start}\n{rules}{name}{n}: "b"\n'


def chain_of_references(n):
    links = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(n)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{n}": {}}}


@pytest.mark.parametrize(
    ("chain", "safe", "text"),
    [
        (chain_of_rules, 1990, "aab"),
        (lambda n: chain_of_rules(n, "R", 'start: "c"\n%ignore R0'), 1990, "c"),
        (lambda n: "start: %lark {\n" + chain_of_rules(n) + "}", 1990, "aab"),
        (lambda n: "start: " + "%lark { start: " * (n // 10) + '"a"' + "\n}" * (n // 10), 50, "a"),
        (chain_of_references, 490, '{"a":{}}'),
        (lambda n: "start: %json " + json.dumps(chain_of_references(n)), 490, "{}"),
    ],
)
def test_a_chain_that_would_crash_llguidance_is_refused(chain, safe, text):
    assert host_allows(chain(safe))(text)
    with pytest.raises(ValueError, match="nested too deeply: more than"):
        Grammar(chain(4000), fallback_tokenizer())


def test_each_entry_has_its_own_grammar_or_none():
    tokenizer = build_tokenizer("ab")
    constraint = Grammar(['start: "a"', None, 'root ::= "b"+'], tokenizer)
    allowed, done = masks_along(constraint, [[3, EOS], [69, EOS], [4, EOS]], 70)
    assert [ids(step) for step in allowed[:, 1]] == [{EOS}, set(range(70)), {4, EOS}]
    assert done[:, 2].tolist() == [True, False, True]

    slots = np.array([1, 3], np.int32)
    constraint = with_entries(constraint, slots, Grammar('start: "b"', tokenizer))
    constraint = with_entries(constraint, slots - 1, None)
    allowed, _ = masks_along(constraint, [[3, EOS]] * 3, 70)
    assert [len(ids(step)) for step in allowed[:, 0]] == [70, 1, 70]
    with pytest.raises(ValueError, match="tokenizer and eos_id"):
        with_entries(constraint, slots, Grammar('start: "a"', tokenizer, eos_id=1))


def test_a_new_or_unpickled_grammar_does_not_recompile(monkeypatch):
    traces = []

    @jax.jit
    def first_mask(constraint):
        traces.append(None)
        return constraint.bitmask(constraint.init(1, 1, 32, None, 4))[0, 0]

    with monkeypatch.context() as another_process:
        another_process.setattr(sources, "_SOURCES", {})
        saved = pickle.dumps(Grammar('start: "c" "pickled"?', build_tokenizer("abc")))
    forget_matchers(monkeypatch)
    for token, lark in [(3, 'start: "a"'), (4, 'start: "b" | "bb"')]:
        # Only the leaves survive.
        assert first_mask(jax.device_get(Grammar(lark, build_tokenizer("abc")))) == 1 << token
    assert first_mask(pickle.loads(saved)) == 1 << 5
    assert len(traces) == 1


@pytest.mark.hub
@pytest.mark.slow
def test_a_tokenizer_that_cannot_spell_the_text_is_named():
    with pytest.raises(ValueError, match=r"tokenizer cannot spell its text.*'\{'"):
        Grammar({"type": "object"}, hub_tokenizer(T5))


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
        (['start: "a"', "start: b"], ValueError, r"grammar\[1\]: "),
        ([], ValueError, "empty list"),
        ('start: "a" (\n%ignore " "', ValueError, r'grammar: .*start: "a" \('),
        ({"grammars": [{}]}, ValueError, "grammar: each of 'grammars' needs"),
        ({"grammars": []}, ValueError, "grammar: "),
        ("start: <absent>", ValueError, "grammar: .*absent"),
    ],
)
def test_bad_grammars_are_named(grammar, error, message):
    with pytest.raises(error, match=f"(?s){message}"):
        Grammar(grammar, fallback_tokenizer())


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    forget_matchers(monkeypatch)
    with pytest.raises(ImportError, match=r"jaxdecode\[grammar\]"):
        Grammar(BRACKETS, fallback_tokenizer())
