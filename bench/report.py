"""The results as a Markdown table and as JSON."""

import statistics
from dataclasses import asdict
from typing import Any

from .compare import Comparison

HEADER = """\
| Workload | Plait | Fastest peer | Its time | Ratio | Middle half | Target | Floor | Floor / Plait |
|---|--:|---|--:|--:|--:|--:|--:|--:|"""
METHOD = {
    "cpu": "Each engine has {threads} threads and a process of its own, stopped while another is timed.",
    "cuda": "Inputs and results stay on the GPU. Every engine is timed by the host's clock, from the call "
    "until the GPU is done, one call at a time. Top-k and Hamming search are compared with frameworks only, "
    "not with a GPU search library. cuDNN's f32 GRU uses TF32.",
}
RATIO = "The ratio is the fastest peer's time over Plait's: the median of {rounds} paired rounds."


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def table_line(comparison: Comparison) -> str:
    ours, peer, ratios, floor = (
        comparison.fastest(True),
        comparison.fastest(False),
        comparison.ratios(),
        comparison.floor,
    )
    quarter = len(ratios) // 4
    cells = [
        comparison.row.title,
        duration(ours.seconds if ours else None),
        f"{peer.engine}, {peer.mode}" if peer else "",
        duration(peer.seconds if peer else None),
        f"{statistics.median(ratios):.2f}x" if ratios else "",
        f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}" if ratios else "",
        f"{comparison.row.target:g}x",
        duration(floor),
        f"{floor / ours.seconds:.0%}" if ours and floor else "",
    ]
    return f"| {' | '.join(cells)} |"


def problems(comparison: Comparison) -> list[str]:
    return [
        f"{comparison.row.name}, {e.engine} {e.mode}: {e.problem}" for e in comparison.entries if e.problem
    ]


def details(comparison: Comparison) -> list[str]:
    timed = sorted((entry for entry in comparison.entries if entry.times), key=lambda entry: entry.seconds)
    return [f"    {duration(entry.seconds):>9}  {entry.engine}, {entry.mode}" for entry in timed]


def record(comparison: Comparison) -> dict[str, Any]:
    ratios, peer = comparison.ratios(), comparison.fastest(False)
    return {
        **asdict(comparison.row),
        "title": comparison.row.title,
        "floor_seconds": comparison.floor,
        "fastest_peer": f"{peer.engine}, {peer.mode}" if peer else None,
        "ratio": statistics.median(ratios) if ratios else None,
        "ratios": ratios,
        "entries": [{**asdict(e), "seconds": e.seconds if e.times else None} for e in comparison.entries],
    }
