"""ONNX's branches, loops and lengths from data, against ONNX Runtime."""

import numpy as np
import pytest
from harness import assert_close, compile_for, random
from onnx_graphs import assert_matches_onnxruntime, load, parse

import plait

X = random((3, 4))
YES, NO = np.array(True), np.array(False)


def test_only_the_chosen_branch_runs(device):
    model = parse("""g (float[n, 4] x, int64 i, bool c) => (float[?, 4] y) {
      y = If(c) <then_branch = a () => (u) { k = Constant<value_ints = [0]>()
                                             row = Gather(x, i)
                                             u = Unsqueeze(row, k) },
                 else_branch = b () => (v) { v = Concat<axis = 0>(x, x) }>
    }""")
    feeds = [{"x": X, "i": np.array(i), "c": c} for i, c in [(1, YES), (99, NO), (2, YES)]]
    assert_matches_onnxruntime(model, device, *feeds)


LOOP = """g (float[n, 4] x, int64 most, bool start) => (float[?, 4] y, float[?] sums) {{
  y, sums = Loop({limits}, x) <body = b (int64 i, bool go, float[?, 4] h)
      => (bool more, float[?, 4] next, float sum) {{
    {step}
    size = ReduceL1<keepdims = 0>(next)
    sum = Identity(size)
    limit = Constant<value_float = 90.0>()
    more = {more}
  }}>
}}"""


@pytest.mark.parametrize(
    "step", ["next = Add(h, x)", "next = Concat<axis = 0>(h, x)"], ids=["fixed", "growing"]
)
@pytest.mark.parametrize(
    ("limits", "more"),
    [("most, start", "Less(size, limit)"), ('"", start', "Less(size, limit)"), ('most, ""', "Identity(go)")],
)
def test_loops(step, limits, more, device):
    model = parse(LOOP.format(step=step, limits=limits, more=more))
    feeds = [(X, 3, YES), (X, 30, YES), (X[:2], 12, YES), (X, 2, NO)]
    all_feeds = [{"x": x, "most": np.array(most), "start": start} for x, most, start in feeds]
    assert_matches_onnxruntime(model, device, *all_feeds)


SCAN = """g (float[4] first, float[t, 4] x, float[4, t] z) => (float[4] last, float[4, t] y) {
  last, y = Scan(first, x, z) <num_scan_inputs = 2, scan_input_axes = [0, 1], scan_input_directions = [0, 1],
                               scan_output_axes = [-1], scan_output_directions = [1],
    body = b (float[4] h, float[4] a, float[4] c) => (float[4] next, float[4] shown) {
      mixed = MatMul(h, w)
      sum = Add(mixed, a)
      next = Tanh(sum)
      shown = Mul(next, c)
    }>
}"""


def test_a_scan_takes_any_length(device):
    feeds = [{"first": X[0], "x": random((t, 4)), "z": random((4, t), seed=1)} for t in (1, 700)]
    assert_matches_onnxruntime(parse(SCAN, w=random((4, 4)) / 4), device, *feeds)


def test_a_weight_in_a_body_is_trainable():
    model = load(parse(SCAN, w=np.zeros((4, 4), "float32")), trainable=True)
    (w,) = plait.parameters_of(model.outputs[0])
    feeds = {"first": X[0], "x": X[1:2], "z": X[:1].T}
    (gradient,) = plait.compile(plait.gradients(model.outputs[0].sum(), [w])).run(feeds)
    assert_close(gradient.numpy(), np.outer(X[0], 1 - np.tanh(X[1]) ** 2))


def test_lengths_from_data_flow_through_shape_arithmetic(device):
    model = parse("""g (float[n, 4] x) => (float[?, ?] y, int64[?] counts) {
      kept = Relu(x)
      at = NonZero(kept)
      pairs = Transpose(at)
      values = GatherND(x, pairs)
      count = Shape(values)
      square = Concat<axis = 0>(count, count)
      y = Expand(values, square)
      distinct, first, inverse, counts = Unique(at)
    }""")
    assert_matches_onnxruntime(model, device, {"x": X}, {"x": -X}, {"x": X[:1]})


GROWING = """g (float[n, 64] x, int64 most) => (float[?, 64] y, float[?, 64] rows) {
  y, rows = Loop(most, "", x) <body = b (int64 i, bool go, float[?, 64] h)
      => (bool more, float[?, 64] next, float[64] row) {
    zero = Constant<value_ints = [0]>()
    mean = ReduceMean(x, zero)
    step = Cast<to = 1>(i)
    moved = Add(mean, step)
    mixed = MatMul(moved, weight)
    new = Sin(mixed)
    next = Concat<axis = 0>(h, new)
    row = Gather(next, i)
    more = Identity(go)
  }>
}"""


def test_a_loop_whose_state_grows_is_not_unrolled(fused_device):
    model = parse(GROWING, weight=np.eye(64, dtype=np.float32)[::-1].copy() / 4096)
    feeds = [{"x": random((n, 64)), "most": np.array(most)} for n, most in [(3, 5000), (1, 2), (4, 20)]]
    assert_matches_onnxruntime(model, fused_device, *feeds)


def growing_gradients(device, most):
    """With a `most` of up to 8 in the graph, the loop is unrolled."""
    model = load(parse(GROWING, weight=random((64, 64), seed=1) / 40), trainable=True)
    x, count = model.inputs
    y, rows = (
        model.outputs
        if most is None
        else plait.replace(model.outputs, [(count, x.graph.constant(np.int64(most)))])
    )
    first = plait.gradients((y * y).sum() + plait.sin(rows).sum(), [x, model.graph.tensor("weight")])
    return compile_for(device, [*first, *plait.gradients((first[0] * first[0]).sum(), [x])])


def test_the_gradients_of_a_growing_loop_are_those_of_the_unrolled_one(fused_device):
    looped = growing_gradients(fused_device, None)
    for n, most in (3, 6), (1, 1), (2, 0), (4, 8):
        x = random((n, 64))
        expected = growing_gradients("reference", most).run({"x": x})
        for ours, theirs in zip(looped.run({"x": x, "most": np.array(most)}), expected, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-4)


def test_a_growing_loop_with_a_gradient_is_not_unrolled():
    model = load(
        parse(GROWING.replace("64", "1").replace("int1", "int64"), weight=np.zeros((1, 1), np.float32))
    )
    executable = plait.compile(plait.gradients(model.outputs[0].sum(), [model.inputs[0]]))
    assert (executable.run({"x": random((2, 1)), "most": np.array(4200)})[0].numpy() == 1).all()
    assert executable.plan_count < 8


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, samples, coordinates, device):
    model = parse(f"""g (float[2, 5, h, w] x, float[n, 4] regions, int64[n] images)
        => (float[n, 5, 3, 2] y) {{
      y = RoiAlign<mode = "{mode}", sampling_ratio = {samples}, output_height = 3, output_width = 2,
                   spatial_scale = 0.5, coordinate_transformation_mode = "{coordinates}">(x, regions, images)
    }}""")
    regions = np.float32(
        [[0, 0, 17, 21], [3.3, 2.1, 9.4, 6], [5, 5, 5, 5], [-7, -9, 30.1, 40.7], [9, 1, 11, 19]]
    )
    feeds = [
        {"x": random((2, 5, h, 9)), "regions": regions[:n], "images": np.arange(n) % 2}
        for h, n in [(11, 5), (6, 2), (8, 0)]
    ]
    assert_matches_onnxruntime(model, device, *feeds)
