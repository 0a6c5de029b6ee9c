"""Cards and installations that this machine lacks, through the stand-ins of tests/stand_ins."""

import functools
import os
import shutil
from pathlib import Path

import pytest
import stand_ins
from harness import COMPILE_ONLY, require, run_python

import plait

pytestmark = pytest.mark.only_on("cuda")

TESTS = Path(__file__).parents[1]
PROGRAMS = str(TESTS / "cuda/card_programs.py")
PATH = os.pathsep.join(
    map(str, [Path(plait.__file__).parents[1], TESTS / "support", Path(stand_ins.__file__).parent])
)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Gives the folder of one, and builds it if need be."""
    return functools.cache(functools.partial(stand_ins.build, parent=tmp_path_factory.mktemp("stand_ins")))


@pytest.fixture
def on_cards(stand_in):
    def run(cards, *arguments, folders=None, **environment):
        folders = folders or map(stand_in, stand_ins.LIBRARIES)
        # What the echoing NVRTC gives must stay out of the real cache.
        settings = {"PLAIT_CACHE_DIR": os.devnull, "PLAIT_TEST_DEVICES": "cuda", "PYTHONPATH": PATH}
        settings |= {"STAND_IN_CARDS": cards, "LD_LIBRARY_PATH": stand_ins.library_path(*folders)}
        return run_python(*arguments, **settings | environment)

    return run


@pytest.mark.parametrize(
    "file",
    [
        "gpu/test_gpu_decoding.py",
        "gpu/test_gpu_kernels.py",
        "gpu/test_gpu_layers.py",
        "ops/test_large_operations.py",
    ],
)
def test_the_graphs_of_the_gpu_tests_fit_every_card(on_cards, file):
    plugins = ["-p", "every_card", "-p", "no:cacheprovider"]
    report = on_cards(stand_ins.CARDS, "-m", "pytest", "-q", *plugins, str(TESTS / file))
    assert "passed" in report and "skipped" not in report


@pytest.mark.parametrize("program", ["dense_layers", "recurrent_layers"])
def test_layers_that_fill_shared_memory_fit_every_card(on_cards, program):
    on_cards(stand_ins.CARDS, PROGRAMS, program)


@pytest.mark.parametrize("card", stand_ins.CARDS.split()[1::2])
def test_real_machine_code_fits_each_architecture(on_cards, stand_in, card):
    require(f"cuda:sm_{card.partition(':')[0]}")
    folders = [stand_in("strict_driver"), stand_in("idle_libraries")]
    cache = os.environ.get("PLAIT_CACHE_DIR", "")
    on_cards(card, PROGRAMS, "a_kernel_of_each_kind", folders=folders, PLAIT_CACHE_DIR=cache)


def test_cards_that_are_too_old_or_taken_hide_no_other(on_cards):
    listed, automatic, first, named = on_cards(
        "75:40 86:0 89:20 75:40 90:132", PROGRAMS, "devices"
    ).splitlines()
    assert listed == "cpu cuda:2 cuda:4" and automatic == first == "cuda:2"
    assert "compute capability is 7.5" in named


@pytest.mark.parametrize(
    ("card", "found", "needed"),
    [("90:132", "12.0", "12.1"), ("100:148", "12.6", "12.8"), ("120:170", "12.4", "12.8")],
)
def test_an_nvrtc_that_is_too_old_for_the_card_is_named(on_cards, card, found, needed):
    listed, automatic, *refusals = on_cards(card, PROGRAMS, "devices", STAND_IN_NVRTC=found).splitlines()
    assert listed == automatic == "cpu"
    assert [f"needs NVRTC {needed} or newer" in line and line.endswith(found) for line in refusals] == [
        True
    ] * 2
    assert on_cards(card, PROGRAMS, "devices", STAND_IN_NVRTC=needed).startswith("cpu cuda:0\n")


def test_an_architecture_that_nvrtc_does_not_know_is_refused():
    require(COMPILE_ONLY)
    with pytest.raises(plait.Error, match=r"not usable: NVRTC \d+\.\d+ could not compile .* for sm_99"):
        plait.Device("cuda:sm_99")


@pytest.mark.parametrize("version", ["12.0", "12.1"])
def test_parameters_fit_what_nvrtc_allows(on_cards, version):
    on_cards("86:84", PROGRAMS, "many_tensors_in_one_launch", STAND_IN_NVRTC=version)


def test_optional_libraries_that_cannot_start_are_done_without(on_cards):
    on_cards("86:84 90:132", PROGRAMS, "work_for_optional_libraries")


def test_a_cudnn_that_lacks_its_core_is_never_called(on_cards, stand_in, tmp_path):
    damaged = shutil.copytree(stand_in("idle_libraries"), tmp_path / "libraries")
    (damaged / "libcudnn_graph.so.9").write_bytes(b"")
    folders = [stand_in("strict_driver"), stand_in("echoing_nvrtc"), damaged]
    on_cards("86:84", PROGRAMS, "work_for_optional_libraries", folders=folders, STAND_IN_CUDNN_ABORTS="1")


def test_nccl_connects_under_the_time_out(on_cards):
    on_cards("90:132", PROGRAMS, "all_reduce")
    on_cards("90:132", PROGRAMS, "all_reduce_that_never_connects", STAND_IN_NCCL_HANGS="1")


@pytest.mark.parametrize("driver", ["stand-in", "real"])
def test_a_child_that_is_forked_after_gpu_work_exits_as_usual(on_cards, driver):
    if driver == "real":
        require("cuda")
        printed = run_python(PROGRAMS, "a_child_exits", PYTHONPATH=PATH)
    else:
        printed = on_cards("90:132", PROGRAMS, "a_child_exits")
    assert sorted(printed.splitlines()) == ["from C", "from Python", "status 7"]


def test_the_kernel_cache_drops_what_has_gone_unused_the_longest(on_cards, tmp_path):
    (folder := tmp_path / "cuda").mkdir()
    # With the times when each was last read and written.
    files = {
        "notes.txt": (1, 1),
        "plait_abandoned-0.cubin.77.0": (2, 2),
        "plait_old-0.cubin": (3, 3),
        "plait_new-0.cubin": (4, 4),
        "plait_still_read-0.cubin": (5, 1),
    }
    for name, times in files.items():
        (folder / name).touch()
        os.truncate(folder / name, 200 << 20)  # Sparse.
        os.utime(folder / name, times)
    on_cards("90:132", PROGRAMS, "a_child_exits", PLAIT_CACHE_DIR=str(tmp_path))
    kept = sorted(path.name.partition("-")[0] for path in folder.iterdir())
    assert kept == ["notes.txt", "plait_elementwise", "plait_new", "plait_still_read"]
