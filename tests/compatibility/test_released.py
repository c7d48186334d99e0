"""What the first release took and gave, every later one takes and gives."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import jax
import numpy as np
import pytest
from compatibility import released_programs

import jaxdecode as jd

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
# Defaults that gave wrong results.
CORRECTED = {("jaxdecode.generate", "cache_start"): "None"}


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED["results"])
def test_a_released_program_gives_the_same_result(name, implementation):
    if "Grammar" in name:
        pytest.importorskip("llguidance")
    found = released_programs.leaves(released_programs.PROGRAMS[name](implementation))
    assert list(found) == list(RELEASED["results"][name])
    for path, (dtype, values) in RELEASED["results"][name].items():
        expected = np.array(values, dtype)
        assert (found[path].dtype, found[path].shape) == (expected.dtype, expected.shape), path
        # Ids and lengths are far too small for this to hide a difference in one.
        np.testing.assert_allclose(found[path], expected, rtol=1e-5, atol=1e-5, err_msg=path)


def test_every_released_name_takes_its_released_arguments():
    surface = released_programs.surface()
    assert not RELEASED["surface"].keys() - surface.keys()
    for name, released in RELEASED["surface"].items():
        if released is None:
            continue
        released = [[*p[:2], CORRECTED.get((name, p[0]), p[2])] for p in released]
        now = surface[name]
        by_position = [p for p in released if p[1] != "KEYWORD_ONLY"]
        assert now[: len(by_position)] == by_position, name
        assert all(p in now for p in released), name
        assert all(p in released or p[2] is not None for p in now), f"{name} needs a new argument"


@pytest.mark.parametrize("module", [jd, jd.constraints, jd.drafters, jd.runtime])
def test_annotations_can_be_read_at_run_time(module):
    """Libraries that fill a dataclass from a file or a command line depend on that."""
    items = [getattr(module, name) for name in module.__all__]
    classes = [item for item in items if inspect.isclass(item)]
    members = [member for cls in classes for _, member in inspect.getmembers(cls)]
    functions = [item for item in items + members if inspect.isfunction(item)]
    assert any([typing.get_type_hints(item) for item in classes + functions])


@pytest.mark.parametrize("split", [False, True], ids=["one key", "a key for each entry"])
def test_a_state_holds_its_key_as_given_and_takes_another(split):
    old, new = (jax.random.split(k) if split else k for k in map(jax.random.key, (0, 1)))
    sampler, logits = jd.Sampler(max_new_tokens=2, num_samples=3), np.zeros((6, 999), np.float32)
    state = sampler.init(2, 999, key=old)
    assert (state.key == old).all()
    assert state.key.shape == old.shape
    found = sampler.step(dataclasses.replace(state, key=new), logits)
    expected = sampler.step(sampler.init(2, 999, key=new), logits)
    np.testing.assert_array_equal(found.tokens, expected.tokens)
