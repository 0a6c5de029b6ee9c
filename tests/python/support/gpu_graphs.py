"""What the tests of the GPU's kernels share."""

import os

import numpy as np
from harness import compile_for, evaluate, trace

GPU = "vulkan" if os.environ.get("PLAIT_TEST_DEVICES") == "vulkan" else "cuda"


def on_gpu(build, *arrays, **options):
    return evaluate(build, arrays, GPU, **options)


def plan_of(build, *arrays):
    return compile_for(GPU, trace(build, arrays)[0]).specialize().text


def signs(shape, dtype, seed=0):
    """-1, 0 and 1, whose sums of products are exact in any order."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)
