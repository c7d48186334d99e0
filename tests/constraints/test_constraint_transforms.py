"""Constraints under JAX's transformations, and what they put in the lowered loop."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.constraints import EOS, build_tokenizer
from support.table_model import TableModel
from support.toy_constraints import SumsTo

import jaxdecode as jd
from jaxdecode import constraints
from jaxdecode.constraints._entries import with_entries
from jaxdecode.constraints._protocol import advance_where, guarded_bitmask

WIDTH, STEPS = 1100, 6
MODEL = TableModel(WIDTH)
# Long enough for NoRepeatNgram to scatter.
PROMPT = np.random.default_rng(0).integers(-1, 6, (4, 260)).astype(np.int32)
PATHS = np.array([[3, 4, 4], [4, 3, EOS], [3, 3, -1], [4, 4, 3]], np.int32)


def on_tokens():
    choices = [[3, 4, 4, 5], [4, 3], [3, 3, 1090], [4, 4, 3], [4, 5, 5, 3], [3, 5, 4]]
    return constraints.AllOf(
        constraints.Choices(choices, EOS),
        constraints.NoRepeatNgram(6),
        constraints.BannedSequences([[7], [5, 5]]),
        constraints.MinNewTokens(3, EOS),
    )


def on_text():
    return constraints.Regex("[ab]{2,3}c?", build_tokenizer(["a", "b", "c"]))


def on_host():
    pytest.importorskip("llguidance")
    return constraints.Grammar('start: /[ab]{2,3}/ "c"?', build_tokenizer(["a", "b", "c"]))


def on_entries():
    """Each part has a list, with one item that serves all entries."""
    choices, letters = constraints.Choices([[[4, 4, 3], [3]]], EOS), build_tokenizer("abc")
    return constraints.AllOf(
        constraints.After(["a"], choices, max_tokens=[2], tokenizer=letters),
        constraints.StopStrings([["bb"]], letters),
        constraints.NoRepeatNgram([3]),
        constraints.BannedSequences([[[7], [5, 5]]]),
    )


@pytest.fixture(scope="module", params=[on_tokens, on_text, on_host, on_entries])
def constraint(request):
    return request.param()


def walk(constraint, prompt, paths):
    state = constraint.init(len(paths), 1, WIDTH, prompt, STEPS)
    masks = []
    for t in range(paths.shape[1]):
        masks.append(constraint.bitmask(state))
        state = constraint.advance(state, paths[:, t])
    return masks, constraint.done(state)


@pytest.fixture(scope="module")
def expected(constraint):
    return jax.device_get(jax.jit(walk)(constraint, PROMPT, PATHS))


def assert_same(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, expected)


@pytest.mark.slow
def test_x64(constraint, expected):
    with jax.enable_x64():
        wide = PROMPT.astype(np.int64), PATHS.astype(np.int64)
        assert_same(jax.jit(walk)(constraint, *wide), expected)
        state = constraint.init(4, 1, WIDTH, wide[0], STEPS)
        after = jax.eval_shape(constraint.advance, state, wide[1][:, 0])
        assert {leaf.dtype for leaf in jax.tree.leaves((state, after))} == {np.dtype(np.int32)}


def test_strict_rank_promotion(constraint):
    with jax.numpy_rank_promotion("raise"):
        masks, _ = jax.eval_shape(walk, constraint, PROMPT, PATHS[:, :1])
    assert len(masks[0]) == len(PATHS)


@pytest.mark.slow
def test_vmap(constraint, expected):
    mapped = jax.jit(jax.vmap(walk, (None, 0, 0)))
    got = mapped(constraint, PROMPT.reshape(2, 2, -1), PATHS.reshape(2, 2, -1))
    assert_same(jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), got), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_rows_sharded(constraint, expected, kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))
    run = walk
    if kind == "shard_map":
        run = jax.shard_map(
            walk, mesh=mesh, in_specs=(P(), P("rows"), P("rows")), out_specs=P("rows")
        )
    tables = jax.device_get(constraint)
    with jax.set_mesh(mesh):
        arguments = (tables, *jax.device_put((PROMPT, PATHS), NamedSharding(mesh, P("rows"))))
        compiled = jax.jit(run).lower(*arguments).compile()
        assert_same(compiled(*arguments), expected)
    if not isinstance(constraint, constraints.Grammar):
        assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_a_strategy_with_its_own_eos_on_sharded_rows(constraint, kind):
    def decode(constraint, logits):
        sampler = jd.Sampler(max_new_tokens=STEPS, temperature=0, eos_id=4, constraint=constraint)
        return jd.generate(sampler, lambda state, *_: (state, state), logits, logits).tokens

    logits = np.random.default_rng(0).standard_normal((4, WIDTH), np.float32)
    logits[:, :6] += 3
    tables = jax.device_get(constraint)
    expected = jax.device_get(jax.jit(decode)(tables, logits))
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    if kind == "shard_map":
        decode = jax.shard_map(decode, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(decode)(tables, jax.device_put(logits, P("rows"))), expected)


def test_only_grammar_calls_the_host(constraint, implementation):
    options = {"max_new_tokens": STEPS, "constraint": constraint, "implementation": implementation}
    for strategy in (jd.Sampler(**options), jd.BeamSearch(num_beams=2, **options)):
        arguments = (strategy, MODEL.step_fn, *MODEL.prefill(PROMPT))
        text = (
            jax.jit(jd.generate).lower(*arguments, key=jax.random.key(0), prompt=PROMPT).as_text()
        )
        assert "stablehlo.while" in text
        calls_host = re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", text)
        assert bool(calls_host) == isinstance(constraint, constraints.Grammar)


def test_a_trie_only_gathers():
    constraint = on_tokens().constraints[0]
    state = constraint.init(4, 1, WIDTH, None, STEPS)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(4,)]

    def step(constraint, state, tokens):
        return constraint.bitmask(state), constraint.advance(state, tokens)

    text = jax.jit(step).lower(constraint, state, PATHS[:, 0]).as_text()
    assert not re.search(r"stablehlo\.(while|scatter|sort)", text)
    sizes = [np.prod(list(map(int, dims.split("x")))) for dims in re.findall(r"<(4x[\dx]+)x", text)]
    assert max(sizes) == 4 * -(-WIDTH // 32)


def test_tables_are_arguments():
    traces = []

    @jax.jit
    def first_mask(constraint):
        traces.append(None)
        return constraint.bitmask(constraint.init(1, 1, 32, None, 4))[0, 0]

    for token, n in [(3, 0), (5, 2)]:
        both = constraints.AllOf(
            constraints.Choices([[token], [9]]), constraints.MinNewTokens(n, eos_id=9)
        )
        assert first_mask(both) == 1 << token | (n == 0) << 9
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_strict_dtype_promotion(x64):
    tokenizer, tokens = build_tokenizer(["a", "b", "c"]), PATHS[:, 0]

    def use(own):
        state = own.init(len(PROMPT), 1, WIDTH, PROMPT, STEPS)
        state = advance_where(own, own.advance(state, tokens), tokens, tokens > 3)
        masks = own.bitmask(state), guarded_bitmask(own, state, PATHS)
        return masks, own.done(state), own.may_stop(state), with_entries(own, tokens[:1], None)

    with jax.numpy_dtype_promotion("strict"), jax.enable_x64(x64):
        everything = constraints.AllOf(
            *(build() for build in (on_tokens, on_host, on_entries)),
            constraints.JsonSchema([{"type": "null"}], build_tokenizer("nul")),
            constraints.StopStrings("a" * 99, tokenizer),
            constraints.Each([SumsTo(3)]),
        )
        # A twin is traced only when it is lowered.
        assert "while" in jax.jit(use).lower(everything).as_text()
