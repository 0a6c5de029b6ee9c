"""Dense layers, convolution and attention on the GPU, at sizes that reach its own kernels and NVIDIA's."""

import numpy as np
import oracles
import pytest
from attention_problem import MASKS, assert_is_attention, attend, attend_with_gradients, attention_operands
from gpu_graphs import GPU, on_gpu, plan_of, signs
from harness import (
    assert_all_close,
    assert_close,
    assert_same,
    compile_for,
    evaluate,
    gradient_of,
    limits,
    random,
    trace,
    widen,
)

import plait

pytestmark = pytest.mark.only_on(GPU)


def scaled(shape, dtype, seed=1):
    """Weights that keep the size of what they are applied to."""
    return (random(shape, seed=seed) / np.sqrt(np.prod(shape[1:]))).astype(dtype)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        pytest.param(1, 8, 8, "float16", id="one vector"),
        pytest.param(130, 392, 1160, "bfloat16", id="few tiles"),
        pytest.param(49, 4104, 520, "float16", id="a cluster"),
        pytest.param(9001, 64, 512, "float16", id="one stage"),
        pytest.param(9001, 456, 648, "bfloat16", id="many tiles"),
        pytest.param(1100, 264, 2888, "float16", id="wide tiles in pairs"),
        pytest.param(2000, 1096, 1000, "bfloat16", id="a tile for each processor"),
        pytest.param(700, 1032, 8952, "float16", id="tiles that end within a slab"),
        pytest.param(700, 4104, 1400, "float16", id="narrow tiles"),
        pytest.param(30_001, 328, 504, "float16", id="several turns"),
        pytest.param(20_000, 136, 24, "float16", id="few columns"),
    ],
)
def test_16_bit_dense_layers_with_an_epilogue(rows, depth, columns, dtype):
    x, weight = signs((rows, depth), dtype), signs((depth, columns), dtype, 1)
    bias, residual = signs(columns, dtype, 2), signs((rows, columns), "float32", 3)

    def build(a, b, c):
        dense = a @ a.graph.constant(weight) + b
        return [dense, (dense.to("float32") + c).relu()]

    dense = widen((widen(x) @ widen(weight)).astype(dtype)) + widen(bias)
    results = on_gpu(build, x, bias, residual)
    assert_same(results[0], dense)
    assert_same(results[1], np.maximum(widen(dense.astype(dtype)) + residual, 0))
    assert plan_of(build, x, bias, residual).startswith("1 steps")


@pytest.mark.parametrize(("rows", "columns"), [(20, 192 * 70), (4200, 384)])
@pytest.mark.parametrize("runs_along_depth", [False, True])
def test_16_bit_products_in_wide_tiles(rows, columns, runs_along_depth):
    x, weight = signs((rows, 72), "float16"), signs((72, columns), "float16", 1)
    stored = weight.T.copy() if runs_along_depth else weight
    (result,) = on_gpu(lambda a, b: a @ (b.transpose() if runs_along_depth else b), x, stored)
    assert_same(result, widen(x) @ widen(weight))


@pytest.mark.parametrize(("depth", "columns"), [(731, 512), (512, 1001)])
def test_16_bit_weights_of_odd_sizes(depth, columns):
    x, weight = signs((2, 150, depth), "float16"), signs((depth, columns), "float16", 1)
    assert_same(*on_gpu(lambda a: a @ a.graph.constant(weight), x), widen(x) @ widen(weight))


def test_a_16_bit_product_of_batches_and_slices():
    a, b = signs((3, 70, 5, 48), "float16"), signs((3, 5, 104, 56), "float16", 1)
    (result,) = on_gpu(lambda x, y: x.transpose(1, 2) @ y[..., 8:].transpose(), a, b)
    assert_same(result, widen(a).swapaxes(1, 2) @ widen(b)[..., 8:].swapaxes(2, 3))


EPILOGUES = {
    "bias": (lambda y, b, r: y + b, lambda y, b, r: y + b),
    "relu": (lambda y, b, r: (y + b + r).relu(), lambda y, b, r: np.maximum(y + b + r, 0)),
    "gelu": (lambda y, b, r: (y + b).gelu(approximate=True), lambda y, b, r: oracles.gelu_tanh(y + b)),
    "other": (lambda y, b, r: (y * b).tanh() - r, lambda y, b, r: np.tanh(y * b) - r),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_library_products_with_epilogues_keep_nan(epilogue, dtype):
    x, weight = random((520, 512), dtype), scaled((384, 512), dtype).T.copy()
    bias, residual = random(384, dtype, 2), random((520, 384), dtype, 3)
    x[7, 3] = bias[5] = np.nan
    ours, theirs = EPILOGUES[epilogue]
    (result,) = on_gpu(lambda a, w, b, r: ours(a @ w, b, r), x, weight, bias, residual)
    # The product is rounded at a size of about 1, before an epilogue can make it small.
    assert_close(result, theirs(widen(x) @ widen(weight), widen(bias), widen(residual)), 3, scale=1)


CONVOLUTIONS = {
    "3x3": ((3, 24, 17, 19), (40, 24, 3, 3), {"padding": 1}),
    "a stem": ((2, 3, 45, 43), (64, 3, 7, 7), {"strides": 2, "padding": 3}),
    "an even stem": ((1, 4, 20, 20), (8, 4, 2, 3), {"strides": [1, 4], "padding": 2}),
    "odd channels": ((2, 5, 9, 9), (16, 5, 3, 3), {"dilations": 2, "padding": [2, 0], "padding_end": [0, 3]}),
    "deep": ((1, 512, 7, 7), (136, 512, 3, 3), {"padding": 1}),
    "a shortcut": ((2, 64, 15, 15), (128, 64, 1, 1), {"strides": 2}),
    "groups of 8": ((3, 88, 17, 19), (88, 8, 3, 3), {"strides": 2, "padding": 1, "groups": 11}),
    "groups that widen": ((2, 24, 9, 30), (48, 8, 1, 5), {"dilations": 2, "padding": [0, 3], "groups": 3}),
    "groups that narrow": ((2, 120, 6, 7), (40, 24, 2, 2), {"groups": 5}),
    "groups of 16": ((1, 64, 13, 11), (64, 16, 3, 3), {"padding": 1, "groups": 4}),
    "1d": ((2, 80, 301), (48, 80, 3), {"strides": 2, "padding": 1}),
}
LARGE_CONVOLUTIONS = {
    "3x3": ((8, 48, 30, 30), (64, 48, 3, 3), {"padding": 1}),
    "strided": ((8, 48, 60, 58), (50, 48, 3, 3), {"strides": 2, "padding_style": "same_upper"}),
    "groups": ((8, 128, 32, 32), (128, 16, 3, 3), {"padding": 1, "groups": 8}),
    "depthwise": ((4, 96, 32, 30), (96, 1, 3, 3), {"padding": 1, "groups": 96}),
    "3d": ((2, 32, 12, 14, 16), (32, 32, 3, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_16_bit_convolutions(case):
    images, filters, options = CONVOLUTIONS[case]
    x, weight, bias = signs(images, "float16"), signs(filters, "float16", 1), signs(filters[0], "float16", 2)
    (result,) = on_gpu(lambda a, w, b: plait.convolution(a, w, bias=b, **options).relu(), x, weight, bias)
    assert_same(result, np.maximum(oracles.convolution(*map(widen, (x, weight, bias)), **options), 0))


@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_convolutions_of_few_channels_pair_the_pixels_of_any_image(channels):
    graph, weight = plait.Graph(), signs((16, channels, 7, 7), "float16", 1)
    x = graph.input("x", "float16", ["n", channels, "h", "w"])
    executable = compile_for(GPU, [plait.convolution(x, graph.constant(weight), strides=2, padding=3)])
    for shape in (2, channels, 20, 22), (3, channels, 9, 31), (2, channels, 14, 8), (2, channels, 5, 13):
        assert "depth 224" in executable.specialize({"x": shape}).text
        image = signs(shape, "float16")
        exact = oracles.convolution(widen(image), widen(weight), strides=2, padding=3)
        assert_same(executable.run({"x": image})[0].numpy(), exact)
    assert executable.plan_count == 2


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "nchw"), ("float16", "nchw"), ("float16", "nhwc")])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [(3, {"padding": 1}), (7, {"padding": 3, "strides": 2}), (9, {"padding": [0, 11], "dilations": [1, 2]})],
    ids=str,
)
def test_depthwise_convolutions(kernel, options, dtype, layout):
    x = signs((2, 24, 13, 32) if layout == "nchw" else (2, 13, 32, 24), dtype)
    weight, bias = signs((24, 1, kernel, kernel), dtype, 1), signs(24, dtype, 2)
    options = {"groups": 24, "layout": layout, **options}

    def build(a):
        return plait.convolution(a, a.graph.constant(weight), bias=a.graph.constant(bias), **options).relu()

    assert_same(
        *on_gpu(build, x), np.maximum(oracles.convolution(*map(widen, (x, weight, bias)), **options), 0)
    )
    # Vulkan's kernel wants the channels last.
    assert plan_of(build, x).startswith("1 steps") or (GPU, layout) == ("vulkan", "nchw")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("case", LARGE_CONVOLUTIONS)
def test_large_convolutions_and_their_gradients(case, dtype, layout):
    images, filters, options = LARGE_CONVOLUTIONS[case]
    x = random(images if layout == "nchw" else (images[0], *images[2:], images[1]), dtype)

    def layer(a, w):
        return plait.convolution(a, w, layout=layout, **options)

    def build(a, w):
        return [layer(a, w), *gradient_of(layer)(a, w)]

    arrays = x, scaled(filters, dtype)
    results, exact = on_gpu(build, *arrays), evaluate(build, list(map(widen, arrays)), "cpu")
    assert_all_close(results[:2], exact[:2], 8)
    # Each element of the filter's gradient is a sum of thousands of terms, in f32.
    assert_close(results[2], exact[2], 32 if dtype == "float32" else 8)


@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("float16", 1), ("float16", 2)])
def test_a_large_convolution_with_an_epilogue_keeps_nan(dtype, groups):
    x, weight = random((9, 32, 32, 64), dtype), scaled((64, 64 // groups, 3, 3), dtype)
    bias = random(64, dtype, 2)
    bias[5] = np.nan
    options = {"padding": 1, "groups": groups, "layout": "nhwc"}
    (result,) = on_gpu(
        lambda a, w, b: (plait.convolution(a, w, bias=b, **options) + a).relu(), x, weight, bias
    )
    expected = oracles.convolution(*map(widen, (x, weight, bias)), **options) + widen(x)
    assert_close(result, np.maximum(expected, 0), 4)


@pytest.mark.parametrize(
    ("images", "options"),
    [
        ((9, 64, 36, 40), {"padding": 1}),
        ((11, 72, 35, 37), {"padding": [0, 3], "padding_end": [1, 2]}),
        ((11, 33, 37, 72), {"padding": 1, "layout": "nhwc"}),
    ],
    ids=str,
)
def test_convolutions_by_winograds_method(images, options):
    channels = images[3 if "layout" in options else 1]
    arrays = random(images), scaled((80, channels, 3, 3), "float32"), random(80, seed=2)

    def layer(a, w, b):
        return plait.convolution(a, w, bias=b, **options)

    def build(*inputs):
        return [layer(*inputs), *gradient_of(layer)(*inputs)[:2]]

    assert_all_close(on_gpu(build, *arrays), evaluate(build, list(map(widen, arrays)), "cpu"), 8)
    assert GPU != "cuda" or "winograd_gather" in plan_of(layer, *arrays)


def test_algorithms_that_are_chosen_by_timing():
    arrays = random((8, 48, 30, 30)), scaled((64, 48, 3, 3), "float32"), scaled((500, 900), "float32")

    def build(a, w, dense):
        return plait.convolution(a, w, padding=1).flatten(2) @ dense.transpose()

    assert_all_close(on_gpu(build, *arrays, deterministic=False), evaluate(build, arrays, "cpu"), 8)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((2, 128, 128, 3, 32, 32, "float16"), id="short"),
        pytest.param((2, 77, 201, 2, 40, 24, "bfloat16"), id="odd"),
        pytest.param((1, 5, 3001, 2, 128, 128, "float16"), id="few queries"),
        pytest.param((2, 1, 1500, 4, 64, 256, "float16"), id="decoding"),
        pytest.param((3, 9, 70, 2, 20, 64, "float32"), id="f32"),
    ],
)
def test_attention(sizes, mask):
    operands = attention_operands(*sizes)
    masks = [x.astype(sizes[-1]) for x in MASKS[mask](*sizes[1:3])]
    assert_is_attention(on_gpu(attend, *operands, *masks), *operands, *masks, slack=1)
    assert plan_of(attend, *operands, *masks).startswith("1 steps")


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((2, 77, 201, 2, 40, 24, "bfloat16"), id="odd"),
        pytest.param((3, 330, 261, 2, 32, 16, "float16"), id="narrow"),
        pytest.param((1, 130, 700, 2, 128, 96, "float16"), id="wide"),
        pytest.param((16, 133, 140, 25, 72, 128, "bfloat16"), id="wide and many"),
        pytest.param((2, 1024, 1024, 8, 64, 64, "float16"), id="long"),
    ],
)
def test_the_gradients_of_attention(sizes, mask):
    operands = attention_operands(*sizes)
    masks = [x.astype(sizes[-1]) for x in MASKS[mask](*sizes[1:3])]
    assert_is_attention(on_gpu(attend_with_gradients, *operands, *masks), *operands, *masks)
    plan = plan_of(attend_with_gradients, *operands, *masks)
    assert GPU != "cuda" or plan.count("attend(") == plan.count("attend_backward(") == 1


SHARED_MASKS = {
    "causal": lambda ahead: np.where(ahead <= 0, 0, -np.inf),
    "a window": lambda ahead: np.where(abs(ahead) < 100, 0, -np.inf),
    "a slope": lambda ahead: np.where(ahead <= 300, np.maximum(ahead, 0) / -64, -np.inf),
    "a finite block": lambda ahead: np.where((ahead <= 0) | (np.arange(803) < 200), 0, -3e38),
}


@pytest.mark.parametrize("mask", SHARED_MASKS)
@pytest.mark.parametrize("width", [32, 128])
def test_long_attention_with_a_mask_that_its_heads_share(width, mask):
    operands = attention_operands(2, 701, 803, 8, width, width, "bfloat16")
    entries = SHARED_MASKS[mask](np.arange(803) - np.arange(701)[:, None]).astype("bfloat16")
    assert_is_attention(on_gpu(attend_with_gradients, *operands, entries), *operands, entries)


def attend_with(**options):
    def build(*operands):
        return plait.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in operands), scale=0.125, **options
        ).transpose(1, 2)

    return build


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "deterministic"),
    [
        (150, 150, 2, True),
        (70, 400, 2, True),
        (400, 70, 2, True),
        (1000, 1000, 9, True),
        (1000, 1000, 9, False),
    ],
)
def test_causal_attention_and_its_gradients(queries, keys, heads, deterministic):
    operands = attention_operands(2, queries, keys, heads, 64, 64, "float16")
    layer = attend_with(causal=True)
    outputs, feeds = trace(lambda *x: [layer(*x), *gradient_of(layer)(*x)], operands)
    results = compile_for(GPU, outputs, deterministic=deterministic).run(feeds)
    assert_is_attention(results, *operands, np.where(np.tri(queries, keys), 0, -np.inf))


@pytest.mark.parametrize("queries", [1, 90])
def test_attention_over_a_cache_that_is_partly_full(queries):
    operands, lengths = attention_operands(3, queries, 2000, 2, 64, 64, "float16"), np.int64([1, 777, 2000])

    def build(*inputs):
        layer = attend_with(key_length=inputs[3])
        return [layer(*inputs[:3]), *gradient_of(layer)(*inputs[:3])]

    mask = np.where(np.arange(2000) < lengths[:, None, None, None], 0, -np.inf)
    assert_is_attention(on_gpu(build, *operands, lengths), *operands, mask)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("keys", [50, 700])
def test_attention_of_wholly_masked_rows(queries, keys):
    q, k, v = (random((3, length, 32), "float16", seed) for seed, length in enumerate((queries, keys, keys)))
    mask = np.zeros((3, 1, keys), np.float32)
    mask[0], mask[1] = -np.inf, np.finfo(np.float32).min

    def build(a, b, c, m):
        weights = ((a @ b.transpose()).to("float32") + m).softmax()
        results = [x.to("float16") @ c for x in (weights, plait.where(plait.is_nan(weights), 0, weights))]
        return [*results, *plait.gradients(results[1].sum(), [c])]

    plain, guarded, for_v = on_gpu(build, q, k, v, mask)
    assert np.isnan(plain[0]).all() and not guarded[0].any()
    assert_close(plain[1], np.broadcast_to(widen(v[1]).mean(0), (queries, 32)))
    assert_same(guarded[1:], plain[1:])
    assert not for_v[0].any()
    assert_close(for_v[1], np.full((keys, 32), queries / keys))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_arithmetic_on_every_value(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    if (GPU, dtype) == ("vulkan", "bfloat16"):
        # It computes in f32, where a driver may treat subnormal numbers as zero.
        x = x[~((abs(widen(x)) < 2.0**-60) & (widen(x) != 0))]
    y = np.random.default_rng(0).permutation(x)

    def build(a, b):
        return [a + b, a - b, a * b, a.relu()]

    for actual, expected in zip(on_gpu(build, x, y), evaluate(build, [x, y], "reference")):
        assert_same(actual, expected)
    near = x[np.abs(widen(x)) < 8]
    wide = widen(near)
    for function, exact in (plait.gelu, oracles.gelu(wide)), (plait.swish, wide / (1 + np.exp(-wide))):
        np.testing.assert_allclose(
            widen(*on_gpu(function, near)), exact, 1.05 * limits(dtype).eps / 2, 2.0**-24
        )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("images", "strides"), [((6, 200, 45, 58), [2]), ((4, 200, 31, 30), [1]), ((5, 200, 3001), [3])]
)
def test_large_convolutions_with_one_tap(images, strides, dtype):
    arrays = random(images, dtype), scaled((216, 200, *[1] * (len(images) - 2)), dtype)

    def layer(a, w):
        return plait.convolution(a, w, strides=strides)

    def build(*inputs):
        return [layer(*inputs), *gradient_of(layer)(*inputs)]

    assert_all_close(on_gpu(build, *arrays), evaluate(build, list(map(widen, arrays)), "cpu"), 8)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(4, 360, 784), (90, 256, 49), (3, 616, 607)])
def test_large_transpositions_with_ragged_edges(shape, dtype):
    x = random(shape, dtype)
    (actual,) = on_gpu(lambda x: x.transpose() * (x.graph.iota([shape[1]]) % 3).to(x), x)
    np.testing.assert_array_equal(actual, x.swapaxes(1, 2) * (np.arange(shape[1]) % 3).astype(dtype))


@pytest.mark.parametrize(("dtype", "strides"), [("float32", 1), ("float32", 2), ("float16", 2)])
def test_large_convolutions_and_their_gradients_share_plans_between_sizes(dtype, strides):
    def outputs():
        graph = plait.Graph()
        x, weight = graph.input("x", dtype, ["n", 64, "h", "w"]), graph.input("weight", dtype, [64, 64, 3, 3])
        y = plait.convolution(x, weight, strides=strides, padding=1)
        return [y, *plait.gradients((y * y).to("float32").sum() / 4096, [x, weight])]

    ours, theirs = (compile_for(device, outputs()) for device in (GPU, "cpu"))
    for shape in (4, 64, 70, 72), (5, 64, 67, 66), (4, 64, 73, 69), (6, 64, 61, 60), (4, 64, 68, 75):
        feeds = {"x": random(shape, dtype) * 8, "weight": scaled((64, 64, 3, 3), dtype)}
        for actual, expected in zip(ours.run(feeds), theirs.run(feeds), strict=True):
            error = np.linalg.norm(widen(actual.numpy()) - widen(expected.numpy()))
            assert error <= (1e-5 if dtype == "float32" else 5e-3) * np.linalg.norm(widen(expected.numpy()))
    for side in range(60, 76):
        ours.specialize({"x": [4 + side % 3, 64, side, 135 - side], "weight": [64, 64, 3, 3]})
    assert ours.plan_count <= 8


def test_many_rows_are_gated_in_an_epilogue():
    x, weights = signs((1500, 256), "float16"), [signs((256, 1280), "float16", seed) for seed in (1, 2)]

    def build(a):
        gate, up = (a @ a.graph.constant(weight / 16) for weight in weights)
        return plait.swish(gate) * up

    gate, up = (widen(x) @ widen(weight) / 16 for weight in weights)
    assert_close(*on_gpu(build, x), (gate / (1 + np.exp(-gate)) * up).astype("float16"))
    assert plan_of(build, x).startswith("2 steps, 1 prepared")


def test_grouped_heads_are_joined_without_a_copy():
    q, k, v = (random((2, 70, heads, 32), "float16", seed=seed) for seed, heads in enumerate((6, 2, 2)))

    def build(*operands):
        heads = (x.transpose(1, 2) for x in operands)
        return plait.scaled_dot_product_attention(*heads, causal=True).transpose(1, 2).flatten(2)

    (exact,) = evaluate(build, [widen(x) for x in (q, k, v)], "reference")
    np.testing.assert_allclose(*on_gpu(build, q, k, v), exact, atol=4e-3)
    assert plan_of(build, q, k, v).startswith("1 steps")
