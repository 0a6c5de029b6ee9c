"""The GPU's sweep, beside eager PyTorch with and without a CUDA graph."""

from dataclasses import replace

from ..rows import Row, convolution, operation
from . import Dice, case


def _dtype(d: Dice) -> str:
    return d.choice(["float32", "float16"])


def matmul(d: Dice) -> Row:
    return case("matmul", _dtype(d), m=d.size(16, 4096), k=d.size(64, 4096), n=d.size(64, 4096))


def matmul_small_batch(d: Dice) -> Row:
    return case("matmul", _dtype(d), m=d.size(1, 16), k=64 * d.size(8, 64), n=64 * d.size(8, 64))


def conv(d: Dice) -> Row:
    channels, side = 8 * d.size(4, 64), d.choice([7, 14, 28, 56])
    images = (d.size(1, 32), channels, side, side)
    groups = d.choice([1, 1, 1, channels])
    return replace(
        convolution(images, channels, d.choice([1, 3, 3]), d.choice([1, 2]), groups), dtype=_dtype(d)
    )


def _rows(d: Dice, kind: str, widest: int) -> Row:
    width = d.size(10, widest)
    return case(kind, _dtype(d), m=max(1, d.size(100_000, 16_000_000) // width), n=width)


def softmax(d: Dice) -> Row:
    return _rows(d, "softmax", 130_000)


def layer_norm(d: Dice) -> Row:
    return _rows(d, "layer_norm", 16_000)


def reduce(d: Dice) -> Row:
    shape = (d.size(4, 256), d.size(4, 256), d.size(4, 512))
    return operation(
        d.choice(["sum", "max"]), {"x": shape}, axes=d.choice([[0], [1], [2], [0, 2], [0, 1, 2]])
    )


def cumulative_sum(d: Dice) -> Row:
    length = d.size(64, 16_000_000)
    return operation("cumulative_sum", {"x": (max(1, d.size(200_000, 16_000_000) // length), length)})


def conv_training(d: Dice) -> Row:
    return replace(conv(d), with_gradients=True)


def _attention(d: Dice, name: str, decodes: bool = False) -> Row:
    heads, keys, width = (d.size(1, 16), d.choice([6, 12])), d.size(32, 2048), d.choice([32, 64, 128])
    shapes = {"q": (*heads, 1 if decodes else keys, width), "k": (*heads, keys, width)}
    row = operation(name, {**shapes, "v": shapes["k"]}, scale=round(width**-0.5, 3))
    return replace(row, dtype="float16")


def attention(d: Dice) -> Row:
    return _attention(d, d.choice(["attention", "causal_attention"]))


def attention_decoding(d: Dice) -> Row:
    return _attention(d, "attention", decodes=True)


def attention_training(d: Dice) -> Row:
    return replace(attention(d), with_gradients=True)


def embedding_training(d: Dice) -> Row:
    shapes = {"table": (d.size(100, 30_000), 8 * d.size(4, 128)), "indices": (d.size(64, 16_000),)}
    return replace(operation("embedding", shapes), with_gradients=True, dtype=_dtype(d))


def _gru(d: Dice, kind: str) -> Row:
    hidden = d.choice([32, 64, 100, 128, 192, 320, 384, 512, 768, 1024])
    return case(kind, _dtype(d), t=d.size(16, 128), n=d.size(1, 256), h=hidden)


def gru(d: Dice) -> Row:
    return _gru(d, "gru")


def gru_training(d: Dice) -> Row:
    return _gru(d, "gru_training")


def _top_k(d: Dice, order: str) -> Row:
    length = d.size(64, 4_000_000)
    rows = max(1, d.size(200_000, 16_000_000) // length)
    return case("top_k", order=order, m=rows, n=length, k=d.size(1, min(length // 2, 10_000)))


def top_k(d: Dice) -> Row:
    return _top_k(d, "")


def top_k_sorted(d: Dice) -> Row:
    return _top_k(d, d.choice(["ascending", "descending"]))


def top_k_constant(d: Dice) -> Row:
    return _top_k(d, "constant")


def hamming(d: Dice) -> Row:
    bits = d.choice([64, 96, 128, 200, 384, 512, 768, 1024])
    return case("hamming", m=d.size(1, 1000), n=d.size(20_000, 500_000), bits=bits, k=d.size(1, 500))


def mlp(d: Dice) -> Row:
    return case("mlp", n=d.size(8, 2048), h=d.size(32, 2048))
