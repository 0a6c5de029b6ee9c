"""The published models in PyTorch, as they would be deployed: folded norms, joined projections and SDPA."""

from typing import Any

import torch
import torch.nn.functional as functional

from ..models import MINILM_EPSILON, MINILM_HEADS, MINILM_LAYERS, RESNET_BLOCKS, load_weights
from ..rows import Row


def channels_last(x: Any) -> Any:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, row: Row, fuse_in_cudnn: bool = False) -> None:
        super().__init__()
        self.kind, self.fuse_in_cudnn = row.kind, fuse_in_cudnn
        for name, array in load_weights(row).items():
            weight = channels_last(torch.from_numpy(array).to(row.device))
            self.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        return self.minilm(*inputs) if self.kind == "minilm" else self.resnet(*inputs)

    def layer(self, name: str) -> tuple[Any, Any]:
        return getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias")

    def dense(self, name: str, x: Any) -> Any:
        return functional.linear(x, *self.layer(name))

    def normalize(self, name: str, x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], *self.layer(name), MINILM_EPSILON)

    def minilm(self, tokens: Any, mask: Any, types: Any) -> Any:
        x = functional.embedding(tokens, self.word) + functional.embedding(types, self.token_type)
        x = self.normalize("norm", x + self.position[: tokens.shape[1]])
        bias = torch.where(mask[:, None, None] == 0, -torch.inf, 0.0).to(x.dtype)
        for i in range(MINILM_LAYERS):
            q, k, v = self.dense(f"qkv{i}", x).unflatten(-1, (3, MINILM_HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
            x = self.normalize(f"mix_norm{i}", x + self.dense(f"mix{i}", attended))
            hidden = functional.gelu(self.dense(f"up{i}", x))
            x = self.normalize(f"down_norm{i}", x + self.dense(f"down{i}", hidden))
        return x

    def convolve(self, name: str, x: Any, stride: int = 1, residual: Any = None) -> Any:
        """With its ReLU."""
        weight, bias = self.layer(name)
        window = ([stride] * 2, [weight.shape[-1] // 2] * 2, [1, 1], 1)
        if self.fuse_in_cudnn and residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *window)
        if self.fuse_in_cudnn:
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *window)
        x = torch.conv2d(x, weight, bias, *window)
        return (x if residual is None else x.add_(residual)).relu_()

    def resnet(self, images: Any) -> Any:
        x = functional.max_pool2d(self.convolve("stem", channels_last(images), 2), 3, 2, 1)
        for i, stride in enumerate(RESNET_BLOCKS):
            residual = torch.conv2d(x, *self.layer(f"shortcut{i}"), stride) if i == 0 or stride > 1 else x
            x = self.convolve(f"filter{i}", self.convolve(f"reduce{i}", x), stride)
            x = self.convolve(f"expand{i}", x, residual=residual)
        return self.dense("head", x.mean((2, 3)))
