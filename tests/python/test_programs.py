"""The manual's Python examples and the benchmark, run as a user would."""

import json
import re
from pathlib import Path

import pytest
from harness import run_python

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.only_on("cpu")


def test_the_manuals_examples():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert run_python("-c", "\n".join([*blocks, "print('done')"])) == "done\n"


@pytest.mark.parametrize("engines", ["plait", pytest.param("plait,torch", marks=pytest.mark.peers)])
def test_every_row_of_the_benchmark_at_a_small_size(engines, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    sizes = [f"--size={size}" for size in ("m=5", "n=19", "k=7", "h=12", "c=3", "t=4", "count=3")]
    run_python(
        "-m", "bench", "--quick", "--threads=1", f"--engines={engines}", f"--output={tmp_path}", *sizes
    )
    rows = json.loads((tmp_path / "cpu.json").read_text())["rows"]
    assert len(rows) == 18 and all(row["entries"][0]["seconds"] > 0 for row in rows)
    assert any(row["ratio"] for row in rows) == ("torch" in engines)
