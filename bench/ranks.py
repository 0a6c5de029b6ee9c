"""Data-parallel training on one rank and on several, beside PyTorch's DistributedDataParallel.

Each rank has one thread and a batch of its own. One rank alone and all together take turns, and each round
gives a ratio. Run as a module, this is one rank of one engine."""

import importlib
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
NAMES = {"plait": "Plait", "torch": "PyTorch"}
STEPS_A_TURN = 4
HEADER = """\
| Workload of a rank | Engine | Step, 1 rank | Step, {0} ranks | Speed-up | Middle half | With no exchange |
|---|---|--:|--:|--:|--:|--:|"""


def plait(row: Row, data: Data, is_shared: bool) -> Callable[[], Any]:
    from .engines.plait import compile_row

    builder, executable = compile_row(replace(row, options={"data_parallel": is_shared}), data, 1, "cpu")
    binding = executable.bind(builder.feeds)

    def step() -> Any:
        binding.run()
        return binding.outputs[0]

    return step


def torch(row: Row, data: Data, is_shared: bool) -> Callable[[], Any]:
    import torch

    from .engines.torch import CLASSIFIERS
    from .engines.torch_models import channels_last

    torch.set_num_threads(1)
    x, *weights = (channels_last(torch.tensor(array)) for array in (data["x"], *numbered(data, "p")))

    class Classifier(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(weights)

        def forward(self, x: Any) -> Any:
            return CLASSIFIERS[row.kind](x, *self.weights)

    model = Classifier()
    if is_shared:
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


def time_turn(step: Callable[[], Any]) -> float:
    """The mean, since ranks wait for each other's slow steps. One step first fills the caches."""
    step()
    start = time.perf_counter()
    for _ in range(STEPS_A_TURN):
        step()
    return (time.perf_counter() - start) / STEPS_A_TURN


def be_a_rank(engine: str, rounds: str, folder: str) -> None:
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    group = importlib.import_module(engine).distributed
    if engine == "torch":
        group.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    results: dict[str, Any] = {}
    for row in ROWS:
        data = make_data(replace(row, sizes={**row.sizes, "n": row["n"] * ranks}))
        data |= {name: np.split(data[name], ranks)[rank] for name in ("x", "labels")}
        shared, own = (globals()[engine](row, data, is_shared) for is_shared in (True, False))
        for _ in range(WARM_UP_CALLS):
            loss = shared().item()
            own()
        # The ranks share caches and memory, so even with no exchange they slow each other.
        turns = {"alone": own if rank == 0 else lambda: None, "shared": shared, "apart": own}
        results[row.name] = {"loss": loss, **{name: [] for name in turns}}
        for name, step in [*turns.items()] * int(rounds):
            group.barrier()
            results[row.name][name].append(time_turn(step))
    group.barrier()
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(results))


def launch(engine: str, ranks: int, rounds: int) -> Any:
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "GLIBC_TUNABLES": ALLOCATOR}
    mpirun = f"mpirun -n {ranks} --allow-run-as-root --use-hwthread-cpus --bind-to hwthread".split()
    with tempfile.TemporaryDirectory() as folder:
        command = [*mpirun, sys.executable, "-m", __name__, engine, str(rounds), folder]
        subprocess.run(command, env={**os.environ, **settings}, check=True)
        return json.loads(Path(folder, "results").read_text())


def table_line(row: Row, engine: str, ranks: int, times: dict[str, Any]) -> str:
    alone, shared, apart = (np.array(times[name]) for name in ("alone", "shared", "apart"))
    low, gain, high = np.percentile(ranks * alone / shared, [25, 50, 75])
    cells = [row.title, NAMES[engine], *(duration(statistics.median(turns)) for turns in (alone, shared))]
    cells += [f"{gain:.2f}x", f"{low:.2f} to {high:.2f}", f"{np.median(ranks * alone / apart):.2f}x"]
    return f"| {' | '.join(cells)} |"


def compare_ranks(ranks: int, engines: list[str], rounds: int, output: Path) -> int:
    """Prints the table, and gives the exit status."""
    runs = {engine: launch(engine, ranks, rounds) for engine in NAMES if engine in engines}
    lines, problems = [HEADER.format(ranks)], []
    for row in ROWS:
        lines += [table_line(row, engine, ranks, run[row.name]) for engine, run in runs.items()]
        losses = [run[row.name]["loss"] for run in runs.values()]
        if not np.allclose(losses, losses[:1], rtol=row.tolerance):
            problems.append(f"- {row.name}: the engines' losses differ: {losses}")
    print(text := "\n".join([*lines, "", *problems]))
    output.mkdir(parents=True, exist_ok=True)
    (output / "ranks.md").write_text(text)
    (output / "ranks.json").write_text(json.dumps(runs, indent=1))
    return 1 if problems else 0


if __name__ == "__main__":
    be_a_rank(*sys.argv[1:])
