"""A table of the rows that the benchmarks yield."""

from collections import defaultdict

_EXTRAS = {
    "bytes": "{:.2f} TB/s",
    "tokens_per_s": "{:.0f} tokens/s",
    "floors": "{:.2f} times the floor",
    "unsplit": "{:.2f} times the unsplit call",
    "bases": "{:.2f} times the base",
    "greedy_steps": "{:.2f} times greedy",
    "tokens_a_call": "{:.2f} tokens a call",
    "with_prefill": "{:.2f} times faster with prefill",
    "p99_us": "{:.0f} at the 99th percentile",
    "steps": "{:.2f} ordinary steps",
    "share_read": "{:.2f} of the prompt tokens read",
    "compiles": "{:.0f} compiles",
    "grown_bytes": "{:.1f} MB more",
    "peak_bytes": "{:.0f} MB",
    "peak_bytes_at_10": "{:.0f} MB at ten times the queue",
    "scratch_bytes": "{:.0f} MB of scratch",
    "scratch_bytes_at_10": "{:.0f} MB at ten times the rows",
}


def _describe(row: dict) -> str:
    scale = {x: 1e6 if "bytes" in x else 1 for x in _EXTRAS} | {"bytes": row["us"] * 1e6}
    extras = [form.format(row[x] / scale[x]) for x, form in _EXTRAS.items() if x in row]
    return f"{row['contender']} {row['us']:.1f}" + (f" ({', '.join(extras)})" if extras else "")


def table(rows: list[dict]) -> str:
    """Markdown, with a line for each case: our time, how it compares, and every contender's."""
    cases = defaultdict(list)
    for row in rows:
        cases[row["op"], row["case"]].append(row)
    lines = ["| operation | case | times faster | µs |", "| --- | --- | --- | --- |"]
    for (op, case), found in cases.items():
        ours = [row["us"] for row in found if row["contender"] == "cuda"]
        peers = [row["us"] for row in found if row["contender"] not in ("cuda", "floor")]
        ratio = f"{min(peers) / ours[0]:.2f}" if ours and peers else ""
        lines.append(f"| {op} | {case} | {ratio} | {'; '.join(map(_describe, found))} |")
    return "\n".join(lines) + "\n"
