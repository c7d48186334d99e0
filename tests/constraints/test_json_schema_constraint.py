"""`JsonSchema` against the `jsonschema` validator."""

import datetime
import itertools
import json
import re
import uuid
from typing import Annotated, Literal

import jax
import numpy as np
import pytest
from support.constraints import EOS, FALLBACK_SIZE, accepts, codec, fallback_tokenizer, spell

import jaxdecode as jd
from jaxdecode.constraints import JsonSchema
from jaxdecode.constraints._json_schema import _translate

pytest.importorskip("outlines_core")
jsonschema = pytest.importorskip("jsonschema")
pydantic = pytest.importorskip("pydantic")

NULL, INT, STR = {"type": "null"}, {"type": "integer"}, {"type": "string"}


def tagged(tag):
    return {"type": "object", "properties": {"a": {"const": tag}, "b": INT}}


def closed(name):
    members = {"properties": {name: NULL}, "required": [name], "additionalProperties": False}
    return {"type": "object", **members}


# Each schema with values that it must allow.
SCHEMAS = [
    ({}, [None, 1.5, "a", [[1]], {"a": {"b": True}}]),
    ({"type": ["string", "null"], "minLength": 1, "maxLength": 2}, [None, "é😀", '"\n']),
    ({**STR, "pattern": "a|^b$"}, ["a", "xay", "b"]),
    ({**STR, "pattern": "^a$|(^bc$)", "maxLength": 2}, ["a", "bc"]),
    ({**STR, "pattern": r'^["\\\x01].$'}, ['"a', "\\\\"]),
    ({**STR, "pattern": r"^\w+$", "minLength": 2, "maxLength": 3}, ["ab", "a_1"]),
    ({**INT, "minimum": -12, "exclusiveMaximum": 130}, [-12, 0, 129]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1, 1.0, 0.25]),
    ({**STR, "enum": ["a", "é\n", "a.*", 1, None, "long"], "maxLength": 3}, ["é\n", "a.*"]),
    ({"enum": [1, True, [1, "a"], {"a": None}]}, [1, True, [1, "a"], {"a": None}]),
    ({"enum": [1, True, 2], "const": True}, [True]),
    ({"type": "array", "items": INT, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]]),
    ({"type": "array", "items": False}, [[]]),
    ({"prefixItems": [INT, STR], "items": NULL, "minItems": 1}, [[1], [1, "a", None, None]]),
    ({"prefixItems": [INT, STR], "maxItems": 1}, [[], [1]]),
    ({"prefixItems": [NULL], "minItems": 2}, [[None, 1]]),
    (
        {"properties": {'a"b': INT, "c.": NULL, "no": False}, "required": ["z"]},
        [{'a"b': 1, "z": 1}],
    ),
    ({"properties": {"a": INT, "b": INT}, "minProperties": 1}, [{"a": 1}, {"b": 1}]),
    ({"additionalProperties": INT, "maxProperties": 2}, [{}, {"a": 1, "é": 2}]),
    ({"propertyNames": {"enum": ["a", 1]}, "additionalProperties": NULL}, [{"a": None}]),
    ({"allOf": [{"type": "number", "minimum": 1}, {**INT, "minimum": 3}]}, [3, 1000]),
    (
        {"allOf": [{"properties": {"a": INT}, "additionalProperties": False}, tagged(1)]},
        [{}, {"a": 1}],
    ),
    ({**INT, "anyOf": [{"maximum": -3}, {"minimum": 3}, STR]}, [-3, 3]),
    ({"oneOf": [INT, STR, {"const": None}]}, [1, "a", None]),
    ({"oneOf": [tagged(1), tagged(2)]}, [{"a": 1}, {"a": 2, "b": 1}]),
    ({"$defs": {"a/b": STR, "unused": {"not": {}}}, "$ref": "#/$defs/a~1b", "maxLength": 1}, ["a"]),
    ({"properties": {"not": NULL, "$ref": NULL}, "x-note": {"not": 1}}, [{"not": None}]),
    *(
        ({**STR, "format": name}, [value])
        for name, value in [
            ("date", "2000-02-29"),
            ("email", "a.b@example.org"),
            ("ipv4", "192.0.2.255"),
            ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
        ]
    ),
    ({"oneOf": [closed("add"), closed("drop")]}, [{"add": None}, {"drop": None}]),
]


def sample_texts(constraint, entries, count, steps):
    """Random walks, as `count` texts for each entry. Tokens that close things are favoured."""
    bias = np.zeros(FALLBACK_SIZE, np.float32)
    bias[[EOS, *spell('"]},a')[1:-1]]] = 3
    logits = np.tile(bias, (entries * count, 1))
    sampler = jd.Sampler(max_new_tokens=steps, eos_id=EOS, num_samples=count, constraint=constraint)
    out = jd.generate(sampler, lambda *_: ((), logits), (), logits[:entries], key=jax.random.key(0))
    reasons = np.asarray(out.finish_reason)
    assert np.isin(reasons, [jd.FinishReason.EOS, jd.FinishReason.LENGTH]).all()
    decode = codec(fallback_tokenizer()).decode
    return [
        [decode(row.tolist()) for row in rows[ended]]
        for rows, ended in zip(np.asarray(out.tokens), reasons == jd.FinishReason.EOS, strict=True)
    ]


@pytest.fixture(scope="module")
def every_schema():
    return JsonSchema([schema for schema, _ in SCHEMAS], fallback_tokenizer())


@pytest.mark.slow
def test_random_walks_are_valid(every_schema):
    walks = sample_texts(every_schema, len(SCHEMAS), 64, 64)
    for (schema, _), texts in zip(SCHEMAS, walks, strict=True):
        assert len(texts) >= 4, schema
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        )
        assert [text for text in texts if not validator.is_valid(json.loads(text))] == [], schema


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_valid_values_are_allowed(every_schema, separators):
    for i in range(max(len(values) for _, values in SCHEMAS)):
        values = [values[i % len(values)] for _, values in SCHEMAS]
        texts = [json.dumps(value, ensure_ascii=False, separators=separators) for value in values]
        got = accepts(every_schema, [spell(text) for text in texts])
        assert [text for text, allowed in zip(texts, got, strict=True) if not allowed] == []


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_are_exact(kind):
    edges = [None, -120, -9.99, -1, -0.5, 0, 0.001, 0.1, 7, 10, 99.5, 1000, 2**53 + 1]
    texts = {str(n) for n in range(-130, 1010, 3)} | {str(2**53 + n) for n in range(4)}
    for edge, step in itertools.product(edges[1:-1], (-1, -0.001, 0, 0.001, 1)):
        texts |= {str(round(edge + step)), f"{edge + step:.3f}".replace("-0.000", "0.0")}
    texts = [text for text in texts if kind == "number" or "." not in text]
    for (low, high), keys in itertools.product(
        [*itertools.combinations(edges, 2), *((edge, None) for edge in edges)],
        [("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")],
    ):
        bounds = {
            key: edge for key, edge in zip(keys, (low, high), strict=True) if edge is not None
        }
        schema = {"type": kind, **bounds}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        expected = [text for text in texts if is_valid(json.loads(text))]
        if not expected:
            with pytest.raises(ValueError, match="no value at #"):
                _translate(schema)
            continue
        assert list(filter(re.compile(_translate(schema)).fullmatch, texts)) == expected, schema


def test_a_bound_holds_after_rounding_to_a_float():
    matches = re.compile(_translate({"exclusiveMinimum": 10**12})).fullmatch
    assert json.loads("1000000000000.000001") == 10**12
    assert not matches("1000000000000.000001")
    assert matches("1000000000000.001")


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [1e-5, 0.1234567, 0, 1, 1.0, 1e20, -1e-5, True], "minimum": 0, "maximum": 1},
        {"enum": [1e-5, 0, 0.0, 1, "a"], "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {**INT, "enum": [1.0, 1.5, 2], "maximum": 1e300},
        {"enum": [[], [1], [1, "a"], ["a"], [1, 2, 3]], "prefixItems": [INT], "maxItems": 2},
        {"enum": [[], [1, 1.0], [1, True], [[[[1]]]]], "uniqueItems": True, "minItems": 1},
        {"enum": [[1, "a"], [None], [1e-5]], "items": {"oneOf": [{"type": "number"}, STR]}},
        {"enum": [[{"a": 2}], [{"a": 3}]], "items": {"oneOf": [tagged(1), tagged(2)]}},
        {
            "enum": [{"b": 1, "a": 1}, {"a": 1, "c": 1}, {"a": 2}, {}],
            **tagged(1),
            "required": ["a"],
        },
        {"enum": [{"a": 1}, {"a": "b"}, {"a": 1, "b": 1}], "additionalProperties": INT},
        {"enum": [{}, {"a": 1}, {"ab": 1}], "propertyNames": {"maxLength": 1}, "minProperties": 1},
        {"enum": [1, "a", None], "oneOf": [INT, STR]},
    ],
)
def test_an_enum_keeps_exactly_its_valid_values(schema):
    matches = re.compile(_translate(schema)).fullmatch
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for value in schema["enum"]:
        assert bool(matches(json.dumps(value))) == is_valid(value), value


@pytest.mark.parametrize(
    ("pattern", "barred"),
    [("^.$", "\n\r\u2028\u2029"), (r"^\S$", "\ufeff"), (r"^[^\s]$", "\ufeff")],
)
def test_a_pattern_holds_in_ecmascript_too(pattern, barred):
    matches = re.compile(_translate({"pattern": pattern})).fullmatch
    texts = [json.dumps(char, ensure_ascii=False) for char in "é" + barred]
    assert list(filter(matches, texts)) == ['"é"']


def test_one_of_thousands_of_constants():
    options = [{"const": f"c{i}", "title": str(i)} for i in range(3000)]
    matches = re.compile(_translate({"oneOf": [*options, {"type": "null"}]})).fullmatch
    assert list(filter(matches, ['"c0"', '"c2999"', '"c3000"'])) == ['"c0"', '"c2999"']


def test_every_subset_of_optional_properties():
    subsets = [s for n in range(6) for s in itertools.combinations("abcde", n)]
    for required in subsets:
        schema = {"properties": dict.fromkeys("abcde", NULL), "required": list(required)}
        matches = re.compile(_translate(schema)).fullmatch
        for names in subsets:
            assert bool(matches(json.dumps(dict.fromkeys(names)))) == ({*required} <= {*names})


def test_dates_follow_the_calendar():
    matches = re.compile(_translate({"format": "date"})).fullmatch
    for parts in itertools.product((0, 1, 4, 400, 1900, 2000, 2023, 2024), range(14), range(33)):
        try:
            real = bool(datetime.date(*parts))
        except ValueError:
            real = False
        assert bool(matches('"{:04}-{:02}-{:02}"'.format(*parts))) == real


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    walk: datetime.timedelta | None = None


class Visit(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    when: datetime.datetime
    at: tuple[datetime.time, pydantic.UUID4 | uuid.UUID]
    site: pydantic.AnyUrl


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.slow
def test_a_pydantic_model_parses_its_outputs():
    (texts,) = sample_texts(JsonSchema(Visit, fallback_tokenizer()), 1, 64, 300)
    assert {type(Visit.model_validate_json(text).pet) for text in texts} == {Cat, Dog}


def test_an_infinite_default_is_passed_over():
    class Budget(pydantic.BaseModel):
        limit: float = float("inf")

    assert re.fullmatch(_translate(Budget), '{"limit": 1.5}')


def test_text_with_a_bom_and_crlf():
    text = '\ufeff{\r\n  "const": "é"\r\n}\r\n'
    forms = [text, text[1:], text.encode(), text[1:].encode("utf-16")]
    constraint = JsonSchema(forms, fallback_tokenizer())
    assert accepts(constraint, [spell('"é"')] * 4) == [True] * 4
    assert accepts(constraint, [spell('"e"')] * 4) == [False] * 4


def doubling(keyword):
    levels = {f"d{i}": {keyword: [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}
    return {"$defs": levels | {"d40": STR}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            {"properties": {"a": {"items": {"multipleOf": 2}}}},
            "'multipleOf' at #/properties/a/items",
        ),
        ({"$defs": {"a": {"not": STR}}, "items": {"$ref": "#/$defs/a"}}, "'not' at #/$defs/a"),
        ({"anyOf": [NULL, {"uniqueItems": True}]}, "'uniqueItems' at #/anyOf/1"),
        *(({key: {}}, f"{key!r} at #") for key in ("if", "contains", "patternProperties")),
        ({"oneOf": [INT, {"type": "number"}]}, "'oneOf' at #: a value might fit both #/oneOf/0"),
        ({"oneOf": [{"const": 1}, {"const": "a"}, INT]}, "'oneOf' at #"),
        ({"const": {"default": float("inf")}}, "not valid JSON"),
        ({"oneOf": [{"const": 1}, {"enum": [2, 1.0]}]}, "'oneOf' at #"),
        ({"oneOf": [tagged(1), tagged(1.0)]}, "'oneOf' at #"),
        ({"format": "regex"}, "'format' at #: 'regex' is not among"),
        ({"format": "date", "pattern": "1"}, "'format' at #"),
        ({"format": "date", "maxLength": 5}, "'format' at #"),
        ({"items": {"pattern": "(?=a)"}}, "'pattern' at #/items: look-around"),
        ({"pattern": "^a+b+$", "maxLength": 5}, "'pattern' at #: with minLength or maxLength"),
        ({"pattern": "^a$|b", "maxLength": 5}, "'pattern' at #: with minLength or maxLength"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "'pattern' at #/allOf/1"),
        ({"minProperties": 2}, "'minProperties' at #"),
        ({"properties": {"a": INT, "b": INT}, "maxProperties": 1}, "'maxProperties' at #"),
        ({"maximum": 1e300}, "'maximum' at #"),
        ({"type": "text"}, "'type' at # must be among"),
        ({"items": [INT]}, "'items' at # must be a schema"),
        ({"maxLength": -1}, "'maxLength' at # must be an integer"),
        ({"exclusiveMinimum": True}, "'exclusiveMinimum' at # must be a number"),
        ({"anyOf": []}, "'anyOf' at # must be a list of schemas"),
        ({"properties": {"a": "string"}}, "#/properties/a must be a schema"),
        ({"minItems": 3, "maxItems": 2}, "'minItems' is above 'maxItems' at #"),
        ({"required": ["a"], "additionalProperties": False}, "at #/additionalProperties"),
        ({**STR, "enum": [1]}, "no value fits"),
        ({"$ref": "#/$defs/a"}, "points to nothing"),
        ({"$ref": "other.json"}, "must point into this schema"),
        ({"items": {"$id": "inner", "$ref": "#/a"}, "a": {}}, "'$ref' at #/items"),
        (
            {"items": {"$ref": "#"}},
            "at #/items is recursive, which no automaton can follow; use Gr",
        ),
        (Tree, "at #/$defs/Tree/properties/children/items is recursive"),
        ('{"type": }', "not valid JSON: Expecting value: line 1 column 10"),
        ({"const": float("nan")}, "not valid JSON"),
        ([NULL, {"not": {}}], "schema[1]: cannot enforce 'not'"),
        ({"maxLength": 10**9}, "'maxLength' at #: the automaton is too large"),
        (doubling("prefixItems"), "too large"),
        (doubling("allOf"), "too large"),
    ],
)
def test_what_cannot_be_enforced_is_named(schema, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        JsonSchema(schema, fallback_tokenizer())


def test_a_schema_of_the_wrong_type():
    with pytest.raises(TypeError, match="schema: expected a dict, JSON text or a Pydantic model"):
        JsonSchema(int, fallback_tokenizer())
