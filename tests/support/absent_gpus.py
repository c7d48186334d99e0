"""Compiles the CUDA path for four GPUs that are not there, and prints what each program holds.

Usage: python -m support.absent_gpus SCENARIO auto|explicit
"""

import json
import re
import sys

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from support.operations import OPERATIONS, B, V, stack

H100 = """
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84929347584 memory_bandwidth: 3352320000000
}
"""
COLLECTIVE = r" (all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
KERNELS = {name: operation for name, operation in OPERATIONS.items() if operation.kernel}


def rows():
    # A packed prompt's offsets are a running sum, which crosses the shards.
    for name, operation in KERNELS.items():
        if name != "layout_packed_prompts":
            yield name, operation.bound("cuda"), operation.inputs(), operation.specs()


def vmap():
    """The map's axis is the sharded one, and the first argument is shared along it."""
    for name in ("sample", "apply_bitmask", "beam_candidates", "attention_mask"):
        operation = KERNELS[name]
        first, inputs = next(iter(operation.arguments)), operation.inputs()
        axes = dict.fromkeys(inputs, 0) | {first: None}
        specs = {key: P() if axis is None else P("rows") for key, axis in axes.items()}
        mapped = stack([inputs] * 8) | {first: inputs[first]}
        yield name, jax.vmap(operation.bound("cuda"), (axes,)), mapped, specs


def vocabulary():
    operation = KERNELS["sample-shared"]
    specs = operation.specs() | {"logits": P(None, "rows")}
    yield "sample", operation.bound("cuda"), operation.inputs(), specs


def generate():
    def step_fn(cache, tokens, step):
        cache = jax.numpy.where(np.arange(6)[:, None] == step, tokens[:, None, None], cache)
        return cache, jax.numpy.sin(cache.sum(1))

    common = {"max_new_tokens": 6, "eos_id": 2, "repetition_penalty": 1.2}
    inputs = np.zeros((B, 6, V), np.float32), np.zeros((B, V), np.float32), np.uint32([0, 1])
    for strategy in (jd.Sampler(top_p=0.9, **common), jd.BeamSearch(num_beams=3, **common)):

        def run(inputs, strategy=strategy):
            cache, logits, key = inputs
            layout = {"state_axes": jd.KVCache(0, 1), "cache_start": 0}
            return jd.generate(strategy, step_fn, cache, logits, key=key, **layout)

        yield type(strategy).__name__, run, inputs, (P("rows"), P("rows"), P())


def contents(function, inputs, specs, mesh):
    def abstract(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    text = jax.jit(function).lower(jax.tree.map(abstract, inputs, specs)).compile().as_text()
    return {
        "kernels": sorted(set(re.findall(r'custom_call_target="jaxdecode_(\w+)"', text))),
        "collectives": sorted(re.findall(COLLECTIVE, text)),
    }


def four_gpus():
    jax.devices()  # the plugin must be loaded before it is asked for a topology
    return topologies.get_topology_desc("", "cuda", topology="1x1x4", target_config=H100).devices


def main(scenario, axis_type):
    mesh = Mesh(np.array(four_gpus()), ("rows",), (AxisType[axis_type.title()],))
    programs = {f.__name__: f for f in (rows, vmap, vocabulary, generate)}[scenario]()
    print(json.dumps({name: contents(*program, mesh) for name, *program in programs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
