import itertools

import numpy as np
import oracles
import pytest
from gru_problem import FLAGS, OPTIONAL, Problem
from harness import (
    assert_all_close,
    assert_close,
    compile_for,
    evaluate,
    random,
    require_unless_sampled,
    step_count,
    widen,
)

import plait

ALL_FLAGS = [chosen for count in range(len(FLAGS) + 1) for chosen in itertools.combinations(FLAGS, count)]
SAMPLED_FLAGS = [flags for flags in ALL_FLAGS if len(flags) in (0, 1, len(FLAGS))]


def named(names):
    return "+".join(names) or "none"


@pytest.mark.parametrize("flags", ALL_FLAGS, ids=named)
def test_every_combination_of_flags(flags, device):
    require_unless_sampled(device, flags in SAMPLED_FLAGS)
    Problem((*flags, "training")).check_values(device)


@pytest.mark.parametrize("flags", ALL_FLAGS, ids=named)
def test_gradients_for_every_combination_of_flags(flags, device):
    require_unless_sampled(device, flags in SAMPLED_FLAGS)
    Problem(flags).check_gradients(device)


@pytest.mark.parametrize("check", [Problem.check_values, Problem.check_gradients])
class TestOtherOptions:
    @pytest.mark.parametrize("present", [(), *[(name,) for name in OPTIONAL]], ids=named)
    @pytest.mark.parametrize("flags", [("reverse",), ("bidirectional", "reset_after")], ids=named)
    def test_optional_inputs(self, check, present, flags, device):
        check(Problem(flags, present), device)

    @pytest.mark.parametrize("turn", range(5))
    def test_activations(self, check, turn, device):
        names = list(oracles.ACTIVATIONS) * 2
        options = dict(zip(("update_activation", "reset_activation", "output_activation"), names[turn:]))
        problem = Problem(["reset_after"] * (turn % 2), size=(3, 3, 4, 6), **options)
        # Unbounded gates multiply the state, so keep everything small.
        problem.arrays = [a / np.float32(4) if a.dtype == np.float32 else a for a in problem.arrays]
        check(problem, device)

    @pytest.mark.parametrize("mask_shape", [(6,), (3, 6), (5, 1, 1)], ids=str)
    def test_masks_broadcast(self, check, mask_shape, device):
        check(Problem(mask_shape=mask_shape), device)

    @pytest.mark.parametrize(
        "size",
        [
            (1, 1, 1, 1),
            (0, 2, 3, 4),
            (3, 0, 3, 4),
            (4, 13, 7, 17),
            (9, 1, 20, 128),
            (4, 33, 28, 128),
            (3, 9, 8, 256),
            (2, 5, 3, 300),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("flags", [(), ("reset_gate_first", "reset_after")], ids=named)
    def test_sizes(self, check, size, flags, device):
        check(Problem(flags, OPTIONAL[:4], size), device)

    @pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
    @pytest.mark.parametrize("units", [6, 64])
    def test_types(self, check, dtype, units, device):
        check(Problem(("bidirectional", "reset_after"), size=(4, 9, 5, units), dtype=dtype), device)


@pytest.mark.parametrize(
    "flags", [(), ("reverse", "flip_z"), ("bidirectional", "reset_after", "reset_gate_first")], ids=named
)
@pytest.mark.parametrize("present", [(), OPTIONAL], ids=named)
@pytest.mark.parametrize("with_state_gradient", [False, True])
def test_gru_gradients_equal_autodiff(flags, present, with_state_gradient, device):
    problem = Problem(flags, present)
    results = problem.expect(*map(widen, problem.arrays))
    arrays = [random(results[0].shape, seed=8), random(results[1].shape, seed=9), *problem.arrays]
    wanted = [
        name
        for name in ("x", "recurrent_weight", "input_weight", "bias", "init_state", "secondary_bias")
        if name in problem.names
    ]

    def explicit(output_gradient, state_gradient, *inputs):
        keywords = problem.keywords(inputs)
        result = plait.gru(**keywords, training=True)
        gradients = plait.gru_gradients(
            output=result.output,
            z_state=result.z_state,
            output_gradient=output_gradient,
            state_gradient=state_gradient if with_state_gradient else None,
            **keywords,
        )
        assert (gradients.bias is None) == ("bias" not in present)
        return gradients

    def automatic(output_gradient, state_gradient, *inputs):
        result = problem.build(*inputs)
        loss = (result.output * output_gradient).sum() + with_state_gradient * (
            result.last_state * state_gradient
        ).sum()
        return plait.gradients(loss, [problem.keywords(inputs)[name] for name in wanted])

    assert_all_close(
        evaluate(explicit, arrays, device), evaluate(automatic, map(widen, arrays), "reference"), 4
    )


@pytest.mark.parametrize("flags", [(), ("reset_gate_first", "reset_after")], ids=named)
def test_streams_of_single_steps_equal_one_run(flags, device):
    problem = Problem(flags, OPTIONAL[:4], size=(7, 2, 5, 24))
    whole = problem.keywords(problem.arrays)
    graph = plait.Graph()
    keywords = {name: graph.constant(whole[name]) for name in ("recurrent_weight", *OPTIONAL[:3])}
    state = graph.variable("h", np.zeros((1, 24), np.float32), trainable=False)
    result = plait.gru(
        graph.input("x", "float32", [1, 1, 5]), init_state=state, **keywords, **problem.options
    )
    step = compile_for(device, [result.output], updates=[plait.assign(state, result.last_state)])

    x = plait.Array.zeros("float32", [1, 1, 5], device)
    states = [plait.Array(initial[None], device=device) for initial in whole["init_state"]]
    streams = [step.bind(inputs={"x": x}, variables={"h": own}) for own in states]
    output, last_state = problem.expect(*map(widen, problem.arrays))
    for t, n in np.ndindex(7, 2):
        plait.reshape_into(whole["x"][t, n], x.shape, x)
        streams[n].run()
        assert_close(streams[n].outputs[0].reshape([24]), output[t, n], problem.slack)
    assert_close(np.concatenate(states), last_state, problem.slack)
    assert not state.value().numpy().any()


def test_the_time_loop_is_one_step(fused_device):
    short, long = (Problem(present=OPTIONAL[:4], size=(steps, 4, 8, 32)) for steps in (4, 64))
    assert (
        step_count(long.build, long.arrays, fused_device)
        == step_count(short.build, short.arrays, fused_device)
        <= 3
    )
