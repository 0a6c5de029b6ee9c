"""One module an engine. Each has `describe(device)` and `modes(row, data, threads)`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

ENGINES = {
    "cpu": ["plait", "torch", "torch_compile", "jax", "onnxruntime", "openvino", "faiss", "plait_f32"],
    "cuda": ["plait", "torch", "torch_compile", "jax"],
}
SWEEP_ENGINES = {"cpu": ["plait", "onnxruntime", "faiss"], "cuda": ["plait", "torch"]}
# Every engine makes this many calls before the one whose results are compared, so that state agrees too.
WARM_UP_CALLS = 3


@dataclass
class Call:
    """One way to compute a row, warmed up."""

    # Computes it once, and returns when the device is done.
    run: Callable[[], Any]
    # Turns what `run` gave into host arrays.
    read: Callable[[Any], list[NDArray[Any]]]


# The ways that an engine offers, by name. They are built one by one, so that one may fail alone.
Modes = Iterator[tuple[str, Callable[[], Call]]]


def warmed(run: Callable[[], Any], read: Callable[[Any], list[NDArray[Any]]]) -> Call:
    for _ in range(WARM_UP_CALLS):
        run()
    return Call(run, read)
