"""The least time that a row can take, from rates measured on this machine."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .rows import Row, least_work


def measure_gpu() -> None:
    """Prints the rates of a large copy and of large matrix products."""
    import torch

    def per_second(function: Any, *arguments: Any) -> float:
        rates = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(5):
                function(*arguments)
            torch.cuda.synchronize()
            rates.append(5 / (time.perf_counter() - start))
        return max(rates)

    source = torch.randn(1 << 28, device="cuda")
    print("bytes", 2 * source.nbytes * per_second(torch.empty_like(source).copy_, source))
    for dtype in ("float32", "float16"):
        matrix = source[: 8192**2].view(8192, 8192).to(getattr(torch, dtype))
        print(dtype, 2 * 8192**3 * per_second(torch.mm, matrix, matrix))


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


class Floors:
    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        # Operations or bytes a second.
        self.rates: dict[str, float] = {}
        if device == "cuda":
            lines = output_of(sys.executable, "-m", __name__).splitlines()
            self.rates = {name: float(rate) for name, rate in map(str.split, lines)}
            return
        self.folder = tempfile.TemporaryDirectory()
        self.probe = f"{self.folder.name}/peak"
        tuning = (
            ["-march=native", "-mprefer-vector-width=512"]
            if platform.machine() == "x86_64"
            else ["-mcpu=native"]
        )
        source = str(Path(__file__).with_name("peak.cpp"))
        output_of(
            os.environ.get("CXX", "c++"),
            "-std=c++20",
            "-O3",
            "-ffp-contract=fast",
            "-pthread",
            *tuning,
            source,
            "-o",
            self.probe,
        )

    def cpu_rate(self, what: str) -> float:
        name = f"bytes within {what}" if what.isdigit() else what
        if name not in self.rates:
            self.rates[name] = float(output_of(self.probe, str(self.threads), what))
        return self.rates[name]

    def seconds(self, row: Row) -> float | None:
        work = least_work(row)
        if self.device == "cuda":
            # Nothing here measures the rate of one-bit tensor cores, so Hamming search has no floor.
            return max(work.flops / self.rates[row.dtype], work.bytes_moved / self.rates["bytes"]) or None
        amounts = {
            "flops": work.flops,
            "popcounts": work.popcounts,
            str(int(work.footprint)): work.bytes_moved,
        }
        return max((amount / self.cpu_rate(what) for what, amount in amounts.items() if amount), default=None)


if __name__ == "__main__":
    measure_gpu()
