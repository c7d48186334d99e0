"""Charts of the rows that the benchmarks yield. docs/pictures/ has copies of some."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.sampling import VOCAB


def draw(rows: list[dict], card: str, folder: Path) -> None:
    """Writes a PNG for each suite that has a chart and is among the rows."""
    charts = {
        "sampling": (_sampling, [row for row in rows if "cell" in row]),
        "rollouts": (_rollouts, [row for row in rows if row["op"] == "rollouts"]),
        "attention": (_attention, [row for row in rows if row["op"].startswith("attention,")]),
    }
    for name, (chart, own) in charts.items():
        if own:
            chart(own, card).savefig(folder / f"{name}.png", dpi=90)


def _rollouts(rows: list[dict], card: str) -> Figure:
    """A panel for each model, with the default settings."""
    models = [case for case in dict.fromkeys(row["case"] for row in rows) if "," not in case]
    figure = Figure((8, 2.2), layout="constrained")
    for panel, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        rates = {row["contender"]: row["tokens_per_s"] for row in rows if row["case"] == model}
        names = ["jaxdecode" if name == "cuda" else name for name in rates]
        bars = panel.barh(names, rates.values(), color=["C0", *["darkgrey"] * (len(names) - 1)])
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(title=model, xlabel="tokens a second", xlim=(0, 1.25 * max(rates.values())))
        panel.invert_yaxis()
    figure.suptitle(f"A round of rollouts, with seeded weights: {card}")
    return figure


def _attention(rows: list[dict], card: str) -> Figure:
    """Our speed as a multiple of the faster peer's, for each head size."""
    times: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        times[row["op"]][row["case"]][row["contender"]] = row["us"]
    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, len(times), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (op, cases) in zip(panels, times.items(), strict=True):
        ratios = {
            case: min(us for name, us in own.items() if name != "cuda") / own["cuda"]
            for case, own in cases.items()
            if len(own) > 1
        }
        panel.bar_label(panel.barh(list(ratios), ratios.values()), fmt="{:.2f}", padding=3)
        panel.axvline(1, color="grey", linewidth=1, zorder=0)
        panel.margins(x=0.15)
        panel.set(title=op, xlabel="times the faster peer's speed")
    panels[0].invert_yaxis()
    figure.suptitle(card)
    return figure


def _sampling(rows: list[dict], card: str) -> Figure:
    """The fastest form of each library, against the batch and against the vocabulary."""
    usual = {"kind": "broad", "dtype": "bfloat16", "k": None, "allowed": None}
    usual |= {"temperature": None, "seed": 0}
    sweeps = {"batch": usual | {"vocab": VOCAB}, "vocab": usual | {"batch": 32}}
    # The odd vocabulary would overprint its neighbour.
    shown = [row for row in rows if "cell" in row and row["cell"]["vocab"] != VOCAB - 1]
    figure = Figure((9, 6.5), layout="constrained")
    axes = figure.subplots(2, 2)
    for line, (axis, fixed) in zip(axes, sweeps.items(), strict=True):
        for panel, mode in zip(line, ("top-k + top-p", "top-p"), strict=True):
            best: dict[str, dict[int, float]] = defaultdict(dict)
            for row in shown:
                if row["op"] == mode and fixed.items() <= row["cell"].items():
                    times, x = best[row["contender"].split()[0]], row["cell"][axis]
                    times[x] = min(row["us"], times.get(x, row["us"]))
            for library, times in best.items():
                label = "jaxdecode" if library == "cuda" else library
                panel.loglog(*zip(*sorted(times.items()), strict=True), "o-", label=label)
            ticks = sorted(best["cuda"])
            panel.set_xticks(ticks, [str(x) for x in ticks], rotation=90 if axis == "vocab" else 0)
            panel.set_xticks([], minor=True)
            panel.set(title=mode, xlabel=axis, ylabel="µs a call")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"{card}, bfloat16: V={VOCAB} above, batch 32 below")
    return figure
