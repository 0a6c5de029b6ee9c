"""Branches, loops and calls, against the same programs in NumPy."""

import numpy as np
import pytest
from harness import (
    assert_all_close,
    assert_close,
    assert_same,
    check_gradients,
    compile_for,
    evaluate,
    gradient_of,
    random,
    trace,
)

import plait

X, W, XS = random((3, 4)), random((4, 4), seed=1) / 2, random((5, 3, 4), seed=2)


def run(executable, **feeds):
    return [array.numpy() for array in executable.run({name: np.asarray(x) for name, x in feeds.items()})]


def tanh(x):
    return x.tanh() if isinstance(x, plait.Tensor) else np.tanh(x)


class Eager:
    """The same functions on NumPy arrays."""

    @staticmethod
    def if_else(condition, then_branch, else_branch):
        return then_branch() if condition else else_branch()

    @staticmethod
    def while_loop(state, condition, body):
        count, stacked = len(state), []
        while condition(state):
            results = body(state)
            state = results[:count]
            stacked.append(results[count:])
        return [*state, *map(np.stack, zip(*stacked))]

    @staticmethod
    def for_loop(count, state, body):
        return Eager.while_loop(
            [0, *state], lambda s: s[0] < count, lambda s: [s[0] + 1, *body(s[0], s[1:])]
        )[1:]

    @staticmethod
    def scan(state, sequences, body, reverse=False):
        way = slice(None, None, -1 if reverse else 1)
        results = Eager.for_loop(
            len(sequences[0]), state, lambda i, s: body(s, [x[way][i] for x in sequences])
        )
        return [*results[: len(state)], *(y[way] for y in results[len(state) :])]


def branch(flow, x, w):
    h = x @ w
    return flow.if_else(x.sum() > 0, lambda: [tanh(h @ w), w], lambda: [x * h, w * 2])


def counted(flow, x, w):
    return flow.for_loop(4, [x], lambda i, s: [tanh(s[0] @ w) + x[i % 3], s[0].sum(0)])


def counted_by_data(flow, x, w, count):
    return flow.for_loop(count, [x], lambda i, s: [tanh(s[0] @ w)])


def swapping(flow, x, w):
    return flow.for_loop(3, [x, x @ w, w], lambda i, s: [s[1], s[0] + s[1] @ s[2], s[2]])


def until_large(flow, x, w):
    return flow.while_loop([x], lambda s: (s[0] * s[0]).sum() < 200, lambda s: [s[0] * 1.3 + tanh(s[0] @ w)])


def until_large_with_a_trail(flow, x):
    last, trail = flow.while_loop(
        [x], lambda s: (s[0] * s[0]).sum() < 200, lambda s: [s[0] * 1.5, tanh(s[0][0])]
    )
    return last, trail[-2], trail.sum(0)


def scanning(flow, x, w, xs, reverse=False):
    def step(state, items):
        h = tanh(state[0] @ w + items[0] * items[1])
        return [h, h * items[0]]

    return flow.scan([x], [xs, xs[::-1]], step, reverse=reverse)


def scanning_backward(flow, x, w, xs):
    return scanning(flow, x, w, xs, reverse=True)


def mapping(flow, w, xs):
    return flow.scan([], [xs], lambda _, items: [items[0] @ w])


def nested(flow, x, w, xs):
    def inner(j, s):
        return flow.if_else(s[0].sum() > 0, lambda: [tanh(s[0] @ w) - 0.5], lambda: [s[0] * x + 0.7])

    return flow.scan([x], [xs], lambda s, items: flow.for_loop(2, [s[0] + items[0]], inner))


def loop_in_a_branch(flow, x, w):
    return flow.if_else(x[0, 0] > 0, lambda: counted(flow, x, w), lambda: [x, w])


PROGRAMS = {
    "then": (branch, [abs(X), W]),
    "else": (branch, [-abs(X), W]),
    "for": (counted, [X, W]),
    "for-fed-count": (counted_by_data, [X, W, np.int32(3)]),
    "for-negative-count": (counted_by_data, [X, W, np.int64(-2)]),
    "swap": (swapping, [X, W]),
    "while": (until_large, [X, W]),
    "while-never": (until_large, [X * 100, W]),
    "while-stacked": (until_large_with_a_trail, [X]),
    "scan": (scanning, [X, W, XS]),
    "scan-reverse": (scanning_backward, [X, W, XS]),
    "map": (mapping, [W, XS]),
    "nested": (nested, [X, W, XS]),
    "loop-in-branch": (loop_in_a_branch, [abs(X), W]),
}


@pytest.fixture(params=PROGRAMS)
def program(request):
    function, arrays = PROGRAMS[request.param]
    return lambda *x: function(plait, *x), lambda *x: function(Eager, *x), arrays


def test_values(program, device):
    build, expect, arrays = program
    assert_all_close(evaluate(build, arrays, device), expect(*arrays), slack=8)


def test_gradients(program, device):
    check_gradients(*program, device, slack=16)


def test_second_derivatives(program, device):
    build, _, arrays = program

    def first(*inputs):
        return evaluate(gradient_of(build), inputs, "reference")

    check_gradients(gradient_of(build), first, arrays, device, slack=64)


def test_a_file_gives_the_same_bits(program, tmp_path):
    build, _, arrays = program
    outputs, feeds = trace(lambda *x: [*build(*x), *gradient_of(build)(*x)], arrays)
    executable = plait.compile(outputs)
    executable.save(tmp_path / "flow.plait")
    for a, b in zip(run(executable, **feeds), run(plait.load(tmp_path / "flow.plait"), **feeds), strict=True):
        assert_same(a, b)


def test_one_plan_serves_every_count_and_condition(device):
    g = plait.Graph()
    x, count = g.input("x", "float32", ["n"]), g.input("count", "int64", [])
    (y,) = plait.for_loop(
        count, [x], lambda i, s: plait.if_else(i % 2 == 0, lambda: s[0] + 1, lambda: s[0] * 2)
    )
    executable = compile_for(device, [y], shapes=[{"x": [2]}])
    assert [run(executable, x=np.float32([0, 1]), count=n)[0].tolist() for n in (0, 3, 4)] == [
        [0, 1],
        [3, 5],
        [6, 10],
    ]
    assert executable.plan_count == 1 and y.shape == x.shape


def test_a_plan_does_not_grow_with_the_trips(fused_device):
    def plan(count):
        outputs, _ = trace(lambda x, w: counted_by_data(plait, x, w, count), [X, W])
        summary = compile_for(fused_device, outputs).specialize()
        return summary.arena_bytes, summary.text.count("\n")

    assert plan(2) == plan(1_000_000)


def test_a_body_updates_its_state_in_place_and_reads_prepared_weights():
    g = plait.Graph()
    w, cache = g.variable("w", random((64, 64))), g.input("cache", "float32", [1000, 64])
    outputs = plait.for_loop(
        999,
        [cache],
        lambda i, s: plait.slice_update(s[0], s[0].dynamic_slice(0, i, 2).sum(0, True) @ w, 0, i + 1),
    )
    summary = plait.compile(outputs).specialize()
    assert (
        summary.arena_bytes < 1000 * 64 * 4 and "1 prepared" in summary.text and "[64000]" not in summary.text
    )


def test_what_is_not_taken_cannot_fail(device):
    g = plait.Graph()
    x, i = g.input("x", "float32", [3]), g.input("i", "int64", [])
    guarded = [plait.if_else(i < 3, lambda k=k: x[i] * k, lambda: x[0])[0] for k in (1, 2)]
    looped = plait.for_loop(3 - i, [x[0]], lambda _, s: s[0] + x[i])
    executable = compile_for(device, [*guarded, *looped])
    assert run(executable, x=np.float32([5, 6, 7]), i=9) == [5, 5, 5]
    assert run(executable, x=np.float32([5, 6, 7]), i=1) == [6, 12, 17]


def test_a_failure_in_a_body_names_its_line_and_writes_nothing(device):
    g = plait.Graph()
    x, total = g.input("x", "float32", [3]), g.variable("total", np.float32(1))
    (y,) = plait.for_loop(g.input("n", "int64", []), [total], lambda i, s: s[0] + x[i].named("item"))
    runs = g.variable("runs", np.int32(0))
    executable = compile_for(device, [], updates=[plait.assign(runs, runs + 1), plait.assign(total, y)])
    with pytest.raises(plait.Error, match=r'index 3 is out of range.*"item".*test_control_flow.py'):
        run(executable, x=np.float32([1, 2, 3]), n=5)
    assert (runs.value().item(), total.value().item()) == (0, 1)
    run(executable, x=np.float32([1, 2, 3]), n=3)
    assert (runs.value().item(), total.value().item()) == (1, 7)


def test_no_trips_give_empty_stacks(device):
    def build(x, w, xs):
        results = scanning(plait, x, w, xs)
        return *results, *plait.gradients(results[0].sum(), [x, w, xs])

    last, stacked, dx, dw, dxs = evaluate(build, [X, W, XS[:0]], device)
    assert_all_close([last, dx, dw], [X, np.ones_like(X), np.zeros_like(W)])
    assert stacked.shape == dxs.shape == (0, 3, 4)


def test_branches_may_differ_in_shape(device):
    g = plait.Graph()
    x = g.input("x", "float32", [4])
    (y,) = plait.if_else(x[0] > 0, lambda: x[1:] * 2, lambda: plait.compress(x, x < 0))
    executable = compile_for(device, [y, *plait.gradients(y.sum(), [x])])
    assert y.shape == (None,)
    assert_all_close(run(executable, x=np.float32([1, 2, 3, 4])), [[4, 6, 8], [0, 2, 2, 2]])
    assert_all_close(run(executable, x=np.float32([-1, 2, -3, 4])), [[-1, -3], [1, 0, 1, 0]])


def test_shapes_inside_a_loop_may_depend_on_its_state(device):
    def build(x):
        return plait.for_loop(3, [x], lambda i, s: s[0] - plait.compress(s[0], s[0] > 0).mean())

    x = expected = random(9)
    for _ in range(3):
        expected = expected - expected[expected > 0].mean()
    assert_close(evaluate(build, [x], device)[0], expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_pass_through_many_trips_whose_shapes_vary(reverse, device):
    def build(x, items, scale):
        def step(state, item):
            kept = plait.compress(item[0], item[0] > 0)
            moved = plait.tanh(state[0] * scale + kept.sum() / state[1].to(x.dtype))
            return [moved, state[1] + 1, moved.sum()]

        last, _, sums = plait.scan([x, x.graph.constant(np.int32(1))], [items], step, reverse=reverse)
        return [last, sums]

    def function(x, items, scale):
        sums = []
        for count, item in enumerate(items[::-1] if reverse else items, 1):
            x = np.tanh(x * scale + item[item > 0].sum() / count)
            sums.append(x.sum())
        return [x, np.array(sums[::-1] if reverse else sums)]

    check_gradients(build, function, [random(3), random((11, 4), seed=1), random(3, seed=2)], device)


def test_a_loop_that_must_be_unrolled_has_a_limit():
    def step(i, state):
        return plait.dropout(state[0], 0.5) + plait.top_k(state[0], i % 2 + 1).values.sum()

    outputs, _ = trace(lambda x: plait.for_loop(5000, [x], step), [random(4)])
    with pytest.raises(plait.Error, match="at most 4096 times"):
        plait.compile(outputs, training=True)


def test_a_fed_shape_does_not_unroll_a_loop(device):
    g = plait.Graph()
    x, k = g.input("x", "float32", [4]), g.input("k", "int64", [])
    (y,) = plait.for_loop(5000, [x], lambda i, s: s[0] + plait.top_k(x, k).values.sum())
    assert_close(run(compile_for(device, [y]), x=np.float32([1, 2, 3, 4]), k=2)[0], np.arange(1, 5) + 35000)


def test_a_body_may_take_gradients(device):
    def descend(x):
        def step(i, state):
            return state[0] - 0.25 * plait.gradients((state[0] - x).square().sum(), state)[0]

        return plait.for_loop(3, [plait.full_like(x, 0)], step)

    assert_close(evaluate(descend, [X], device)[0], X * 0.875)


def test_layers_in_a_body_train(device):
    g = plait.Graph()
    cell, xs = plait.nn.Dense(4), g.input("xs", "float32", XS.shape)
    (h,) = plait.scan([xs[0]], [xs], lambda s, items: cell(s[0] + items[0]).tanh())
    loss = (h - 0.5).square().mean()
    train = compile_for(device, [loss], updates=plait.optim.Adam(learning_rate=0.05).minimize(loss))
    losses = [run(train, xs=XS)[0] for _ in range(40)]
    assert len(cell.parameters()) == 2 and losses[-1] < losses[0] / 10


def test_state_advances_as_if_the_body_were_written_out(device):
    def results(loop, choose):
        g = plait.Graph(seed=3)
        x, norm = g.input("x", "float32", [8, 16]), plait.nn.BatchNorm()

        def step(i, s):
            return choose(i != 1, lambda: [plait.dropout(norm(s[0] + x), 0.5)], lambda: [s[0] * 2])

        y = plait.dropout(loop(4, [plait.dropout(x, 0.1)], step)[0], 0.1)
        executable = compile_for(device, [y, *plait.gradients((y * x).sum(), [x])], training=True)
        runs = [array for _ in range(2) for array in run(executable, x=random((8, 16)))]
        return [*runs, *(variable.value().numpy() for variable in g.variables())]

    assert_all_close(results(plait.for_loop, plait.if_else), results(Eager.for_loop, Eager.if_else), slack=64)


def test_complex_values_pass_through_bodies(device):
    def orbit(flow, c, turns):
        def step(state, items):
            return flow.if_else(
                abs(state[0]).max() > 0.3, lambda: [state[0] * c, c], lambda: [state[0] + items[0], state[0]]
            )

        return flow.scan([c], [turns], step)

    c, turns = (X[0] + 1j * X[1]).astype("complex64") / 3, (W + 1j * W.T).astype("complex64")
    outputs, feeds = trace(lambda *x: orbit(plait, *x), [c, turns])
    for result, expected in zip(
        run(compile_for(device, outputs), **feeds), orbit(Eager, c, turns), strict=True
    ):
        assert_close(result.view("float32"), expected.view("float32"))


def test_a_loop_can_carry_a_random_state(device):
    def draws(loop, state):
        def step(i, s):
            return [plait.next_random_state(s[0]), s[1] + plait.random_uniform(s[0], [5])]

        return loop(3, [state, state.graph.full([5], 0)], step)[1]

    traced, written_out = evaluate(
        lambda state: [draws(plait.for_loop, state), draws(Eager.for_loop, state)],
        [np.uint64([7, 0])],
        device,
    )
    assert_close(traced, written_out)


def test_a_comparison_leaves_the_state_of_a_body_alone(fused_device):
    outputs, feeds = trace(lambda x: plait.for_loop(2, [x], lambda i, s: plait.dropout(s[0], 0.5)), [X])
    executable = compile_for(fused_device, [plait.non_zero(outputs[0])], training=True)
    assert plait.compare_with_reference(executable, feeds) is None
    assert executable.graph.tensor("random_state").value().numpy().tolist() == [0, 0]


def test_a_profile_times_a_loop_as_one_step(device):
    outputs, feeds = trace(lambda x, w: counted(plait, x, w), [X, W])
    steps = plait.profile(compile_for(device, outputs), feeds, runs=2)
    assert [step.description.split()[0] for step in steps].count("repeat") == 1


def test_a_call_shares_variables_and_renames_lengths(device, tmp_path):
    def callee(seed):
        inner = plait.Graph()
        a, w = inner.input("a", "float32", ["batch", 2, 2]), inner.variable("w", random((4, 4), seed=seed))
        return plait.for_loop(
            2, [a.reshape(["batch", 4])], lambda i, s: s[0] @ w + inner.full(["batch", 4], 1)
        ), w

    (first, w), (second, v) = callee(1), callee(2)
    x = plait.Graph().input("x", "float32", ["rows", 2, 2])
    (y,) = plait.call(second, {"a": plait.call(first, {"a": x})[0].reshape(["rows", 2, 2])})
    (z,) = plait.call(first, {"a": x[:2].reshape([2, 2, 2])})
    assert (y.shape, z.shape, [t.name for t in x.graph.variables()]) == (("rows", 4), (2, 4), ["w", "w_1"])

    executable = compile_for(device, [y, z], shapes=[{"x": [3, 2, 2]}])
    w.set(W)
    executable.save(tmp_path / "call.plait")
    once = (X @ W + 1) @ W + 1
    twice = (once @ v.value().numpy() + 1) @ v.value().numpy() + 1
    for each in (executable, plait.load(tmp_path / "call.plait")):
        assert_all_close(run(each, x=X.reshape(3, 2, 2)), [twice, once[:2]], slack=8)


def leak(x):
    kept = []
    plait.for_loop(2, [x], lambda i, s: kept.append(s[0] * 2) or s)
    return plait.compile(kept)


def gradient_of_while_in_for(x):
    (y,) = plait.for_loop(2, [x], lambda i, s: until_large(plait, s[0], x.graph.constant(W)))
    return plait.compile(plait.gradients(y.sum(), [x]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: plait.if_else(x.sum(), lambda: x, lambda: x), "the condition must be bool"),
        (lambda x: plait.if_else(x > 0, lambda: x, lambda: x), r"must be one value, got bool\[3,4\]"),
        (lambda x: plait.if_else(x.sum() > 0, lambda: [x, x], lambda: x), "give 2 and 1"),
        (lambda x: plait.if_else(x.sum() > 0, lambda: x, lambda: x[0]), "one type and rank"),
        (lambda x: plait.if_else(x.sum() > 0, list, list), "no results"),
        (
            lambda x: plait.for_loop(2, [x], lambda i, s: x[:2]),
            r"starts as f32\[3,4\], but the body gives f32\[2,4\]",
        ),
        (lambda x: plait.for_loop(2, [x, x], lambda i, s: x), "must give the 2 tensors"),
        (lambda x: plait.for_loop(2.5, [x], lambda i, s: s), "cannot hold the number 2.5"),
        (lambda x: plait.for_loop(x.sum(), [x], lambda i, s: s), "the count must be of an integer type"),
        (lambda x: plait.for_loop(2, [], lambda i, s: i), "at least one state"),
        (lambda x: plait.for_loop(2, [x], lambda i, s: plait.Graph().constant(X)), "another graph"),
        (
            lambda x: plait.for_loop(2, [x], lambda i, s: s[0].move_to(x.graph.variable("v", X))),
            "cannot write",
        ),
        (lambda x: plait.while_loop([x], lambda s: s[0].sum(), lambda s: s), "the condition must be bool"),
        (lambda x: plait.while_loop([x], lambda s: s[0][2, 3] > 0, lambda s: s[0][0]), "starts as"),
        (lambda x: plait.scan([x], [], lambda s, _: s), "at least one sequence"),
        (lambda x: plait.scan([x], [x, x[0]], lambda s, _: s), "one length, but have 3 and 4"),
        (lambda x: plait.scan([x], [x.sum()], lambda s, _: s), "needs an axis"),
        (lambda x: plait.call([x + 1], {"y": x}), 'unknown input "y"'),
        (lambda x: plait.call([x + 1], {"x": x[0]}), r'argument "x" must be f32\[3,4\]'),
        (
            lambda x: plait.call([x + x.graph.input("y", "float32", [])], {"x": x}),
            'missing argument for input "y"',
        ),
        (leak, "used outside it"),
        (gradient_of_while_in_for, "decides how often it runs"),
    ],
)
def test_mistakes_are_named(build, message):
    x = plait.Graph().input("x", "float32", [3, 4])
    with pytest.raises(plait.Error, match=message):
        build(x)
    assert_same(run(plait.compile([-x]), x=X)[0], -X)
