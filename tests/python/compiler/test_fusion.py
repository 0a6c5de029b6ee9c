"""What becomes one step, and how much memory a plan takes."""

import numpy as np
import pytest
from harness import assert_close, compile_for, evaluate, random, step_count

import plait

X, ROW, WEIGHT = (64, 96), (96,), (96, 48)

# The most steps that each may take.
FUSED = {
    "chain": (1, lambda x, y, a: ((x * a + a).gelu(True) * y.sigmoid()).clamp(-1, 1), [X, X, ROW]),
    "views": (1, lambda x, y: (x.transpose()[::2].exp() + y[:, 1::2].transpose()).reshape([-1]), [X, X]),
    "casts": (1, lambda x: (x.to("float16") * 2).to("int32") + 1, [X]),
    "intermediate-output": (1, lambda x: [x.exp(), x.exp() * x], [X]),
    "siblings": (1, lambda x: [x.exp() + 1, x.exp() * x], [X]),
    "reduction": (1, lambda x, y: ((x - y).square().sum(1) / 96).sqrt(), [X, X]),
    "softmax": (1, lambda x, y: (x / 8 + y).softmax(), [X, ROW]),
    "softmax-by-hand": (1, lambda x: (e := (x - x.max(1, True)).exp()) / e.sum(1, True), [X]),
    "layer_norm": (1, lambda x, y, a: plait.layer_norm(x + y, scale=a, bias=a).gelu(), [X, X, ROW]),
    "softmax-gradient": (1, lambda x, y: plait.gradients((x.softmax() * y).sum(), [x]), [X, X]),
    "dense": (1, lambda x, w, b: (x @ w + b).relu(), [X, WEIGHT, (48,)]),
    "transposed-operands": (1, lambda w, x: w.transpose() @ x.transpose(), [WEIGHT, X]),
    "constants": (1, lambda x: x * x.graph.constant(random(WEIGHT)).exp().sum(1), [X]),
    "dead-code": (1, lambda x: [x @ x.transpose(), x + 1][1], [X]),
    "common-subexpressions": (2, lambda x, w: (x @ w).softmax() + (x @ w), [X, WEIGHT]),
    "max_pool": (1, lambda x: plait.max_pool_2d_with_indices(x, kernel=3, strides=2), [(2, 3, 16, 16)]),
    "top_k": (1, lambda x: plait.top_k(x, 5), [X]),
}


@pytest.mark.parametrize("name", FUSED)
def test_step_count(name, fused_device):
    most, build, shapes = FUSED[name]
    assert 1 <= step_count(build, [random(shape) for shape in shapes], fused_device) <= most


def test_an_optimiser_takes_as_many_steps_for_any_number_of_parameters(fused_device):
    def steps(count):
        graph = plait.Graph()
        parameters = [graph.variable(f"w{i}", random((i + 2, 30))) for i in range(count)]
        gradients = [graph.input(f"g{i}", "float32", w.shape) for i, w in enumerate(parameters)]
        updates = plait.optim.Adam().apply_gradients(parameters, gradients)
        return compile_for(fused_device, [], updates=updates).specialize().step_count

    # The step's own counters and rate come first.
    assert steps(20) == steps(2) <= 3


def test_the_arena_is_reused(fused_device):
    graph = plait.Graph()
    x, weight = graph.input("x", "float32", [4096, 256]), graph.input("w", "float32", [256, 256])
    for _ in range(12):
        x = (x @ weight).tanh()
    assert compile_for(fused_device, [x]).specialize().arena_bytes < 12 * 4096 * 256 * 4 / 2


def test_a_search_never_stores_its_distances(fused_device):
    graph = plait.Graph()
    queries, codes = (
        graph.input("queries", "uint8", [1000, 32]),
        graph.input("codes", "uint8", [1_000_000, 32]),
    )
    plan = compile_for(fused_device, plait.bottom_k(plait.hamming_distance(queries, codes), 10)).specialize()
    assert plan.step_count == 1
    assert plan.arena_bytes < 100e6


def test_distances_that_are_also_an_output_are_kept(fused_device):
    def build(a, b):
        distances = plait.hamming_distance(a, b)
        return distances, *plait.bottom_k(distances, 4)

    distances, nearest, indices = evaluate(
        build, [random((n, 2)).view(np.uint8) for n in (3, 50)], fused_device
    )
    assert np.array_equal(indices, distances.argsort(-1, kind="stable")[:, :4])
    assert np.array_equal(nearest, np.sort(distances)[:, :4])


@pytest.mark.parametrize("order", [(0, 2, 1), (0, 3, 2, 1), (0, 2, 3, 1), (2, 0, 1)])
def test_a_sum_of_two_layouts_settles_on_one(order, fused_device):
    x = random((32,) * len(order))
    (result,) = evaluate(lambda x: x.relu().permute(order) + x * 2, [x], fused_device)
    assert_close(result, np.maximum(x, 0).transpose(order) + x * 2)


def test_a_dense_block_copies_twice_for_each_layer(fused_device):
    def block(x, join):
        parts, joined = [x], []
        for _ in range(9):
            joined.append(join(parts, 1))
            parts.append(joined[-1][:, -5:] * 0.5 + joined[-1][:, :5])
        return joined[1:]

    x = random((4, 5))
    for result, expected in zip(
        evaluate(lambda x: block(x, plait.concat), [x], fused_device), block(x, np.concatenate), strict=True
    ):
        assert_close(result, expected)
    assert step_count(lambda x: block(x, plait.concat), [x], fused_device) <= 3 * 8
