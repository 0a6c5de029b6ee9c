"""Turns a run's JSON into a Markdown table, which it prints, and a chart."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from . import chart

# A run, or one row of it, as the JSON holds it.
Record = dict[str, Any]

HEADER = """\
| Workload | Plait | Fastest peer | Its time | Ratio | Middle half | Target | Floor | Floor / Plait |
|---|--:|---|--:|--:|--:|--:|--:|--:|"""
SWEEP_HEADER = """\
| Case | Workload | Plait | Fastest peer | Its time | Ratio |
|---|---|--:|---|--:|--:|"""
METHOD = {
    "cpu": "Each engine has {threads} threads and a process of its own, stopped while another is timed.",
    "cuda": "Inputs and results stay on the GPU. Every engine is timed by the host's clock, from the call "
    "until the GPU is done, one call at a time. Top-k and Hamming search are compared with frameworks only, "
    "not with a GPU search library. cuDNN's f32 GRU uses TF32.",
}
RATIO = "The ratio is the fastest peer's time over Plait's: the median of {rounds} paired rounds."
# A sweep's cases below this ratio are cliffs.
CLIFF = 0.9


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * factor
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def table_line(row: Record, is_sweep: bool) -> str:
    ours, ratios, floor = row["plait_seconds"], row["ratios"], row["floor_seconds"]
    quarter = len(ratios) // 4
    cells = [
        row["title"],
        duration(ours),
        row["fastest_peer"] or "",
        duration(row["peer_seconds"]),
        f"{row['ratio']:.2f}x" if ratios else "",
    ]
    further = [
        f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}" if len(ratios) > 1 else "",
        f"{row['target']:g}x" if row["target"] else "",
        duration(floor),
        f"{floor / ours:.0%}" if ours and floor else "",
    ]
    return f"| {' | '.join([row['name'], *cells] if is_sweep else cells + further)} |"


def details(row: Record) -> list[str]:
    timed = sorted((entry for entry in row["entries"] if entry["times"]), key=lambda entry: entry["seconds"])
    return [f"    {duration(entry['seconds']):>9}  {entry['engine']}, {entry['mode']}" for entry in timed]


def introduction(run: Record) -> str:
    method = f"{METHOD[run['device']]} {RATIO}".format(**run)
    weights = " The models have random weights." if any(r["weights"] == "random" for r in run["rows"]) else ""
    return f"{'; '.join(run['engines'].values())}.\n\n{method}{weights}\n"


def headline_rows(run: Record) -> list[Record]:
    """The others are for information, and do not count toward the mean."""
    return [
        row
        for row in run["rows"]
        if row["ratio"] and ((row["target"] and row["is_headline"]) or run["is_sweep"])
    ]


def summary(run: Record) -> str:
    if not (ratios := [row["ratio"] for row in headline_rows(run)]):
        return ""
    mean = f"{statistics.geometric_mean(ratios):.2f}x"
    if run["is_sweep"]:
        cliffs = sum(ratio < CLIFF for ratio in ratios)
        return f"{cliffs} of {len(ratios)} cases are below {CLIFF}x. The geometric mean is {mean}."
    return f"The geometric mean of the {len(ratios)} headline rows is {mean}."


def memory_notes(run: Record) -> list[str]:
    return [
        f"Peak memory of the process for {row['title'].split(':')[0]}: "
        + "; ".join(f"{e['engine']}, {e['mode']} {e['peak_bytes'] >> 20} MiB" for e in row["entries"])
        + "."
        for row in run["rows"]
        if row["is_fresh"] and run["device"] == "cpu"
    ]


def notes(run: Record) -> list[str]:
    return [
        f"- {text}" for text in (summary(run), *memory_notes(run), *run["notes"], *run["problems"]) if text
    ]


def markdown(run: Record) -> str:
    is_sweep = run["is_sweep"]
    rows = sorted(run["rows"], key=lambda row: row["ratio"] or 0) if is_sweep else run["rows"]
    table = [SWEEP_HEADER if is_sweep else HEADER, *(table_line(row, is_sweep) for row in rows)]
    return "\n".join([introduction(run), *table, "", *notes(run), ""])


def write_chart(run: Record, path: Path) -> None:
    if rows := headline_rows(run):
        where = "GPU" if run["device"] == "cuda" else "CPU"
        path.write_text(chart.draw(rows, f"The fastest peer's time over Plait's, on the {where}"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("run", type=Path, help="the JSON that ./dev bench wrote")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    saved = json.loads(options.run.read_text())
    print(markdown(saved), end="")
    if options.chart:
        write_chart(saved, options.chart)
