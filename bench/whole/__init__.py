"""Whole models on the GPU. Each row has a process with empty caches, which holds both of its sides.

A group of rows compiles side by side, and then each is timed while the others wait."""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..floors import Floors
from ..fresh import CACHES
from ..report import duration, line, middle_half

HEADER = """\
| Work | Plait | Peer | Its time | Ratio | Middle half | Target | Floor / Plait | First result | Its first |
|---|--:|---|--:|--:|--:|--:|--:|--:|--:|"""


def measure_group(names: list[str], rounds: int) -> dict[str, Any]:
    """Leaves out a row that failed."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        processes = {
            name: subprocess.Popen(
                [sys.executable, "-m", f"{__name__}.rows", name, str(rounds)],
                env=os.environ
                | {cache: f"{folder}/{name}/{cache}" for cache in CACHES}
                | {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_NUM_THREADS": "2"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for name in names
        }
        print(f"Compiling {', '.join(names)}", file=sys.stderr, flush=True)
        ready = [name for name, process in processes.items() if process.stdout and process.stdout.readline()]
        answers = {name: processes[name].communicate("\n")[0] for name in ready}
    return {name: json.loads(answer) for name, answer in answers.items() if answer}


def compare_whole_models(pattern: str, rounds: int, jobs: int, output: Path) -> int:
    from .rows import ROWS

    names = list(filter(re.compile(pattern).search, ROWS))
    bandwidth, groups = Floors("cuda", 1).rates["bytes"], -(-len(names) // jobs)
    records: dict[str, Any] = {}
    output.mkdir(parents=True, exist_ok=True)
    for group in range(groups):
        records |= measure_group(names[group::groups], rounds)
        # A run that is cut short keeps the groups that it finished.
        (output / "cuda-models.json").write_text(json.dumps(records, indent=1))
    agreeing = [
        name for name in names if name in records and records[name]["distance"] <= ROWS[name].tolerance
    ]

    lines, notes, networks = [HEADER], [f"A copy moves {bandwidth / 1e12:.2f} TB a second."], []
    for name in agreeing:
        row, record = ROWS[name], records[name]
        ours, theirs = np.median(record["seconds"], 0)
        ratios = sorted(peer / own for own, peer in record["seconds"])
        verdict = f"{statistics.median(ratios):.2f}x", middle_half(ratios), row.target
        floor = f"{row.least_bytes / bandwidth / ours:.0%}" if row.least_bytes else ""
        firsts = map(duration, record["first_seconds"])
        lines.append(line(row.title, duration(ours), row.peer, duration(theirs), *verdict, floor, *firsts))
        if name.startswith("net-"):
            networks.append(statistics.median(ratios))
        if name.startswith("train-"):
            own, peer = (f"{size / 2**30:.2f} GiB" for size in record["peak_bytes"])
            notes.append(f"{row.title}: {own} against {peer}.")
    if networks:
        mean = statistics.geometric_mean(networks)
        notes.append(f"The networks' geometric mean is {mean:.2f}x, and their worst {min(networks):.2f}x.")
    notes += [f"Failed, or disagreed with its peer: {name}" for name in names if name not in agreeing]
    print(text := "\n".join([*lines, "", *notes]))
    (output / "cuda-models.md").write_text(text + "\n")
    return int(agreeing != names)
