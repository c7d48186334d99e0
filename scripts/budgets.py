"""Fails if a kernel uses more registers, or spills more, than budgets.toml allows.

It reads the ptxas reports that the last build left, so it needs no GPU and compiles nothing.
"""

import argparse
import re
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ARCHITECTURE = "sm_90"


class Usage(NamedTuple):
    kernel: str  # with its template arguments, as in SampleKernel<float>
    registers: int
    spills: int  # bytes stored and loaded, with those of the functions that it calls


def _short_name(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True)
    return re.sub(r"(\w+|\(anonymous namespace\))::", "", name).strip()


def _usages(report: str) -> Iterator[Usage]:
    for entry in report.split("Compiling entry function ")[1:]:
        symbol, architecture = re.findall(r"'(\w+)'", entry)[:2]
        if architecture == ARCHITECTURE:
            registers = int(re.findall(r"Used (\d+) registers", entry)[0])
            spills = sum(map(int, re.findall(r"(\d+) bytes spill", entry)))
            yield Usage(_short_name(symbol), registers, spills)


def _measure(root: Path) -> Iterator[Usage]:
    """Goes by the sources, since a build folder keeps the reports of files that are gone."""
    for source in sorted(root.glob("ffi_src/**/*.cu")):
        name = source.relative_to(root)
        reports = list(root.glob(f"build/*/CMakeFiles/_cuda.dir/{name}.o.ptxas"))
        if not reports:
            raise SystemExit(f"{name} has not been built. `make test` builds the kernels.")
        yield from _usages(max(reports, key=lambda path: path.stat().st_mtime).read_text())


def _faults(usages: list[Usage], budgets: dict[str, dict[str, int]]) -> Iterator[str]:
    unused = set(budgets)
    for usage in usages:
        name = usage.kernel if usage.kernel in budgets else usage.kernel.partition("<")[0]
        if name not in budgets:
            yield f"{usage.kernel} has no budget"
            continue
        unused.discard(name)
        for resource in ("registers", "spills"):
            used, allowed = getattr(usage, resource), budgets[name][resource]
            if used > allowed:
                yield f"{usage.kernel} is over its budget of {resource}: {used} > {allowed}"
    for name in sorted(unused):
        yield f"{name} has a budget, but was not built for {ARCHITECTURE}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "root", nargs="?", type=Path, default=Path(__file__).parents[1], help="the checkout"
    )
    root = parser.parse_args().root
    usages = list(_measure(root))
    print("registers  spills  kernel")
    for usage in usages:
        print(f"{usage.registers:9}  {usage.spills:6}  {usage.kernel}")
    budgets = tomllib.loads((root / "scripts/budgets.toml").read_text())
    if faults := list(_faults(usages, budgets)):
        raise SystemExit("\n".join([*faults, "The budgets are in scripts/budgets.toml."]))


if __name__ == "__main__":
    main()
