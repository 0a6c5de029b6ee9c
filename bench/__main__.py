"""Times Plait beside its peers, and writes a table, a chart and JSON."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from . import models, overhead, report, streams
from .compare import compare, compare_fresh
from .engines import BASELINE, BASELINE_FOLDER, ENGINES, INDUCTOR_ENGINES, SWEEP_ENGINES, ZOO_ENGINES
from .floors import Floors
from .halves import compare_halves
from .language_models import compare_language_models
from .ranks import compare_ranks
from .rows import ROWS, TINY, ZOO_ROWS, Row, make_data
from .sweeps import sweep
from .training import compare_training
from .whole import compare_whole_models
from .worker import Worker, WorkerError, ask_all, precompile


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
    add(
        "--against",
        type=Path,
        metavar="FOLDER",
        help="also pair Plait with the build whose package is in FOLDER",
    )
    add("--rounds", type=int, metavar="N", help="of turns, for each row (default 15)")
    add("--size", action="append", default=[], metavar="NAME=N", help="change a size that --list shows")
    add("--random-weights", action="store_true", help="build the models instead of downloading them")
    add(
        "--sweep",
        action="store_true",
        help="time random shapes instead of the table, and list the worst first",
    )
    add("--ranks", type=int, metavar="N", help="time data-parallel training on N ranks instead of the table")
    add("--streams", action="store_true", help="time streams of new shapes instead of the table")
    add("--language", action="store_true", help="time a language model beside llama.cpp instead of the table")
    add("--training", action="store_true", help="time training steps beside PyTorch instead of the table")
    add("--zoo", action="store_true", help="time common networks on the CPU instead of the table")
    add("--halves", action="store_true", help="time networks in f16 and bf16 beside f32 instead of the table")
    add("--models", action="store_true", help="time whole models on the GPU instead of the table")
    add("--seed", type=int, default=0, help="of the sweep (default 0)")
    add("--cases", type=int, default=4, metavar="N", help="of each family in the sweep (default 4)")
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="peers that compile at once beforehand (default: on a GPU, every core)",
    )
    add(
        "--quick", action="store_true", help="5 short rounds, with no floors, and torch.compile only if named"
    )
    add("--compile-only", action="store_true", help="fetch the models and fill the peers' caches, then stop")
    add("--verbose", action="store_true", help="print the time of every mode of every engine")
    add("--list", action="store_true", help="print the rows and their sizes")
    add("--plans", action="store_true", help="print Plait's plan for each row instead of timing it")
    add(
        "--timeout", type=float, default=600, metavar="SECONDS", help="give up on an engine that takes longer"
    )
    add("--output", type=Path, default=Path("build/bench"), metavar="FOLDER", help="default build/bench")
    options = parser.parse_args()

    known = ENGINES[options.device]
    usual = [name for name in known if not (options.quick and name in INDUCTOR_ENGINES)]
    if (options.zoo or options.language or options.training or options.halves) and options.device != "cpu":
        parser.error("--zoo, --language, --training and --halves are for the CPU")
    if options.models and options.device != "cuda":
        parser.error("--models needs --device cuda")
    usual = ZOO_ENGINES if options.zoo else usual
    options.engines = options.engines or (SWEEP_ENGINES[options.device] if options.sweep else usual)
    options.jobs = options.jobs or (len(os.sched_getaffinity(0)) if options.device == "cuda" else 1)
    if unknown := set(options.engines) - set(known):
        parser.error(f"unknown engines {', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if options.against:
        if not (options.against / "plait/__init__.py").exists():
            parser.error(f"{options.against} holds no plait package")
        if "plait" not in options.engines or options.ranks:
            parser.error("--against needs the engine plait, and does not go with --ranks")
        options.engines = [*options.engines, BASELINE]
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all(re.fullmatch(r"\w+=[1-9]\d*", size) for size in options.size):
        parser.error("--size takes NAME=N")
    if not 1 <= options.threads <= len(os.sched_getaffinity(0)):
        parser.error(f"--threads must be from 1 to {len(os.sched_getaffinity(0))}")
    if options.ranks is not None and not (
        options.device == "cpu" and 2 <= options.ranks <= len(os.sched_getaffinity(0))
    ):
        parser.error("--ranks must be from 2 to the number of cores, on the CPU")
    if options.list and (
        options.language or options.training or options.streams or options.models or options.halves
    ):
        parser.error("--list is for the table, the sweep and the zoo")
    if options.language or options.training or options.models or options.halves:
        return options
    if options.streams:
        options.rows = [name for name in streams.ROWS[options.device] if re.search(options.rows, name)]
        return options
    sizes = {name: int(value) for name, value in (size.split("=") for size in options.size)}
    rows = sweep(options.device, options.seed, options.cases) if options.sweep else ROWS[options.device]
    rows = ZOO_ROWS if options.zoo else rows
    options.rows = [
        replace(
            row,
            sizes={name: sizes.get(name, value) for name, value in row.sizes.items()},
            weights="random" if row.weights and options.random_weights else row.weights,
        )
        for row in rows
        if re.search(options.rows, row.name) and not (row.kind == "gpt2" and options.random_weights)
    ]
    if not options.rows:
        parser.error("no row matches: see --list")
    return options


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rounds, self.turn_seconds = (
            (7, 0.02) if options.sweep else (5, 0.04) if options.quick else (15, 0.1)
        )
        self.rounds = options.rounds or self.rounds
        if options.device == "cuda":
            # Nothing else runs there, and a turn still holds several of the longest calls.
            self.turn_seconds = min(self.turn_seconds, 0.03)
        self.workers: dict[str, Worker] = {}
        self.versions: dict[str, str] = {}
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.records: list[report.Record] = []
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
        options = self.options
        if row.is_fresh:
            rounds = 1 if row.device == "cuda" else options.rounds or (3 if options.quick else 7)
            comparison = compare_fresh(row, list(self.workers), rounds, options.threads, options.timeout)
        else:
            workers = [
                self.workers[name] for name in (*ENGINES[row.device], BASELINE) if name in self.workers
            ]
            comparison = compare(row, workers, self.rounds, self.turn_seconds)
        comparison.floor = self.floors.seconds(row) if self.floors else None
        self.records.append(record := comparison.record())
        details = report.details(record) if options.verbose else []
        print(report.table_line(record, options.sweep), *details, sep="\n", flush=True)
        failed = [entry for entry in comparison.entries if entry.problem]
        for entry in failed:
            self.report_problem(f"{row.name}, {entry.engine} {entry.mode}: {entry.problem}")
        if row.name == TINY.name and record["plait_seconds"]:
            self.note_overhead(row, record["plait_seconds"])
        self.save()
        # A failure may have left a process, or its hold on the GPU, unusable.
        self.start(sorted({entry.engine for entry in failed}))

    def note_overhead(self, row: Row, from_python: float) -> None:
        try:
            from_cpp = report.duration(overhead.seconds_from_cpp(row, self.options.threads))
        except (subprocess.SubprocessError, OSError) as error:
            self.report_problem(f"no overhead from C++: {error}")
        else:
            both = f"{report.duration(from_python)} from Python and {from_cpp} from C++"
            self.notes.append(f"A bound run of a tiny graph takes {both}.")

    def results(self) -> report.Record:
        return {
            "device": self.options.device,
            "threads": self.options.threads,
            "rounds": self.rounds,
            "is_sweep": self.options.sweep,
            "engines": self.versions,
            "peak_rates": self.floors.rates if self.floors else None,
            "notes": self.notes,
            "problems": self.problems,
            "rows": self.records,
        }

    @property
    def stem(self) -> Path:
        options = self.options
        kinds = [kind for kind in ("sweep", "zoo", "against") if getattr(options, kind)]
        return Path(options.output) / "-".join([options.device, *kinds])

    def save(self) -> None:
        results = self.results()
        self.stem.parent.mkdir(parents=True, exist_ok=True)
        self.stem.with_suffix(".json").write_text(json.dumps(results, indent=1))
        self.stem.with_suffix(".md").write_text(report.markdown(results))
        report.write_chart(results, self.stem.with_suffix(".svg"))


def print_plans(options: argparse.Namespace) -> None:
    import plait

    from .engines.plait import compile_row

    device = "cuda:sm_90" if options.device == "cuda" and len(plait.devices()) == 1 else options.device
    models.fetch(options.rows)
    for row in (row for row in options.rows if row.kind != "gpt2"):
        builder, executable = compile_row(row, make_data(row), options.threads, device)
        shapes = {name: array.shape for name, array in builder.feeds.items()}
        print(f"{row.title}\n{executable.specialize(shapes)}")


def get_ready(options: argparse.Namespace) -> None:
    models.fetch(options.rows)
    if options.jobs > 1 or options.compile_only:
        precompile(options.rows, options.engines, options.threads, options.jobs, options.timeout)


def main() -> int:
    options = parse_arguments()
    # For the processes that this one starts.
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    if options.device == "cpu" and not options.ranks:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    if options.language:
        return compare_language_models(options.rows, options.threads, options.rounds or 7, options.output)
    if options.training:
        return compare_training(
            options.rows, options.threads, options.rounds or 3, not options.quick, options.output
        )
    if options.halves:
        return compare_halves(options.rows, options.threads, options.rounds or 15, options.output)
    if options.models:
        return compare_whole_models(options.rows, options.rounds or 7, options.jobs, options.output)
    if options.streams:
        return streams.compare_streams(
            options.device, options.rows, options.threads, options.rounds or 7, options.output
        )
    if options.list:
        for row in options.rows:
            print(f"{row.name:20} {row.title:52} {' '.join(f'{name}={n}' for name, n in row.sizes.items())}")
        return 0
    if options.plans:
        print_plans(options)
        return 0
    if options.against:
        os.environ[BASELINE_FOLDER] = str(options.against.resolve())
    if options.ranks:
        return compare_ranks(options.ranks, options.engines, 5 if options.quick else 21, options.output)
    session = Session(options)
    try:
        if options.compile_only:
            get_ready(options)
            return 0
        with ThreadPoolExecutor(1) as background:
            ready = background.submit(get_ready, options)
            session.start(options.engines)
            ready.result()
        if not (options.quick or options.sweep or options.zoo or options.against):
            session.measure_floors()
        print(report.SWEEP_HEADER if options.sweep else report.HEADER, flush=True)
        for row in options.rows:
            session.time(row)
    except subprocess.CalledProcessError:
        print("A model could not be fetched. With no network, use --random-weights.", file=sys.stderr)
        return 1
    finally:
        session.stop(options.engines)
    results = session.results()
    if options.sweep:
        cliffs = [row for row in session.records if (row["ratio"] or 0) < report.CLIFF]
        worst_first = sorted(cliffs, key=lambda row: row["ratio"] or 0)
        print("", *(report.table_line(row, True) for row in worst_first), sep="\n")
    print("", *report.pairing(results), *report.notes(results), sep="\n")
    print(f"Wrote {session.stem}.md, .json and .svg")
    return 1 if session.problems else 0


if __name__ == "__main__":
    sys.exit(main())
