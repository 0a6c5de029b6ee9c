"""Networks exported in `f16` and `bf16`, beside the same ones in `f32`. All run in Plait, on the CPU."""

import io
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import plait

from . import zoo
from .report import duration, line

NAMES = (
    "resnet18",
    "mobilenet-v2",
    "mobilenet-v3",
    "efficientnet-b0",
    "regnet-y",
    "convnext",
    "vit-small",
    "swin-tiny",
    "distilbert",
)
HEADER = """\
| Network | In `f32` | Speed in `f16` | In `bf16` | Error in `f16` | In `bf16` |
|---|--:|--:|--:|--:|--:|"""


def bound(network: zoo.Network, dtype: str, threads: int) -> Any:
    import torch

    torch.manual_seed(0)
    kind = getattr(torch, dtype)
    module = zoo.ready_model(network).to(kind)
    x = (
        torch.randint(1000, 20000, network.shape)
        if network.takes_tokens
        else torch.randn(network.shape).to(kind)
    )
    zoo.export_as_typed(module, x, file := io.BytesIO())
    binding = plait.compile(plait.onnx.load(file.getvalue()).outputs, threads=threads).bind(
        {"x": plait.Array(x)}
    )
    binding.run()
    return binding


def least_seconds(binding: Any) -> float:
    marks = []
    for _ in range(6):
        binding.run()
        marks.append(time.perf_counter())
    return float(np.diff(marks).min())


def compare_halves(pattern: str, threads: int, rounds: int, output: Path) -> int:
    lines = [HEADER]
    for name in filter(re.compile(pattern).search, NAMES):
        bindings = [bound(zoo.NETWORKS[name], dtype, threads) for dtype in ("float32", "float16", "bfloat16")]
        exact, *others = (binding.outputs[0].to("float32").numpy() for binding in bindings)
        seconds = np.array([[least_seconds(binding) for binding in bindings] for _ in range(rounds)])
        ratios = [f"{ratio:.2f}x" for ratio in np.median(seconds[:, :1] / seconds[:, 1:], 0)]
        errors = [f"{np.linalg.norm(other - exact) / np.linalg.norm(exact):.2%}" for other in others]
        lines.append(line(name, duration(statistics.median(seconds[:, 0])), *ratios, *errors))
    print(text := "\n".join(lines))
    output.mkdir(parents=True, exist_ok=True)
    (output / "cpu-halves.md").write_text(text + "\n")
    return 0
