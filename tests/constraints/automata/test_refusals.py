"""What `JsonSchema` cannot enforce is named, or with `strict=False` left out."""

import functools
import pickle
import re

import jax
import numpy as np
import pytest
from support.automata import INT, NULL, SELF, STR, dumps, reader, record
from support.constraints import fallback_tokenizer

from jaxdecode.constraints import JsonSchema, Regex
from jaxdecode.constraints._compile import limits

SET = {"type": "array", "items": {"type": "object"}, "uniqueItems": True}


def doubling(make):
    levels = {f"d{i}": make([{"$ref": f"#/$defs/d{i + 1}"}] * 2) for i in range(40)}
    return {"$defs": levels | {"d40": STR}, "$ref": "#/$defs/d0"}


def nested(count, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(count), {})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            record(a={"items": SET, "minItems": 1}),
            "'uniqueItems' at #/properties/a/items: .*arrays or objects",
        ),
        ({"$defs": {"a": SET}, "items": {"$ref": "#/$defs/a"}}, r"'uniqueItems' at #/\$defs/a"),
        (
            {"oneOf": [{"format": "date"}, {"format": "time"}]},
            "'oneOf' at #: a value might fit both",
        ),
        ({"items": False, "uniqueItems": True, "contains": {}}, "no value fits"),
        ({"oneOf": [STR, STR]}, "no value fits the schema at #"),
        ({"format": "date", "maxLength": 5}, "'format' at #"),
        ({"items": {"pattern": "(?>a)"}}, "'pattern' at #/items: an atomic group"),
        ({"patternProperties": {"(": INT}}, r"'patternProperties' at #: missing \)"),
        ({"minProperties": 2}, "'minProperties' at #"),
        ({"multipleOf": 123457}, "'multipleOf' at #"),
        ({"$dynamicRef": "#a"}, r"'\$dynamicRef' at #"),
        ({"$ref": "other.json"}, "must point into this schema"),
        ({"$ref": "#/$defs/a"}, "points to nothing"),
        ({"items": {"$id": "inner", "$ref": "#/a"}, "a": {}}, r"'\$ref' at #/items"),
        ({"type": "text"}, "'type' at # must be among"),
        ({"maxLength": -1}, "'maxLength' at # must be an integer"),
        ({"exclusiveMinimum": True}, "'exclusiveMinimum' at # must be a number"),
        ({"anyOf": []}, "'anyOf' at # must be a list of schemas"),
        ({"properties": {"a": "string"}}, "#/properties/a must be a schema"),
        ({"minItems": 3, "maxItems": 2}, "'minItems' is above 'maxItems' at #"),
        ({"required": ["a"], "additionalProperties": False}, "at #/additionalProperties"),
        ({**STR, "enum": [1]}, "no value fits"),
        ({"anyOf": [SELF, NULL]}, "refers to itself"),
        (record(a=SELF), "each would have to contain another"),
        ('{"type": }', "not valid JSON: Expecting value: line 1 column 10"),
        ({"const": {"default": float("inf")}}, "not valid JSON"),
        ([NULL, SET], r"schema\[1\]: cannot enforce 'uniqueItems'"),
        ({"minLength": 10**9}, "too large: a length of 1,000,000,000"),
        (doubling(lambda two: {"prefixItems": two, "minItems": 2}), "more than 1,048,576 bytes"),
        (nested(600, lambda inner: {"items": inner}), "nested too deeply: more than 512 levels"),
        pytest.param("[" * 100_000, "nested too deeply: more than 512 levels", id="deep text"),
        (nested(40, lambda inner: {"anyOf": [inner, inner]}), "more than 500,000 values"),
        pytest.param(doubling(lambda two: {"anyOf": two}), "more than 20,000 alt", id="choices"),
        pytest.param({"minItems": 10**9}, "too large", marks=pytest.mark.slow),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_named(schema, message):
    with pytest.raises(ValueError, match=message):
        JsonSchema(schema, fallback_tokenizer())


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"maxLength": i} for i in range(2500)]},
        {"required": ["a" * 2000], "patternProperties": {f"b{i}": INT for i in range(60)}},
        {"pattern": "|".join(f"[^{chr(0x4E00 + i)}]x" for i in range(1000))},
        {"pattern": "(" + r"\P{L}" * 250},
    ],
    ids=["rules", "names", "overlapping sets", "categories"],
)
def test_work_that_can_multiply_is_counted(schema, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 100_000)
    with pytest.raises(ValueError, match="more than 100,000 steps"):
        JsonSchema(schema, fallback_tokenizer())


def test_optional_parts_can_be_left_out():
    schema = record(["b"], a=record(tags=SET), b={"anyOf": [INT, {"pattern": r"(a)\1"}]})
    with pytest.raises(ValueError, match="strict=False would leave out #/properties/a"):
        JsonSchema(schema, fallback_tokenizer())
    constraint = JsonSchema(schema, fallback_tokenizer(), strict=False)
    assert constraint.narrowed == ["#/properties/a", "#/properties/b/anyOf/1"]
    texts = ['{"b": 1}', '{"b": "aa"}', '{"a": {"tags": []}, "b": 1}']
    assert list(filter(reader(schema, strict=False), texts)) == texts[:1]

    both = JsonSchema([INT, {"items": SET}], fallback_tokenizer(), strict=False)
    assert both.narrowed == [[], ["#/items"]]
    whole = JsonSchema({"type": "array"}, fallback_tokenizer())
    assert jax.tree.structure(constraint) == jax.tree.structure(whole)


@pytest.mark.parametrize("strict", [True, False])
def test_a_required_part_cannot_be_left_out(strict):
    with pytest.raises(ValueError, match="'uniqueItems' at #/properties/a") as error:
        JsonSchema(record(a=SET), fallback_tokenizer(), strict=strict)
    assert "strict" not in str(error.value)


@pytest.mark.parametrize(
    "options", [{"whitespace": -1}, {"max_depth": 10**6}, {"max_tokens": 0}, {"strict": "no"}]
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=re.escape(*options)):
        JsonSchema(INT, fallback_tokenizer(), **options)


def test_it_can_be_pickled():
    constraint = JsonSchema({"items": SET}, fallback_tokenizer(), max_tokens=9, strict=False)
    copy = pickle.loads(pickle.dumps(constraint))
    assert copy.narrowed == ["#/items"]
    assert jax.tree.all(jax.tree.map(np.array_equal, copy, constraint))


def test_deep_schemas_and_patterns_compile():
    depth = 240
    value = functools.reduce(lambda inner, _: {"a": inner}, range(depth), {})
    assert reader(nested(depth, lambda inner: record(a=inner)))(dumps(value))
    assert reader("(a" * 400 + ")" * 400, kind=Regex)("a" * 400)
    assert reader("(?:a" * 125 + ")?" * 125, kind=Regex)("a" * 70)
    assert reader("(a|" * 250 + "b" + ")" * 250, kind=Regex)("b")


def test_parts_that_need_not_be_written_are_no_reason_to_refuse():
    extras = record(a=INT) | {"additionalProperties": SET}
    assert JsonSchema(extras, fallback_tokenizer()).narrowed == ["#/additionalProperties"]
    assert list(map(reader(extras), ['{"a": 1}', '{"a": 1, "b": []}'])) == [True, False]
    assert reader({"prefixItems": [INT, False], "items": SET})("[1]")
    for schema in (
        {"additionalProperties": SET},
        extras | {"patternProperties": {"b": SET}},
        extras | {"additionalProperties": {"items": {"$ref": "other.json"}}},
        extras | {"additionalProperties": {"$dynamicRef": "#a"}},
    ):
        with pytest.raises(ValueError, match="strict=False would leave out"):
            reader(schema)


def test_options_that_the_draft_cannot_tell_apart():
    draft = {"$schema": "http://json-schema.org/draft-04/schema#"}
    modes = {"oneOf": [{"const": "a"}, {"const": "b"}]}
    with pytest.warns(UserWarning, match=r"leaves out #/properties/mode.*Remove '\$schema'") as got:
        allows = reader(draft | record([], mode=modes, n=INT))
    assert "jaxdecode/constraints" not in got[0].filename
    assert [allows('{"n": 1}'), allows('{"mode": "a"}')] == [True, False]
    with pytest.raises(ValueError, match=r"Remove '\$schema'"):
        reader(draft | modes)
    with pytest.raises(ValueError, match="strict=False would leave out"):
        reader(draft | record([], tags=SET))


def test_a_schema_of_the_wrong_type():
    with pytest.raises(TypeError, match="schema: expected a dict, JSON text, a Pydantic model"):
        JsonSchema(7, fallback_tokenizer())
    with pytest.raises(TypeError, match=r"schema: Pydantic has no schema for .*Regex"):
        JsonSchema(type("Regexes", (), {}), fallback_tokenizer())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"name": "f", "description": "", "parameters": INT}, r"pass its \['parameters'\],"),
        ({"name": "f", "input_schema": INT}, r"pass its \['input_schema'\],"),
        ({"type": "function", "function": {"parameters": {}}}, r"\['function'\]\['parameters'\]"),
        ({"title": "A person", "age": "int"}, r"none of \['age'\] is a keyword"),
        ({"id": INT, "title": {"type": "string"}}, r"none of \['id', 'title'\] is a keyword"),
    ],
)
def test_other_data_in_place_of_a_schema(data, message):
    with pytest.raises(ValueError, match=message):
        JsonSchema(data, fallback_tokenizer())
    assert reader({"title": "Anything", "$defs": {"unused": data}})("1")
