"""The two sides of a row: each is built, run once, and can then be timed."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import plait


@dataclass
class Side:
    # Returns when the GPU has finished.
    run: Callable[[], object]
    # On the host.
    result: Any
    first_seconds: float
    peak_bytes: int = 0


def on_host(tensor: Any) -> plait.Array:
    return plait.Array(tensor.detach().contiguous().cpu())


def plait_side(
    build: Callable[[], tuple[Any, list[Any]]],
    feeds: dict[str, Any],
    device: str,
    changes: Sequence[dict[str, Any]] = (),
    **options: Any,
) -> Side:
    """`build` gives an output and the updates. Runs with `changes` to the feeds add to the result."""
    start = time.perf_counter()
    output, updates = build()
    executable = plait.compile([output], updates=updates, device=device, **options)
    binding = executable.bind({name: on_host(values).to(device) for name, values in feeds.items()})
    binding.run()
    result = binding.outputs[0].to("cpu").to("float32").numpy()
    seconds = time.perf_counter() - start
    for change in changes:
        other = executable.run({name: on_host(values) for name, values in (feeds | change).items()})[0]
        result = np.concatenate([result, other.to("cpu").to("float32").numpy()])
    plait.Device(device).trim_memory()
    return Side(binding.run, result, seconds, plait.Device(device).memory_used)


@contextmanager
def on_side_stream() -> Iterator[None]:
    """What a CUDA graph is to hold must first have run off the default stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def torch_side(call: Callable[[], Any]) -> Side:
    """Under a CUDA graph. `call` compiles when it is first called."""
    torch.backends.cudnn.benchmark = True
    start = time.perf_counter()
    with on_side_stream():
        result = call().detach().float().cpu().numpy()
        seconds = time.perf_counter() - start
        call()
        torch.cuda.reset_peak_memory_stats()
        call()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()

    def run(kept: object = call) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return Side(run, result, seconds, peak)
