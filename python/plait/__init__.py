"""Plait: build a tensor graph, differentiate it, compile it and run it on the CPU or an NVIDIA GPU."""

# Everything is defined by the extension, under this package's name. The build generates the stubs from it.
import sys as _sys

from . import _core, _onnx_backend
from ._core import *  # noqa: F403
from ._core import __version__ as __version__

_core.onnx.backend = _sys.modules["plait.onnx.backend"] = _onnx_backend
