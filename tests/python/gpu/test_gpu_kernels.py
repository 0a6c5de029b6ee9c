"""Sizes that reach each variant of a GPU's kernels. Without a card, CUDA's are only compiled."""

import numpy as np
import oracles
import pytest
from gpu_graphs import GPU, on_gpu
from gru_problem import FLAGS, Problem
from harness import (
    assert_all_close,
    assert_close,
    assert_same,
    compile_for,
    evaluate,
    gradient_of,
    loss_weights,
    random,
    widen,
)

import plait

pytestmark = pytest.mark.only_on(GPU)


def integers(shape, dtype, high, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("shape", [(9_000_003,), (2051, 2049), (1100, 4104)], ids=str)
def test_elementwise_work_that_fills_the_device(shape, dtype):
    x, y = integers(shape, dtype, 100), integers(shape[1:] or 1, dtype, 100, seed=1)
    assert_same(*on_gpu(lambda a, b: a * 2 + b, x, y), x * 2 + y)


@pytest.mark.parametrize("shape", [(3, 40, 48), (3, 41, 48), (2, 256, 1024)], ids=str)
def test_transpositions(shape):
    x = random(shape)
    assert_same(*on_gpu(lambda a: a.transpose() + 1, x), x.swapaxes(1, 2) + np.float32(1))
    assert_same(*on_gpu(lambda a: a.transpose(), x.swapaxes(1, 2).copy()), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shape",
    [(5000, 3), (9000, 128), (1100, 1024), (1200, 1001), (70, 16384), (3, 50257), (2, 128_256), (2, 400_000)],
    ids=str,
)
def test_rows_of_every_length(shape, dtype):
    x, scale = random(shape, dtype), random(shape[1], dtype, 1)
    softmax, norm = on_gpu(lambda a, s: [a.softmax(), plait.layer_norm(a, scale=s)], x, scale)
    assert_close(softmax, oracles.softmax(widen(x)), 2)
    assert_close(norm, oracles.layer_norm(widen(x), widen(scale)), 2)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 70_000), 0), ((64, 250), 0), ((100_000, 10), 0), ((3000, 700), 0), ((16, 24, 33, 36), (0, 2, 3))],
    ids=str,
)
def test_reductions_across_memory(shape, axes):
    x = integers(shape, "float32", 16)
    total, largest = on_gpu(lambda a: [a.sum(axes), (a - 3).max(axes)], x)
    assert_same(total, x.sum(axes))
    assert_same(largest, x.max(axes) - 3)


@pytest.mark.parametrize(("reverse", "exclusive"), [(False, False), (True, True)])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 9_000_001), "int32"), ((3, 140_000), "float32"), ((2, 65_536), "int64")],
    ids=str,
)
def test_running_totals_of_long_rows(shape, dtype, reverse, exclusive):
    x = integers(shape, dtype, 1 << 40 if dtype == "int64" else 9)
    (totals,) = on_gpu(lambda a: plait.cumulative_sum(a, -1, reverse=reverse, exclusive=exclusive), x)
    order = slice(None, None, -1 if reverse else 1)
    assert_same(totals, x[:, order].cumsum(1, dtype)[:, order] - x * exclusive)


def test_idle_threads_do_not_fail_a_check_on_a_reduced_index():
    x = random((3, 5))
    assert_same(
        *on_gpu(lambda a: plait.gather_along_axis(a, a.argmax(-1, True)), x), x.max(-1, keepdims=True)
    )


PRODUCTS = [
    (64, 784, 256),
    (1, 768, 3072),
    (300, 5, 500),
    (700, 90, 900),
    (24, 40_000, 9),
    (513, 517, 515),
    (130, 4001, 70),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("transposed", ["neither", "left", "right", "result"])
@pytest.mark.parametrize(("rows", "depth", "columns"), PRODUCTS)
def test_products_in_every_layout(rows, depth, columns, transposed, dtype):
    a, b = random((rows, depth), dtype), random((depth, columns), dtype, 1)

    def stored(x, side):
        return x.T.copy() if transposed == side else x

    def turned(x, side):
        return x.transpose() if transposed == side else x

    (product,) = on_gpu(
        lambda x, y: turned(turned(x, "left") @ turned(y, "right"), "result"),
        stored(a, "left"),
        stored(b, "right"),
    )
    assert_close(turned(product, "result"), widen(a) @ widen(b), 2)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("right", [(6, 320, 200), (320, 200)], ids=str)
def test_batched_library_products_of_unaligned_slices(right, dtype):
    a, b, bias = random((6, 256, 321), dtype), random(right, dtype, 1), random(200, dtype, 2)
    (result,) = on_gpu(lambda x, y, z: (x[:, :, 1:] @ y + z).relu(), a, b, bias)
    assert_close(result, np.maximum(widen(a)[:, :, 1:] @ widen(b) + widen(bias), 0), 24)


@pytest.mark.only_on("cuda")
def test_tf32_is_only_used_on_request():
    # The factor needs all of its 24 bits.
    a, identity = random((1024, 1024)), np.eye(1024, dtype=np.float32)
    assert_same(*on_gpu(plait.matmul, a, identity), a)
    np.testing.assert_allclose(*on_gpu(plait.matmul, a, identity, allow_tf32=True), a, rtol=2**-10)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("rows", "width", "count"),
    [(5000, 100, 3000), (40, 300, 900), (700, 130, 9000), (50, 35, 70), (7, 1, 5000), (3000, 3, 20)],
)
def test_the_gradient_of_a_large_gather(rows, width, count, dtype):
    indices = integers(count, "int64", rows)
    (gradient,) = on_gpu(gradient_of(plait.gather), random((rows, width), dtype), indices)
    expected = np.zeros((rows, width))
    np.add.at(expected, indices, loss_weights((count, width), 0))
    assert_same(gradient, expected)


def test_a_convolution_with_long_gradients():
    x, weight = integers((24, 3, 30, 30), "float32", 4), integers((20, 3, 3, 3), "float32", 4, 1)

    def build(*inputs):
        return [plait.convolution(*inputs, padding=1), *gradient_of(plait.convolution)(*inputs)]

    assert_all_close(on_gpu(build, x, weight), evaluate(build, [x, weight], "reference"))


ROWS = {
    "random": lambda shape, dtype: (20 * random(shape)).astype(dtype),
    "constant": np.ones,
    "rising": lambda shape, dtype: np.sort((20 * random(shape)).astype(dtype)),
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((1000, 130), 8, "float32"),
        ((300, 700), 700, "float16"),
        ((5, 1500), 40, "int8"),
        ((3, 300_000), 10, "float32"),
        ((3, 300_001), 1000, "float32"),
        ((300, 9000), 5, "bfloat16"),
        ((2, 100_000), 50, "float64"),
        ((2, 30_000), 2000, "float32"),
        ((3, 21_000), 5000, "int64"),
        ((2, 400_000), 10_000, "float32"),
        ((3, 90_001), 3000, "int8"),
        ((2, 70_001), 70_001, "float32"),
    ],
    ids=str,
)
def test_top_k_of_every_size(shape, k, dtype, kind):
    x = ROWS[kind](shape, dtype)
    largest = kind != "constant"
    results = on_gpu(lambda a: plait.top_k(a, k, largest=largest), x)
    for actual, expected in zip(results, oracles.top_k(widen(x), k, largest=largest), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(
    ("queries", "codes", "k"),
    [
        ((150, 32), (40_001, 32), 10),
        ((3, 20, 8), (3, 9000, 8), 3),
        ((1, 77), (5000, 77), 7),
        ((40, 132), (6000, 132), 1),
        ((3, 600), (3000, 600), 5),
        ((2, 90, 4), (2, 50_000, 4), 3000),
    ],
    ids=str,
)
def test_searches_of_every_size(queries, codes, k, largest):
    a, b = integers(queries, "uint8", 256), integers(codes, "uint8", 256, 1)
    results = on_gpu(lambda x, y: plait.top_k(plait.hamming_distance(x, y), k, largest=largest), a, b)
    expected = oracles.top_k(oracles.hamming_distance(a, b), k, largest=largest)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_overlapping_pooling_in_vectors(layout):
    options = {"kernel": 3, "strides": 2, "padding": 1, "layout": layout}
    x = integers((3, 20, 28, 36), "float32", 5)

    def pool(a):
        return plait.max_pool_2d_with_indices(a, **options)

    values, indices, gradient = on_gpu(lambda a: [*pool(a), *gradient_of(pool)(a)], x)
    assert_all_close([values, indices], oracles.max_pool(x, **options))
    assert_same(gradient, oracles.max_pool_gradient(x, loss_weights(values.shape, 0), **options))
    assert_same(*on_gpu(gradient_of(lambda a: plait.max_pool_2d(a, **options)), x), gradient)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": 3, "strides": 2, "padding": 1},
        {"kernel": 4, "strides": 1, "dilations": 3, "padding": [1, 4], "padding_end": [2, 5]},
        {},
    ],
    ids=str,
)
def test_pooling_of_neighbouring_windows(options, dtype):
    x = integers((2, 3, 14, 48), dtype, 9) - 9
    x[0, 0, 3, 5::7] = np.nan
    results = on_gpu(lambda a: plait.max_pool_2d_with_indices(a, **options), x)
    assert_all_close(results, oracles.max_pool(x, **options))


@pytest.mark.parametrize("flags", [(), FLAGS], ids=["plain", "every flag"])
@pytest.mark.parametrize(
    ("batch", "units", "dtype"),
    [
        pytest.param(5, 7, "float32", id="one warp"),
        pytest.param(9, 50, "float32", id="a few warps"),
        pytest.param(1300, 40, "float32", id="one block"),
        pytest.param(700, 100, "bfloat16", id="one block on tensor cores"),
        pytest.param(37, 200, "float32", id="a cluster"),
        pytest.param(150, 250, "float16", id="a cluster on tensor cores"),
        pytest.param(70, 300, "float32", id="a grid"),
        pytest.param(11, 601, "float16", id="a grid on tensor cores"),
        pytest.param(500, 512, "float16", id="a grid with many sequences"),
        pytest.param(2, 1100, "float32", id="weights beyond the registers"),
    ],
)
def test_gru_teams_of_every_size(batch, units, dtype, flags):
    problem = Problem(flags, size=(4, batch, 3, units), dtype=dtype)

    def build(*inputs):
        # The weights' gradients are plain products, and would only add their own rounding.
        gradients = dict(zip(problem.names, gradient_of(problem.build)(*inputs)))
        return [*problem.build(*inputs), gradients["x"], gradients["init_state"]]

    results = on_gpu(build, *problem.arrays)
    assert_all_close(results[:2], problem.expect(*map(widen, problem.arrays)), problem.slack)
    exact = evaluate(build, [widen(array) for array in problem.arrays], "cpu")
    assert_all_close(results[2:], exact[2:], 2 * problem.slack)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_windows_on_images_of_any_size(layout):
    def outputs():
        graph = plait.Graph()
        x = graph.input("x", "float32", [2, *(8 if axis == "c" else axis for axis in layout[1:])])
        weight = graph.constant(integers((8, 1, 3, 3), "float32", 3))
        filtered = plait.convolution(x, weight, groups=8, padding=1, layout=layout)
        values, indices = plait.max_pool_2d_with_indices(
            filtered, kernel=3, strides=2, padding=1, layout=layout
        )
        return [values, indices, *plait.gradients(values.sum(), [x])]

    ours, reference = (compile_for(device, outputs()) for device in (GPU, "reference"))
    for height, width in (9, 16), (20, 7), (1, 33), (14, 24):
        x = integers([{"n": 2, "c": 8, "h": height, "w": width}[axis] for axis in layout], "float32", 5)
        for actual, expected in zip(ours.run({"x": x}), reference.run({"x": x}), strict=True):
            assert_same(actual.numpy(), expected.numpy())


@pytest.mark.parametrize("layer", [plait.gru, plait.lstm])
def test_a_sequence_of_thousands_of_steps(layer):
    gates = 3 if layer is plait.gru else 4
    arrays = random((2500, 2, gates * 6)), random((gates * 6, 6), seed=1) / 8

    def build(*inputs):
        return [layer(*inputs).output, gradient_of(lambda *x: layer(*x).output)(*inputs)[0]]

    assert_all_close(on_gpu(build, *arrays), evaluate(build, list(map(widen, arrays)), "cpu"), 8)
