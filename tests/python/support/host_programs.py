"""Checks that need a process of their own: `host_programs.py NAME [ARGUMENTS]`."""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait

MEGABYTE = 2**20
ONES = np.ones((256, 256), "float32")


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def resident_bytes():
    return status("VmRSS") * 1024


def product(device="cpu", **options):
    """Large enough to be shared between threads. It gives 256 for `ONES`."""
    x = plait.Graph().input("x", "float32", ONES.shape)
    return plait.compile([plait.matmul(x, x).max()], device=device, **options)


def works(executable):
    return executable.run({"x": ONES})[0].item() == 256


def counter(device, writes=True):
    """A variable that starts at 0, and an executable that counts to the input "end" and adds that to it."""
    graph = plait.Graph()
    total, end = graph.variable("total", np.zeros((), "int64")), graph.input("end", "int64", [])
    (count,) = plait.while_loop([end * 0], lambda state: state[0] != end, lambda state: [state[0] + 1])
    updates = [plait.assign(total, total + count)] if writes else []
    return total, plait.compile([total + count], updates=updates, device=device)


ENDLESS = {"end": np.array(-1)}


def start_endless(executable, **options):
    """Returns once the run holds its variable."""
    run = executable.run_async(ENDLESS, **options)
    total = executable.graph.tensor("total")
    with contextlib.suppress(plait.CancelledError), plait.CancelScope(lambda: True):
        while True:
            total.set(np.zeros((), "int64"))
    return run


# Memory


def growth(step, count):
    """The bytes that the process gains over `count` steps, after a fifth as many to fill its caches."""
    for index in range(count // 5):
        step(index)
    before = resident_bytes()
    for index in range(count // 5, count // 5 + count):
        step(index)
    return resident_bytes() - before


def many_shapes(device, count):
    graph = plait.Graph()
    x = graph.input("x", "float32", ["rows", "columns", 4])
    y = plait.matmul(x, graph.variable("w", ONES[:4, :4]) + graph.constant(ONES[:4, :4]).exp()).softmax(1)
    executable = plait.compile([(y + graph.iota(x.shape, 1, "float32")).sum()], device=device)
    shapes = np.random.default_rng(0).permutation(128 * 128)

    def step(index):
        rows, columns = divmod(shapes[index], 128)
        executable.run({"x": np.ones((rows + 1, columns + 1, 4), "float32")})

    print(growth(step, int(count)))


def many_runs(device, count):
    graph = plait.Graph()
    total = graph.variable("total", np.zeros(4, "float32"))
    x = graph.input("x", "float32", [4])
    executable = plait.compile([x * 2], updates=[plait.assign(total, total + x)], device=device)
    feeds = {"x": np.ones(4, "float32")}
    binding, start, done, never = executable.bind(feeds), plait.Event(), plait.Event(), plait.Event()

    def with_events(index):
        options = {"wait": [(start, index + 1)], "signal": [(done, index + 1)]}
        executable.run_async(feeds, **options, on_completed=lambda *_: None)
        done.on_reached(index + 1, lambda: None)
        start.signal(index + 1)
        done.wait(index + 1)

    def cancelled(_):
        run = executable.run_async(feeds, wait=[(never, 1)])
        run.cancel()
        with contextlib.suppress(plait.CancelledError):
            run.wait()

    for name, step in {
        "blocking": lambda _: executable.run(feeds),
        "bound": lambda _: binding.run(),
        "queued": lambda _: executable.run_async(feeds).wait(),
        "events": with_events,
        "cancelled": cancelled,
    }.items():
        print(name, growth(step, int(count)))


def many_executables(device, count):
    def step(_):
        x = plait.Graph().input("x", "float32", [4])
        plait.compile([x * 2], device=device).run_async({"x": ONES[0, :4]}).wait()

    print(growth(step, int(count)))


def trim():
    x = plait.Graph().input("x", "float32", ["n", 1])
    executable = plait.compile([plait.matmul(plait.matmul(x, x.transpose()), x).sum()])
    executable.run({"x": ONES[:, :1]})
    before = resident_bytes()
    for length in (3000, 4000):
        executable.run({"x": np.ones((length, 1), "float32")})
    small = [plait.Array.zeros(plait.ArrayDescriptor("uint8", [2**16])) for _ in range(1000)]
    del small[:-1]
    assert resident_bytes() > before + 100 * MEGABYTE
    plait.Device().trim_memory()
    assert resident_bytes() < before + 10 * MEGABYTE


def no_address_space():
    """With no room for a stack, no thread starts."""
    executable, x = product(threads=1), plait.Graph().input("x", "float32", [4])
    assert works(executable)
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") * 1024 + 3 * MEGABYTE, resource.RLIM_INFINITY))
    with pytest.raises(plait.Error, match="could not start a thread"):
        executable.run_async({"x": ONES})
    with pytest.raises(plait.Error, match="could not start a thread"):
        plait.compile([x * 2], wait_for_completion=False).wait_until_compiled()
    with pytest.raises(plait.OutOfMemoryError):
        plait.Array.zeros(plait.ArrayDescriptor("uint8", [16 * MEGABYTE]))
    assert works(product(threads=2)) and status("Threads") == 1
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert executable.run_async({"x": ONES}).wait()[0].item() == 256


# Signals


@contextlib.contextmanager
def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
        yield


def ctrl_c(device):
    total, executable = counter(device)
    binding = executable.bind(ENDLESS)
    for call in (lambda: executable.run(ENDLESS), binding.run, lambda: plait.profile(executable, ENDLESS)):
        with interrupted():
            call()

    queue = plait.Queue()
    run = start_endless(executable, queue=queue)
    (behind := queue.command_buffer()).commit()
    tasks = []
    uncompiled = product(device, wait_for_completion=False, executor=tasks.append)
    for call in (
        run.wait,
        lambda: run.wait(1000),
        behind.wait_until_completed,
        total.value,
        lambda: executable.run({"end": 1}),
        uncompiled.wait_until_compiled,
        lambda: works(uncompiled),
    ):
        with interrupted():
            call()
    with interrupted():
        del queue
        time.sleep(0)
    with pytest.raises(plait.CancelledError):
        run.wait()
    assert executable.run({"end": 3})[0].item() == 3


def ctrl_c_while_compiling(device):
    x = plait.Graph().input("x", "float32", ["n"])
    for _ in range(200):
        x = x.softmax()
    with interrupted():
        plait.compile([x], device=device, shapes=[{"x": [n]} for n in range(2, 100_000)])


def another_thread_reads_the_rate(device):
    """It waits for the run, which needs the GIL to look for signals."""
    _, counting = counter(device, writes=False)
    w = counting.graph.variable("w", np.ones((), "float32"))
    sgd = plait.optim.Sgd(learning_rate=0.5)
    updates = sgd.minimize(w * counting.outputs[0].to("float32"))
    rate = next(v for v in w.graph.variables() if v.name.endswith("learning_rate"))
    train = plait.compile([], updates=[*updates, plait.assign(rate, rate / 2)], device=device)
    rates, deadline = [], time.monotonic() + 0.3
    (reader := threading.Timer(0.1, lambda: rates.append(sgd.learning_rate))).start()
    with pytest.raises(plait.CancelledError), plait.CancelScope(lambda: time.monotonic() > deadline):
        train.run(ENDLESS)
    reader.join()
    assert rates == [0.5]


def a_handler_saves_a_checkpoint(device, path):
    total, executable = counter(device)
    executable.run({"end": 5})

    def save_and_stop(*_):
        executable.save(path)
        raise TimeoutError

    signal.signal(signal.SIGALRM, save_and_stop)
    with pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        executable.run(ENDLESS)
    assert plait.load(path).graph.tensor("total").value().item() == total.value().item() == 5


# Forks


def in_child(work):
    """The child leaves through the interpreter's own exit, with all of the parent's objects to destroy."""
    if (child := os.fork()) == 0:
        signal.alarm(240)
        work()
        print("the child's work is done", flush=True)
        sys.exit()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == 0, f"the child ended with {code}"


def fork_when_idle():
    executable = product(threads=2)
    queue = plait.Queue()

    def work():
        assert works(executable) and status("Threads") >= 2
        assert works(product(threads=2))
        for options in ({}, {"queue": queue}):
            assert executable.run_async({"x": ONES}, **options).wait()[0].item() == 256

    work()
    in_child(lambda: (work(), in_child(work)))
    work()


def fork_with_work_in_flight():
    (written, writer), (read, reader) = counter("cpu"), counter("cpu", writes=False)
    done, in_handler, release, tasks = plait.Event(), plait.Event(), plait.Event(), []
    runs = [start_endless(writer, signal=[(done, 1)]), start_endless(reader), reader.run_async(ENDLESS)]
    handled = product().run_async(
        {"x": ONES}, on_completed=lambda *_: (in_handler.signal(1), release.wait(1))
    )
    uncompiled = product(wait_for_completion=False, executor=tasks.append)
    in_handler.wait(1)

    def work():
        for call in (
            *(run.wait for run in (*runs, handled)),
            lambda: done.wait(1),
            uncompiled.wait_until_compiled,
            written.value,
        ):
            with pytest.raises(plait.Error, match="forked"):
                call()
        assert all(run.is_done for run in runs) and works(uncompiled)
        for variable, executable in ((written, writer), (read, reader)):
            variable.set(np.array(2))
            assert executable.run_async({"end": 3}).wait()[0].item() == 5

    in_child(work)
    release.signal(1)
    for run in runs:
        run.cancel()
    assert writer.run({"end": 3})[0].item() == 3


def fork_at_any_moment():
    x = plait.Graph().input("x", "float32", ["n", 256])
    shared = plait.compile([plait.matmul(x, x.graph.variable("w", ONES)).max()], threads=2, max_plans=2)
    stop = threading.Event()

    def work(turn):
        feeds = {"x": ONES[: 1 + turn % 5 * 60]}
        assert shared.run(feeds)[0].item() == shared.run_async(feeds).wait()[0].item() == 256
        plait.Device().trim_memory()

    def keep_busy(turn):
        while not stop.is_set():
            work(turn := turn + 1)

    work(0)
    threads = [threading.Thread(target=keep_busy, args=[turn]) for turn in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(40):
            (child := multiprocessing.get_context("fork").Process(target=work, args=[turn])).start()
            child.join()
            assert child.exitcode == 0
    finally:
        stop.set()


def fork_after_cuda():
    executable = product("cuda")
    result = executable.run({"x": ONES})[0]

    def work():
        nonlocal executable, result
        for call in (lambda: works(executable), result.item, lambda: plait.Device("cuda")):
            with pytest.raises(plait.Error, match="does not work across a fork"):
                call()
        assert works(product("auto"))
        executable = result = None
        os._exit(0)  # NVIDIA's driver crashes in an ordinary exit.

    in_child(work)
    assert works(executable)


# Threads and exit


def one_thread():
    before = status("Threads")
    executable = product(threads=1)
    executable.bind({"x": ONES}).run()
    assert works(executable) and status("Threads") == before
    assert works(product(threads=2)) and status("Threads") == before + 1


def reused_threads():
    used = set()
    for _ in range(200):
        x = plait.Graph().input("x", "float32", [4])
        compiled = threading.Event()

        def note(*_, done=compiled):
            used.add(threading.get_native_id())
            done.set()

        plait.compile([x * 2], wait_for_completion=False, on_compiled=note)
        assert compiled.wait(60)
        queue = plait.Queue()
        buffer = queue.command_buffer()
        buffer.on_completed(note)
        buffer.commit()
        buffer.wait_until_completed()
    assert len(used) < 20


def idle():
    """Counts wake-ups and ticks, which no load on the machine can add to a thread that sleeps."""
    executable = product(threads=3)
    executable.run_async({"x": ONES}).wait()
    blocked = product().run_async({"x": ONES}, wait=[(plait.Event(), 1)])
    threading.Thread(target=blocked.wait, daemon=True).start()

    def activity():
        tasks = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
        assert len(tasks) >= 5
        stats = [(task / "stat").read_text().split() for task in tasks]
        switches = [
            line for task in tasks for line in (task / "status").read_text().splitlines() if "ctxt" in line
        ]
        return [stat[2] for stat in stats], [stat[13:15] for stat in stats], switches

    for _ in range(100):
        before = activity()
        time.sleep(0.3)
        if set(before[0]) == {"S"} and activity() == before:
            return
    pytest.fail(f"the threads never rest: {before}")


def exit_with_work_in_flight(device):
    executable, (_, endless) = product(device, threads=2), counter(device)
    globals()["kept"] = start_endless(endless)

    def keep_running():
        while True:
            works(executable)

    for _ in range(3):
        threading.Thread(target=keep_running, daemon=True).start()
    exit_while_compiling(device)


def exit_while_compiling(device):
    x = plait.Graph().input("x", "float32", ["n"])
    shapes = [{"x": [n]} for n in range(1, 10_000)]
    plait.compile([x.softmax()], device=device, shapes=shapes, wait_for_completion=False)
    time.sleep(0.1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
