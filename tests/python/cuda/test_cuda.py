"""The CUDA back end apart from its kernels: devices, the kernel cache, graphs and memory."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import (
    COMPILE_ONLY,
    assert_close,
    assert_same,
    compile_for,
    random,
    require,
    run_python,
    why_unusable,
)

import plait

pytestmark = pytest.mark.only_on("cuda")

COMPILE = """
import sys, plait
for rows in sys.argv[2:]:
    x = plait.Graph().input('x"; #error names are data', "float32", [int(rows), 96])
    plait.compile([(x * 3).softmax().named("*/ #error")], device=sys.argv[1])
"""


def compile_in_new_process(cache, *row_counts, device=COMPILE_ONLY):
    require(device)
    run_python("-c", COMPILE, device, *map(str, row_counts), PLAIT_CACHE_DIR=str(cache))
    return sorted(cache.glob("cuda/*"))


def test_a_missing_gpu_is_an_error_that_says_why():
    with pytest.raises(plait.Error, match=r'"cuda:99" is not usable: .*(NVIDIA driver|number of GPUs)'):
        plait.Device("cuda:99")
    with pytest.raises(plait.Error, match=r"compute capability is 7\.5"):
        plait.Device("cuda:sm_75")


def test_a_compile_only_device_cannot_run():
    require(COMPILE_ONLY)
    executable = plait.compile([plait.Graph().input("x", "float32", [3]).exp()], device=COMPILE_ONLY)
    with pytest.raises(plait.Error, match="only compiles kernels"):
        executable.run({"x": random(3)})


def test_kernels_are_cached_by_content_and_shared_between_sizes(tmp_path):
    (entry,) = compile_in_new_process(tmp_path, 10)
    written = entry.stat().st_mtime_ns
    assert compile_in_new_process(tmp_path, 10, 11, 500) == [entry]
    assert entry.stat().st_mtime_ns == written
    assert len(compile_in_new_process(tmp_path, 10, device="cuda:sm_80")) == 2


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:-1], lambda code: b"?" + code[1:]])
def test_a_damaged_cache_entry_is_replaced(tmp_path, damage):
    (entry,) = compile_in_new_process(tmp_path, 10)
    code = entry.read_bytes()
    entry.write_bytes(damage(code))
    assert compile_in_new_process(tmp_path, 10) == [entry]
    assert entry.read_bytes() == code


def test_an_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert compile_in_new_process(tmp_path / "file", 10) == []


RUN = """
import numpy as np, plait
x = plait.Graph().input("x", "float32", [9, 96])
values = np.arange(9 * 96, dtype="float32").reshape(9, 96)
results = plait.compile([x.max(1), plait.cumulative_sum(x, 1)], device="cuda").run({"x": values})
assert (results[0].numpy() == values.max(1)).all() and (results[1].numpy() == values.cumsum(1)).all()
"""


def test_runs_are_right_with_a_shared_a_damaged_or_an_unwritable_cache(tmp_path):
    require("cuda")

    def run_together(*caches):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda cache: run_python("-c", RUN, PLAIT_CACHE_DIR=str(cache)), caches))
        return {entry: entry.read_bytes() for entry in tmp_path.glob("cuda/*")}

    entries = run_together(*[tmp_path] * 4)
    assert len(entries) == 2
    for entry, code in entries.items():
        entry.write_bytes(code[:500] + bytes(1000) + code[1500:])
    (tmp_path / "file").touch()
    assert run_together(tmp_path, tmp_path, tmp_path / "file") == entries


POOL_IMAGES = """
import sys, plait
graph = plait.Graph()
x = graph.input("x", "float32", [2, 8, "height", "width"])
filtered = plait.convolution(x, graph.input("weight", "float32", [8, 1, 3, 3]), groups=8, padding=1)
executable = plait.compile([plait.max_pool_2d(filtered, kernel=3, strides=2)], device=sys.argv[1])
for side in map(int, sys.argv[2:]):
    executable.specialize({"x": [2, 8, side + 3, side]})
"""

WEIGH_COLUMNS = """
import sys, plait
graph = plait.Graph()
shares = graph.input("shares", "float16", [1, "n", 8])
values = graph.input("values", "float16", [4096, "n", 8])
executable = plait.compile([shares.flatten(1) @ values.flatten(1).transpose()], device=sys.argv[1])
for n in map(int, sys.argv[2:]):
    executable.specialize({"shares": [1, n, 8], "values": [4096, n, 8]})
"""


@pytest.mark.parametrize(
    ("program", "first", "later"),
    [(POOL_IMAGES, 40, [48, 104, 200]), (WEIGH_COLUMNS, 512, [520, 560, 640])],
    ids=["windows on an image", "one row"],
)
def test_a_new_size_compiles_nothing(program, first, later, tmp_path):
    require(COMPILE_ONLY)

    def entries(*sizes):
        run_python("-c", program, COMPILE_ONLY, *map(str, sizes), PLAIT_CACHE_DIR=str(tmp_path))
        return sorted(tmp_path.glob("cuda/*"))

    assert entries(first) == entries(*later)


def test_hand_kernels_compile_without_clusters():
    device = "cuda:sm_80"
    require(device)
    graph = plait.Graph()
    x, weight = graph.input("x", "bfloat16", [4, 9, 768]), graph.input("weight", "bfloat16", [768, 256])
    state = plait.gru(x, weight).last_state
    codes = graph.input("codes", "uint8", [50_000, 256])
    nearest = plait.bottom_k(plait.hamming_distance((state > 0).to("uint8"), codes), 4)
    plan = plait.compile([nearest.indices, *plait.gradients(state.sum(), [x])], device=device).specialize()
    assert all(name in plan.text for name in ("gru_loop", "gru_loop_gradient", "hamming_top_k"))


def test_layers_compile_without_warpgroups():
    device = "cuda:sm_89"
    require(device)
    graph = plait.Graph()
    x, weight = graph.input("x", "float16", [2, 64, 20, 20]), graph.input("weight", "float16", [64, 64, 3, 3])
    rows = plait.max_pool_2d(plait.convolution(x, weight, padding=1)).flatten(2).transpose()
    mixed = [(queries @ rows.transpose()).softmax() @ rows for queries in (rows, rows[:, :1])]
    best = plait.top_k(graph.input("scores", "float32", [200_000]).softmax(), 5000)
    plan = plait.compile([*mixed, *best], device=device).specialize()
    assert plan.text.count("attend(") == 2 and "depth 576" in plan.text


def test_the_general_kernels_give_the_same_results():
    require("cuda")
    tests = [str(Path(__file__).parents[1] / f"gpu/test_gpu_{name}.py") for name in ("kernels", "layers")]
    chosen = (
        "16_bit or (gru_teams and cluster and plain) or (every_length and 50257)"
        " or (gradients_of_attention and odd) or (heads_share and window)"
    )
    run_python("-m", "pytest", "-p", "no:cacheprovider", *tests, "-k", chosen, PLAIT_CUDA_TARGET="general")


@pytest.mark.parametrize("size", [1000, (9 << 20) + 3, 40 << 20])
def test_transfers_of_every_size(size):
    require("cuda")
    values = np.random.default_rng(0).integers(0, 256, size + 1, np.uint8)[1:]
    on_device = plait.Array(values, device="cuda")
    assert_same(on_device.numpy(), values)
    assert_same(on_device.slice(0, slice(-999, None)).numpy(), values[-999:])


def test_a_graph_follows_its_arrays_to_new_addresses():
    graph = plait.Graph()
    x, weight = graph.input("x", "float32", [512, 512]), random((512, 512), seed=1) / 32
    hidden = (x @ graph.constant(weight)).tanh()
    executable = compile_for("cuda", [hidden.sum(0), hidden.max(1), x @ x])
    feeds = [random((512, 512), seed=seed) for seed in range(7)]
    arrays = [plait.Array(feed, device="cuda") for feed in feeds]
    order = [*range(7), 6, 0, 5, 0, 1]
    # Keeping every result keeps their addresses apart too.
    for index, results in zip(order, [executable.run({"x": arrays[index]}) for index in order]):
        feed = feeds[index].astype(np.float64)
        assert_close(results[0], np.tanh(feed @ weight).sum(0), 4)
        assert_close(results[1], np.tanh(feed @ weight).max(1))
        assert_close(results[2], feed @ feed, 2)


def test_more_tensors_than_one_launch_takes():
    graph = plait.Graph()
    initial = [random(1 + 37 * i % 1500, seed=i) for i in range(1100)]
    variables = [graph.variable(f"v{i}", values) for i, values in enumerate(initial)]
    compile_for("cuda", [], updates=[plait.assign(v, v * 2 + 1) for v in variables]).run()
    for variable, values in zip(variables, initial):
        assert_same(variable.value().numpy(), values * 2 + 1)


def test_indices_beyond_32_bits():
    graph = plait.Graph()
    rows, columns = graph.input("rows", "uint8", [50_001, 1]), graph.input("columns", "uint8", [90_000])
    table = rows + columns
    executable = compile_for("cuda", [table, table.to("int64").sum(1)])
    feeds = {
        "rows": np.arange(50_001).astype(np.uint8)[:, None],
        "columns": np.arange(90_000).astype(np.uint8),
    }
    stored, sums = executable.run(feeds)
    expected = feeds["rows"][-3:] + feeds["columns"]
    assert_same(stored.slice(0, slice(-3, None)).numpy(), expected)
    assert_same(sums.numpy()[-3:], expected.sum(1, np.int64))


def test_the_device_works_after_running_out_of_memory():
    require("cuda")
    with pytest.raises(plait.Error, match="out of memory"):
        plait.Array.empty("uint8", [1 << 42], device="cuda")
    x = plait.Graph().input("x", "float32", ["n"])
    executable = plait.compile([plait.top_k(x[:, None] + x, 1).values], device="cuda")
    with pytest.raises(plait.Error, match="out of memory"):
        executable.run({"x": random(1 << 20)})
    assert_same(executable.run({"x": np.float32([1, 2])})[0], [[3], [4]])
    assert_same(plait.Array(np.arange(5), device="cuda").numpy(), np.arange(5))


@pytest.mark.peers
@pytest.mark.skipif(why_unusable("cuda") is not None, reason="needs a GPU")
def test_a_run_waits_for_work_that_pytorch_has_queued():
    import torch

    executable = plait.compile([plait.Graph().input("x", "float32", [4096, 4096]).min()], device="cuda")
    x = torch.zeros(4096, 4096, device="cuda")
    for _ in range(200):
        x += 1
    assert executable.run({"x": x})[0].item() == 200


def test_a_graph_that_is_updated_for_new_shapes_gives_the_bits_of_its_own():
    require("cuda")
    graph = plait.Graph()
    tokens = graph.input("tokens", "int64", ["batch", "n"])
    x = plait.gather(graph.constant(random((50, 128), "float16")), tokens)
    for _ in range(2):
        x = plait.nn.LayerNorm()(x + plait.nn.Attention(128, 4)(x))
        x = x + plait.nn.Dense(128)(plait.gelu(plait.nn.Dense(1024)(x)))
    executable = plait.compile([x], device="cuda")
    rng = np.random.default_rng(0)
    for batch, n in [(2, 9), (30, 200), (3, 40), (8, 128), (2, 3), (29, 256), (5, 77)]:
        feeds = {"tokens": rng.integers(0, 50, (batch, n))}
        if n == 40:
            with pytest.raises(plait.Error, match="out of range"):
                executable.run({"tokens": feeds["tokens"] + 50})
        binding = executable.bind(feeds)
        binding.run()
        assert_same(executable.run(feeds)[0].numpy(), binding.outputs[0].numpy())
