"""What noise writes under a type's schema passes that type, or else the type is refused by name."""

import collections
import dataclasses
import datetime as dt
import enum
import inspect
import ipaddress
import pathlib
import re
import typing
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import jax
import numpy as np
import pytest
from support.automata import dumps, reader, texts_of, wander
from support.constraints import FALLBACK_SIZE, fallback_tokenizer, host_allows, spell

from jaxdecode.constraints import Each, Grammar, JsonSchema

pydantic = pytest.importorskip("pydantic")
typing_extensions = pytest.importorskip("typing_extensions")
pytest.importorskip("email_validator")
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")

Colour = enum.Enum("Colour", "RED GREEN")
Level = enum.IntEnum("Level", "LOW HIGH")
Word = enum.StrEnum("Word", "YES NO")
Point = dataclasses.make_dataclass("Point", [("x", int), ("y", Decimal)])
NOON = dt.datetime(2020, 6, 15, 12, 30, 5)
EAST = dt.timezone(dt.timedelta(hours=2))
SAME = pydantic.AfterValidator(lambda value: value)


def limited(kind, *more, **limits):
    return Annotated[kind, *more, pydantic.Field(**limits)]


def configured(kind, **config):
    return pydantic.create_model("Model", __config__=config, a=kind)


REFUSED = {
    **{
        name: getattr(pydantic, name)
        for name in ("FilePath", "DirectoryPath", "NewPath", "SocketPath", "ImportString", "Json")
    },
    "PaymentCardNumber": vars(pydantic.types)["PaymentCardNumber"],
    "type": type[int],
    "dict": dict[tuple[int, int], int],
    "Literal": Literal[Colour.RED],
    "timedelta": limited(dt.timedelta, gt=dt.timedelta(), strict=True),
    "AliasPath": configured(limited(int, validation_alias=pydantic.AliasPath("b", 0))),
    "SkipJsonSchema": configured(pydantic.json_schema.SkipJsonSchema[int]),
    "Pattern.bytes.": re.Pattern[bytes],
}


def exported():
    """Every type of Pydantic's own, without the functions and annotations beside them."""
    others = "Encoder|GetPydanticSchema|^Secret$|OnErrorOmit"
    for name in (*pydantic.types.__all__, *pytest.importorskip("pydantic.networks").__all__):
        value = getattr(pydantic, name)
        is_note = inspect.isfunction(value) or dataclasses.is_dataclass(value)
        if not (is_note or name in REFUSED or name == "UrlConstraints" or re.search(others, name)):
            yield value


TYPES = [
    *exported(),
    *(int, float, str, bool, bytes, complex, Decimal, Fraction, uuid.UUID, pathlib.Path, Any),
    *(dt.date, dt.time, dt.datetime, dt.timedelta, zoneinfo.ZoneInfo, re.Pattern, typing.Hashable),
    *(
        getattr(ipaddress, f"IPv{n}{x}")
        for n in (4, 6)
        for x in ("Address", "Interface", "Network")
    ),
    *(Colour, Level, Point, typing.NewType("Id", int), typing.NamedTuple("Pair", [("a", Level)])),
    typing_extensions.TypedDict("Row", {"a": Word}),
    typing_extensions.TypeAliasType("Finite", pydantic.FiniteFloat),
    *(dict[key, bool] for key in (int, float, bool, Decimal, dt.date, uuid.UUID, Level, Word)),
    *(dict[key, bool] for key in (limited(int, gt=3, lt=500), limited(str, pattern="^a.$"))),
    *(dict[Literal["a", 1], int], collections.Counter[int], collections.defaultdict[int, int]),
    *(collections.OrderedDict[int, int], collections.deque[int], tuple[Level, dict[Level, Level]]),
    *(pydantic.Secret[x] for x in (pydantic.EmailStr, pydantic.NaiveDatetime, Decimal)),
    limited(dict[Word, int], min_length=2),
    limited(typing.Sequence[int], min_length=2),
    *(limited(Decimal, max_digits=a, decimal_places=b) for a, b in [(5, 2), (2, 2), (30, 18)]),
    *(limited(Decimal, max_digits=3), limited(Decimal, decimal_places=0), limited(Decimal, gt=0)),
    limited(Decimal, multiple_of=Decimal("0.05"), le=Decimal("99.95")),
    limited(Fraction, ge=Fraction(1, 10), le=Fraction(1, 5)),
    *(limited(float, multiple_of=0.1), limited(float, multiple_of=3), limited(float, gt=1e17)),
    *(limited(int | float, gt=3), limited(int, SAME, lt=-3), limited(Decimal, SAME, max_digits=2)),
    *(limited(pydantic.ByteSize, le=100), limited(pydantic.SecretBytes, max_length=3)),
    *(limited(bytes, min_length=2, max_length=4), limited(pydantic.Base64Bytes, max_length=4)),
    *(configured(limited(bytes, min_length=2), val_json_bytes=name) for name in ("hex", "base64")),
    *(limited(pydantic.MongoDsn, max_length=24), limited(pydantic.HttpUrl, min_length=16)),
    *(limited(pydantic.HttpUrl, max_length=16), limited(pydantic.EmailStr, max_length=9)),
    limited(dt.date, gt=NOON.date(), le=dt.date(2020, 7, 2)),
    limited(dt.time, ge=NOON.time(), lt=dt.time(12, 31)),
    limited(dt.datetime, gt=NOON, le=NOON + dt.timedelta(seconds=3)),
    limited(dt.datetime, SAME, gt=NOON.replace(tzinfo=EAST), lt=NOON.replace(tzinfo=dt.UTC)),
    limited(dt.timedelta, gt=dt.timedelta(), le=dt.timedelta(hours=1)),
    pydantic.constr(strip_whitespace=True, min_length=2, max_length=2),
    configured(limited(str, pattern="^[ a]{2}$"), str_strip_whitespace=True),
    limited(str, SAME, pattern="^a+$"),
    *(limited(str, pattern=x) for x in ("^[[:alpha:]]+$", "^[^]]+$", r"^\W+$", "^[a-f&&[^c]]$")),
    *(limited(str, pattern=re.compile(x, re.VERBOSE)) for x in (r"^\d{,3}$", "^a b$")),
]


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(TYPES), 32))
def test_noise_passes_the_type(first, copies=8, seed=0):
    kinds, steps = (TYPES * 2)[first : first + 32], 72
    options = {"max_tokens": steps, "max_depth": 2}
    each = Each([JsonSchema(x, fallback_tokenizer(), **options) for x in kinds], capacity=2**14)
    # Half of the rows favour the characters that end something or need care.
    bias = np.zeros((len(kinds) * copies, FALLBACK_SIZE), np.float32)
    bias[::2, spell(' "]},.:/@=0')[1:]] = 3
    tokens = wander(each, jax.random.key(seed), FALLBACK_SIZE, copies, steps, bias)[2]
    texts, failures = texts_of(tokens, fallback_tokenizer()), {}
    for i, kind in enumerate(kinds):
        adapter = pydantic.TypeAdapter(kind)
        for text in texts[i * copies : (i + 1) * copies]:
            try:
                adapter.validate_json(text)
            except pydantic.ValidationError as error:
                failures[str(kind)] = text, error.errors()[0]["msg"]
    assert not failures


@pytest.mark.parametrize("name", REFUSED)
def test_a_type_that_cannot_be_enforced_is_named(name):
    with pytest.raises(ValueError, match=f"cannot enforce '{name}' at #"):
        JsonSchema(REFUSED[name], fallback_tokenizer())
    assert reader(REFUSED[name] | None, strict=False)("null")
    pytest.importorskip("llguidance")
    with pytest.raises(ValueError, match=f"cannot enforce '{name}' at #"):
        Grammar(REFUSED[name], fallback_tokenizer())


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (
            pydantic.EmailStr,
            ["a.b@c.org", "a@b.test", "a@b.Local", "a@b.tests", "a" * 250 + "@b.cd"],
        ),
        (pydantic.PostgresDsn, ["postgres://me:pw@db.io:5432,b.io/app", "http://db.io/app"]),
        (pydantic.NaiveDatetime, ["2024-02-29T10:00:00", "2024-02-29T10:00:00Z"]),
        (pydantic.Base64Str, ["aGk=", "aGk", "/w=="]),
        (
            limited(pydantic.HttpUrl, min_length=18),
            [f"https://{x}" for x in ("a.bc/defghi", "a.bc/def/..", "a.bc:443/de", "me:@a.bc/d")],
        ),
        (
            limited(pydantic.PostgresDsn, min_length=30),
            ["postgres://me:pw@db.io:5432/.app", "postgres://db.io/app"],
        ),
        (limited(pydantic.RedisDsn, max_length=20), ["redis://a.io/0", "redis://abcdefg.io/0"]),
        (
            Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(None, ["file"], host_required=True)],
            ["file://a.bc/c", "file://a.bc/c:"],
        ),
        (ipaddress.IPv4Network, ["10.1.0.0/16", "10.1.0.0/8"]),
        (limited(Decimal, max_digits=4, decimal_places=2), [12.34, "-0.5", 123.4, "1.234", "a"]),
        (limited(Decimal, ge=Decimal("0.1")), [0.1, 0.09, "0.05"]),
        (limited(dt.date, ge=NOON.date()), ["2020-06-14", "2020-06-15", "2021-01-01"]),
        (dict[int, int], [{"-12": 1, "3": 2}, {"a": 1}]),
        (limited(str, pattern="^[[:alpha:]]+$"), ["aB", "a]", "é"]),
    ],
)
def test_ordinary_values_are_allowed_and_near_misses_are_not(kind, values):
    allows, adapter = reader(kind), pydantic.TypeAdapter(kind)
    for text in map(dumps, values):
        if allows(text):
            adapter.validate_json(text)
        else:
            with pytest.raises(pydantic.ValidationError):
                adapter.validate_json(text)


def assert_agrees(allows, kind, values):
    adapter = pydantic.TypeAdapter(kind)

    def passes(text):
        try:
            adapter.validate_json(text)
        except pydantic.ValidationError:
            return False
        return True

    texts = list(map(dumps, values))
    assert {*map(passes, texts)} == {True, False}
    assert list(filter(allows, texts)) == list(filter(passes, texts))


ID = "123e4567-e89b-12d3-a456-42661417400"


@pytest.mark.parametrize(
    ("item", "values"),
    [
        (Decimal, [[1, 2.5], [1, "1"], ["1", "1.0"]]),
        (uuid.UUID, [[ID + "a", ID + "b"], [ID + "a", ID + "A"]]),
        (pydantic.EmailStr | None, [["a@b.cd", None], ["a@b.cd", "a@B.cd"]]),
        (pydantic.constr(strip_whitespace=True), [["a", "A"], ["a", "a "]]),
        (Any, [[1, "1"], [1, True]]),
        (Annotated[int | Literal["a"], SAME], [[1, "a"], [1, 1]]),
    ],
)
def test_the_items_that_a_set_needs_differ_once_parsed(item, values):
    kind = limited(set[item], min_length=2)
    assert_agrees(reader(kind), kind, values)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("set", set[pathlib.Path]),
        ("set", frozenset[int | bool]),
        ("set", set[Literal[0, False, 1]]),
        ("dict", dict[pydantic.constr(pattern="^[aAb]$", to_lower=True), int]),
        ("dict", dict[limited(Decimal, max_digits=2, decimal_places=1), int]),
        ("minProperties", dict[str, int]),
    ],
)
def test_a_min_length_that_equal_items_could_break_is_refused(name, kind):
    JsonSchema(limited(kind, min_length=1), fallback_tokenizer())
    with pytest.raises(ValueError, match=f"cannot enforce '{name}' at #"):
        JsonSchema(limited(kind, min_length=2), fallback_tokenizer())
    pytest.importorskip("llguidance")
    with pytest.raises(ValueError, match="cannot enforce"):
        Grammar(limited(kind, min_length=2), fallback_tokenizer())


@pydantic.dataclasses.dataclass(config={"extra": "forbid"})
class Derived:
    a: int = dataclasses.field(default=0, init=False)


RENAMED = configured(
    limited(int, serialization_alias="b"), json_schema_mode_override="serialization"
)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (Derived, [{}, {"a": 1}]),
        (RENAMED, [{"a": 1}, {"b": 1}]),
        (dict[pydantic.HttpUrl, int], [{"https://a.bc/d": 1}, {"a": 1}]),
    ],
)
def test_an_object_has_the_names_that_its_type_reads(kind, values):
    assert_agrees(reader(kind), kind, values)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (dict[int, int], [{"-12": 1, "3": 2}, {"a": 1}, {"1": "a"}]),
        (dict[Level, Any], [{"2": []}, {"3": []}]),
        (dict[dt.date, int], [{"2024-02-29": 1}, {"2023-02-29": 1}]),
        (dict[limited(str, pattern="^a"), int], [{"ab": 1}, {"b": 1}, {"a": "b"}]),
        (limited(Decimal, max_digits=4, decimal_places=2), [12.34, -99.9, 0, 123.4, 1.234]),
        (limited(Decimal, max_digits=3, gt=0), [999, 99.9, 0.001, 1000, 99.99, 0]),
        (limited(Decimal, max_digits=2, decimal_places=2), [0.25, -0.5, 1, 0.125]),
        (pydantic.HttpUrl, ["https://a.bc/d?e=1", "ftp://a.bc", "a:"]),
        (pydantic.UUID1, [ID + "0", ID.replace("-12", "-42") + "0"]),
        (pydantic.Base64Str, ["aGk=", "aGk"]),
        (dt.timedelta, ["P3DT4H", "P99999999999999W"]),
        (limited(str, pattern=r"^\W[^\d]$"), ["-a", "éa", "-٣"]),
        (configured(limited(int, json_schema_extra={"example": {"pattern": 1}})), [{"a": 1}, {}]),
    ],
)
def test_a_grammar_keeps_to_the_type(kind, values):
    pytest.importorskip("llguidance")
    assert_agrees(host_allows(kind), kind, values)


def test_a_grammar_keeps_a_float_finite():
    pytest.importorskip("llguidance")
    assert list(filter(host_allows(pydantic.FiniteFloat), ["-1.5", "1e999"])) == ["-1.5"]


def test_a_model_may_make_its_own_schema():
    class Model(pydantic.BaseModel):
        @classmethod
        def model_json_schema(cls):
            return {"const": 1}

    assert reader(Model)("1")
