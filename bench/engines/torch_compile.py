"""PyTorch through torch.compile."""

from functools import partial

import torch
import torch._inductor.cpu_vec_isa

from ..rows import Data, Row
from . import Modes
from . import torch as eager


def describe(device: str) -> str:
    if device == "cuda":
        return f"torch.compile {torch.__version__}"
    # When its probe of the C++ compiler fails, it emits scalar code and says nothing.
    instructions = torch._inductor.cpu_vec_isa.pick_vec_isa()
    if not instructions:
        raise RuntimeError("torch.compile would emit scalar code")
    return f"torch.compile {torch.__version__}, {str(instructions).split()[0]}"


def modes(row: Row, data: Data, threads: int) -> Modes:
    torch.compiler.reset()
    # Freezing packs constant weights.
    torch._inductor.config.freezing = row.device == "cpu" and row.kind in ("matmul", "minilm", "resnet")
    # Kernels may have been compiled beside other processes, whose work would spoil a timed choice among them.
    torch._inductor.config.autotune_local_cache = False
    return eager.modes(row, data, threads, partial(torch.compile, fullgraph=True, dynamic=False))
