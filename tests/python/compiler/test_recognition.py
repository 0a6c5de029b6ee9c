"""GELU, layer norm and attention are found however they are spelled, and near misses are left alone."""

import math

import numpy as np
import pytest
from harness import assert_close, compile_for

import plait

TANH_SCALE = math.sqrt(2 / math.pi)


def run_beside_reference(device, build, *shapes, with_gradients=True):
    """The CPU's plan for `build`, once its values and gradients on `device` match the reference."""
    rng = np.random.default_rng(0)
    feeds = {f"x{i}": rng.standard_normal(shape).astype("float32") for i, shape in enumerate(shapes)}
    graph = plait.Graph()
    inputs = [graph.input(name, "float32", array.shape) for name, array in feeds.items()]
    result = build(*inputs)
    outputs = [result, *plait.gradients(plait.sin(result).sum(), inputs)] if with_gradients else [result]
    expected = plait.compile(outputs, device="reference").run(feeds)
    for actual, wanted in zip(compile_for(device, outputs).run(feeds), expected, strict=True):
        assert_close(actual, wanted, slack=8)
    return plait.compile([result]).specialize().text


@pytest.mark.parametrize(
    ("build", "found"),
    [
        (lambda x: x * (plait.erf(x / math.sqrt(2)) + 1) * 0.5, "= gelu "),
        (lambda x: (0.5 * x) * (1 + plait.erf(x * math.sqrt(0.5))), "= gelu "),
        (lambda x: x / 2 + x / 2 * plait.erf(x / math.sqrt(2)), "= gelu "),
        (lambda x: 0.5 * x * (1 + plait.tanh(TANH_SCALE * (x + 0.044715 * x**3))), "= gelu_tanh "),
        (lambda x: x * plait.sigmoid(2 * TANH_SCALE * x * (1 + 0.044715 * x * x)), "= gelu_tanh "),
        (lambda x: x * (plait.erf(x / 1.41) + 1) * 0.5, "= erf "),
        (lambda x: x * plait.sigmoid(1.702 * x), "= sigmoid "),
    ],
)
def test_gelu(device, build, found):
    assert found in run_beside_reference(device, build, (5, 37))


def centred(x):
    return x - x.mean(-1, True)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: centred(x) / plait.sqrt((centred(x) ** 2).mean(-1, True) + 1e-5),
        lambda x: plait.rsqrt(1e-5 + x.variance(-1, True)) * centred(x),
        lambda x: centred(x) * (1 / plait.sqrt(centred(x).square().mean(-1, True) + 1e-5)),
    ],
)
def test_layer_norm(device, build):
    def instructions(text):
        return text.splitlines()[2:]

    direct = run_beside_reference(device, plait.layer_norm, (6, 40))
    assert instructions(run_beside_reference(device, build, (6, 40))) == instructions(direct)


def test_statistics_over_different_axes_are_no_layer_norm(device):
    run_beside_reference(device, lambda x: centred(x) / plait.sqrt(x.variance(0, True) + 1e-5), (6, 6))


def heads(x):
    return x.permute([0, 2, 1, 3])


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda q, k, v: (q @ k).softmax() @ v, [(5, 3), (3, 70), (70, 19)]),
        (
            lambda q, k, v, m: (heads(q) @ heads(k).transpose() / 4 + m).softmax() @ heads(v),
            [(2, 31, 3, 16), (2, 33, 3, 16), (2, 33, 3, 16), (2, 1, 1, 33)],
        ),
        (
            lambda q, k, v, m: (m.transpose() + 0.3 * (q @ k)).softmax() @ v,
            [(4, 1, 9, 8), (3, 8, 130), (130, 65), (130, 9)],
        ),
    ],
)
def test_attention(device, build, shapes):
    assert run_beside_reference(device, build, *shapes).count(": attention(") == 1


LOWER_TRIANGLE = np.tri(9, 20, 3, dtype=bool)


@pytest.mark.parametrize(
    ("hide", "with_gradients"),
    [
        (lambda scores, seen: plait.where(seen, scores, -np.inf), True),
        (lambda scores, seen: plait.where(~seen, -np.inf, scores + 0.5) + seen.to("float32"), True),
        (lambda scores, seen: plait.where(seen, scores, float(np.finfo("float32").min)), False),
    ],
)
def test_attention_with_a_mask_that_selects(device, hide, with_gradients):
    def build(q, k, v):
        return hide((q * 0.5) @ (k * 0.7) / 3, q.graph.constant(LOWER_TRIANGLE)).softmax() @ v

    plan = run_beside_reference(device, build, (9, 8), (8, 20), (20, 8), with_gradients=with_gradients)
    assert "attention(" in plan


@pytest.mark.parametrize("low", [-1e4, -1e38])
def test_a_row_that_is_wholly_replaced_is_uniform_and_passes_no_gradient(device, low):
    def build(q, k, v):
        return plait.where(q.graph.constant(np.tri(9, 20, -2, dtype=bool)), q @ k, low).softmax() @ v

    run_beside_reference(device, build, (9, 8), (8, 20), (20, 8))


def test_attention_in_16_bits_with_a_softmax_in_32(device):
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal((2, 24, 32)).astype("float16") for name in "qkv"}
    graph = plait.Graph()
    q, k, v = (graph.input(name, "float16", (2, 24, 32)) for name in feeds)
    mask = np.where(np.arange(24) < 20, 0, np.finfo("float32").min).astype("float32")
    result = ((q @ k.transpose()).to("float32") / 6 + graph.constant(mask)).softmax().to("float16") @ v
    (expected,) = plait.compile([result], device="reference").run(feeds)
    (actual,) = compile_for(device, [result]).run(feeds)
    assert_close(actual, expected, slack=4)
    assert "attention(" in plait.compile([result]).specialize().text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scaled", ["query", "key", "scores"])
@pytest.mark.parametrize("hiding", ["none", "added", "selected"])
@pytest.mark.parametrize("length", [9, 70])
def test_the_gradients_of_written_attention_in_16_bits(device, dtype, scaled, hiding, length):
    rng = np.random.default_rng(0)
    feeds = {name: rng.integers(-8, 9, (2, length, 16)).astype("float32") / 8 for name in "qkv"}
    seen = np.tri(length, dtype=bool)

    def build(dtype):
        graph = plait.Graph()
        inputs = [graph.input(name, "float32", array.shape) for name, array in feeds.items()]
        q, k, v = (x.to(dtype) for x in inputs)
        scores = (q / 4 if scaled == "query" else q) @ (k / 4 if scaled == "key" else k).transpose()
        scores = scores / 4 if scaled == "scores" else scores
        if hiding == "added":
            scores = scores + graph.constant(np.where(seen, 0, -1e4)).to(dtype)
        if hiding == "selected":
            scores = plait.where(graph.constant(seen), scores, -np.inf)
        result = scores.softmax() @ v
        return [x.to(dtype) for x in (result, *plait.gradients(plait.sin(result).sum(), inputs))]

    exact = plait.compile(build("float64"), device="reference").run(feeds)
    for actual, wanted in zip(compile_for(device, build(dtype)).run(feeds), exact, strict=True):
        error = np.linalg.norm(actual.to("float64").numpy() - wanted.numpy()) / np.linalg.norm(wanted.numpy())
        assert error < 4 * (2**-11 if dtype == "float16" else 2**-8)


def test_pooling_after_relu_keeps_its_indices_and_gradients(device):
    def build(x):
        values, indices = plait.max_pool_2d_with_indices((x - 1).relu(), kernel=3, strides=2, padding=1)
        return values * indices.to("float32") / 50

    run_beside_reference(device, build, (2, 3, 9, 8))


def test_projections_of_one_tensor_become_one_product(device):
    def build(x):
        rng = np.random.default_rng(1)

        def project(columns):
            weight, bias = (rng.standard_normal(shape, "float32") / 5 for shape in ((32, columns), columns))
            return heads((x @ x.graph.constant(weight) + x.graph.constant(bias)).reshape([2, 7, 2, -1]))

        return (project(32) @ project(32).transpose()).softmax() @ project(48)

    assert run_beside_reference(device, build, (2, 7, 32)).count("= product") == 1


@pytest.mark.parametrize("guarded", [False, True])
def test_attention_with_a_wholly_masked_row(device, guarded):
    def build(q, k, v):
        mask = np.zeros((4, 20), "float32")
        mask[1] = mask[2, 3:] = -np.inf
        weights = (q @ k + q.graph.constant(mask)).softmax()
        return (plait.where(plait.is_nan(weights), 0.0, weights) if guarded else weights) @ v

    assert "attention(" in run_beside_reference(device, build, (4, 8), (8, 20), (20, 8), with_gradients=False)


def test_a_tensor_that_a_gradient_is_asked_of_is_not_bypassed(device):
    def build(q, k, v):
        weights = (q @ k).softmax()
        return plait.gradients((weights @ v).square().sum(), [weights])[0]

    run_beside_reference(device, build, (4, 8), (8, 20), (20, 8), with_gradients=False)


def test_attention_needs_memory_in_proportion_to_the_length():
    graph = plait.Graph()
    q, k, v = (graph.input(name, "float32", [2, "length", 32]) for name in "qkv")
    executable = plait.compile([(q @ k.transpose()).softmax() @ v], threads=2)
    small, large = (executable.specialize(dict.fromkeys("qkv", (2, n, 32))).arena_bytes for n in (500, 5000))
    assert large <= 10 * small
