"""OpenVINO, tuned for latency and held to f32: by default it computes in bf16 where the processor can."""

import importlib
import sys
from functools import partial
from typing import Any

from ..rows import Data, Row
from . import Call, Modes, warmed

# Importing OpenVINO reports usage over the network if it finds this module.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
openvino = importlib.import_module("openvino")


def describe(device: str) -> str:
    return f"OpenVINO {openvino.__version__.split('-')[0]}"


def request_for(model: bytes | str, feeds: Data, threads: int) -> Any:
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        # Otherwise it takes one thread where the two that it is given share a core.
        "ENABLE_HYPER_THREADING": True,
    }
    network = core.read_model(model)
    # It is fastest with every length known.
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    for name, array in feeds.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    return request


def bound(model: bytes | str, feeds: Data, threads: int) -> Call:
    request = request_for(model, feeds, threads)
    return warmed(partial(request.infer, share_outputs=True), lambda results: list(results.values()))


def modes(row: Row, data: Data, threads: int) -> Modes:
    # Here, so that the onnx package does not count toward a new process's memory.
    from .onnx_models import make_model

    if made := make_model(row, data):
        yield "bound", partial(bound, *made, threads)
