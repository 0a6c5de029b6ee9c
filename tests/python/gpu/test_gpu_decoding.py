"""A few rows times large weights, what such a product takes into its launch, and attention for one query."""

import numpy as np
import pytest
from gpu_graphs import GPU, on_gpu, plan_of, signs
from harness import assert_close, assert_same, compile_for, random, widen

import plait

pytestmark = pytest.mark.only_on(GPU)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        (1, 4104, 1032, "float16"),
        (1, 136, 40_008, "bfloat16"),
        (1, 2048, 2000, "bfloat16"),
        (1, 25_000, 520, "float16"),
        (7, 520, 8200, "bfloat16"),
        (13, 2056, 520, "float16"),
        (29, 1032, 9000, "float16"),
        (64, 4104, 1032, "bfloat16"),
    ],
)
def test_a_few_16_bit_rows_times_large_weights(rows, depth, columns, dtype):
    x, weight = signs((rows, 8 + depth), dtype), signs((depth, columns), dtype, 1)
    bias = signs(columns, dtype, 2)
    (result,) = on_gpu(lambda a, b: (a[:, 8:] @ a.graph.constant(weight) + b).relu(), x, bias)
    product = (widen(x[:, 8:]) @ widen(weight)).astype(dtype)
    assert_same(result, np.maximum(widen(product) + widen(bias), 0))


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "rounded"])
@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "bits", "block", "has_zero"),
    [
        (1, 2600, "int8", 8, 0, False),
        (1, 2592, "uint8", 4, 16, False),
        (9, 40, "uint8", 8, 0, True),
        (16, 1184, "int8", 4, 32, True),
        (13, 1344, "int8", 8, 64, True),
        (50, 4352, "uint8", 4, 256, False),
        (70, 1184, "uint8", 4, 32, True),
        (130, 264, "int8", 8, 0, False),
    ],
)
def test_quantised_weights_stay_quantised(rows, depth, dtype, bits, block, has_zero, precision):
    rounds, precision = precision == "rounded", precision.replace("rounded", "float32")
    rng, columns = np.random.default_rng(0), 102
    lowest, groups = -(2 ** (bits - 1)) * (dtype == "int8"), -(-depth // (block or depth))
    levels, zero = (
        rng.integers(lowest, lowest + 2**bits, (n, columns)).astype(dtype) for n in (depth, groups)
    )
    # Powers of two, so that every product and sum is exact.
    scale, x = (2.0 ** rng.integers(-6, -3, zero.shape)).astype(precision), signs((rows, depth), precision)

    def build(a):
        stored, scales, zeros = map(a.graph.constant, (levels, scale, zero))
        stored = plait.unpack_4bit(plait.pack_4bit(stored), dtype) if bits == 4 else stored
        options = {"axis": 0, "block_size": block or depth, "zero_point": zeros if has_zero else None}
        return a @ plait.dequantize(stored, scales, rounds_activations=rounds, **options)

    zeros, scales = (np.repeat(p.astype("f8"), block or depth, 0)[:depth] for p in (zero * has_zero, scale))
    expected = widen(x) @ ((levels - zeros) * scales)
    is_expanded = rounds and rows > 64 and GPU == "cuda"
    assert_close(*on_gpu(build, x), expected.astype("bfloat16") if is_expanded else expected, 0.25)
    if GPU == "vulkan":
        assert "(packed)" in plan_of(build, x)
    elif precision == "float32" and not rounds:
        assert ("quantized_matmul" in plan_of(build, x)) == (rows <= 16)
    else:
        assert ("expand_levels" if rows > 64 else "(packed)") in plan_of(build, x)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "has_zero"),
    [
        (2304, 1704, 8, 0, False),
        (608, 20_000, 4, 32, False),
        (9248, 40, 4, 16, True),
        (1120, 2200, 8, 16, False),
        (896, 120, 8, 64, True),
        (20_480, 24, 4, 512, False),
    ],
)
def test_one_row_of_any_magnitudes_times_quantised_weights(depth, columns, bits, block, has_zero, precision):
    rng, block, most = np.random.default_rng(0), block or depth, 2 ** (bits - 1)
    levels = rng.integers(-most, most, (depth, columns)).astype("int8")
    zero = (rng.integers(-most, most, (depth // block, columns)) * has_zero).astype("int8")
    scale = (2.0 ** rng.integers(-9, -6, zero.shape)).astype(precision)
    # No column takes element 5, and the first few take one element each.
    levels[5], levels[:, :20] = zero[0], zero.repeat(block, 0)[:, :20]
    levels[np.arange(20) * 29 + 7, np.arange(20)] ^= 1
    matrix = (levels - zero.repeat(block, 0).astype("f8")) * widen(scale).repeat(block, 0)

    graph = plait.Graph()
    stored = (
        plait.unpack_4bit(plait.pack_4bit(graph.constant(levels))) if bits == 4 else graph.constant(levels)
    )
    options = {"axis": 0, "block_size": block, "zero_point": graph.constant(zero) if has_zero else None}
    product = graph.input("x", precision, [1, depth]) @ plait.dequantize(
        stored, graph.constant(scale), **options
    )
    executable = compile_for(GPU, [product])

    rows = [
        rng.standard_normal(depth) * 2.0 ** rng.integers(-span, 1, depth) for span in (0, 10, 30, 0, 0, 0)
    ]
    rows[3][5], rows[4][300], rows[5][40] = 6e4 if precision == "float16" else 1e30, np.inf, np.nan
    for row in [*rows, np.zeros(depth)]:
        x = row.astype(precision)[None]
        result = widen(executable.run({"x": x})[0].to("cpu").numpy())
        with np.errstate(invalid="ignore"):
            expected, terms = widen(x) @ matrix, abs(widen(x)) @ abs(matrix)
        is_finite = np.isfinite(expected)
        assert_same(result[~is_finite], expected[~is_finite])
        # Half a step of the result's type, and the roundings of a sum in `f32`.
        rounding = (
            np.maximum(abs(expected) * 2**-11, 2**-25) if precision == "float16" else abs(expected) * 2**-8
        )
        assert (abs(result[is_finite] - expected[is_finite]) <= (rounding + terms * 2**-20)[is_finite]).all()


def weights(graph, depth, columns, bits, seed):
    """In `f16`, and their values."""
    levels = np.random.default_rng(seed).integers(-7, 8, (depth, columns)).astype("int8")
    if bits == 16:
        return graph.constant((levels / 128).astype("float16")), levels / 128
    stored = plait.unpack_4bit(plait.pack_4bit(graph.constant(levels)))
    scales = graph.constant(np.full((depth // 32, columns), 1 / 128, "float16"))
    return plait.dequantize(stored, scales, axis=0, block_size=32), levels / 128


def rms_norm(x, scale):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_gated_layer_is_one_launch_after_its_norm(rows, bits):
    x, other, scale = (
        random((rows, 608), "float16"),
        random((rows, 608), "float16", 1),
        random(608, "float16", 2),
    )

    def build(a, b):
        normal = plait.rms_norm(a + b, scale=a.graph.constant(scale))
        gate, up = (normal @ weights(a.graph, 608, 2004, bits, seed)[0] for seed in (0, 1))
        return plait.swish(gate) * up

    normal = rms_norm(widen(x + other), widen(scale))
    gate, up = (normal @ weights(plait.Graph(), 608, 2004, bits, seed)[1] for seed in (0, 1))
    assert_close(*on_gpu(build, x, other), gate / (1 + np.exp(-gate)) * up, 3, scale=1)
    steps = 1 if rows == 1 else 2 if GPU == "cuda" else 3
    assert plan_of(build, x, other).startswith(f"{steps} steps")


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("rows", "size", "bits"), [(1, 64, 16), (1, 24, 4), (3, 64, 4)])
def test_projections_are_rotated_in_their_launch(rows, size, bits, interleaved):
    x, angles = random((rows, 576), "float16"), random(size // 2, seed=1)
    turns = [each(angles).astype("float16") for each in (np.cos, np.sin)]

    def build(a):
        q, k = ((a @ weights(a.graph, 576, n * size, bits, n)[0]).reshape([rows, n, 1, size]) for n in (5, 2))
        return [
            plait.rotary_embedding(h, *(a.graph.constant(t[None]) for t in turns), interleaved)
            for h in (q, k)
        ]

    for result, heads in zip(on_gpu(build, x), (5, 2)):
        plain = (widen(x) @ weights(plait.Graph(), 576, heads * size, bits, heads)[1]).reshape(result.shape)
        first, second = np.s_[..., 0::2], np.s_[..., 1::2]
        if not interleaved:
            first, second = np.s_[..., : size // 2], np.s_[..., size // 2 :]
        turned = (plain[first] + 1j * plain[second]) * (widen(turns[0]) + 1j * widen(turns[1]))
        assert_close(result[first], turned.real, 2, scale=1)
        assert_close(result[second], turned.imag, 2, scale=1)
    assert plan_of(build, x).count("  then ") == 2


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "size", "room", "length", "dtype"),
    [
        (1, 9, 3, 64, 2048, 1025, "bfloat16"),
        (1, 4, 1, 256, 600, 77, "float16"),
        (2, 22, 2, 40, 300, 300, "float16"),
        (70, 2, 2, 128, 520, 519, "bfloat16"),
        (1, 8, 1, 64, 20_000, 9000, "float16"),
        (3, 20, 10, 24, 700, 333, "bfloat16"),
        (5, 55, 5, 128, 512, 3, "float16"),
    ],
)
def test_heads_that_share_a_cache(batch, heads, key_heads, size, room, length, dtype):
    q = random((batch, heads, 1, size), dtype)
    k, v = (random((batch, key_heads, room, size), dtype, seed) for seed in (1, 2))
    k[:, :, length:] = v[:, :, length:] = np.nan

    def build(q, k, v, length):
        return plait.scaled_dot_product_attention(q, k, v, key_length=length)

    keys, values = (widen(x[:, :, :length]).repeat(heads // key_heads, 1) for x in (k, v))
    shares = np.exp(widen(q) @ keys.swapaxes(2, 3) / np.sqrt(size))
    assert_close(
        *on_gpu(build, q, k, v, np.int64(length)), shares / shares.sum(-1, keepdims=True) @ values, 2
    )
