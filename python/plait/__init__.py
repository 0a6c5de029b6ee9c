"""Plait: build a tensor graph, differentiate it, compile it and run it on the CPU or an NVIDIA GPU."""

# Everything is defined by the extension, under this package's name. The build generates the stubs from it.
from ._core import *  # noqa: F403
from ._core import __version__ as __version__
