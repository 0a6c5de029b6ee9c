"""Data-parallel training on one rank and on several, beside PyTorch's DistributedDataParallel.

Each rank has one thread and a batch of its own. Run as a module, it is one rank of one engine."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .engines import WARM_UP_CALLS
from .report import duration
from .rows import TRAINING_RATE, Data, Row, make_data, numbered
from .worker import ALLOCATOR

ROWS = [Row("cnn", "cnn", {"n": 128}), Row("mlp", "mlp", {"n": 512, "h": 2048})]
TIMED_STEPS = 20
HEADER = """\
| Workload of a rank | Engine | Step, 1 rank | Step, {0} ranks | Speed-up | Range | With no exchange |
|---|---|--:|--:|--:|--:|--:|"""


def plait(row: Row, data: Data, ranks: int) -> Callable[[], Any]:
    from .engines.plait import compile_row

    builder, executable = compile_row(replace(row, options={"data_parallel": ranks > 1}), data, 1, "cpu")
    binding = executable.bind(builder.feeds)

    def step() -> Any:
        binding.run()
        return binding.outputs[0]

    return step


def torch(row: Row, data: Data, ranks: int) -> Callable[[], Any]:
    import torch

    from .engines.torch import CLASSIFIERS
    from .engines.torch_models import channels_last

    torch.set_num_threads(1)
    x, *weights = (channels_last(torch.from_numpy(array)) for array in (data["x"], *numbered(data, "p")))

    class Classifier(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(weights)

        def forward(self, x: Any) -> Any:
            return CLASSIFIERS[row.kind](x, *self.weights)

    model = Classifier()
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    optimizer, labels = (
        torch.optim.Adam(model.parameters(), TRAINING_RATE, fused=True),
        torch.from_numpy(data["labels"]),
    )

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def time_steps(step: Callable[[], Any]) -> dict[str, float]:
    for _ in range(WARM_UP_CALLS):
        step()
    times = []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        loss = step()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "loss": loss.item()}


def be_a_rank(engine: str, folder: str) -> None:
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    if engine == "torch" and ranks > 1:
        from torch.distributed import init_process_group

        init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    results = {}
    for row in ROWS:
        data = make_data(replace(row, sizes={**row.sizes, "n": row["n"] * ranks}))
        data |= {name: np.split(data[name], ranks)[rank] for name in ("x", "labels")}
        results[row.name] = time_steps(globals()[engine](row, data, ranks))
        # The ranks share caches and memory, so even without messages they slow each other.
        apart = time_steps(globals()[engine](row, data, 1)) if ranks > 1 else results[row.name]
        results[row.name]["seconds_apart"] = apart["seconds"]
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(results))


def launch(engine: str, ranks: int) -> Any:
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "GLIBC_TUNABLES": ALLOCATOR,
    }
    mpirun = [
        "mpirun",
        "-n",
        str(ranks),
        "--allow-run-as-root",
        "--use-hwthread-cpus",
        "--bind-to",
        "hwthread",
    ]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*mpirun, sys.executable, "-m", __name__, engine, folder], env=environment, check=True)
        return json.loads(Path(folder, "results").read_text())


def compare_ranks(ranks: int, engines: list[str], rounds: int, output: Path) -> int:
    """Prints the table, and gives the exit status."""
    runs: dict[str, list[Any]] = {engine: [] for engine in ("plait", "torch") if engine in engines}
    for _ in range(rounds):
        for engine, pairs in runs.items():
            pairs.append([launch(engine, 1), launch(engine, ranks)])
    lines, problems = [HEADER.format(ranks)], []
    for row in ROWS:
        for engine, pairs in runs.items():
            alone, shared = np.transpose([[run[row.name]["seconds"] for run in pair] for pair in pairs])
            gains = sorted(ranks * alone / shared)
            apart = np.array([pair[1][row.name]["seconds_apart"] for pair in pairs])
            cells = [
                row.title,
                engine,
                duration(statistics.median(alone)),
                duration(statistics.median(shared)),
                f"{statistics.median(gains):.2f}x",
                f"{gains[0]:.2f} to {gains[-1]:.2f}",
                f"{statistics.median(ranks * alone / apart):.2f}x",
            ]
            lines.append(f"| {' | '.join(cells)} |")
        losses = [pairs[0][1][row.name]["loss"] for pairs in runs.values()]
        if not np.ptp(losses) <= 1e-3 * losses[0]:
            problems.append(f"- {row.name}: the engines' last losses differ: {losses}")
    print(text := "\n".join([*lines, "", *problems]))
    output.mkdir(parents=True, exist_ok=True)
    (output / "ranks.md").write_text(text)
    (output / "ranks.json").write_text(json.dumps(runs, indent=1))
    return 1 if problems else 0


if __name__ == "__main__":
    be_a_rank(*sys.argv[1:])
