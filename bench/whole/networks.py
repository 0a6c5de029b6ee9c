"""Common networks in `f16`, with random weights. Plait runs PyTorch's export."""

import io
from typing import Any

import torch
import torch._inductor.config

import plait

from .. import zoo
from .sides import Side, plait_side, torch_side


def draw(network: zoo.Network, batch: int) -> tuple[Any, Any]:
    torch.manual_seed(0)
    shape = (batch, *network.shape[1:])
    x = torch.randint(1000, 20000, shape) if network.takes_tokens else torch.randn(shape).half()
    return zoo.ready_model(network).half(), x


def in_plait(module: Any, x: Any, device: str) -> Side:
    zoo.export_as_typed(module, x, file := io.BytesIO())
    return plait_side(lambda: (plait.onnx.load(file.getvalue()).outputs[0], []), {"x": x}, device)


def in_torch(module: Any, x: Any) -> Side:
    """Freezing folds the batch norms, as the export does."""
    if x.ndim == 4:
        module, x = (each.to(memory_format=torch.channels_last) for each in (module, x))
    torch._inductor.config.freezing = True
    compiled = torch.compile(module, dynamic=False)
    return torch_side(torch.no_grad()(lambda: compiled(x)))
