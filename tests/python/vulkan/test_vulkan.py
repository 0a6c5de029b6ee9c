"""What is particular to Vulkan. Nothing here skips, so a machine that was meant to have it must."""

import math

import numpy as np
import pytest
from harness import assert_close, evaluate, random, run_python, why_unusable

import plait

pytestmark = pytest.mark.only_on("vulkan")

# Each function's NumPy form, and the powers of ten between which it is tried.
FUNCTIONS = {
    "exp": (np.exp, -6, 1.9),
    "log": (np.log, -30, 30),
    "sin": (np.sin, -6, 30),
    "cos": (np.cos, -6, 30),
    "tanh": (np.tanh, -20, 2),
    "erf": (np.vectorize(math.erf), -20, 1),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_as_exact_as_on_the_cpu(name, dtype):
    function, lowest, highest = FUNCTIONS[name]
    x = np.logspace(lowest, highest, 20_000).astype(dtype)
    x = x if name == "log" else np.concatenate([x, -x])
    (result,) = evaluate(getattr(plait, name), [x], "vulkan")
    np.testing.assert_allclose(result, function(x.astype("f8")), rtol=4 * np.finfo(dtype).eps)


def test_arrays_move_there_and_back():
    x = random((5, 7))
    there = plait.Array(x).to("vulkan")
    assert there.device.name == "vulkan:0" and not there.device.is_host
    assert np.array_equal(there.transpose(0, 1).contiguous().to("cpu").numpy(), x.T)
    with pytest.raises(BufferError, match="copy it to the CPU"):
        there.__dlpack__()


def test_a_missing_device_is_named():
    with pytest.raises(plait.Error, match="there is no vulkan:99"):
        plait.Device("vulkan:99")


def test_auto_takes_a_real_gpu_and_never_software():
    chosen, is_software = plait.Device("auto"), "llvmpipe" in plait.Device("vulkan").description
    assert "llvmpipe" not in chosen.description
    assert is_software or not chosen.is_host


def test_without_a_driver_it_is_an_error_and_the_cpu_works():
    program = """
import plait
try:
    plait.Device("vulkan")
except plait.Error as error:
    print(error, plait.Device("cpu").name)
"""
    printed = run_python("-c", program, VK_ICD_FILENAMES="none.json", VK_DRIVER_FILES="none.json")
    assert printed.startswith("Vulkan could not find a driver") and printed.endswith(" cpu\n")


def test_the_device_works_after_memory_has_run_out():
    with pytest.raises(plait.Error, match="memory"):
        plait.Array.zeros("uint8", [1 << 40], device="vulkan")
    assert evaluate(lambda x: x.sum(), [np.ones(9, "f4")], "vulkan") == [9]


def test_a_product_that_is_cut_into_several_submissions():
    a, b = random((1400, 1300)), random((1300, 1400), seed=1)
    (result,) = evaluate(lambda a, b: a @ b, [a, b], "vulkan")
    assert_close(result, a.astype("f8") @ b, 8)


def test_arrays_move_between_any_two_devices():
    x = random((5, 7))
    for other in [*plait.devices(), *(f"vulkan:{i}" for i in (0, 1) if not why_unusable(f"vulkan:{i}"))]:
        for array in (plait.Array(x).to("vulkan"), plait.Array(x.T.copy()).to("vulkan").transpose(0, 1)):
            assert np.array_equal(array.to(other).to("vulkan").to("cpu").numpy(), x)
