"""ONNX Runtime, with every graph optimisation."""

from functools import partial

import onnxruntime

from ..rows import Data, Row
from . import Call, Modes, warmed
from .onnx_models import make_model

onnxruntime.disable_telemetry_events()


def describe(device: str) -> str:
    return f"ONNX Runtime {onnxruntime.__version__}"


def modes(row: Row, data: Data, threads: int) -> Modes:
    if (made := make_model(row, data)) is None:
        return
    model, feeds = made
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if row.weights:
        # It is fastest with every length known.
        for declared in onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).get_inputs():
            for name, length in zip(declared.shape, feeds[declared.name].shape):
                if isinstance(name, str):
                    options.add_free_dimension_override_by_name(name, length)
    # One session for both modes: the idle threads of a second one would spin.
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def bound() -> Call:
        binding, results = session.io_binding(), session.run(names, feeds)
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name, array in zip(names, results):
            array.fill(0)
            binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return warmed(partial(session.run_with_iobinding, binding), lambda _: results)

    yield "run", lambda: warmed(partial(session.run, names, feeds), list)
    yield "bound", bound
