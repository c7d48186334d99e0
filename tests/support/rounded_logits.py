"""Programs that round their logits to 16 bits, and then use them.

`python -m support.rounded_logits` compiles each for a GPU that is not there, and prints the types
of the instructions that read the logits before the rounding.
"""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from support.absent_gpus import four_gpus
from support.selection import KEY

ROWS, V = 256, 200


def scored(x, **options):
    return jd.score(x, np.zeros(ROWS, np.int32), top_k=V // 2, entropy=True, **options)


def gradient(function, x):
    return jax.grad(lambda x: function(x).sum())(x)


def processed(x, **how):
    sampler = jd.Sampler(max_new_tokens=1, processor=lambda x, _: x.astype(np.float32) * 2, **how)
    return sampler.step(sampler.init(ROWS, V, key=KEY), x).tokens


USES = {
    "sample": lambda x, **how: jd.sample(KEY, x, top_k=50, **how).token,
    "top_k": lambda x, **how: jd.top_k(x, 50, **how)[1],
    "beam_candidates": lambda x, **how: jd.beam_candidates(x[:, None], [0.0], 50, **how).token,
    "no penalties": lambda x, **how: jd.apply_penalties(x, [0], **how),
    "processor": processed,
    "tangent": lambda x, **how: jax.jvp(lambda x: scored(x, **how).entropy, [x], [x])[1],
    "gradient of top_logprobs": lambda x, **how: gradient(
        lambda x: scored(x, top_logprobs=2, **how).top_logprobs, x
    ),
    "gradient to temperature": lambda x, **how: gradient(
        lambda t: scored(x, temperature=t, **how).entropy, np.ones(ROWS, np.float32)
    ),
    "gradient of a biased draw": lambda x, **how: gradient(
        lambda x: jd.sample(KEY, x, top_k=50, bias={1: 0.5}, **how).logprob, x
    ),
}


def program(name, implementation):
    return lambda wide: USES[name](wide.astype(jnp.bfloat16), implementation=implementation)


def readers(name, implementation):
    sharding = NamedSharding(Mesh(four_gpus()[:1], "rows"), P())
    wide = jax.ShapeDtypeStruct((ROWS, V), np.float32, sharding=sharding)
    text = jax.jit(program(name, implementation)).lower(wide).compile().as_text()
    entry = text[text.index("\nENTRY") :].split("\n", 2)[2]
    # Found by its shape, since JAX 0.12 passes the key as a parameter too.
    (parameter,) = re.findall(rf"(%\S+) = f32\[{ROWS},{V}\]\S* parameter\(", entry)
    return re.findall(rf"= (\(|\w+).*{re.escape(parameter)}[,)]", entry)


if __name__ == "__main__":
    found = {f"{name}, {how}": readers(name, how) for name in USES for how in ("xla", "cuda")}
    print(json.dumps(found))
