"""Times a model's first result in a new process with empty caches, and that process's peak memory.

The clock starts once the engine has been imported. Each engine loads only what a user's program would."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .engines import BASELINE_FOLDER
from .models import onnx_file
from .rows import Data, Row, comparable, make_data

MODES = {
    "cpu": [
        ("plait", "run"),
        ("baseline", "run"),
        ("onnxruntime", "default"),
        ("onnxruntime", "unoptimised"),
        ("openvino", "run"),
    ],
    "cuda": [("plait", "run"), ("baseline", "run"), ("torch_compile", "compiled")],
}
CACHES = (
    "PLAIT_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
)
# Loads the model, and gives a function that runs it.
Loader = Callable[[], Callable[[], list[Any]]]


class FirstResult(NamedTuple):
    seconds: float
    peak_bytes: int
    results: list[Any]


def plait(row: Row, data: Data, threads: int, mode: str) -> Loader:
    import plait

    def load() -> Callable[[], list[Any]]:
        model = plait.onnx.load(onnx_file(row), precision=None if row.dtype == "float32" else row.dtype)
        # For a GPU, both engines compile their kernels on every core.
        executable = plait.compile(model.outputs, device=row.device, threads=threads * (row.device == "cpu"))
        return lambda: [np.asarray(array) for array in executable.run(data)]

    return load


def baseline(row: Row, data: Data, threads: int, mode: str) -> Loader:
    sys.path.insert(0, os.environ[BASELINE_FOLDER])
    return plait(row, data, threads, mode)


def onnxruntime(row: Row, data: Data, threads: int, mode: str) -> Loader:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if mode == "unoptimised":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = partial(onnxruntime.InferenceSession, onnx_file(row), options, ["CPUExecutionProvider"])
    return lambda: partial(session().run, None, data)


def openvino(row: Row, data: Data, threads: int, mode: str) -> Loader:
    from .engines.openvino import compile_model, request_for

    def load() -> Callable[[], list[Any]]:
        request = request_for(compile_model(onnx_file(row), data, threads), data)
        return lambda: list(request.infer().values())

    return load


def torch_compile(row: Row, data: Data, threads: int, mode: str) -> Loader:
    import torch
    import torch._inductor.compile_fx

    from .engines.torch import read
    from .engines.torch_models import Network

    def load() -> Callable[[], list[Any]]:
        torch.set_grad_enabled(False)
        network = torch.compile(Network(row), fullgraph=True, dynamic=False)
        return lambda: read(network(*(torch.from_numpy(array).to(row.device) for array in data.values())))

    return load


def measure(row: Row, engine: str, mode: str, threads: int, patience: float) -> FirstResult:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = {**os.environ, **{name: f"{folder}/{name}" for name in CACHES}}
        environment |= {"OMP_NUM_THREADS": str(threads), "ORT_DISABLE_TELEMETRY": "1"}
        (letter := Path(folder) / "letter").write_bytes(pickle.dumps((row, engine, mode, threads)))
        command = [sys.executable, "-m", __name__, str(letter)]
        subprocess.run(command, env=environment, stdout=sys.stderr, timeout=patience, check=True)
        return FirstResult(*pickle.loads(letter.read_bytes()))


def main(letter: Path) -> None:
    row, engine, mode, threads = pickle.loads(letter.read_bytes())
    data = make_data(row)
    load = globals()[engine](row, data, threads, mode)
    start = time.perf_counter()
    run = load()
    results = run()
    seconds = time.perf_counter() - start
    # Some engines settle on their memory only after the first run.
    for _ in range(3):
        run()
    # getrusage would count the process that this one was forked from.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) or [0]
    letter.write_bytes(pickle.dumps((seconds, int(kibibytes) << 10, comparable(row, data, results))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
