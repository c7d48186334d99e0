"""The CUDA path as JAX hands it to XLA, which needs neither a GPU nor the extension."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.meshes import make_mesh, place
from support.operations import OPERATIONS

import jaxdecode as jd
from jaxdecode._ffi import extension

KERNELS = [name for name, operation in OPERATIONS.items() if operation.kernel]


@pytest.fixture(autouse=True)
def as_if_built(monkeypatch):
    monkeypatch.setattr(extension, "usable", lambda required: True)


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", KERNELS)
def test_one_export_serves_the_cpu_and_cuda_given_the_checks(name):
    operation = OPERATIONS[name]
    function, platforms = jax.jit(operation.bound(None)), ("cpu", "cuda")
    export = jax.export.export(function, platforms=platforms, disabled_checks=jd.export_checks())
    calls = export(operation.inputs()).mlir_module().count("custom_call @jaxdecode_")
    # At these sizes the runtime operations are left to XLA.
    assert calls == (name.split("-")[0] not in jd.runtime.__all__)
    export = jax.export.export(jax.jit(operation.bound("cuda")), platforms=("cuda",))
    with pytest.raises(ValueError, match="jaxdecode_"):
        export(operation.inputs())


@pytest.mark.parametrize(("rows", "kernel"), [(8, False), (8192, True)])
def test_a_runtime_kernel_is_taken_only_where_it_is_faster(rows, kernel):
    text = lower_for_cuda(lambda n: jd.runtime.token_mask(n, 8, 4096), np.ones(rows, np.int32))
    assert ("@jaxdecode_token_mask" in text) == kernel


def test_a_stacked_cache_reaches_the_kernel_by_reshapes_alone():
    def reorder(cache, parents):
        return jd.reorder_beams(cache, parents, axes=jd.KVCache(1, 3), start=1, stop=4)

    cache = [jax.ShapeDtypeStruct((3, 8, 2, 977, 16), np.float16)] * 2
    text = lower_for_cuda(reorder, cache, np.zeros((2, 4), np.int32))
    on_cache = re.findall(r"stablehlo\.(\w+).*x977x", text)
    assert set(on_cache) == {"reshape", "custom_call"}
    assert on_cache.count("custom_call") == 1
    assert text.count("#stablehlo.output_operand_alias") == 2


@pytest.mark.parametrize(("spec", "kernel"), [(P("rows"), True), (P(None, "rows"), False)])
def test_a_cache_split_by_head_takes_the_twin(spec, kernel):
    cache = place(np.zeros((8, 4, 3), np.int32), make_mesh(AxisType.Explicit), spec)
    text = lower_for_cuda(jd.reorder_beams, cache, np.zeros((4, 2), int))
    assert ("@jaxdecode_reorder_beams" in text) == kernel
