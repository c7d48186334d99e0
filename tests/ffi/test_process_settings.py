"""The settings that hold for a whole process: CUDA graphs and the compilation cache."""

import pytest
from support import fresh_process


@pytest.mark.slow
def test_a_second_process_finds_its_programs_in_the_persistent_cache(tmp_path):
    """On the default device, so with the kernels where there is a GPU."""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (fresh_process.run("decode_once", PYTHONHASHSEED=s, **cache) for s in "12")
    assert first["hits"] == second["misses"] == 0
    assert second["hits"] == first["misses"] > 0
    assert second["runs"] == first["runs"]


@pytest.mark.gpu
def test_cuda_graphs_change_no_token():
    off, on = "--xla_gpu_enable_command_buffer=", "--xla_gpu_graph_min_graph_size=1"
    whole_loop = f"{on} --xla_gpu_enable_command_buffer=+WHILE"
    results = [fresh_process.run("decode_once", XLA_FLAGS=f) for f in (off, on, whole_loop)]
    first, *others = (run for result in results for run in result["runs"])
    assert others == [first] * 14
