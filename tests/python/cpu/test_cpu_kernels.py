"""The CPU's own kernels on random problems, large enough to reach each method and its edges."""

import os
import platform

import numpy as np
import oracles
import pytest
from harness import assert_close, assert_same, evaluate, random, trace

import plait

pytestmark = pytest.mark.only_on("cpu")


def evaluate_alone_and_shared(build, arrays):
    """The results on one thread, which five must repeat bit for bit."""
    results = evaluate(build, arrays, "cpu", threads=1)
    for shared, alone in zip(evaluate(build, arrays, "cpu", threads=5), results):
        assert_same(shared, alone)
    return results


def sliding(rng, layout):
    pair = lambda *choices: [int(n) for n in rng.choice(choices, 2)]  # noqa: E731
    return {
        "strides": pair(1, 1, 2, 3),
        "dilations": pair(1, 1, 1, 2),
        "padding": pair(0, 1, 3),
        "padding_end": pair(0, 1, 2),
        "layout": layout,
    }


def images(rng, channels, layout):
    count, height, width = rng.integers(1, 4), *rng.integers(13, rng.choice([20, 75]), 2)
    return random((count, channels, height, width) if layout == "nchw" else (count, height, width, channels))


def check_convolution(x, weight, **options):
    bias = random(len(weight), seed=2)

    def build(x):
        y = plait.convolution(x, x.graph.constant(weight), bias=x.graph.constant(bias), **options)
        return [y, plait.convolution(-x, x.graph.constant(weight), **options)]

    with_bias, plain = evaluate_alone_and_shared(build, [x])
    wide = x.astype("float64")
    assert_close(with_bias, oracles.convolution(wide, weight, bias, **options), slack=4)
    assert_close(plain, oracles.convolution(-wide, weight, **options), slack=4)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("seed", range(24))
def test_convolution_with_narrow_groups(seed, layout):
    rng = np.random.default_rng(seed)
    groups, inputs, outputs = [(15, 1, 1), (3, 1, 2), (4, 5, 7), (1, 3, 17), (150, 1, 1), (1, 2, 32)][
        seed % 6
    ]
    weight = random((groups * outputs, inputs, *rng.choice([1, 2, 3, 5], 2)), seed=1)
    check_convolution(images(rng, groups * inputs, layout), weight, groups=groups, **sliding(rng, layout))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("width", [3, 5, 7])
@pytest.mark.parametrize("shape", [(2, 29, 9, 3), (1, 16, 70, 61)])
def test_depthwise_convolution(shape, width, stride):
    weight = random((shape[1], 1, 3, width), seed=1)
    check_convolution(random(shape), weight, groups=shape[1], strides=[stride], padding=[1, width // 2])


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("width", [3, 5, 7])
def test_depthwise_windows_slide_over_the_edges(width, dilation):
    weight, reach = random((51, 1, 3, width), seed=1), width // 2 * dilation
    for columns, before, after in [(7, 0, 0), (15, 0, 0), (16, -1, 0), (24, 0, -1), (31, 0, 1), (41, 1, 0)]:
        padding = {"padding": [1, reach + before], "padding_end": [1, reach + after]}
        check_convolution(
            random((1, 4, columns, 51)), weight, groups=51, dilations=[1, dilation], layout="nhwc", **padding
        )


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(3, 16, 16), (2, 5, 48), (4, 1, 32), (5, 8, 8)])
@pytest.mark.parametrize(("columns", "stride", "padding"), [(7, 1, 1), (20, 1, 0), (13, 2, 1), (28, 2, 1)])
def test_convolution_with_groups_of_whole_vectors(groups, inputs, outputs, columns, stride, padding):
    x, weight = random((2, 6, columns, groups * inputs)), random((groups * outputs, inputs, 2, 3), seed=1)
    options = {"strides": [1, stride], "dilations": [2, 1], "padding": [2, padding]}
    check_convolution(x, weight, groups=groups, layout="nhwc", **options)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(3, 16, 16), (1, 8, 13), (1, 68, 16), (2, 6, 16)])
def test_convolution_to_one_vector_of_channels(groups, inputs, outputs):
    x, weight = random((2, 13, 17, groups * inputs)), random((groups * outputs, inputs, 3, 3), seed=1)
    check_convolution(x, weight, groups=groups, strides=[2], padding=[1], layout="nhwc")


@pytest.mark.parametrize(("rows", "depth", "columns"), [(13, 32, 16), (101, 36, 2), (53, 700, 11)])
def test_product_with_one_vector_of_columns(rows, depth, columns):
    a, b = random((rows, depth)), random((depth, columns), seed=1)
    fed, fixed = evaluate_alone_and_shared(lambda a, w: [a @ w, (a @ a.graph.constant(b) + 1).relu()], [a, b])
    assert_close(fed, a.astype("f8") @ b, slack=4)
    assert_close(fixed, np.maximum(a.astype("f8") @ b + 1, 0), slack=4, scale=np.sqrt(depth))


@pytest.mark.parametrize("seed", range(10))
def test_3x3_convolution(seed):
    rng = np.random.default_rng(seed)
    x = random((rng.integers(1, 3), rng.integers(8, 40), *rng.integers(*[(11, 16), (23, 40)][seed % 2], 2)))
    weight = random((rng.integers(12, 90), x.shape[1], 3, 3), seed=1)
    check_convolution(x, weight, padding=[1, seed % 3], padding_end=[seed % 2, 1])


def test_3x3_convolution_of_more_images_than_the_cache_holds():
    check_convolution(random((9, 66, 62, 16)), random((32, 16, 3, 3), seed=1), padding=[1], layout="nhwc")


def test_a_short_gru_on_fixed_weights_matches_one_on_fed_weights():
    x, weight = random((6, 3, 390)), random((390, 130), seed=1) / 12

    def build(x, fed):
        return [plait.gru(x, each, reset_after=True).output for each in (x.graph.constant(weight), fed)]

    assert_close(*evaluate_alone_and_shared(build, [x, weight]), slack=4)


@pytest.mark.parametrize(("sequences", "bidirectional"), [(1, False), (2, True)])
def test_a_wide_gru_of_few_sequences(sequences, bidirectional):
    shape = (2,) * bidirectional + (1230, 410)
    x, weight = random((5, sequences, 1230 * (1 + bidirectional))), random(shape, seed=1) / 20

    def build(x, weight):
        y = plait.gru(x, weight, reset_after=True, bidirectional=bidirectional).output
        return [y, *plait.gradients(y.square().sum(), [x])]

    for actual, wanted in zip(
        evaluate_alone_and_shared(build, [x, weight]), evaluate(build, [x, weight], "reference")
    ):
        assert_close(actual, wanted, slack=4)


def test_padding_of_a_large_tensor():
    x = random((3, 40, 41, 16))
    (padded,) = evaluate_alone_and_shared(lambda x: x.pad("zero", [0, 2, 0, 0], [1, 1, 3, 0]), [x])
    assert_same(padded, np.pad(x, [(0, 1), (2, 1), (0, 3), (0, 0)]))


def test_3x3_convolution_follows_its_variable():
    x, weight = random((1, 16, 24, 24)), random((16, 16, 3, 3), seed=1)
    graph = plait.Graph()
    variable = graph.variable("weight", weight)
    executable = plait.compile([plait.convolution(graph.input("x", "float32", x.shape), variable)])
    for value in (weight, weight[::-1]):
        variable.set(value)
        expected = oracles.convolution(x.astype("float64"), value)
        assert_close(executable.run({"x": x})[0].numpy(), expected, slack=4)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("seed", range(10))
def test_pooling(seed, layout):
    rng = np.random.default_rng(seed)
    x = images(rng, 19, layout)
    options = {**sliding(rng, layout), "kernel": [4, 5], "ceil_mode": seed % 3 == 0}
    (averages,) = evaluate_alone_and_shared(lambda x: plait.average_pool_2d(x, **options), [x])
    assert_close(averages, oracles.average_pool(x.astype("float64"), **options))

    x = np.choose(rng.choice(3, x.shape, p=[0.2, 0.79, 0.01]), [x.round(), -np.inf, np.nan]).astype("float32")
    values, indices = oracles.max_pool(x, **options)
    np.testing.assert_array_equal(
        *evaluate_alone_and_shared(lambda x: plait.max_pool_2d(x, **options), [x]), values
    )
    both = evaluate_alone_and_shared(lambda x: plait.max_pool_2d_with_indices(x, **options), [x])
    assert_same(both[0], values)
    assert_same(both[1], indices)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(16))
def test_matrix_product(seed, dtype):
    rng = np.random.default_rng(seed)
    rows, depth, columns = (int(np.exp(n)) for n in rng.uniform(0, [6, 7.5, 6]))
    a, b = random((rows, depth), dtype), random((depth, columns), dtype, seed=1)

    def build(a, b, a_transposed, b_transposed):
        return [
            a @ b,
            a_transposed.transpose() @ b_transposed.transpose(),
            (a @ a.graph.constant(weight)).abs(),
        ]

    weight = b
    plain, transposed, packed = evaluate_alone_and_shared(build, [a, b, a.T.copy(), b.T.copy()])
    expected = a.astype("float64") @ b
    for actual, wanted in ((plain, expected), (transposed, expected), (packed, np.abs(expected))):
        assert_close(actual, wanted, slack=4)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("shape", [(1, 70, 333), (7, 1500, 19), (49, 9, 74), (101, 40, 600)])
def test_what_follows_a_product_is_exact(shape, is_fixed):
    """Small integers, so that only the order of the two addends can change a bit."""
    rows, depth, columns = shape
    a, b = (random((rows, depth)) * 2).round(), (random((depth, columns), seed=1) * 2).round()
    addends = [random(each, seed=2) for each in ((columns,), (rows, 1), (rows, columns))]
    addends[2][0, :2] = np.nan, -np.inf
    for ending in (
        lambda y, across, down, whole, relu: y + across,
        lambda y, across, down, whole, relu: relu(down + y),
        lambda y, across, down, whole, relu: relu(whole + (y + across)),
        lambda y, across, down, whole, relu: y + whole + down + across,
        lambda y, across, down, whole, relu: relu(y) + down,
    ):

        def build(a, fed, *addends, ending=ending):
            return ending(a @ (a.graph.constant(b) if is_fixed else fed), *addends, plait.relu)

        expected = ending(a @ b, *addends, lambda y: np.maximum(y, 0))
        np.testing.assert_array_equal(*evaluate_alone_and_shared(build, [a, b, *addends]), expected)


@pytest.mark.parametrize("stored", ["float32", "float16"])
@pytest.mark.parametrize(("queries", "start"), [(1, 0), (1, 127), (1, 390), (3, 254), (70, 200)])
def test_grouped_attention_to_a_cache_that_is_partly_filled(queries, start, stored):
    q = random((2, 6, queries, 40))
    k, v = (random((2, 2, 400, depth), stored, depth) for depth in (40, 19))
    starts = np.array([start, start // 2])

    def build(q, k, v, starts):
        wide = (each.to("float32") for each in (k, v))
        return plait.scaled_dot_product_attention(q, *wide, causal=True, query_offset=starts)

    weights = np.exp(q.astype("float64") @ k.repeat(3, 1).mT / np.sqrt(40))
    weights *= np.arange(400) <= starts.reshape(2, 1, 1, 1) + np.arange(queries)[:, None]
    expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(3, 1)
    for sequence, end in enumerate(starts + queries):
        k[sequence, :, end:] = v[sequence, :, end:] = np.nan
    assert "cast(" not in plait.compile(trace(build, [q, k, v, starts])[0]).specialize().text
    assert_close(*evaluate_alone_and_shared(build, [q, k, v, starts]), expected, slack=4)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options"),
    [
        ((2, 16, 9, 14), 21, 3, {"padding": 1}),
        ((1, 70, 19, 13), 67, 3, {"padding": [0, 2], "padding_end": [1, 0]}),
        ((3, 17, 37, 38), 16, 3, {"padding": 1}),
        ((9, 53, 8, 7), 53, 5, {"padding": 2, "groups": 53}),
        ((2, 19, 12, 11), 19, 3, {"padding": 1, "groups": 19, "strides": 2, "dilations": [1, 2]}),
        ((2, 5, 14, 11), 6, 3, {"strides": [3, 2], "padding": [0, 1]}),
    ],
)
def test_the_gradients_of_a_convolution(shape, outputs, kernel, options):
    x, w = random(shape), random((outputs, shape[1] // options.get("groups", 1), kernel, kernel))
    dy = random(trace(lambda x, w: plait.convolution(x, w, **options), [x, w])[0][0].shape)
    # An outlier that only gradients of zero meet must not drown its neighbours.
    x[0, :, 0, 0], dy[0, :, :3, :3] = 1e12, 0

    def build(x, w, dy):
        return plait.gradients((plait.convolution(x, w, **options) * dy).sum(), [x, w])

    exact = evaluate(build, [each.astype("float64") for each in (x, w, dy)], "reference")
    for actual, expected in zip(evaluate_alone_and_shared(build, [x, w, dy]), exact):
        assert_close(actual, expected, slack=8)


@pytest.mark.parametrize("hiding", ["none", "causal", "lengths", "booleans", "added"])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(70, 70, 24), (17, 300, 80), (130, 65, 3)])
def test_the_gradient_of_attention(queries, keys, depth, hiding):
    q, dy = random((2, 4, queries, depth)), random((2, 4, queries, 37))
    k, v = (random((2, 2, keys, width), seed=width) for width in (depth, 37))
    mask, lengths = random((queries, keys), seed=5), np.array([keys - 9, 0])
    mask[3], mask[:, -1] = -1, -1
    if hiding in ("lengths", "booleans"):
        k[:, :, -1] = v[:, :, -1] = np.nan

    def build(q, k, v, mask, lengths, dy):
        options = {"causal": {"causal": True}, "lengths": {"key_length": lengths}, "added": {"mask": mask}}
        own = {"mask": mask > 0} if hiding == "booleans" else options.get(hiding, {})
        y = plait.scaled_dot_product_attention(q, k, v, **own)
        return plait.gradients((y * dy).sum(), [q, k, v, mask][: 4 if hiding == "added" else 3])

    arrays = [q, k, v, mask, lengths, dy]
    assert "attention_backward(" in plait.compile(trace(build, arrays)[0]).specialize().text
    exact = evaluate(build, [x.astype("float64") if x.dtype == "float32" else x for x in arrays], "reference")
    for actual, expected in zip(evaluate_alone_and_shared(build, arrays), exact):
        assert_close(actual, expected, slack=20)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("block", [16, 24, 32, 96])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_masked_levels_with_half_scales(bits, block, rows):
    rng = np.random.default_rng(0)
    levels, scales = rng.integers(0, 256, (70, 192), "uint8"), random((70, 192 // block), "float16")
    levels[:2] = [[255], [0]]
    # Rounding to 8 bits keeps these as they are.
    x = rng.integers(-127, 128, (rows, 192)).astype("float32")
    x[:, ::8] = x[0] = 127

    def build(x, levels, scales):
        options = {"zero_point": x.graph.full([], 3, "uint8"), "axis": 1, "block_size": block}
        return (
            x
            @ plait.dequantize(
                levels & 2**bits - 1, scales.to("float32"), rounds_activations=True, **options
            ).transpose()
        )

    weights = ((levels & 2**bits - 1) - 3.0) * scales.repeat(block, 1)
    assert_close(*evaluate_alone_and_shared(build, [x, levels, scales]), x @ weights.T, slack=4)


@pytest.mark.parametrize("mask_shape", [None, (1, -1), (-2, -1), (-2, 1)])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 300, 40), (3, 17, 64), (70, 205, 24), (17, 5, 3)])
@pytest.mark.parametrize("keys_first", [False, True])
def test_attention(queries, keys, depth, mask_shape, keys_first):
    q, k, v = (random((3, n, width), seed=n) for n, width in ((queries, depth), (keys, depth), (keys, 37)))
    mask = random([{1: 1, -1: keys, -2: queries}[n] for n in mask_shape or (1, 1)], seed=4) * 3
    mask[..., : mask.shape[-1] // 2] = -np.inf

    def build(q, k, v, mask):
        scores = q @ (k.transpose() if keys_first else k) / 4
        return (scores + mask if mask_shape else scores).softmax() @ v

    arrays = [q, k if keys_first else k.mT.copy(), v, mask]
    assert "attention(" in plait.compile(trace(build, arrays)[0]).specialize().text
    scores = q.astype("float64") @ k.mT / 4 + (mask if mask_shape else 0)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    assert_close(
        *evaluate_alone_and_shared(build, arrays), weights / weights.sum(-1, keepdims=True) @ v, slack=4
    )


@pytest.mark.parametrize("shape", [(5, 700, 3), (40, 3, 300), (300, 70, 1), (2, 1, 9)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_positions_and_short_reductions(shape, axis):
    rng = np.random.default_rng(axis)
    x = rng.choice(
        np.float32([0, -0.0, 1, -2, 3, np.inf, -np.inf, np.nan]), shape, p=[0.19] * 5 + [0.02, 0.02, 0.01]
    )
    results = evaluate_alone_and_shared(
        lambda x: [x.argmax(axis), x.argmin(axis), x.max(axis), x.sum(axis)], [x]
    )
    for actual, expected in zip(
        results, [x.argmax(axis), x.argmin(axis), x.max(axis), x.sum(axis)], strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("shape", [(3, 12, 14, 21), (2, 9, 7, 32)])
@pytest.mark.parametrize(
    "options", [{}, {"ceil_mode": True}, {"kernel": [3], "padding": [1], "strides": [2]}]
)
def test_gradient_of_pooling_with_channels_last(shape, options):
    def build(x):
        return plait.gradients(plait.max_pool_2d(x, layout="nhwc", **options).square().sum(), [x])

    x = random(shape)
    assert_close(*evaluate_alone_and_shared(build, [x]), *evaluate(build, [x], "reference"))


@pytest.mark.parametrize("width", [2, 3, 4, 5, 11, 12, 13])
def test_transposing_a_few_columns(width):
    x = random((3, 1000, width))
    first, second = evaluate_alone_and_shared(lambda x: [x.transpose(), x[:, ::2, 1:].transpose() + 0], [x])
    assert_same(first, x.swapaxes(1, 2))
    assert_same(second, x[:, ::2, 1:].swapaxes(1, 2))


@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 9, 33])
def test_moving_short_rows(width, dtype):
    x = random((6, 501, width), dtype)
    (swapped,) = evaluate_alone_and_shared(lambda x: x.permute([1, 0, 2]), [x])
    assert_same(swapped, x.swapaxes(0, 1))
    (interleaved,) = evaluate_alone_and_shared(lambda x: x.transpose(), [x.swapaxes(1, 2).copy()])
    assert_same(interleaved, x)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("length", "k"), [(80, 26), (900, 300)])
def test_top_k_of_sorted_rows_keeps_ties_in_order(length, k, largest):
    rising = np.sort([random(length), random(length).round(1)])
    x = np.concatenate([rising, rising[:, ::-1]])
    _, indices = evaluate_alone_and_shared(lambda x: plait.top_k(x, k, largest=largest), [x])
    assert_same(indices, np.argsort(-x if largest else x, stable=True)[:, :k])


@pytest.mark.parametrize("shape", [(37, 9), (300, 19), (203, 161), (5, 255), (41, 300), (7, 3645)])
def test_softmax_and_layer_norm_of_rows(shape):
    def build(x, gain):
        return [x.softmax(), (x * 2).softmax() * x, plait.layer_norm(x, scale=gain, bias=-gain)]

    x, gain = random(shape), random(shape[1], seed=1)
    wide = x.astype("float64")
    softmax = lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)  # noqa: E731
    normal = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    expected = [softmax(wide), softmax(2 * wide) * wide, normal * gain - gain]
    for index, wanted in enumerate(expected):
        assert_close(*evaluate_alone_and_shared(lambda *x, i=index: build(*x)[i], [x, gain]), wanted)


def test_softmax_of_long_rows_over_its_own_input():
    x = random((9, 700))
    graph = plait.Graph()
    rows = graph.variable("rows", x)
    plait.compile([], updates=[plait.assign(rows, rows.softmax() + rows)]).run()
    assert_close(rows.value().numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True) + x)


@pytest.mark.parametrize("pad_mode", ["zero", "constant", "replicate"])
@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"normalized": False}])
def test_sampling_a_grid(pad_mode, options):
    def build(x, grid):
        return plait.sample_grid(x, grid, pad_mode=pad_mode, pad_value=2, **options)

    x, grid = random((2, 5, 9, 13)), random((2, 31, 29, 2), seed=1)
    grid[0, 0, :4, 0] = [np.nan, np.inf, -1e30, 1e30]
    assert_close(
        *evaluate_alone_and_shared(build, [x, grid]), *evaluate(build, [x, grid], "reference"), slack=4
    )


@pytest.mark.parametrize("shape", [(40, 9, 81), (3, 92, 4), (500, 33, 2), (301, 12, 3), (20, 3, 130)])
def test_reductions_around_a_middle_axis_and_softmax_along_it(shape):
    x = random(shape)
    results = evaluate_alone_and_shared(lambda x: [x.max([0, 2]), x.sum([0, 2], True), x.softmax(1)], [x])
    wide = x.astype("float64")
    assert_same(results[0], x.max((0, 2)))
    assert_close(results[1], wide.sum((0, 2), keepdims=True), slack=4)
    assert_close(results[2], np.exp(wide) / np.exp(wide).sum(1, keepdims=True))


@pytest.mark.parametrize("strides", [1, 2])
def test_max_pooling_of_planes_with_and_without_nan(strides):
    x, options = random((2, 31, 60, 41)), {"kernel": [3], "strides": [strides], "padding": [1]}
    x[1, 20, 33, 7] = np.nan
    (values,) = evaluate_alone_and_shared(lambda x: plait.max_pool_2d(x, **options), [x])
    np.testing.assert_array_equal(values, oracles.max_pool(x, **options)[0])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("tokens", "heads", "size"), [(2, 3, 16), (70, 2, 20), (300, 9, 40)])
def test_attention_on_heads_that_are_split_from_one_projection(tokens, heads, size, causal):
    x = random((2, tokens, 3, heads, size))

    def build(x):
        q, k, v = (x[:, :, i].transpose(1, 2) for i in range(3))
        y = plait.scaled_dot_product_attention(q, k, v, causal=causal)
        return y, y.transpose(1, 2).flatten(2) + 1

    apart, joined = evaluate_alone_and_shared(build, [x])
    q, k, v = x.astype("f8").transpose(2, 0, 3, 1, 4)
    weights = np.exp(q @ k.mT / np.sqrt(size)) * (np.tri(tokens) if causal else 1)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    assert_close(apart, expected, slack=4, scale=1)
    assert_close(joined, expected.swapaxes(1, 2).reshape(2, tokens, -1) + 1, slack=4, scale=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 700, 130), (5, 34, 2000), (77, 330, 203), (40, 257, 300), (53, 1301, 192), (14, 512, 160)],
)
def test_16_bit_weights_of_every_shape(rows, depth, columns, dtype):
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-9, 10, shape).astype(dtype) for shape in ((rows, depth + 3), (depth, columns)))
    (result,) = evaluate_alone_and_shared(lambda a: a[:, 3:] @ a.graph.constant(weight), [x])
    np.testing.assert_array_equal(result, (x[:, 3:].astype("f8") @ weight.astype("f8")).astype(dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_layers_round_only_at_the_end(dtype):
    x, weight = random((1, 16, 12, 12), dtype), (random((16, 16, 1, 1), seed=1) / 4).astype(dtype)

    def build(a):
        for _ in range(3):
            y = plait.convolution(a, a.graph.constant(weight))
            a = (y.to("float32") * 0.3 + 0.5).clamp(0, 1).to(y) * y + a
        return a

    exact = x.astype("f8")
    for _ in range(3):
        y = np.einsum("oi,nihw->nohw", weight[:, :, 0, 0].astype("f8"), exact)
        exact += np.clip(0.3 * y + 0.5, 0, 1) * y
    assert_close(*evaluate_alone_and_shared(build, [x]), exact)
    assert plait.compile(trace(build, [x])[0]).specialize().text.count("f16 = cast") == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_casts_and_comparisons_see_a_rounded_product(dtype):
    def build(a, b):
        y = a @ b + 1
        return [y, y.to("float32"), plait.floor(y), y == y.max(-1, True), y.to("float32").to(y).to("float32")]

    y, wide, floor, is_largest, twice = evaluate_alone_and_shared(
        build, [9 * random((50, 60), dtype), random((60, 70), dtype, 1)]
    )
    for result in wide, twice:
        np.testing.assert_array_equal(result, y.astype("f4"))
    np.testing.assert_array_equal(floor, np.floor(y))
    np.testing.assert_array_equal(is_largest, y == y.max(-1, keepdims=True))


@pytest.mark.parametrize(
    ("dtype", "last", "is_halved"),
    [
        ("bfloat16", 2.0**-130, True),
        ("bfloat16", 1 + 2.0**-8, False),
        ("float16", 3 * 2.0**-24, True),
        ("float16", 2.0**-25, False),
        ("float16", 65536, False),
        ("float16", 1 + 2.0**-11, False),
    ],
)
def test_weights_are_packed_in_16_bits_only_if_that_changes_none(dtype, last, is_halved):
    weights = random((513, 511)).astype(dtype).astype("float32")
    weights[-1, -1] = last
    graph, device = plait.Graph(), plait.Device("cpu")
    executable = plait.compile([graph.input("x", "float32", ["n", 513]) @ graph.constant(weights)])
    before = device.memory_used
    assert_same(executable.run({"x": np.eye(513, dtype="float32")[-1:]})[0], weights[-1:])
    widens_in_vectors = dtype == "bfloat16" or (
        platform.machine() == "x86_64" and "PLAIT_CPU_TARGET" not in os.environ
    )
    assert not (is_halved and widens_in_vectors) or device.memory_used - before < 0.7 * weights.nbytes
    assert_same(executable.run({"x": np.eye(513, dtype="float32")})[0], weights)
