"""A few plans serve every length. The reference device plans each shape on its own, and is the oracle."""

import numpy as np
import pytest
from harness import assert_close, assert_same, compile_for, random, require

import plait
from plait import nn

NAMES = ("a", "b", "c")
LENGTHS = (0, 1, 2, 3, 4, 7, 8, 16, 19, 40)


class OpenGraph:
    """Random operations on inputs whose lengths are named, or are a few numbers."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.graph = plait.Graph()
        self.pool = [self.input([self.pick([*NAMES, *NAMES, 4]) for _ in range(self.rng.integers(1, 4))])]
        moves = [self.along, self.along, self.combine, self.move, self.reduce, self.multiply, self.slide]
        for _ in range(self.rng.integers(3, 10)):
            x = self.pick(self.pool[-2:])
            result = self.pick(moves)(x, int(self.rng.integers(x.rank)))
            if 0 < result.rank <= 3 and all(str(length).count("*") < 2 for length in result.shape):
                self.pool.append(result)
        self.outputs = [self.pool[-1], self.pick(self.pool)]
        if seed % 3 == 0:
            self.outputs += plait.gradients((self.pool[-1] * self.pool[-1]).sum(), [self.pool[0]])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, shape):
        return self.graph.input(self.graph.unique_name("x"), "float32", shape)

    def constant(self, *shape):
        return self.graph.constant(self.rng.standard_normal(shape, np.float32) / 2)

    def along(self, x, axis):
        return self.pick(
            [
                lambda: x.tanh(),
                lambda: x.softmax(axis),
                lambda: plait.layer_norm(x, epsilon=0.1),
                lambda: plait.cumulative_sum(x, axis) / 4,
                lambda: (
                    x + plait.sin(self.graph.iota(x.shape, axis, "float32")) if None not in x.shape else x
                ),
                lambda: x * plait.cos(plait.shape_of(x)[axis].to(x)),
            ]
        )()

    def combine(self, x, axis):
        shape = [length if length in NAMES or isinstance(length, int) else 1 for length in x.shape]
        if self.rng.random() < 0.5 or tuple(shape) != x.shape:
            return x * self.input(shape) - x
        shape[axis] = self.pick([*NAMES, 1, 3])
        return plait.concat([self.input(shape), x], axis)

    def move(self, x, axis):
        amounts = [int(k == axis) for k in range(x.rank)]
        return self.pick(
            [
                lambda: x.permute(self.rng.permutation(x.rank)),
                lambda: x.flatten(axis),
                lambda: x.slice(axis, slice(self.pick([None, 1, -2]), None, self.pick([1, 2, -1]))),
                lambda: x.pad("zero", amounts, amounts),
                lambda: plait.stack([x, -x], axis),
            ]
        )()

    def reduce(self, x, axis):
        total = x.sum(axis, keep_dims=self.rng.random() < 0.5) / 4
        return x - total if total.rank == x.rank and self.rng.random() < 0.5 else total

    def multiply(self, x, axis):
        if isinstance(x.shape[-1], int):
            return x @ self.constant(x.shape[-1], self.pick([3, 32]))
        return (x.transpose() @ x if axis else x @ x.transpose()).tanh() if x.rank > 1 else x

    def slide(self, x, axis):
        image, stride = x.expand_dims(0).expand_dims(0).flatten(2, max(x.rank, 2)), self.pick([1, 2])
        if x.rank > 1:
            image = x.flatten(0, -2).expand_dims(0).expand_dims(0)
        kernel = [3] * (image.rank - 2)
        y = plait.convolution(image, self.constant(4, 1, *kernel), strides=stride, padding=1)
        if axis:
            y = plait.convolution_transpose(y, self.constant(4, 2, *kernel), strides=2)
        return y[0]

    def feeds(self, executable, lengths):
        shape_of = lambda x: [lengths.get(length, length) for length in x.shape]  # noqa: E731
        return {x.name: random(shape_of(x), seed=len(x.name)) for x in executable.inputs}


def outcome(executable, feeds):
    try:
        return [array.numpy() for array in executable.run(feeds)]
    except plait.Error as error:
        return str(error)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_at_random_lengths(seed, fused_device):
    require(fused_device)
    made = OpenGraph(seed)
    executable, reference = (plait.compile(made.outputs, device=each) for each in (fused_device, "reference"))
    choices = LENGTHS if fused_device == "cpu" else LENGTHS[seed % 2 : 8 : 2]
    count = 12 if fused_device == "cpu" else 4
    runs = [made.feeds(executable, {name: made.pick(choices) for name in NAMES}) for _ in range(count)]
    outcomes = [outcome(executable, feeds) for feeds in runs]
    for feeds, results in zip(runs, outcomes):
        expected = outcome(reference, feeds)
        if isinstance(expected, str):
            assert results == expected
            continue
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted, 40, scale=max(np.abs(wanted).max(initial=0), 1))

    backward = plait.compile(made.outputs, device=fused_device, threads=1)
    for feeds, results in zip(runs[::-1], outcomes[::-1]):
        again = outcome(backward, feeds)
        assert [np.asarray(x).tobytes() for x in again] == [np.asarray(x).tobytes() for x in results]


def encoder(graph):
    x = graph.input("x", "float32", ["batch", "n", 32])
    q, k, v = (nn.Dense(32)(x).reshape(["batch", "n", 4, 8]).transpose(1, 2) for _ in range(3))
    mixed = plait.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    return [nn.Dense(32)(plait.gelu(nn.Dense(64)(nn.LayerNorm()(x + mixed))))], []


def u_net(graph):
    x = graph.input("x", "float32", ["batch", 3, "n", "m"])
    fine = nn.Convolution(16, kernel=3, padding=1)(x).relu()
    coarse = nn.Convolution(16, kernel=3, padding=1)(
        plait.average_pool_2d(fine, kernel=3, strides=2, padding=1)
    )
    resized = plait.resize(coarse, ["n", "m"], interpolation="linear")
    weight = graph.constant(random((16, 16, 2, 2)))
    return [
        fine + resized,
        plait.convolution_transpose(plait.max_pool_2d(fine, kernel=2), weight, strides=2),
    ], []


def resizing(graph):
    x = graph.input("x", "float32", ["batch", 3, "n", "m"])
    lengths = plait.floor(plait.shape_of(x)[2:].to("float32") * 1.3).to("int64")
    y = plait.resize_by(plait.resize(x, lengths, interpolation="cubic"), [0.7], interpolation="nearest")
    return [y, *plait.gradients((y * y).sum(), [x])], []


def recurrent(graph):
    return [nn.Gru(16)(graph.input("x", "float32", ["n", "batch", 8]))[0]], []


def scanning(graph):
    x = graph.input("x", "float32", ["n", "batch", 8])
    step = lambda state, items: [(state[0] + items[0]).tanh(), state[0] * 2]  # noqa: E731
    last, stacked = plait.scan([x[0]], [x], step, reverse=True)
    return [last, stacked, *plait.gradients(stacked.sum(), [x])], []


def training(graph):
    x = graph.input("x", "float32", ["batch", "n", 8])
    loss = (nn.Dense(8)(nn.LayerNorm()(nn.Dense(32)(x).tanh())) - x).square().mean()
    return [loss], plait.optim.Adam().minimize(loss)


def selecting(graph):
    x = graph.input("x", "float32", ["n", "batch", 4])
    boxes = x.flatten(0, 1)
    kept = plait.non_maximum_suppression(boxes, boxes[:, 0], iou_threshold=0.2)
    return [plait.non_zero(x > 0), plait.unique(plait.floor(x * 9)).counts, plait.gather(boxes, kept)], []


MODELS = [encoder, u_net, resizing, recurrent, scanning, training, selecting]


@pytest.mark.parametrize("model", MODELS)
def test_a_model_needs_few_plans(model, fused_device):
    require(fused_device)
    executables = []
    for device in (fused_device, "reference"):
        outputs, updates = model(plait.Graph())
        executables.append(plait.compile(outputs, updates=updates, device=device))
    ours, reference = executables
    rng = np.random.default_rng(0)
    count = 40 if fused_device == "cpu" else 8
    for turn in range(count):
        lengths = {"batch": rng.integers(2, 5), "n": rng.integers(8, 60), "m": rng.integers(8, 30)}
        feeds = {"x": random([lengths.get(length, length) for length in ours.inputs[0].shape], seed=turn)}
        results = ours.run(feeds)
        if turn % 5 == 0 or model is training:
            for result, expected in zip(results, reference.run(feeds), strict=True):
                assert_close(result, expected.numpy(), 30, scale=1)
    assert ours.plan_count <= (8 if model in (u_net, selecting) else 4)


@pytest.mark.parametrize("model", MODELS)
def test_an_instance_that_is_filled_again_gives_the_bits_of_a_new_one(model, fused_device):
    require(fused_device)
    outputs, _ = model(plait.Graph())
    few, many = (plait.compile(outputs, device=fused_device, max_plans=count) for count in (2, 64))
    lengths = {"batch": 3, "n": 17, "m": 20}
    for turn in range(12 if fused_device == "cpu" else 6):
        lengths[list(lengths)[turn % 3]] += turn % 3 + 1
        feeds = {"x": random([lengths.get(length, length) for length in few.inputs[0].shape], seed=turn)}
        for result, expected in zip(few.run(feeds), many.run(feeds), strict=True):
            assert_same(result, expected.numpy())


def test_a_fed_value_that_decides_a_shape_needs_no_plan_of_its_own(fused_device):
    require(fused_device)
    graph = plait.Graph()
    best = plait.top_k(graph.input("x", "float32", [3, "n"]), graph.input("k", "int64", []))
    executable = plait.compile([best.values], device=fused_device)
    for k in range(2, 12):
        x = random((3, 20 + k))
        assert_same(executable.run({"x": x, "k": np.array(k)})[0].numpy(), -np.sort(-x)[:, :k])
    assert executable.plan_count == 1
    with pytest.raises(plait.Error, match=r"k is 9, but axis 1 of f32\[3,5\] has only 5"):
        executable.run({"x": random((3, 5)), "k": np.array(9)})


def test_a_range_of_shapes_is_planned_ahead(fused_device):
    require(fused_device)
    executable = plait.compile(encoder(plait.Graph())[0], device=fused_device)
    executable.specialize_range({"x": (1, 1, 32)}, {"x": (3, 9, 32)})
    plans = executable.plan_count
    for batch, n in [(1, 1), (1, 5), (2, 1), (3, 9), (2, 7)]:
        executable.run({"x": random((batch, n, 32))})
    assert executable.plan_count == plans > 1
    with pytest.raises(plait.Error, match=r'smallest shape of input "x", \[2,9,32\], is above its largest'):
        executable.specialize_range({"x": (2, 9, 32)}, {"x": (3, 8, 32)})


def test_a_range_passes_over_shapes_that_do_not_fit():
    x = plait.Graph().input("x", "float32", ["n"])
    executable = plait.compile([x.reshape([-1, 2]).sum(1)])
    executable.specialize_range({"x": (2,)}, {"x": (10**7,)})
    with pytest.raises(plait.Error, match="reshape"):
        executable.specialize_range({"x": (3,)}, {"x": (8,)})


def test_executables_of_one_graph_share_prepared_weights(fused_device):
    require(fused_device)
    graph, device = plait.Graph(), plait.Device(fused_device)
    y = graph.input("x", "float32", ["n", 1024]) @ graph.constant(random((1024, 1024))).tanh()
    first, second = (plait.compile([z], device=fused_device) for z in (y, y.relu()))
    first.run({"x": random((2, 1024))})
    before = device.memory_used
    second.run({"x": random((3, 1024))})
    assert device.memory_used - before < 1 << 20


def test_the_arena_shrinks_after_one_huge_input(fused_device):
    require(fused_device)
    x, device = plait.Graph().input("x", "float32", ["n", 8]), plait.Device(fused_device)
    executable = plait.compile([(x @ x.transpose()).softmax().sum(0)], device=fused_device)
    executable.run({"x": random((4000, 8))})
    most = device.memory_used
    for n in range(20, 40):
        executable.run({"x": random((n, 8))})
    assert device.memory_used < most - 4000 * 4000 * 3


# Lengths that are formulas of named ones


@pytest.fixture
def images():
    return plait.Graph().input("x", "float32", ["n", 3, "h", "w"])


def test_a_length_keeps_its_meaning(images):
    halved = nn.Convolution(8, kernel=3, strides=2, padding=1)(images)
    assert halved.shape == ("n", 8, "=(h+1)//2", "=(w+1)//2")
    assert plait.max_pool_2d(halved, kernel=3, strides=2, padding=1).shape[2] == "=(h+3)//4"
    assert nn.Convolution(8, kernel=5, padding=2)(images).shape == ("n", 8, "h", "w")
    assert plait.concat([images, images, images[:, :, :1].sum(2, True)], 2).shape[2] == "=2*h+1"
    assert plait.resize_by(plait.max_pool_2d(images, kernel=2), [2]).shape[3] == "=2*(w//2)"
    assert images.flatten(1).shape == ("n", "=3*h*w")


def test_formulas_are_checked_while_building(images):
    with pytest.raises(
        plait.Error, match=r"\[n,3,h,w\] and f32\[n,3,=h-2,=w-2\] may differ only along axis 1"
    ):
        plait.concat([images, nn.Convolution(3, kernel=3)(images)], 1)


@pytest.mark.parametrize(
    "options", [{}, {"padding": 1}, {"padding_style": "same_upper"}, {"ceil_mode": True}]
)
def test_formulas_serve_as_names(images, options, device, tmp_path):
    y = plait.max_pool_2d(
        plait.max_pool_2d(images, kernel=3, strides=2, **options), kernel=3, strides=3, **options
    )
    graph = plait.Graph()
    tall = graph.input("x", "float32", ["rows", 3, "half", 30])
    (called,) = plait.call(
        [y - images.graph.iota(y.shape, 2, "float32")], {"x": plait.concat([tall, tall], 2)}
    )
    compile_for(device, [called]).save(tmp_path / "model.plait")
    loaded, plain = plait.load(tmp_path / "model.plait", device=device), plait.compile([y])
    for half in range(5, 12):
        x = random((2, 3, half, 30))
        pooled = plain.run({"x": np.concatenate([x, x], 2)})[0].numpy()
        assert_close(loaded.run({"x": x})[0], pooled - np.arange(pooled.shape[2])[:, None])


@pytest.mark.parametrize(
    "name", ["=", "=h//0", "=(h", "=h+", "=k+1", "=h-9", "=" + "(" * 500, "=h*" + "9" * 30]
)
def test_a_bad_formula_is_an_error(images, name):
    executable = plait.compile([images.sum() + images.graph.iota([name], 0, "float32")])
    with pytest.raises(plait.Error, match="length"):
        executable.run({"x": random((1, 3, 4, 4))})
