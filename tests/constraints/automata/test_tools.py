"""`Tools`: whatever noise writes under it, each call parses and is valid."""

import functools
import json
import lzma
import pickle
import re

import jax
import numpy as np
import pytest
from compatibility import programs, record
from support import markers, served
from support.automata import INT, STR, reader
from support.automata import record as members
from support.constraints import EOS, accepts, masks_along
from support.markers import BEGIN, END, KINDS, WIDTH, continued, decode, encode, tokenizer

import jaxdecode as jd
from jaxdecode._core.pytree import replaced
from jaxdecode.constraints import Each, JsonSchema, Tools
from jaxdecode.constraints._entries import with_entries
from jaxdecode.constraints._launched import using

jsonschema = pytest.importorskip("jsonschema")

TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
SCHEMAS = {
    "add": members(a=INT, b={**INT, "maximum": 9}),
    "add_all": members(tree={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}},
    "note": members(["text"], text={**STR, "maxLength": 20}, tag={"enum": ["é", None]}),
    "now": {"type": "object", "additionalProperties": False},
}
DEFINITIONS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
NOW = '{"name": "now", "arguments": {}}'
STEPS = 80


@functools.cache
def tools(kind, **options):
    return Tools(DEFINITIONS, tokenizer(kind), **options)


def checked_calls(constraint, text, begin=BEGIN):
    content, calls = constraint.parse(text)
    assert "\ufffd" not in content
    assert len(calls) == len(re.findall(re.escape(begin) + r'\s*{"name"', text))
    for call in calls:
        jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])
    return calls


def liking(kind, *pieces, by=4.0):
    bias = np.zeros(WIDTH, np.float32)
    bias[encode(kind, *pieces)] = by
    return bias


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_begin_opens_a_call_however_it_is_split(kind, implementation):
    constraint = using(implementation, tools(kind, max_tokens=STEPS))
    openings = [encode(kind, "x<", *pieces) for pieces in markers.splits(BEGIN)]
    after = masks_along(constraint, openings, WIDTH)[0][range(1024), list(map(len, openings))]
    assert (after == after[0]).all()
    assert after[0, encode(kind, "{", "\n", "x", "<|pad|>")].tolist() == [True, True, False, False]

    openings = openings[::25]
    for pieces in (["Sure: <", "tool_call", '>{"'], ["a<tool_call>\n{"], ["<tool", "_", "call>\n"]):
        openings.append(encode(kind, *pieces))
    rows = continued(constraint, openings, STEPS, liking(kind, '"', "}", "]", "_"))
    calls = [checked_calls(constraint, decode(kind, row)) for row in rows]
    assert all(calls)
    assert {call["name"] for own in calls for call in own} == SCHEMAS.keys()


MARKERS = [
    (BEGIN, END),
    ("aab", "aab"),
    ("[CALL]", ""),
    ("日\n", "\n\n`"),
    ("<tool<|pad|>", "<|pad|>}"),
    (",", " "),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("begin", "end"), MARKERS)
def test_a_budget_closes_every_call(kind, begin, end, implementation):
    choices = [("auto", None), ("required", 1), ("note", 2)]
    own = [tools(kind, begin=begin, end=end, choice=c, max_calls=n) for c, n in choices]
    budgets = np.linspace(50, STEPS, 18, dtype=np.int32)
    each = replaced(using(implementation, Each(own * 6, capacity=512)), max_tokens=budgets)
    bias = liking(kind, *begin, "<tool", "<|pad|>", BEGIN, "日本", '"', "}", "]")
    for i, row in enumerate(continued(each, [[]] * 18, STEPS, bias)):
        choice, max_calls = choices[i % 3]
        calls = checked_calls(own[0], decode(kind, row[: budgets[i]]), begin)
        assert (choice != "auto") <= len(calls) <= (max_calls or STEPS)
        assert choice != "note" or {call["name"] for call in calls} == {"note"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_which_texts_are_allowed(kind, implementation):
    call = [BEGIN, NOW, END]
    quoting = json.dumps({"name": "note", "arguments": {"text": END}})
    cases = [  # The pieces, and whether each of three constraints allows them.
        ([], "101"),
        (["<|pad|>", "<tool", "<|pad|>", "_call>", END, "日本"], "101"),
        (["Sure: <", "tool_call", ">\n", NOW, "\n", *END, "ok"], "111"),
        ([BEGIN, " \n" * 4, NOW[:-2], "}}\n\n</tool", "_call>ok"], "111"),
        ([BEGIN, quoting, END], "111"),
        ([*call, "<tool_call"], "111"),
        ([*call, "and", *call], "110"),
        ([BEGIN, NOW, "</tool_call><tool_call>", NOW, END], "110"),
        ([BEGIN, " " * 9, NOW, END], "000"),
        ([BEGIN, NOW], "000"),
        ([BEGIN, NOW, "x", END], "000"),
        ([BEGIN, "<|pad|>", NOW, END], "000"),
        (["<tool_call>no"], "000"),
        ([BEGIN, NOW.replace("now", "add"), END], "000"),
        ([BEGIN, NOW.replace("now", "other"), END], "000"),
        ([*call, b"\xe6"], "000"),
        ([*call, *(bytes([0xF8]),) * 8], "000"),
    ]
    sequences = [[*encode(kind, *pieces), EOS] for pieces, _ in cases]
    for i, options in enumerate([{}, {"choice": "required"}, {"max_calls": 1}]):
        found = accepts(using(implementation, tools(kind, **options)), sequences, WIDTH)
        assert found == [expected[i] == "1" for _, expected in cases]


@pytest.mark.slow
def test_in_every_loop(implementation):
    kind = "SentencePiece"
    bias = liking(kind, BEGIN, "Sure: <", "tool_call", ">\n", '"', "}", "]")
    bias[EOS] = -9
    table = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) + bias
    schema, prompts = JsonSchema(INT, tokenizer(kind), max_tokens=4), np.arange(3, 11)[:, None]
    # The strategy's limits are the smaller budgets.
    own = [tools(kind, max_tokens=99), tools(kind, choice="required", max_tokens=99)]
    options = {"max_new_tokens": STEPS, "eos_id": EOS, "implementation": implementation}
    options["constraint"] = Each([*own * 3, schema, None])
    loops = markers.in_every_loop(table, prompts, max_lengths=[STEPS, 50] * 4, **options)
    first, *others = (np.asarray(loop().tokens) for loop in loops.values())
    for tokens in others:
        np.testing.assert_array_equal(tokens, first)
    assert isinstance(json.loads(decode(kind, first[6])), int)

    search, table = jd.BeamSearch(num_beams=2, **options), jax.numpy.asarray(table)
    beams = jd.generate(search, lambda _, tokens, step: (None, table[tokens]), None, table[:8])
    rows = np.concatenate([first[:6], *np.asarray(beams.tokens)[:6].swapaxes(0, 1)])
    counts = [len(checked_calls(own[0], decode(kind, row))) for row in rows]
    assert any(counts[:6:2])
    assert all(counts[1::2])


@pytest.mark.parametrize("kind", markers.KINDS)
def test_the_text_that_an_engine_streams_has_valid_calls(kind):
    bias = liking(kind, BEGIN, "Sure: <", "tool_call", ">\n", '"', "}", "]")
    bias[EOS] = -9
    table = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) + bias
    lm, sampler = jd.CausalLM(markers.table_forward, table), jd.Sampler(max_new_tokens=STEPS)
    engine = jd.Engine(lm, sampler, slots=4, max_prompt_tokens=1, tokenizer=tokenizer(kind))
    own = [tools(kind, max_tokens=STEPS), tools(kind, choice="required", max_tokens=50)]
    for i, constraint in enumerate(own):
        engine.submit([3], key=jax.random.key(i), constraint=constraint, num_samples=12)
    streams, counts = served.Streams().finish(engine), [[], []]
    for (request, _), streamed in streams.items():
        calls = checked_calls(own[request], streamed.text)
        assert calls == checked_calls(own[request], decode(kind, streamed.tokens))
        counts[request].append(len(calls))
    assert any(counts[0])
    assert all(counts[1])


def test_it_can_join_the_pickles_of_379eaab():
    new = Tools([{"name": "f"}], programs.tokenizer(), begin="a", end="", max_calls=0)
    for name in ("Each", "Each_of_None"):
        path = record.FOLDER / "pickles" / f"{name}.pickle.xz"
        each = with_entries(pickle.loads(lzma.decompress(path.read_bytes())), np.int32([0]), new)
        size = len(new._vocabulary)
        np.testing.assert_array_equal(each._vocabulary[:size], new._vocabulary)


def test_every_form_of_definition():
    pydantic = pytest.importorskip("pydantic")
    schema = members(a=INT)
    mcp = pydantic.create_model("Tool", name=(str, ...), inputSchema=(dict, ...))
    definitions = [
        {"type": "function", "function": {"name": "chat", "parameters": schema, "strict": True}},
        {"type": "function", "name": "responses", "parameters": schema},
        {"name": "anthropic", "parameters": None, "input_schema": schema},
        {"name": "mcp", "inputSchema": schema, "outputSchema": STR},
        mcp(name="client", inputSchema=schema),
        pydantic.create_model("Model", a=(int, ...)),
        {"type": "function", "function": {"name": "bare"}},
        {"name": "empty", "parameters": {}},
    ]
    allows = reader(definitions, kind=Tools)
    for name in ("chat", "responses", "anthropic", "mcp", "client", "Model", "bare", "empty"):
        texts = (json.dumps({"name": name, "arguments": own}) for own in ({"a": 1}, {}, {"a": "1"}))
        takes = name not in ("bare", "empty")
        assert [allows(BEGIN + text + END) for text in texts] == [takes, not takes, False]


def test_what_cannot_be_enforced_names_its_tool():
    far = {"$ref": "other.json"}
    definitions = [
        {"name": "some", "parameters": members([], a=far, b=INT)},
        {"name": "none", "parameters": members(a=far)},
    ]
    with pytest.raises(ValueError, match=r"cannot enforce '\$ref' at \w+#/properties/a"):
        Tools(definitions, tokenizer(KINDS[0]))
    loose = Tools(definitions, tokenizer(KINDS[0]), strict=False)
    assert sorted(loose.narrowed) == ["none#", "some#/properties/a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"definitions": DEFINITIONS[0]}, "definitions: expected a list"),
        ({"definitions": []}, "1 to 512 tools, got 0"),
        ({"definitions": [None] * 513}, "1 to 512 tools, got 513"),
        ({"definitions": DEFINITIONS * 2}, "two tools are named 'add'"),
        ({"definitions": ["add"]}, "a dict or a Pydantic model"),
        ({"definitions": [INT]}, "must have a 'name'"),
        ({"definitions": [{"name": "f", "params": INT}]}, "'f' must have its schema under"),
        ({"definitions": [{"name": "f", "type": "bash_1"}]}, "'f' must have its schema under"),
        ({"definitions": [{"name": "f", "parameters": "{"}]}, "schema of 'f': not valid JSON"),
        ({"definitions": [{"name": "f", "parameters": {"a": INT}}]}, "'f': none of .* a keyword"),
        ({"definitions": [{"name": "e"}, {"name": "f", "parameters": INT}]}, "fits.* f#"),
        ({"definitions": [{"name": "f" * 2_000_000}]}, "more than 2,000,000 characters"),
        ({"choice": "other"}, "choice must be 'auto', 'required' or the name of a tool"),
        ({"choice": "now", "max_calls": 0}, "max_calls must be from 1"),
        ({"choice": "now", "max_tokens": [90, 9]}, r"max_tokens must be at least \d\d.*got 9"),
        ({"begin": ""}, "begin must have 1 to 64 characters"),
        ({"begin": 5}, "begin must be a str"),
        ({"end": "x" * 65}, "end must have 0 to 64 characters"),
        ({"end": "\n</s>"}, "end must not hold '</s>'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Tools(**{"definitions": DEFINITIONS, "tokenizer": tokenizer(KINDS[0])} | options)


def test_parse():
    parse = jax.device_get(tools(KINDS[0])).parse
    quoting = {"name": "note", "arguments": {"text": END + BEGIN}}
    text = f"a {BEGIN}\n{NOW}\n{END} b{BEGIN}{json.dumps(quoting)}{END}{END}"
    assert parse(text) == (f"a  b{END}", [json.loads(NOW), quoting])
    assert parse("<tool") == ("<tool", [])
    for broken in ("", NOW[:-1], NOW, f"[]{END}", f"{NOW}x{END}"):
        with pytest.raises(ValueError, match="a call that is not whole"):
            parse(BEGIN + broken)
