"""Times jaxdecode beside its peers, on one card in one run, and writes a table and charts."""

import argparse
import json
from pathlib import Path

import jax
from tqdm import tqdm

import jaxdecode as jd
from benchmarks import (
    attention,
    charts,
    constraints,
    copies,
    eager,
    engine,
    loops,
    report,
    rollouts,
    sampling,
    scoring,
    selection,
    settings,
    slots,
    speculation,
    split,
)

SUITES = {
    "headline": lambda: sampling.run(quick=True),
    "sampling": sampling.run,
    "selection": selection.run,
    "scoring": scoring.run,
    "copies": copies.run,
    "attention": attention.run,
    "constraints": constraints.run,
    "settings": settings.run,
    "loops": loops.run,
    "speculation": speculation.run,
    "slots": slots.run,
    "rollouts": rollouts.run,
    "engine": engine.run,
    "split": split.run,
    "eager": eager.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if jd.default_implementation() != "cuda":
        parser.error("the benchmarks need the CUDA kernels and a GPU: see `python -m jaxdecode`")

    card = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    args.out.mkdir(parents=True, exist_ok=True)
    rows: list[dict] = []
    try:
        for suite in args.suites or list(SUITES)[1:]:
            rows.extend(tqdm(SUITES[suite](), desc=suite, unit=" timings", mininterval=1))
    finally:  # a failure late in a long run keeps what was measured
        (args.out / "results.json").write_text(json.dumps({"card": card, "rows": rows}))
        text = f"{card}\n\n{report.table(rows)}"
        (args.out / "results.md").write_text(text, encoding="utf-8")
        print(text)
    charts.draw(rows, card, args.out)


if __name__ == "__main__":
    main()
