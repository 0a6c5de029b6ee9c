"""The rows. Run as a module, this builds one, waits for a line, and then times it."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import zoo
from . import decoders, networks, training
from .decoders import Decoder
from .sides import Side

Sides = tuple[Callable[[], Side], ...]


@dataclass(frozen=True)
class Row:
    title: str
    # Draws the data, and gives what builds Plait's side, the peer's, and perhaps a more exact one.
    sides: Callable[[], Sides]
    target: str = ""
    peer: str = "torch.compile"
    least_bytes: float = 0
    # The distance of Plait's result from the last side's, over the norm of that.
    tolerance: float = 0.05


def drawn(draw: Callable[..., Any], *arguments: Any) -> Any:
    with torch.device("cuda"):
        return draw(*arguments)


def decoding(title: str, target: str, model: Decoder, device: str = "cuda") -> Row:
    is_against_torch = model.bits == 16 and device == "cuda"

    def sides() -> Sides:
        data = drawn(model.draw)
        plain = partial(decoders.in_plait, model, data, "cuda", False)
        peer = partial(decoders.in_torch, model, data) if is_against_torch else plain
        return (
            partial(decoders.in_plait, model, data, device, model.bits < 16),
            peer,
            partial(decoders.in_f32, model, data),
        )

    peer = "torch.compile" if is_against_torch else "Plait on CUDA" if device != "cuda" else "Plait in `bf16`"
    return Row(title, sides, target, peer, model.least_bytes if model.length == 1 else 0)


def training_step(title: str, name: str) -> Row:
    def sides() -> Sides:
        module, x, labels = drawn(training.draw, name)
        return partial(training.in_plait, module, x, labels, "cuda"), partial(
            training.in_torch, module, x, labels
        )

    return Row(title, sides, "1.1x", tolerance=0.01)


def inference(name: str, batch: int, device: str = "cuda") -> Row:
    def sides() -> Sides:
        module, x = drawn(networks.draw, NETWORKS[name], batch)
        ours = partial(networks.in_plait, module, x)
        peer = partial(networks.in_torch, module, x) if device == "cuda" else partial(ours, "cuda")
        return partial(ours, device), peer

    title = f"{name}, {'x'.join(map(str, (batch, *NETWORKS[name].shape[1:])))}"
    return Row(title, sides) if device == "cuda" else Row(f"Vulkan: {title}", sides, "0.4x", "Plait on CUDA")


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
NETWORKS = {
    "resnet50": zoo.Network("torchvision", "resnet50"),
    **{name: zoo.NETWORKS[name] for name in ("mobilenet-v3", "efficientnet-b0", "regnet-y", "convnext")},
    "vit-base": zoo.Network("timm", "vit_base_patch16_224"),
    "swin-tiny": zoo.NETWORKS["swin-tiny"],
    "minilm": zoo.Network("transformers", "BertModel", (1, 128), MINILM),
    "bert-base": zoo.Network("transformers", "BertModel", (1, 128)),
    "t5-encoder": zoo.NETWORKS["t5-encoder"],
}
SMOLLM2 = Decoder(layers=30, width=576, heads=9, key_heads=3, inner=1536, vocabulary=49152)
ROWS = {
    "decode": decoding("1B, one token, `bf16`", "75% of the floor", Decoder()),
    "decode-int8": decoding("The same with 8-bit weights", "1.6x", Decoder(bits=8)),
    "decode-int4": decoding("The same with 4-bit weights in blocks of 32", "2x", Decoder(bits=4)),
    "decode-batch": decoding("1B, one token for each of 32 sequences", "1.15x", Decoder(sequences=32)),
    "decode-prompt": decoding("1B, a prompt of 1,024 tokens", "1.2x", Decoder(length=1024)),
    "decode-small": decoding("SmolLM2-135M's shape, one token", "2.2x", SMOLLM2),
    "train-gpt2": training_step("Training GPT-2 small, 8x1024 tokens", "gpt2"),
    "train-resnet50": training_step("Training ResNet-50, batch 128", "resnet50"),
    **{f"net-{name}-{batch}": inference(name, batch) for name in NETWORKS for batch in (1, 64)},
    "vulkan-decode": decoding("Vulkan: 1B, one token, `bf16`", "0.6x", Decoder(), "vulkan"),
    **{
        f"vulkan-{name}-{n}": inference(name, n, "vulkan") for name in ("minilm", "resnet50") for n in (1, 64)
    },
}


def median_seconds(side: Side, duration: float = 0.03) -> float:
    side.run()
    marks = [time.perf_counter()]
    while marks[-1] < marks[0] + duration:
        side.run()
        marks.append(time.perf_counter())
    return float(statistics.median(np.diff(marks)))


def serve(name: str, rounds: int) -> None:
    # What the libraries print must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    sides = [build() for build in ROWS[name].sides()]
    distances = [
        float(np.linalg.norm(side.result - sides[-1].result) / np.linalg.norm(sides[-1].result))
        for side in sides[:2]
    ]
    del sides[2:]
    torch.cuda.empty_cache()
    print(file=answers)
    input()
    record = {
        "distance": distances[0],
        "peer_distance": distances[1],
        "seconds": [[median_seconds(side) for side in sides] for _ in range(rounds)],
        "first_seconds": [side.first_seconds for side in sides],
        "peak_bytes": [side.peak_bytes for side in sides],
    }
    print(json.dumps(record), file=answers)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
