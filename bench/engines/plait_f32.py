"""Plait with `f32` weights, as the peer of its own quantised rows."""

from functools import partial

from ..rows import Data, Row
from . import Modes
from .plait import decode


def describe(device: str) -> str:
    return "Plait with f32 weights"


def modes(row: Row, data: Data, threads: int) -> Modes:
    if row.kind == "gpt2":
        yield "bound", partial(decode, row, data, threads, int8=False)
