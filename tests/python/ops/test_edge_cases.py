"""Inputs that have broken other runtimes. The table of cases covers the rest of each kind."""

import gc

import numpy as np
import pytest
from harness import assert_same, compile_for, evaluate, require

import plait

NAN, INF = np.nan, np.inf


def f32(values):
    return np.array(values, np.float32)


def row(values):
    """One image with one channel and one row."""
    return f32(values).reshape(1, 1, 1, -1)


def assert_near(actual, expected):
    np.testing.assert_allclose(np.asarray(actual).ravel(), np.ravel(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("nan", [NAN, -NAN], ids=["positive", "negative"])
def test_nan_ranks_first_in_top_k(nan, device):
    results = evaluate(
        lambda x: [*plait.top_k(x, 2), *plait.bottom_k(x, 2)], [f32([nan, 8, -2, INF, 5])], device
    )
    for result, expected in zip(results, [[NAN, INF], [0, 3], [-2, 5], [2, 4]], strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize(("shape", "k"), [((2, 3), 0), ((0, 3), 2)])
def test_empty_top_k(shape, k, device):
    values, indices = evaluate(lambda x: plait.top_k(x, k), [np.ones(shape, np.float32)], device)
    assert values.shape == indices.shape == (shape[0], k)


def test_top_k_past_a_fixed_width(device):
    values, indices = evaluate(lambda x: plait.top_k(x, 20), [f32(7 * np.arange(40) % 40)], device)
    assert_same(values, range(39, 19, -1))
    assert_same(indices[-4:], [9, 26, 3, 20])


W, R = f32([[0.5], [-0.5], [1]]), f32([[0.25], [0.5], [-1]])


def test_gru_backward_direction_with_an_initial_state(device):
    def build(x, w, r, secondary, state):
        return plait.gru(
            x,
            r,
            input_weight=w,
            secondary_bias=secondary,
            init_state=state,
            bidirectional=True,
            reset_after=True,
        ).output

    arrays = [
        f32([1, -2, 3]).reshape(3, 1, 1),
        np.concatenate([W, W]),
        np.stack([R, R]),
        f32([0.5, 0.5]),
        f32([[0.5, -1]]),
    ]
    (output,) = evaluate(build, arrays, device)
    assert_near(output[..., 0], [0.591204, -0.502370, -0.199771])
    assert_near(output[..., 1], [-0.078372, -0.785379, -0.555370])


def test_gru_without_an_initial_state_keeps_the_recurrent_bias(device):
    def build(x, w, r, bias):
        after = plait.gru(x, r, input_weight=w, secondary_bias=bias[2:], reset_after=True)
        return after.output, plait.gru(x, r, input_weight=w, bias=bias).output

    assert_near(evaluate(build, [f32([[[0]]]), W, R, f32([0, 0, 0.5])], device), [0.122459, 0.231059])


def test_gru_loss_on_the_last_state_alone(device):
    def build(x, state, w, r, secondary):
        result = plait.gru(x, r, input_weight=w, secondary_bias=secondary, init_state=state, reset_after=True)
        loss = result.last_state.sum()
        return [loss, *plait.gradients(loss, [x, state, w, r, secondary])]

    results = evaluate(build, [f32([1, -2]).reshape(2, 1, 1), f32([[0.5]]), W, R, f32([0.5])], device)
    expected = [
        -0.502370,
        [0.040445, 0.206932],
        0.198346,
        [-0.674480, 0.001327, -0.035515],
        [0.183000, -0.000392, 0.031124],
        0.056073,
    ]
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


def first_adam_step(parameter, gradient, rate, device):
    graph = plait.Graph()
    variable = graph.variable("w", parameter)
    updates = plait.optim.Adam(learning_rate=rate).apply_gradients([variable], [graph.constant(gradient)])
    compile_for(device, [], updates=updates).run()
    return variable.value()


def test_optimiser_on_a_strided_parameter(device):
    stepped = first_adam_step(f32([[1, 2, 3], [4, 5, 6]]).T, f32([[1, -1], [-1, -1], [1, 1]]), 0.1, device)
    assert_near(stepped, [[0.9, 4.1], [2.1, 5.1], [2.9, 5.9]])


def test_epsilon_survives_f16(device):
    assert_same(first_adam_step(np.float16([1, 1]), np.float16([0, 2**-13]), 0.0625, device), [1, 0.9375])


def test_ceil_mode_adds_no_window_past_the_input(device):
    values, indices = evaluate(
        lambda x: plait.max_pool_2d_with_indices(x, kernel=(1, 2), strides=(1, 3), ceil_mode=True),
        [row([3, 1, 4, 1, 5, 9])],
        device,
    )
    assert_same(values.ravel(), [3, 5])
    assert_same(indices.ravel(), [0, 4])


def test_same_padding_counts_dilation(device):
    (result,) = evaluate(
        lambda x, w: plait.convolution(x, w, dilations=(1, 3), padding_style="same_lower"),
        [row([1, 2, 3, 4, 5]), row([1, 10])],
        device,
    )
    assert_same(result.ravel(), [20, 30, 41, 52, 3])


def test_a_window_with_no_winner(device):
    def build(x, gradient):
        values, indices = plait.max_pool_2d_with_indices(x, kernel=(1, 2))
        (automatic,) = plait.gradients((values * gradient).sum(), [x])
        return (
            values,
            indices,
            plait.max_pool_2d_gradient(gradient, indices, x.shape, kernel=(1, 2)),
            automatic,
        )

    results = evaluate(build, [row([-INF, -INF, 1, NAN, 7, 7]), row([10, 20, 30])], device)
    for result, expected in zip(
        results, [[-INF, NAN, 7], [0, 3, 4], *[[10, 0, 0, 20, 30, 0]] * 2], strict=True
    ):
        assert_same(result.ravel(), expected)


@pytest.mark.parametrize("way", ["reshape_into", "output", "move_to"])
def test_a_copy_keeps_the_destinations_stride(way, device):
    graph = plait.Graph()
    source = graph.constant(f32([-1, -2, -3]))
    if way == "move_to":
        variable = graph.variable("v", f32(range(12)))
        compile_for(device, [], updates=[source.move_to(variable[1::4])]).run()
        whole = variable.value()
    else:
        require(device)
        whole = plait.Array(f32(range(12)), device=device)
        if way == "output":
            compile_for(device, [source]).run(outputs={0: whole.view([3], [4], 1)})
        else:
            plait.reshape_into(f32([-1, -2, -3]), [3], whole.view([3], [4], 1))
    assert_same(whole, [0, -1, 2, 3, 4, -2, 6, 7, 8, -3, 10, 11])


def test_padding_longer_than_the_axis(device):
    reflected, wrapped = evaluate(
        lambda x: [x.pad("reflect", [4], [0]), x.pad("wrap", [4], [0])], [f32([1, 2, 3])], device
    )
    assert_same(reflected, [1, 2, 3, 2, 1, 2, 3])
    assert_same(wrapped, [3, 1, 2, 3, 1, 2, 3])


def test_clamp_keeps_nan(device):
    assert_same(evaluate(lambda x: x.clamp(0, 6), [f32([-7, NAN, 0.5, INF])], device)[0], [0, NAN, 0.5, 6])


def test_argmax_finds_nan(device):
    results = evaluate(lambda x: [x.argmax(0), x.argmin(0), x.max()], [f32([2, 9, NAN, 9, NAN])], device)
    assert_same(results, [2, 2, NAN])


@pytest.mark.parametrize("folded", [False, True])
def test_lossy_casts_are_kept(folded, device):
    arrays = [f32([0.75, -0.5, 2.5]), f32(2049)]

    def build(x, y):
        x, y = map(x.graph.constant, arrays) if folded else (x, y)
        return x.to("int32").to("bool"), y.to("float16").to("float32")

    truths, rounded = evaluate(build, arrays, device)
    assert_same(truths, [False, False, True])
    assert_same(rounded, 2048)


def test_an_empty_product_writes_its_output(device):
    # `evaluate` also runs it into a buffer of NaN.
    assert_same(
        evaluate(plait.matmul, [np.ones((2, 0), np.float32), np.ones((0, 3), np.float32)], device)[0],
        np.zeros((2, 3)),
    )


@pytest.mark.parametrize("length", [4, 3_000_001])
@pytest.mark.parametrize("shift", [1, -1])
def test_a_write_over_its_own_source(length, shift, device):
    values = f32(np.arange(1, length + 1) * 10)
    source, destination = (slice(0, -1), slice(1, None))[::shift]
    x = plait.Graph().variable("x", values)
    compile_for(device, [], updates=[x[source].move_to(x[destination])]).run()
    values[destination] = values[source].copy()
    assert np.array_equal(x.value(), values)


@pytest.mark.parametrize("owner", ["numpy", "plait"])
def test_queued_work_keeps_its_arrays(owner, device):
    def filled(value):
        values = np.full(100_000, value, np.float32)
        return values if owner == "numpy" else plait.Array(values, device=device)

    double = compile_for(device, [2 * plait.Graph().input("x", "float32", [100_000])])
    gate = plait.Event()
    run = double.run_async({"x": filled(21)}, wait=[(gate, 1)])
    gc.collect()
    others = [filled(-1) for _ in range(8)]
    gate.signal(1)
    assert (run.wait()[0].numpy() == 42).all()
    assert all((np.asarray(other) == -1).all() for other in others)


def test_quotients_and_roots_that_are_whole_come_out_whole(device):
    rng = np.random.default_rng(0)
    whole, divisor = (rng.integers(1, 4000, 4096).astype("float32") for _ in range(2))
    divisor *= np.float32(2.0) ** rng.integers(-120, 104, 4096).astype("float32")
    arrays = [whole * divisor, divisor, whole * whole]
    for result in evaluate(lambda a, b, square: [a / b, square.sqrt()], arrays, device):
        assert_same(result, whole)
