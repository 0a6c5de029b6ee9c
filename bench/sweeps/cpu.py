"""The CPU's sweep, beside ONNX Runtime and, for searches, FAISS."""

from ..rows import Row, convolution, operation
from . import Dice, case


def matmul_odd(d: Dice) -> Row:
    return case("matmul", m=d.odd(17, 700), k=d.odd(17, 1200), n=d.odd(17, 1200))


def matmul_small_batch(d: Dice) -> Row:
    return case("matmul", m=d.randint(1, 12), k=d.size(128, 3000), n=d.size(128, 3000))


def matmul_fed(d: Dice) -> Row:
    m, k, n = (d.size(24, 800) for _ in range(3))
    return operation("product", {"a": (m, k), "b": (k, n)})


def matmul_batched(d: Dice) -> Row:
    batch, (m, k, n) = d.size(4, 200), (d.size(4, 130) for _ in range(3))
    return operation("product", {"a": (batch, m, k), "b": (batch, k, n)})


def matrix_vector(d: Dice) -> Row:
    m, k = d.size(100, 4000), d.size(100, 4000)
    return operation("product", d.choice([{"a": (m, k), "b": (k,)}, {"a": (1, k), "b": (k, m)}]))


def _images(d: Dice, channels: int) -> tuple[int, int, int, int]:
    side = d.size(7, max(14, int(640 / channels**0.5)))
    return d.choice([1, 1, 2, 5]), channels, side, side + d.choice([0, 0, 3])


def conv_3x3(d: Dice) -> Row:
    return convolution(_images(d, d.size(8, 300)), d.size(8, 300), 3)


def conv_1x1(d: Dice) -> Row:
    return convolution(_images(d, d.size(16, 1000)), d.size(16, 600), 1)


def conv_strided(d: Dice) -> Row:
    return convolution(_images(d, d.choice([3, 24, 64])), d.size(16, 128), d.choice([1, 3, 5, 7]), stride=2)


def conv_depthwise(d: Dice) -> Row:
    channels = 8 * d.size(2, 80)
    return convolution(_images(d, channels), channels, d.choice([3, 3, 5, 7]), d.choice([1, 1, 2]), channels)


def conv_grouped(d: Dice) -> Row:
    groups, width = d.choice([2, 4, 8, 32]), d.choice([4, 8, 12, 16])
    return convolution(_images(d, groups * width), groups * width, 3, groups=groups)


def _pool(d: Dice, name: str) -> Row:
    kernel, stride, padding = d.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 3, 0)])
    return operation(name, {"x": _images(d, d.size(8, 256))}, kernel=kernel, stride=stride, padding=padding)


def pool_max(d: Dice) -> Row:
    return _pool(d, "max_pool")


def pool_average(d: Dice) -> Row:
    return _pool(d, "average_pool")


def _shape(d: Dice) -> tuple[int, ...]:
    """Of 20 thousand to 2 million elements."""
    first, second = d.size(2, 100), d.size(3, 200)
    lengths = [first, second, max(2, d.size(20_000, 2_000_000) // (first * second))]
    return tuple(d.sample(lengths, 3))


def broadcast(d: Dice) -> Row:
    shape = _shape(d)
    kept = d.sample(range(3), d.randint(1, 2))
    return operation("add", {"a": shape, "b": tuple(n if i in kept else 1 for i, n in enumerate(shape))})


def transpose(d: Dice) -> Row:
    order = d.choice([[0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]])
    return operation("transpose", {"x": _shape(d)}, order=order)


def concat(d: Dice) -> Row:
    shape, axis = _shape(d), d.randrange(3)
    parts = {
        name: tuple(d.randint(1, n) if i == axis else n for i, n in enumerate(shape))
        for name in "abcd"[: d.randint(2, 4)]
    }
    return operation("concat", parts, axis=axis)


def reduce_inner(d: Dice) -> Row:
    return operation(d.choice(["sum", "max"]), {"x": _shape(d)}, axes=d.choice([[2], [2], [1, 2], [0, 1, 2]]))


def reduce_outer(d: Dice) -> Row:
    return operation(d.choice(["sum", "max"]), {"x": _shape(d)}, axes=d.choice([[0], [1], [0, 1], [0, 2]]))


def argmax(d: Dice) -> Row:
    return operation("argmax", {"x": _shape(d)}, axis=d.choice([2, 2, 1, 0]))


def function(d: Dice) -> Row:
    return operation(
        "function", {"x": _shape(d)}, function=d.choice(["sin", "cos", "exp", "tanh", "erf", "relu"])
    )


def softmax(d: Dice) -> Row:
    width = d.odd(5, 50_000)
    return case("softmax", m=max(1, d.size(20_000, 2_000_000) // width), n=width)


def softmax_outer(d: Dice) -> Row:
    return operation("softmax", {"x": _shape(d)}, axis=d.randrange(2))


def layer_norm(d: Dice) -> Row:
    width = d.odd(9, 8000)
    return case("layer_norm", m=max(1, d.size(20_000, 2_000_000) // width), n=width)


def attention(d: Dice) -> Row:
    heads, keys, width = (d.randint(1, 2), d.randint(2, 12)), d.size(16, 700), d.choice([32, 40, 64, 128])
    shapes = {"q": (*heads, d.choice([1, keys, keys]), width), "k": (*heads, keys, width)}
    return operation("attention", {**shapes, "v": shapes["k"]}, scale=round(width**-0.5, 3))


def gru(d: Dice) -> Row:
    return case("gru", t=d.size(1, 100), n=d.size(1, 48), h=d.size(16, 512))


def _top_k(d: Dice, order: str) -> Row:
    length = d.size(64, 1_000_000)
    rows = max(1, d.size(100_000, 2_000_000) // length)
    return case("top_k", order=order, m=rows, n=length, k=d.size(1, min(length // 2, 2000)))


def top_k(d: Dice) -> Row:
    return _top_k(d, "")


def top_k_sorted(d: Dice) -> Row:
    return _top_k(d, d.choice(["ascending", "descending"]))


def top_k_constant(d: Dice) -> Row:
    return _top_k(d, "constant")


def hamming(d: Dice) -> Row:
    bits = d.choice([32, 64, 96, 128, 160, 200, 384, 512, 768, 1024])
    return case("hamming", m=d.size(1, 64), n=d.size(10_000, 300_000), bits=bits, k=d.size(1, 200))
