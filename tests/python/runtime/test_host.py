"""Living in someone else's process: its memory, its signals, its forks, its threads and its exit."""

import pickle
import threading
from itertools import count

import host_programs
import numpy as np
import pytest
from harness import COMPILE_ONLY, require, run_python
from host_programs import ENDLESS, MEGABYTE, counter

import plait

on_cpu = pytest.mark.only_on("cpu")


def check(name, *arguments):
    return run_python(
        "-X", "faulthandler", host_programs.__file__, name, *map(str, arguments), OPENBLAS_NUM_THREADS="1"
    )


def test_a_memory_limit_raises_its_own_error(device):
    require(device)
    where, large = plait.Device(device), plait.ArrayDescriptor("uint8", [4 * MEGABYTE])
    where.trim_memory()
    where.set_memory_limit(limit := where.memory_used + MEGABYTE)
    try:
        assert where.memory_limit == limit
        with pytest.raises(plait.OutOfMemoryError, match=f"limit of {limit}") as raised:
            plait.Array.zeros(large, device)
    finally:
        where.set_memory_limit(None)
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, plait.Error) and isinstance(error, MemoryError) and error.kind == "out_of_memory"
    array = plait.Array.zeros(large, device)
    assert where.memory_limit is None and where.memory_used >= array.resource_size


def test_an_absurd_result_is_an_error(device):
    require(device)
    x = plait.Graph().input("x", "float32", ["n"])
    executable = plait.compile([x + x.reshape([-1, 1])], device=device)
    with pytest.raises(plait.OutOfMemoryError):
        executable.run({"x": np.zeros(2**20, "float32")})
    assert executable.run({"x": np.ones(1, "float32")})[0].item() == 2


@on_cpu
def test_a_trim_shrinks_the_process():
    check("trim")


@on_cpu
def test_running_out_of_threads_is_an_error():
    check("no_address_space")


def test_memory_stays_flat_over_shapes_and_executables(fused_device):
    require(fused_device)
    assert int(check("many_shapes", fused_device, 2000)) < 4 * MEGABYTE
    assert int(check("many_executables", fused_device, 2000)) < MEGABYTE // 4


def test_memory_stays_flat_over_runs(fused_device):
    require(fused_device)
    growths = dict(line.split() for line in check("many_runs", fused_device, 10_000).splitlines())
    # The smallest allocation, lost once a run, would come to 320 kB.
    assert len(growths) == 5 and all(int(size) < MEGABYTE // 4 for size in growths.values()), growths


def test_a_scope_cancels_a_run_on_any_thread(device):
    require(device)
    total, executable = counter(device)
    kinds = []

    def run():
        calls = count()
        with pytest.raises(plait.CancelledError) as raised, plait.CancelScope(lambda: next(calls) == 5):
            executable.run(ENDLESS)
        kinds.append(raised.value.kind)

    run()
    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert kinds == [plait.ErrorKind.cancelled] * 2 and total.value().item() == 0
    assert executable.run({"end": 3})[0].item() == 3


@on_cpu
def test_scopes_nest_and_pass_on_exceptions():
    outer, event = plait.CancelScope(lambda: 1 / 0), plait.Event()
    with pytest.raises(ZeroDivisionError), outer, plait.CancelScope(lambda: event.wait(1, timeout=0.001)):
        event.wait(1)
    assert not event.wait(1, timeout=0.001)
    with pytest.raises(plait.Error, match="already open"), outer, outer:
        pass
    with pytest.raises(plait.Error, match="not open"):
        outer.__exit__(None, None, None)


def test_cancel_stops_queued_work(device):
    require(device)
    _, executable = counter(device)
    errors = []
    run = host_programs.start_endless(executable, on_completed=lambda _, error: errors.append(error))
    run.cancel()
    queue = plait.Queue()
    buffer = queue.command_buffer()
    buffer.wait(plait.Event(), 1)
    buffer.commit()
    buffer.cancel()
    for wait in (run.wait, buffer.wait_until_completed):
        with pytest.raises(plait.CancelledError):
            wait()
    assert [type(error) for error in errors] == [plait.CancelledError]


@pytest.mark.parametrize(
    "name", ["ctrl_c", "ctrl_c_while_compiling", "another_thread_reads_the_rate", "exit_with_work_in_flight"]
)
def test_the_process_can_be_stopped(name, fused_device):
    require(fused_device)
    check(name, fused_device)


@pytest.mark.only_on("cuda")
def test_exit_waits_for_nvrtc(tmp_path, monkeypatch):
    require(COMPILE_ONLY)
    for attempt in range(3):
        monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / str(attempt)))
        check("exit_while_compiling", COMPILE_ONLY)


def test_a_signal_handler_may_save_the_variables_of_the_run_that_it_stops(fused_device, tmp_path):
    require(fused_device)
    check("a_handler_saves_a_checkpoint", fused_device, tmp_path / "checkpoint.plait")


@on_cpu
@pytest.mark.parametrize("name", ["fork_when_idle", "fork_with_work_in_flight", "fork_at_any_moment"])
def test_a_forked_child_works_or_says_why_not(name):
    check(name)


@pytest.mark.only_on("cuda")
def test_a_forked_child_is_refused_the_gpu():
    require("cuda")
    check("fork_after_cuda")


@on_cpu
def test_one_thread_starts_no_other():
    check("one_thread")


def test_queues_and_compilations_reuse_threads():
    check("reused_threads")


@on_cpu
def test_idle_threads_never_wake():
    check("idle")
