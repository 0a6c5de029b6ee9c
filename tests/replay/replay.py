"""Compares the plans, the generated CUDA and the CPU's results of two builds of the Python package."""

import argparse
import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TESTS = HERE.parent / "python"
# Those that build graphs in this process, and whose results do not depend on timing.
RECORDED = [
    HERE / "test_models.py",
    *(TESTS / folder for folder in ("ops", "compiler")),
    TESTS / "cpu/test_cpu_kernels.py",
    *(TESTS / f"gpu/test_gpu_{name}.py" for name in ("kernels", "layers")),
    *(TESTS / f"nn/test_{name}.py" for name in ("layers", "optimizers")),
    *(TESTS / f"formats/test_onnx_{name}.py" for name in ("control_flow", "nodes", "operators")),
]
DIGEST_LENGTH = 32  # What the kernel cache appends to each file.


def start_recording(package: Path, folder: Path, nvrtc: Path, models: list[Path]) -> subprocess.Popen[bytes]:
    folder.mkdir(parents=True)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [package, HERE])),
        "LD_LIBRARY_PATH": str(nvrtc),
        "PLAIT_CACHE_DIR": str(folder / "cache"),
        "PLAIT_RECORDING": str(folder),
        "PLAIT_REPLAY_MODELS": "\n".join(str(path.resolve()) for path in models),
        "PLAIT_TEST_DEVICES": "cpu,cuda",
        "PYTHONHASHSEED": "0",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "recorder", "-p", "no:cacheprovider"]
    with folder.with_suffix(".log").open("wb") as log:
        return subprocess.Popen([*command, *RECORDED], env=environment, stdout=log, stderr=log)


def collect_kernels(folder: Path) -> None:
    """Names each kernel after its text, since its key in the cache also covers the library's own sources."""
    (folder / "kernels").mkdir()
    for path in (folder / "cache/cuda").iterdir():
        source = path.read_bytes()[:-DIGEST_LENGTH]
        name = f"{path.name.rpartition('-')[0]}-{hashlib.sha256(source).hexdigest()[:16]}.cu"
        (folder / "kernels" / name).write_bytes(source)
    shutil.rmtree(folder / "cache")


def contents(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="the folder that holds one package")
    parser.add_argument("after", type=Path, help="the folder that holds the other")
    parser.add_argument("models", type=Path, nargs="*", help="ONNX files to plan too")
    parser.add_argument("--output", type=Path, default=Path("build/replay/recordings"))
    options = parser.parse_args()

    output = options.output.resolve()
    sides = {output / "before": options.before, output / "after": options.after}
    for folder in sides:
        shutil.rmtree(folder, ignore_errors=True)
    output.mkdir(parents=True, exist_ok=True)
    nvrtc = runpy.run_path(str(HERE.parent / "stand_ins/stand_ins.py"))["build"]("echoing_nvrtc", output)
    recordings = [
        start_recording(side.resolve(), folder, nvrtc, options.models) for folder, side in sides.items()
    ]
    for folder, recording in zip(sides, recordings):
        # A test that fails has still recorded what it built.
        if recording.wait() not in (0, 1):
            sys.exit(f"the tests did not run: see {folder.with_suffix('.log')}")
        collect_kernels(folder)

    before, after = map(contents, sides)
    changed = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
    for path in changed[:40]:
        print("differs:" if path in before and path in after else "new:" if path in after else "gone:", path)
    kernels = sum(path.parts[0] == "kernels" for path in after)
    print(f"{len(changed)} differences in {len(after) - kernels} tests and {kernels} kernels")
    if changed:
        sys.exit(f"to see them: diff -ru {' '.join(map(str, sides))}")


if __name__ == "__main__":
    main()
