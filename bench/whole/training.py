"""Training steps with Adam, on `f32` parameters and `bf16` products."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import plait

from .sides import Side, on_host, plait_side, torch_side

# GPT-2 small, with its vocabulary padded to a multiple of 64.
LAYERS, WIDTH, HEADS, VOCABULARY, SEQUENCES, LENGTH = 12, 768, 12, 50304, 8, 1024
IMAGES = 128


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        heads = self.qkv(self.first_norm(x)).unflatten(2, (3 * HEADS, -1)).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layers, self.norm = nn.Sequential(*(Block() for _ in range(LAYERS))), nn.LayerNorm(WIDTH)

    def forward(self, ids: Any) -> Any:
        x = self.layers(functional.embedding(ids, self.table) + self.places)
        return functional.linear(self.norm(x), self.table).flatten(0, 1)


def built_gpt2(module: Any, ids: Any) -> Callable[[], Any]:
    """The same with plain builders."""
    stored = {name: on_host(values) for name, values in module.state_dict().items()}

    def build() -> Any:
        graph = plait.Graph()
        own = {name: graph.variable(name, values) for name, values in stored.items()}

        def norm(name: str, x: Any) -> Any:
            return plait.layer_norm(x, scale=own[f"{name}.weight"], bias=own[f"{name}.bias"]).to("bfloat16")

        def linear(name: str, x: Any) -> Any:
            return x @ own[f"{name}.weight"].to(x.dtype).transpose() + own[f"{name}.bias"].to(x.dtype)

        x = plait.gather(own["table"], graph.input("x", "int64", ids.shape)) + own["places"]
        for at in (f"layers.{layer}" for layer in range(LAYERS)):
            joined = linear(f"{at}.qkv", norm(f"{at}.first_norm", x)).reshape([*ids.shape, 3 * HEADS, -1])
            mixed = plait.scaled_dot_product_attention(*joined.transpose(1, 2).chunk(3, 1), causal=True)
            x = x + linear(f"{at}.out", mixed.transpose(1, 2).flatten(2)).to(x.dtype)
            inner = plait.gelu(linear(f"{at}.up", norm(f"{at}.second_norm", x)), approximate=True)
            x = x + linear(f"{at}.down", inner).to(x.dtype)
        return (norm("norm", x) @ own["table"].to("bfloat16").transpose()).flatten(0, 1)

    return build


def imported(module: Any, x: Any) -> Callable[[], Any]:
    options = {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    with torch.no_grad():
        torch.onnx.export(module, (x,), file := io.BytesIO(), input_names=["x"], **options)
    return lambda: plait.onnx.load(file.getvalue(), trainable=True, precision="bfloat16").outputs[0]


def draw(name: str) -> tuple[Any, Any, Any]:
    """The module, its input and the labels."""
    torch.manual_seed(0)
    if name == "gpt2":
        ids = torch.randint(VOCABULARY, (SEQUENCES, LENGTH))
        return Gpt2(), ids, torch.randint(VOCABULARY, (ids.numel(),))
    import torchvision

    return torchvision.models.resnet50(), torch.randn(IMAGES, 3, 224, 224), torch.randint(1000, (IMAGES,))


def in_plait(module: Any, x: Any, labels: Any, device: str) -> Side:
    make_logits = (built_gpt2 if isinstance(module, Gpt2) else imported)(module, x)

    def build() -> tuple[Any, list[Any]]:
        logits = make_logits()
        fed = logits.graph.input("labels", "int64", labels.shape)
        loss = plait.softmax_cross_entropy(logits.to("float32"), fed).mean()
        return loss, plait.optim.Adam(learning_rate=1e-4).minimize(loss)

    return plait_side(build, {"x": x, "labels": labels}, device)


def in_torch(module: Any, x: Any, labels: Any) -> Side:
    if x.ndim == 4:
        module, x = (each.to(memory_format=torch.channels_last) for each in (module, x))

    def loss_of() -> Any:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return functional.cross_entropy(module(x), labels)

    forward = torch.compile(loss_of)
    adam = torch.optim.Adam(module.parameters(), 1e-4, fused=True, capturable=True)

    def step() -> Any:
        adam.zero_grad()
        (loss := forward()).backward()
        adam.step()
        return loss.detach()

    return torch_side(step)
