"""What XLA makes of the CUDA path on four GPUs. It needs JAX's CUDA plugin, but no GPU."""

import importlib.util

import pytest
from support import fresh_process
from support.extension_process import built

pytestmark = built
each_axis_type = pytest.mark.parametrize("axis_type", ["auto", "explicit"])


def compiled(scenario, axis_type):
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        pytest.skip("needs JAX's CUDA plugin")
    return fresh_process.run(
        "absent_gpus", scenario, axis_type, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"
    )


@each_axis_type
@pytest.mark.parametrize("scenario", ["rows", "vmap"])
def test_sharded_rows_need_no_collective(scenario, axis_type):
    programs = compiled(scenario, axis_type)
    assert {name: x["collectives"] for name, x in programs.items() if x["collectives"]} == {}
    assert {len(x["kernels"]) for x in programs.values()} == {1}


@each_axis_type
def test_a_sharded_vocabulary_does_need_one(axis_type):
    program = compiled("vocabulary", axis_type)["sample"]
    assert program["kernels"] == ["sample"]
    assert {"all-gather", "all-to-all"} & set(program["collectives"])


@each_axis_type
def test_generate_only_agrees_on_when_to_stop(axis_type):
    programs = compiled("generate", axis_type)
    assert "sample" in programs["Sampler"]["kernels"]
    assert {"beam_candidates", "reorder_beams"} <= set(programs["BeamSearch"]["kernels"])
    for program in programs.values():
        # The loop's test of whether any row goes on.
        assert program["collectives"] == ["all-reduce"]
