"""Collectives, data-parallel training and sharded search: under mpirun on this machine, and with NCCL."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import compile_for, run_python

import plait
from plait import distributed, nn, optim

PROGRAMS = Path(__file__).parents[1] / "support/rank_programs.py"
on_cpu = pytest.mark.only_on("cpu")


def launch(ranks, *arguments, wire="vader", program=PROGRAMS):
    """`wire` is Open MPI's name for shared memory, or "tcp". Either way nothing leaves the loopback."""
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    settings = {"pml": "ob1", "btl": f"self,{wire}", "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
    environment = {**os.environ, **{f"OMPI_MCA_{name}": value for name, value in settings.items()}}
    environment |= {"PYTHONPATH": str(Path(plait.__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"}
    mpirun = ["mpirun", "-n", str(ranks), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command = [*mpirun, "--timeout", "300", sys.executable, program, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_passes(job):
    assert job.returncode == 0, job.stdout[-6000:]


@on_cpu
@pytest.mark.parametrize(("ranks", "wire"), [(2, "tcp"), (4, "vader")])
def test_results_match_numpy_and_one_process(ranks, wire):
    assert_passes(job := launch(ranks, "everything", "cpu", wire=wire))
    assert job.stdout.count("passed") == ranks


@on_cpu
def test_the_reference_back_end_has_the_same_gradients():
    assert_passes(launch(3, "gradients", "reference"))


@on_cpu
def test_a_process_by_itself_is_one_rank_and_loads_no_mpi():
    script = "import rank_programs; rank_programs.everything('cpu'); print(open('/proc/self/maps').read())"
    printed = run_python("-c", script)
    assert printed.startswith("rank 0 passed") and "libmpi" not in printed


@pytest.mark.only_on("vulkan")
def test_ranks_on_vulkan_meet_through_their_hosts():
    assert_passes(job := launch(2, "everything", "vulkan"))
    assert job.stdout.count("passed") == 2


@pytest.mark.only_on("cuda")
def test_nccl_with_one_rank():
    x = plait.Graph().input("x", "float32", [4])
    compile_for("cuda", [distributed.all_reduce(x * 2) + 1])
    # NVIDIA's wheel puts it where the loader does not look.
    wheels = [str(file) for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libnccl.so.2")]
    if not (library := next(iter(wheels), ctypes.util.find_library("nccl"))):
        pytest.skip("NCCL is not installed")
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); import rank_programs as p; p.everything('cuda')"
    printed = run_python("-c", script, library, NCCL_DEBUG="VERSION", NCCL_SOCKET_IFNAME="lo")
    assert "NCCL version" in printed and "rank 0 passed" in printed


@on_cpu
def test_a_checkpoint_resumes_on_any_number_of_ranks(tmp_path):
    path = tmp_path / "checkpoint.plait"
    assert_passes(launch(2, "checkpoint", path, 0))
    assert_passes(launch(4, "checkpoint", path, 2))
    run_python(str(PROGRAMS), "checkpoint", str(path), "4")


@on_cpu
def test_the_manuals_example(tmp_path, monkeypatch):
    page = (PROGRAMS.parents[3] / "docs/distributed.md").read_text()
    (script := tmp_path / "train.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.chdir(tmp_path)
    assert_passes(launch(2, program=script))
    assert plait.load("checkpoint.plait").is_training


@on_cpu
def test_a_program_may_start_and_finish_mpi_itself(tmp_path):
    (script := tmp_path / "host.py").write_text(f"""
import ctypes, sys, pytest, plait
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
sys.path.append({str(PROGRAMS.parent)!r})
import rank_programs
rank_programs.training("cpu")
mpi.MPI_Finalize()
with pytest.raises(plait.Error, match="has called MPI_Finalize"):
    plait.distributed.barrier()
""")
    assert_passes(launch(2, program=script))


@on_cpu
@pytest.mark.parametrize("starter", ["plait", "the program"])
def test_the_first_connection_times_out(starter, tmp_path):
    (script := tmp_path / "late.py").write_text("""
import ctypes, os, sys, time, plait
if sys.argv[1] == "the program":
    ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL).MPI_Init(None, None)
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    time.sleep(600)
plait.distributed.set_timeout(0.5)
try:
    plait.distributed.rank()
except plait.Error as error:
    print(error, flush=True)
plait.distributed.barrier()
""")
    job = launch(2, starter, program=script)
    assert job.returncode == 1, job.stdout
    assert job.stdout.count("could not connect to the other ranks: timed out after 0.5 s") == 2, job.stdout


@on_cpu
def test_mistakes_fail_every_rank_and_change_nothing():
    assert_passes(launch(2, "mistakes"))


@on_cpu
def test_minimize_may_wait_for_another_threads_run():
    assert_passes(launch(2, "minimizing_during_a_run"))


@on_cpu
def test_a_rank_may_cancel_and_fork():
    assert "gave up waiting" in (job := launch(2, "cancelling")).stdout, job.stdout


@on_cpu
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("is killed", "signal 9"),
        ("fails", "rank 1 gave up"),
        ("exits", "all_reduce: rank 1 has exited"),
        ("hangs", "all_reduce: timed out after 1 s"),
    ],
)
def test_losing_a_rank_ends_the_job_and_leaves_a_whole_checkpoint(how, message, tmp_path):
    job = launch(2, "lose_a_rank", how, path := tmp_path / "checkpoint.plait")
    assert job.returncode != 0 and message in job.stdout, job.stdout
    (counter,) = (v for v in plait.load(path).graph.variables() if v.name.endswith("/step"))
    assert counter.value().item() in (2, 3)


@on_cpu
def test_gradients_are_reduced_while_the_backward_pass_goes_on():
    x = plait.Graph().input("x", "float32", [8, 1024])
    loss = nn.Sequential([stage for _ in range(4) for stage in (nn.Dense(1024), plait.tanh)])(x).sum()
    plan = plait.compile([], updates=optim.Sgd(data_parallel=True).minimize(loss)).specialize().text
    steps = [line for line in plan.splitlines() if "collective" in line or "contract" in line]
    buckets = [i for i, line in enumerate(steps) if "collective" in line]
    assert len(buckets) == 4 and min(np.diff(buckets)) > 1, plan


@on_cpu
def test_bad_arguments_are_named():
    x = plait.Graph().input("x", "int32", [4])
    for mistake, message in [
        (lambda: distributed.broadcast(x, 1), "root must be a rank from 0 to 0, got 1"),
        (lambda: distributed.all_reduce(x, "mean"), "floating"),
        (lambda: distributed.all_reduce(x > 0), "bool"),
        (lambda: distributed.all_gather(x, 1), "axis 1"),
        (lambda: distributed.top_k(x, -1), "k cannot be -1"),
        (lambda: distributed.set_timeout(0), "above 0"),
    ]:
        with pytest.raises(plait.Error, match=message):
            mistake()


@on_cpu
@pytest.mark.parametrize(
    ("environment", "answer"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, "SLURM_STEP_NUM_TASKS is 4"),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "3"}, "srun --mpi=pmix"),
        ({"PMI_SIZE": "2"}, "needs Open MPI"),
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"}, "torchrun started"),
        pytest.param({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, "1 rank", id="a batch script"),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, "1 rank"),
    ],
)
def test_one_of_several_tasks_never_goes_on_alone(environment, answer):
    script = """import plait
try: print(plait.distributed.rank_count(), "rank")
except plait.Error as error: print(error)"""
    assert answer in run_python("-c", script, **environment)
