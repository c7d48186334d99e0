"""Decodes in two processes on the loopback address, with rows over them and two parts in each.

Usage: python -m support.two_hosts. It starts both, and prints their reports.
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys


def start_both():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would take the coordinator's address for one outside.
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-m", "support.two_hosts", address]
    hosts = [
        subprocess.Popen([*command, str(i)], env=environment, stdout=subprocess.PIPE, text=True)
        for i in range(2)
    ]
    try:
        return [json.loads(host.communicate(timeout=500)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def one_host(address, index):
    import jax

    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

    import numpy as np
    from jax.experimental.multihost_utils import process_allgather, sync_global_devices
    from jax.sharding import AxisType, Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    import jaxdecode as jd
    from support import jobs

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("rows", "model"), (AxisType.Explicit,) * 2)

    def spread(x, *spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)

    prompts, table = jobs.random_prompts(np.random.default_rng(0), 6), jobs.table(0)
    keys = np.arange(12, dtype=np.uint32).reshape(6, 2)
    options = {"max_new_tokens": jobs.T, "eos_id": jobs.EOS, "repetition_penalty": 1.3}
    sampler = jd.Sampler(min_p=0.1, **options)

    # The reference is one loop, since `generate_many` gives what `generate` does.
    alone = jobs.CacheModel(table)
    tokens = alone.generate(sampler, prompts, key=keys).tokens
    scored = jd.score(alone.prefill(prompts)[1], tokens[:, 0], top_logprobs=4)

    model = jobs.CacheModel(spread(table, None, "model"))
    prompts, keys = spread(prompts, "rows"), spread(keys, "rows")

    def agrees(found, expected):
        return bool(np.allclose(process_allgather(found, tiled=True), expected, atol=1e-5))

    def generate(sampler=sampler, **more):
        return model.generate(sampler, prompts, key=keys, **more)

    def generate_many(**more):
        return model.generate_many(sampler, prompts, slots=2, key=keys, **more)

    def error_of(call):
        try:
            call()
        except ValueError as error:
            return str(error)
        return "no error"

    refused = {
        "on_token": lambda: generate(on_token=print),
        "on_finish": lambda: generate_many(on_finish=print),
    }
    if importlib.util.find_spec("llguidance"):
        grammar = jd.constraints.Grammar('start: "ab"+', jobs.tokenizer())
        refused["Grammar"] = lambda: generate(jd.Sampler(constraint=grammar, **options))

    with jax.set_mesh(mesh):
        first = generate().tokens
        own = jd.score(model.prefill(prompts)[1], first[:, 0], top_logprobs=4)
        found = {"generate": first, "generate_many": generate_many().tokens}
        errors = {name: error_of(call) for name, call in refused.items()}
    verdicts = {name: agrees(x, tokens) for name, x in found.items()}
    verdicts["score"] = all(map(agrees, jax.tree.leaves(own), jax.tree.leaves(scored)))
    sync_global_devices("end")
    return {"agrees": verdicts, "errors": errors}


if __name__ == "__main__":
    print(json.dumps(one_host(*sys.argv[1:]) if sys.argv[1:] else start_both()))
