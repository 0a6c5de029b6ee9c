"""Norms and losses that are large enough to be split, merged and made again instead of stored."""

import numpy as np
import pytest
from harness import assert_close, compile_for, evaluate, random, trace, widen

import plait


def with_gradients(forward):
    def build(x, scale, bias, seed):
        y = forward(x, scale, bias)
        return [y, *plait.gradients((y.to("float32") * seed.to("float32")).sum(), [x, scale, bias])]

    return build


def normalized(x, scale, bias, seed, axes):
    """The result and its three gradients, for parameters along the last axis."""
    inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    y, g = (x - x.mean(axes, keepdims=True)) * inverse, seed * scale
    for_x = (g - g.mean(axes, keepdims=True) - y * (g * y).mean(axes, keepdims=True)) * inverse
    others = tuple(range(x.ndim - 1))
    return [y * scale + bias, for_x, (seed * y).sum(others), seed.sum(others)]


def operands(shape, dtype):
    x = (random(shape) + 3 * random(shape[-1], seed=4)).astype(dtype)
    return [x, random(shape[-1], seed=1), random(shape[-1], seed=2), random(shape, dtype, 3)]


def batch_norm(x, scale, bias):
    statistics = (x.graph.variable(name, np.ones(x.shape[-1], "f4"), trainable=False) for name in "mv")
    return plait.batch_norm(x, *statistics, scale=scale, bias=bias, layout="nhwc")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(16, 28, 28, 64), (7, 41, 43, 20), (3, 130, 130, 3)], ids=str)
def test_batch_norm_in_training(shape, dtype, fused_device):
    arrays = operands(shape, dtype)
    results = evaluate(with_gradients(batch_norm), arrays, fused_device, training=True)
    for result, expected in zip(results, normalized(*map(widen, arrays), (0, 1, 2))):
        assert_close(result, expected, 8 if result.dtype == np.float32 else 1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_layer_norm_in_training(dtype, fused_device):
    arrays = operands((6, 1000, 776), dtype)
    build = with_gradients(lambda x, scale, bias: plait.layer_norm(x, scale=scale, bias=bias))
    for result, expected in zip(evaluate(build, arrays, fused_device), normalized(*map(widen, arrays), -1)):
        assert_close(result, expected, 4 if result.dtype == np.float32 else 1)


def test_a_variance_in_one_pass_survives_an_offset_and_an_outlier(fused_device):
    x = (random((1 << 17, 8)) + np.array([0, 200] * 4)).astype("float16")
    x[0, :4] = 30_000
    (result,) = evaluate(lambda a: a.to("float32").variance(0), [x], fused_device)
    np.testing.assert_allclose(result, widen(x).var(0), 2e-3)


def test_nothing_wide_is_stored_for_a_16_bit_batch_norm(fused_device):
    arrays = operands((16, 28, 28, 64), "bfloat16")
    outputs = trace(with_gradients(batch_norm), arrays)[0]
    assert compile_for(fused_device, outputs, training=True).specialize().arena_bytes < arrays[0].nbytes


def test_the_gradient_of_large_logits_takes_their_place(fused_device):
    graph = plait.Graph()
    x, weight = graph.input("x", "float32", [2048, 8]), graph.input("weight", "float32", [8, 4096])
    loss = plait.softmax_cross_entropy(x @ weight, graph.input("labels", "int64", [2048])).sum()
    plan = compile_for(fused_device, [loss, *plait.gradients(loss, [x, weight])]).specialize()
    assert plan.arena_bytes < 1.5 * 2048 * 4096 * 4


def test_the_gradients_of_chunks_are_joined_without_zeros(fused_device):
    def build(x):
        first, second, third = x.tanh().chunk(3, 1)
        return plait.gradients((first * second * third).sum(), [x])

    x = random((5, 9))
    a, b, c = np.split(np.tanh(widen(x)), 3, 1)
    assert_close(
        *evaluate(build, [x], fused_device), np.hstack([b * c, a * c, a * b]) / np.cosh(widen(x)) ** 2, 4
    )
    assert "constant 0\n" not in compile_for(fused_device, trace(build, [x])[0]).specialize().text
