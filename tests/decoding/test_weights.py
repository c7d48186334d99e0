"""However a function holds its weights, a loop decodes with the present ones."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.compiles import compilations
from support.meshes import make_mesh, place

import jaxdecode as jd
from jaxdecode._core.captures import reaches_array

V = 5
GREEDY = jd.Sampler(max_new_tokens=3, temperature=0)
FIRST = np.eye(V, dtype=np.float32)[:1]
STORE = types.ModuleType("store")
table = None


def adding(n):
    """The weights of a model whose next token is the last plus `n`."""
    return np.roll(np.eye(V, dtype=np.float32), n, 1)


def text(n):
    return [[0, n % V, 2 * n % V]]


def _read(tokens):
    return table[tokens]


def _global_step(state, tokens, step):
    return state, _read(tokens)


def _module_step(state, tokens, step):
    return state, STORE.table[tokens]


def _bound_step(weights, state, tokens, step):
    return state, jnp.asarray(weights)[tokens]


@dataclasses.dataclass
class Plain:
    """Not a pytree, and not hashable."""

    table: object = None

    def step(self, state, tokens, step):
        return state, jax.nn.relu(jnp.asarray(self.table))[tokens]

    __call__ = step


def a_closure():
    weights = None

    def step_fn(state, tokens, step):
        return state, weights[tokens]

    def update(new):
        nonlocal weights
        weights = jax.device_put(new)
        return step_fn

    return update


def a_helpers_global():
    return lambda new: globals().update(table=jax.device_put(new)) or _global_step


def a_modules_attribute():
    return lambda new: vars(STORE).update(table=jax.device_put(new)) or _module_step


def a_module_in_an_object():
    model = Plain(STORE)

    def step_fn(state, tokens, step):
        return state, model.table.table[tokens]

    return lambda new: vars(STORE).update(table=jax.device_put(new)) or step_fn


def _calling(kernel):
    held = {}

    def step_fn(state, tokens, step):
        return state, kernel(held["table"][tokens])

    return lambda new: held.update(table=jax.device_put(new)) or step_fn


def a_closure_with_a_callback():
    return _calling(lambda x: jax.pure_callback(lambda y: y, jax.typeof(x), x))


def a_closure_with_a_pallas_kernel():
    def copy(source, target):
        target[...] = source[...]

    def kernel(x):
        return pallas.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    kernel(FIRST)  # In some versions, the first use of Pallas makes all of JAX's caches miss.
    return _calling(kernel)


def another_librarys_array():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return np.float32(self.values)

    tensor = Tensor()

    def step_fn(state, tokens, step):
        return state, jnp.asarray(np.asarray(tensor))[tokens]

    return lambda new: vars(tensor).update(values=new.tolist()) or step_fn


def a_method():
    model = Plain()
    return lambda new: vars(model).update(table=jax.device_put(new)) or model.step


def a_callable_with_numpy():
    model = Plain()
    return lambda new: vars(model).update(table=new) or model


def numpy_changed_in_place():
    weights = adding(0)

    def step_fn(state, tokens, step):
        return state, jnp.asarray(2 * weights)[tokens]

    return lambda new: np.copyto(weights, new) or step_fn


def a_new_partial_with_numpy():
    return lambda new: functools.partial(_bound_step, new)


def a_new_lambda():
    return lambda new: lambda state, tokens, step: (state, jax.device_put(new)[tokens])


@pytest.mark.parametrize(
    "holder",
    [
        a_closure,
        a_helpers_global,
        a_modules_attribute,
        a_module_in_an_object,
        another_librarys_array,
        a_closure_with_a_callback,
        pytest.param(a_closure_with_a_pallas_kernel, marks=pytest.mark.slow),
        a_method,
        a_callable_with_numpy,
        numpy_changed_in_place,
        a_new_partial_with_numpy,
        a_new_lambda,
    ],
)
def test_new_weights_give_their_tokens_and_compile_nothing(holder):
    update = holder()
    assert jd.generate(GREEDY, update(adding(1)), None, FIRST).tokens.tolist() == text(1)
    with compilations() as seen:
        assert jd.generate(GREEDY, update(adding(2)), None, FIRST).tokens.tolist() == text(2)
    assert not seen


def test_a_function_that_captures_no_array_is_traced_once():
    traces = []

    def step_fn(weights, state, tokens, step):
        traces.append(1)
        return state, weights[tokens] + np.zeros(V, np.float32)

    for n in (1, 2):
        bound = functools.partial(step_fn, jax.device_put(adding(n)))
        assert jd.generate(GREEDY, bound, None, FIRST).tokens.tolist() == text(n)
    assert traces == [1]


@pytest.mark.slow
def test_a_callback_that_holds_weights_is_never_taken_for_an_earlier_one():
    held = {}

    def step_fn(state, tokens, step):
        weights, shape = held["table"], jax.ShapeDtypeStruct((1, V), np.float32)
        return state, jax.pure_callback(lambda ids: weights[np.asarray(ids)], shape, tokens)

    for n in (1, 2):
        held["table"] = adding(n)
        assert jd.generate(GREEDY, step_fn, None, FIRST).tokens.tolist() == text(n)


def test_an_attribute_is_not_taken_for_the_global_of_its_name(monkeypatch):
    monkeypatch.setitem(globals(), "table", adding(1))
    assert reaches_array([lambda: table]) and not reaches_array([lambda model: model.table])


def test_a_list_that_is_bound_with_no_weights_is_the_callers_own():
    def step_fn(traces, state, tokens, step):
        traces.append(1)
        return state, jax.nn.one_hot(tokens + 1, V)

    traces = []
    for _ in range(2):
        jd.generate(GREEDY, functools.partial(step_fn, traces), None, FIRST)
    assert traces == [1]


def test_a_changed_number_beside_captured_weights_is_a_new_program():
    held = {"table": jax.device_put(adding(1)), "shift": 0}

    def step_fn(state, tokens, step):
        return state, held["table"][(tokens + held["shift"]) % V]

    for held["shift"] in (0, 1):
        assert jd.generate(GREEDY, step_fn, None, FIRST).tokens.tolist() == text(1 + held["shift"])


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["generate", "beams", "speculate", "generate_many"])
def test_every_function_of_every_loop_follows_its_weights(loop):
    held, told = {}, []

    def prefill_fn(prompts):
        return None, held["model"][prompts[:, -1]]

    def extend_fn(state, tokens, start):
        return state, held["model"][tokens]

    def draft_fn(state, tokens, start):
        return state, held["model"][tokens] + 9 * held["bias"]

    def processor(logits, state):
        return logits + 9 * held["bias"] * (state.lengths[:, None] == 2)

    def tell(index, *values):
        told.append(index)

    def run(n):
        held.update(model=jax.device_put(adding(n)), bias=jax.device_put(adding(n)[2]))
        prompts, sampler = np.array([[V - n]]), dataclasses.replace(GREEDY, processor=processor)
        drafter = jd.drafters.DraftModel(draft_fn, None, 1)
        if loop == "generate_many":
            arguments = {"slots": 1, "drafter": drafter, "on_finish": tell}
            return jd.generate_many(sampler, prefill_fn, extend_fn, prompts, **arguments)
        if loop == "speculate":
            return jd.speculate(sampler, extend_fn, None, FIRST, drafter=drafter, on_token=tell)
        search = jd.BeamSearch(num_beams=1, max_new_tokens=3, processor=processor)
        return jd.generate(search if loop == "beams" else sampler, extend_fn, None, FIRST)

    assert np.ravel(run(1).tokens).tolist() == [0, 1, 3]
    with compilations() as seen:
        assert np.ravel(run(2).tokens).tolist() == [0, 2, 4]
    assert not seen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Following:
    """A constraint, and a processor, that reads the global `table` in `init` and `advance`."""

    def init(self, batch_size, width, *_):
        return jnp.broadcast_to(jnp.asarray(table)[0], (batch_size * width, V))

    def advance(self, state, tokens):
        return jnp.asarray(table)[tokens]

    def bitmask(self, state):
        return jd.pack_bitmask(state > 0)

    def done(self, state):
        return jnp.zeros(len(state), bool)

    def apply(self, state, logits):
        return logits + 9 * state


def _flat(state, tokens, start):
    return state, jnp.zeros_like(tokens, jnp.float32)[..., None].repeat(V, -1)


def _flat_prefill(prompts):
    return _flat(None, prompts[:, 0], 0)


def in_generate(strategy):
    return jd.generate(strategy, _flat, None, 0 * FIRST)


def in_beams(strategy):
    parts = {"constraint": strategy.constraint, "processor": strategy.processor}
    return in_generate(jd.BeamSearch(num_beams=1, max_new_tokens=3, **parts))


def in_speculate(strategy):
    return jd.speculate(strategy, _flat, None, 0 * FIRST, drafter=jd.drafters.Lookup(1))


def in_generate_many(strategy):
    return jd.generate_many(strategy, _flat_prefill, _flat, [[0]], slots=1)


def on_a_mesh(strategy):
    mesh = make_mesh(AxisType.Explicit, "xla")
    return jd.generate(strategy, _flat, None, place(np.zeros((4, V), "f"), mesh, P("rows")))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["constraint", "processor"])
@pytest.mark.parametrize("run", [in_generate, in_beams, in_speculate, in_generate_many, on_a_mesh])
def test_a_users_constraint_or_processor_follows_its_arrays(run, part):
    strategy = dataclasses.replace(GREEDY, **{part: Following()})
    globals().update(table=jax.device_put(adding(1)))
    assert np.ravel(run(strategy).tokens)[:3].tolist() == [1, 2, 3]
    globals().update(table=jax.device_put(adding(2)))
    with compilations() as seen:
        found = run(strategy)
    assert np.ravel(found.tokens)[:3].tolist() == [2, 4, 1]
    assert not seen


@pytest.mark.slow
def test_steps_outside_jit_follow_an_array_and_compile_only_when_it_changes():
    sampler = dataclasses.replace(GREEDY, constraint=Following())
    globals().update(table=adding(0))
    for n in (1, 2):
        np.copyto(table, adding(n))
        state = sampler.step(sampler.admit(sampler.init(1, V), [0])[1], FIRST)
        with compilations() as seen:
            state = sampler.step(sampler.step(state, FIRST), FIRST)
        assert state.generated.tolist() == [[n, 2 * n, 3 * n % V]]
        assert not seen


@pytest.mark.slow
def test_a_users_drafter_follows_its_arrays():
    @jax.tree_util.register_static
    class Guessing:
        num_drafts = 1

        def init(self, sampler, state, model_state):
            return None

        def propose(self, draft_state, sampler, state, model_state):
            return None, _read(state.tokens).argmax(1, keepdims=True)

    drafter, extend_fn = Guessing(), functools.partial(_bound_step, jax.device_put(adding(1)))
    for n, calls in ((2, 2), (1, 1)):
        globals().update(table=jax.device_put(adding(n)))
        assert jd.speculate(GREEDY, extend_fn, None, FIRST, drafter=drafter).model_calls == calls


def test_a_strategy_sees_later_changes_to_the_weights_bound_to_its_processor():
    def biased(weights, logits, state):
        return logits + 9 * weights["bias"]

    weights = {}
    sampler = dataclasses.replace(GREEDY, processor=functools.partial(biased, weights))
    step_fn = functools.partial(_bound_step, jax.device_put(adding(1)))
    for n in (1, 2):
        weights["bias"] = jax.device_put(adding(n)[:1])
        assert jd.generate(sampler, step_fn, None, FIRST).tokens.tolist() == [[n] * 3]


def test_equal_callbacks_each_get_their_own_calls():
    @dataclasses.dataclass(frozen=True)
    class Collector:
        steps: list = dataclasses.field(default_factory=list, compare=False)

        def __call__(self, step, tokens, done):
            self.steps.append(step)

    step_fn = functools.partial(_bound_step, jax.device_put(adding(1)))
    for collector in (Collector(), Collector()):
        jd.generate(GREEDY, step_fn, None, FIRST, on_token=collector)
        jax.effects_barrier()
        assert collector.steps == [0, 1, 2]


def test_an_assert_that_pytest_rewrote_leads_nowhere():
    def forward(x):
        assert x.ndim == 2

    assert "@pytest_ar" in forward.__code__.co_names
    assert not reaches_array([forward])
