"""`sample` beside plain JAX, FlashInfer and the one-pass floor."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import peers, plain_jax, timing, workloads

VOCAB = 151936
BATCHES = (1, 32, 256)
MODES: dict[str, dict[str, Any]] = {
    "top-k + top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.95},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
    "temperature": {"temperature": 0.8},
    "greedy": {"temperature": 0.0},
}
_PLAIN = {
    "top-k + top-p": [plain_jax.top_k_then_top_p],
    "top-p": [plain_jax.top_p_by_sort, plain_jax.top_p_by_bisection],
    "min-p": [plain_jax.min_p_by_mask],
    "temperature": [plain_jax.categorical],
    "greedy": [plain_jax.greedy],
}
# Rows in which top-p keeps most tokens, and very many lie near its cut.
_HARD_NUCLEI: list[dict[str, Any]] = [
    {"temperature": 5.0},
    {"kind": "untrained"},
    {"kind": "equal", "allowed": 0.5},
]
_CHECKED_ROWS = 5


@dataclasses.dataclass(frozen=True)
class Cell:
    mode: str  # one of MODES, or "mixed" for rows that take them in turn
    batch: int
    kind: str = "broad"
    vocab: int = VOCAB
    dtype: str = "bfloat16"
    k: int | None = None
    allowed: float | None = None  # the share of tokens that a bitmask allows
    temperature: float | None = None
    seed: int = 0

    def __str__(self) -> str:
        parts = [f"batch {self.batch}", self.kind, f"V={self.vocab}", self.dtype]
        parts += [f"k={self.k}"] * bool(self.k) + [f"{self.allowed} allowed"] * bool(self.allowed)
        parts += [f"temperature {self.temperature}"] * bool(self.temperature)
        parts += [f"seed {self.seed}"] * bool(self.seed)
        return ", ".join(parts)

    def options(self) -> dict[str, Any]:
        if self.mode == "mixed":
            off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
            turns = {name: [mode.get(name, off[name]) for mode in MODES.values()] for name in off}
            return {name: np.resize(values, self.batch) for name, values in turns.items()}
        options = MODES[self.mode] | ({"top_k": self.k} if self.k else {})
        if self.temperature:
            options["temperature"] = self.temperature
        if self.allowed:
            options["bitmask"] = workloads.bitmask(self.allowed, self.batch, self.vocab)
        return options

    @property
    def program(self) -> "Cell":
        """Other logits run the same programs."""
        return dataclasses.replace(self, kind="broad", seed=0)


def _cells(quick: bool) -> list[Cell]:
    product, both = itertools.product, ("top-k + top-p", "top-p")
    cells = [Cell(*c) for c in product(MODES, BATCHES)]
    if not quick:
        cells += [Cell(*c) for c in product(both, (8, 128, 1024))]
        cells += [Cell(*c) for c in product(MODES, BATCHES, ("peaked", "flat", "sorted", "equal"))]
        vocabs, dtypes = (32000, 50257, 128256, VOCAB, 262144), ("bfloat16", "float32")
        cells += [Cell(*c) for c in product(both, [32], ["broad"], vocabs, dtypes)]
        cells += [Cell(both[0], b, k=k) for b, k in product((32, 256), (1, 256, 1024))]
        cells += [Cell(both[0], b, allowed=share) for b, share in product(BATCHES, (0.5, 0.0001))]
        cells += [Cell(both[0], batch, vocab=VOCAB - 1) for batch in BATCHES]
        for b, dtype in product(BATCHES[1:], dtypes):
            usual = Cell("top-p", b, dtype=dtype)
            cells += [dataclasses.replace(usual, **change) for change in _HARD_NUCLEI]
        cells += [Cell(both[0], 32, "few", dtype=dtype) for dtype in dtypes]
        cells += [Cell("top-p", b, seed=seed) for b, seed in product(BATCHES[1:], (1, 2, 3))]
        cells += [Cell("mixed", batch) for batch in BATCHES[1:]]
    return list(dict.fromkeys(cells))


def _ours(key: jax.Array, logits: jax.Array, options: dict[str, Any]) -> jd.Sample:
    return jd.sample(key, logits, **options)


def _compile(cell: Cell) -> dict[str, timing.Loop]:
    """The loops of ours, whose options are traced, and of plain JAX, whose options are static."""
    logits, options = jax.ShapeDtypeStruct((cell.batch, cell.vocab), cell.dtype), cell.options()
    calls = timing.CALLS if cell.batch <= 32 else timing.CALLS // 2
    loops = {"cuda": timing.Loop(_ours, logits, jax.device_put(options), calls=calls)}
    forms: list[Callable[..., Any]] = [] if cell.allowed else _PLAIN.get(cell.mode, [])
    size = {"calls": 64, "unroll": 2} if cell.mode == "top-p" or cell.k else {"calls": calls}
    for form in forms:
        static = lambda key, x, form=form: form(key, x, *options.values())  # noqa: E731
        loops[f"JAX {form.__name__}"] = timing.Loop(static, logits, **size)
    if cell.mode == "greedy":
        loops["floor"] = timing.Loop(plain_jax.floor, logits)
    return loops


def _filtered(logits: np.ndarray, options: dict[str, Any]) -> Iterator[np.ndarray]:
    """Each row of `filter_logits`, from the pure-JAX twin on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        for row, x in enumerate(logits):
            own = {name: v[row] if np.ndim(v) else v for name, v in options.items()}
            if "bitmask" in own:
                x = np.asarray(jd.apply_bitmask(x, own.pop("bitmask")))
            yield np.asarray(jd.filter_logits(x, **{"top_k": 0, "top_p": 1, "min_p": 0} | own))


def _check(name: str, token: Any, logits: np.ndarray, filtered: np.ndarray) -> None:
    """Ours must be JAX's token. A peer breaks ties its own way, and may round the logits again."""
    token = np.asarray(token)[: len(filtered)]
    if name == "cuda":
        right = token == jax.random.categorical(jax.random.key(0), filtered)
    else:
        least = logits.min(1, where=filtered > -np.inf, initial=np.inf)
        right = logits[np.arange(len(token)), token] >= least - np.abs(least) / 64 - 1e-3
    if not right.all():
        raise AssertionError(f"{name} drew a token that the filter does not keep")


def run(quick: bool = False) -> Iterator[dict]:
    cells = _cells(quick)
    programs = dict.fromkeys(cell.program for cell in cells)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = dict(zip(programs, pool.map(_compile, programs), strict=True))
    source = functools.lru_cache(16)(workloads.logits)

    for cell in cells:
        host = source(cell.kind, cell.batch, cell.vocab, cell.seed).astype(jnp.dtype(cell.dtype))
        logits, options = jnp.asarray(host), cell.options()
        head = host[:_CHECKED_ROWS].astype(np.float32)
        filtered = np.stack(list(_filtered(head, options)))
        row = {"op": cell.mode, "case": str(cell), "cell": dataclasses.asdict(cell)}
        for name, loop in compiled[cell.program].items():
            args = (logits, jax.device_put(options)) if name == "cuda" else (logits,)
            if name != "floor":
                result = loop.result(*args)
                _check(name, getattr(result, "token", result), head, filtered)
            yield row | {"contender": name, "us": loop(*args)}
        if cell.allowed:  # FlashInfer takes no bitmask, so it gets the masked logits for free
            logits = jd.apply_bitmask(logits, options.pop("bitmask"))
        forms = {} if cell.mode == "mixed" else peers.flashinfer_samplers(logits, **options)
        for name, form in forms.items():
            try:
                _check(name, form().cpu(), head, filtered)
            except (AssertionError, RuntimeError, ValueError) as error:
                warnings.warn(f"FlashInfer is not timed at {cell}: {error}", stacklevel=1)
            else:
                yield row | {"contender": f"FlashInfer {name}", "us": timing.torch_us(form, 64)}
