"""Times Plait beside its peers, and writes a table and JSON."""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from . import report
from .compare import Comparison, compare
from .engines import ENGINES
from .floors import Floors
from .rows import MODEL_ROWS, ROWS, Row, make_data
from .worker import Worker, WorkerError, ask_all


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(ROWS), default="cpu")
    add(
        "--threads",
        type=int,
        default=2,
        help="CPU threads, and the cores that all engines are held to (default 2)",
    )
    add("--rows", default="", metavar="REGEX", help="only the rows whose name matches")
    add("--engines", type=lambda text: text.split(","), metavar="A,B", help=f"of {','.join(ENGINES['cpu'])}")
    add("--size", action="append", default=[], metavar="NAME=N", help="change a size that --list shows")
    add("--minilm", metavar="FILE", help="add CPU rows for Xenova/all-MiniLM-L6-v2's onnx/model.onnx")
    add("--resnet", metavar="FILE", help="add a CPU row for an ONNX export of ResNet-50")
    add(
        "--quick", action="store_true", help="5 short rounds, with no floors, and torch_compile only if named"
    )
    add("--verbose", action="store_true", help="print the time of every mode of every engine")
    add("--list", action="store_true", help="print the rows and their sizes")
    add("--plans", action="store_true", help="print Plait's plan for each row instead of timing it")
    add(
        "--timeout", type=float, default=600, metavar="SECONDS", help="give up on an engine that takes longer"
    )
    add("--output", type=Path, default=Path("build/bench"), metavar="FOLDER", help="default build/bench")
    options = parser.parse_args()

    known = ENGINES[options.device]
    options.engines = options.engines or [
        name for name in known if not (options.quick and name == "torch_compile")
    ]
    if unknown := set(options.engines) - set(known):
        parser.error(f"unknown engines {', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if not all(re.fullmatch(r"\w+=[1-9]\d*", size) for size in options.size):
        parser.error("--size takes NAME=N")
    if not 1 <= options.threads <= len(os.sched_getaffinity(0)):
        parser.error(f"--threads must be from 1 to {len(os.sched_getaffinity(0))}")
    sizes = {name: int(value) for name, value in (size.split("=") for size in options.size)}
    models = [replace(row, file=file) for row in MODEL_ROWS if (file := getattr(options, row.kind))]
    if models and options.device != "cpu":
        parser.error("the model rows have peers only on the CPU")
    options.rows = [
        replace(row, sizes={name: sizes.get(name, value) for name, value in row.sizes.items()})
        for row in ROWS[options.device] + models
        if re.search(options.rows, row.name)
    ]
    if not options.rows:
        parser.error("no row matches: see --list")
    return options


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rounds, self.turn_seconds = (5, 0.04) if options.quick else (15, 0.1)
        self.workers: dict[str, Worker] = {}
        self.versions: dict[str, str] = {}
        self.problems: list[str] = []
        self.comparisons: list[Comparison] = []
        self.floors: Floors | None = None

    def report_problem(self, text: str) -> None:
        self.problems.append(text)
        print(f"problem: {text}", file=sys.stderr, flush=True)

    def start(self, names: list[str]) -> None:
        """Starts these engines anew. One that cannot start is left out."""
        options = self.options
        self.stop(names)
        for worker, answer in ask_all(
            [Worker(name, options.device, options.threads, options.timeout) for name in names], "start"
        ):
            if isinstance(answer, WorkerError):
                self.report_problem(f"{worker.name} is left out: {answer}")
                worker.close()
            else:
                self.workers[worker.name], self.versions[worker.name] = worker, answer

    def stop(self, names: list[str]) -> None:
        for name in self.workers.keys() & names:
            self.workers.pop(name).close()

    def measure_floors(self) -> None:
        try:
            self.floors = Floors(self.options.device, self.options.threads)
        except (subprocess.SubprocessError, OSError, ValueError) as error:
            self.report_problem(f"no floors: {error}")

    def time(self, row: Row) -> None:
        workers = [self.workers[name] for name in ENGINES[row.device] if name in self.workers]
        comparison = compare(row, workers, self.rounds, self.turn_seconds)
        comparison.floor = self.floors.seconds(row) if self.floors else None
        self.comparisons.append(comparison)
        print(
            report.table_line(comparison),
            *(report.details(comparison) if self.options.verbose else []),
            sep="\n",
            flush=True,
        )
        for problem in report.problems(comparison):
            self.report_problem(problem)
        self.save()
        # A failure may have left a process, or its hold on the GPU, unusable.
        self.start(sorted({entry.engine for entry in comparison.entries if entry.problem}))

    def introduction(self) -> str:
        method = f"{report.METHOD[self.options.device]} {report.RATIO}".format(
            threads=self.options.threads, rounds=self.rounds
        )
        return f"{'; '.join(self.versions.values())}.\n\n{method}\n\n{report.HEADER}"

    def save(self) -> None:
        options = self.options
        options.output.mkdir(parents=True, exist_ok=True)
        lines = [
            self.introduction(),
            *map(report.table_line, self.comparisons),
            "",
            *(f"- {text}" for text in self.problems),
        ]
        (options.output / f"{options.device}.md").write_text("\n".join(lines))
        results = {
            "device": options.device,
            "threads": options.threads,
            "engines": self.versions,
            "peak_rates": self.floors.rates if self.floors else None,
            "problems": self.problems,
            "rows": [report.record(comparison) for comparison in self.comparisons],
        }
        (options.output / f"{options.device}.json").write_text(json.dumps(results, indent=1))


def print_plans(options: argparse.Namespace) -> None:
    import plait

    from .engines.plait import compile_row

    device = "cuda:sm_90" if options.device == "cuda" and len(plait.devices()) == 1 else options.device
    for row in options.rows:
        print(f"{row.title}\n{compile_row(row, make_data(row), options.threads, device)[1].specialize()}")


def main() -> int:
    options = parse_arguments()
    if options.list:
        for row in options.rows:
            print(f"{row.name:14} {row.title:52} {' '.join(f'{name}={n}' for name, n in row.sizes.items())}")
        return 0
    if options.plans:
        print_plans(options)
        return 0
    if options.device == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    session = Session(options)
    try:
        session.start(options.engines)
        if not options.quick:
            session.measure_floors()
        print(session.introduction(), flush=True)
        for row in options.rows:
            session.time(row)
    finally:
        session.stop(options.engines)
    print(f"\nWrote {options.output / options.device}.md and .json")
    return 1 if session.problems else 0


if __name__ == "__main__":
    sys.exit(main())
