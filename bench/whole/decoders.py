"""Decoders of Llama's shape in `bf16`, with random weights. Plait's is written with plain builders."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import plait

from .sides import Side, on_host, plait_side, torch_side

HEAD, PAST, ROOM, BLOCK = 64, 1024, 2048, 32


@dataclass(frozen=True)
class Decoder:
    layers: int = 16
    width: int = 2048
    heads: int = 32
    key_heads: int = 8
    inner: int = 8192
    vocabulary: int = 128256
    sequences: int = 1
    # One token follows a full cache. More are a prompt.
    length: int = 1
    # 8 has a scale for each output, and 4 one for each block.
    bits: int = 16

    @property
    def start(self) -> int:
        return PAST if self.length == 1 else 0

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * HEAD, self.key_heads * HEAD
        rows = {"query": queries, "key": keys, "value": keys, "gate": self.inner, "up": self.inner}
        shapes = {name: (count, self.width) for name, count in rows.items()}
        return shapes | {"out": (self.width, queries), "down": (self.width, self.inner)}

    @property
    def least_bytes(self) -> float:
        """Of the weights and the cache."""
        weights = self.layers * sum(n * k for n, k in self.matrices.values()) + self.vocabulary * self.width
        cached = self.layers * 2 * self.sequences * self.key_heads * self.start * HEAD
        return weights * (self.bits / 8 + (2 / BLOCK if self.bits == 4 else 0)) + 2 * cached

    def draw(self) -> dict[str, Any]:
        """Each matrix is its levels and their scales."""
        torch.manual_seed(0)

        def matrix(rows: int, depth: int) -> tuple[Any, Any]:
            most = 7 if self.bits == 4 else 127
            scales = torch.rand(rows, depth // BLOCK if self.bits == 4 else 1) + 1
            levels = torch.randint(-most, most + 1, (rows, depth), dtype=torch.int8)
            return levels, (scales / most / depth**0.5).bfloat16()

        def layer() -> dict[str, Any]:
            cache = (self.sequences, self.key_heads, ROOM, HEAD)
            return (
                {name: matrix(*shape) for name, shape in self.matrices.items()}
                | {name: torch.randn(cache).bfloat16() for name in ("keys", "values")}
                | {name: (torch.rand(self.width) + 0.5).bfloat16() for name in ("first_norm", "second_norm")}
            )

        angles = torch.arange(ROOM)[:, None] * 5e5 ** (-torch.arange(0, HEAD, 2) / HEAD)
        return {
            "layers": [layer() for _ in range(self.layers)],
            "table": matrix(self.vocabulary, self.width),
            "norm": (torch.rand(self.width) + 0.5).bfloat16(),
            "turns": (angles.cos().bfloat16(), angles.sin().bfloat16()),
            "ids": torch.randint(self.vocabulary, (self.sequences, self.length)),
            # Deep random layers magnify rounding unevenly, so one token says little about a side's error.
            "other_ids": torch.randint(self.vocabulary, (15, self.sequences, self.length)),
        }


def dequantized(matrix: tuple[Any, Any]) -> Any:
    levels, scales = matrix
    return (levels.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def in_plait(model: Decoder, data: dict[str, Any], device: str, is_quantized: bool) -> Side:
    def build() -> tuple[Any, list[Any]]:
        graph = plait.Graph()

        def constant(values: Any) -> Any:
            return graph.shared_constant(on_host(values))

        def matrix(stored: tuple[Any, Any]) -> Any:
            if not is_quantized:
                return constant(dequantized(stored))
            levels, scales = stored
            if model.bits == 8:
                return plait.dequantize(constant(levels), constant(scales[:, 0]), axis=0)
            packed = (levels[:, 0::2] & 15 | levels[:, 1::2] << 4).view(torch.uint8)
            return plait.dequantize(plait.unpack_4bit(constant(packed)), constant(scales), block_size=BLOCK)

        ids, start = graph.input("ids", "int64", data["ids"].shape), graph.input("start", "int64", [])
        cosines, sines = (
            plait.gather(constant(x), start + graph.iota([model.length])) for x in data["turns"]
        )
        x = plait.gather(table := matrix(data["table"]), ids)

        def heads(x: Any, weight: Any) -> Any:
            return (
                (x @ matrix(weight).transpose())
                .reshape([model.sequences, model.length, -1, HEAD])
                .transpose(1, 2)
            )

        def remembered(stored: Any, added: Any) -> Any:
            cache = graph.variable(graph.unique_name("cache"), on_host(stored), trainable=False)
            updated = plait.assign(cache, plait.slice_update(cache, added, 2, start))
            return updated if model.length == 1 else added

        for layer in data["layers"]:
            normal = plait.rms_norm(x, scale=constant(layer["first_norm"]))
            q, k = (
                plait.rotary_embedding(heads(normal, layer[name]), cosines, sines)
                for name in ("query", "key")
            )
            k, v = remembered(layer["keys"], k), remembered(layer["values"], heads(normal, layer["value"]))
            offset = start if model.length == 1 else None
            mixed = plait.scaled_dot_product_attention(q, k, v, causal=True, query_offset=offset)
            x = x + mixed.transpose(1, 2).flatten(2) @ matrix(layer["out"]).transpose()
            normal = plait.rms_norm(x, scale=constant(layer["second_norm"]))
            gate, up = (normal @ matrix(layer[name]).transpose() for name in ("gate", "up"))
            x = x + (plait.swish(gate) * up) @ matrix(layer["down"]).transpose()
        return plait.rms_norm(x[:, -1], scale=constant(data["norm"])) @ table.transpose(), []

    feeds = {"ids": data["ids"], "start": torch.tensor(model.start)}
    return plait_side(build, feeds, device, [{"ids": ids} for ids in data["other_ids"]])


def in_torch(model: Decoder, data: dict[str, Any]) -> Side:
    call = torch_call(model, data, torch.bfloat16, partial(torch.compile, dynamic=False))
    return replace(torch_side(call), result=every_result(call, data))


def in_f32(model: Decoder, data: dict[str, Any]) -> Side:
    """What the sides would give if they rounded only their weights."""
    call = torch_call(model, data, torch.float32, lambda function: function)
    return Side(call, every_result(call, data), 0)


def every_result(call: Any, data: dict[str, Any]) -> Any:
    return torch.cat([call(ids).float() for ids in (data["ids"], *data["other_ids"])]).cpu().numpy()


def torch_call(model: Decoder, data: dict[str, Any], dtype: Any, prepare: Any) -> Any:
    """With joined projections, and a position that is known when it compiles."""
    cosines, sines = (x[model.start : model.start + model.length] for x in data["turns"])
    end, table = model.start + model.length, dequantized(data["table"]).to(dtype)

    def turned(x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cosines - second * sines, first * sines + second * cosines], -1)

    def normal(x: Any, scale: Any) -> Any:
        return functional.rms_norm(x, [model.width], scale.to(dtype), 1e-5)

    # A layer's last sum is left to the next, so that compiling one layer for all loses no fusion.
    def block(x: Any, change: Any, own: dict[str, Any]) -> tuple[Any, Any]:
        x = x + change
        joined = (normal(x, own["first_norm"]) @ own["qkv"].T).unflatten(2, (-1, HEAD)).transpose(1, 2)
        q, k, v = joined.split([model.heads, model.key_heads, model.key_heads], 1)
        own["keys"][:, :, model.start : end], own["values"][:, :, model.start : end] = turned(k), v
        keys, values = own["keys"][:, :, :end], own["values"][:, :, :end]
        mixed = functional.scaled_dot_product_attention(
            turned(q), keys, values, is_causal=model.length > 1, enable_gqa=True
        )
        x = x + mixed.transpose(1, 2).flatten(2) @ own["out"].T
        gate, up = (normal(x, own["second_norm"]) @ own["gate_up"].T).chunk(2, -1)
        return x, (functional.silu(gate) * up) @ own["down"].T

    def logits(x: Any, change: Any) -> Any:
        return normal(x[:, -1] + change[:, -1], data["norm"]) @ table.T

    parts = {"qkv": ["query", "key", "value"], "gate_up": ["gate", "up"], "out": ["out"], "down": ["down"]}
    layers = [
        layer
        | {name: layer[name].to(dtype) for name in ("keys", "values")}
        | {
            name: torch.cat([dequantized(layer[one]) for one in names]).to(dtype)
            for name, names in parts.items()
        }
        for layer in data["layers"]
    ]
    compiled_block, compiled_logits = prepare(block), prepare(logits)
    nothing = torch.zeros_like(table[data["ids"]])

    def call(ids: Any = data["ids"]) -> Any:
        x, change = table[ids], nothing
        for layer in layers:
            x, change = compiled_block(x, change, layer)
        return compiled_logits(x, change)

    return torch.no_grad()(call)
