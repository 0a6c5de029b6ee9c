"""What a bound run of a tiny graph costs from C++, as the `plait` command times it."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from .floors import output_of
from .rows import Row, make_data


def seconds_from_cpp(row: Row, threads: int) -> float:
    import plait

    from .engines.plait import compile_row

    # A build tree has the command beside the package.
    places = [str(Path(plait.__file__).parents[2] / "cli"), *os.get_exec_path()]
    if not (command := shutil.which("plait", path=os.pathsep.join(places))):
        raise FileNotFoundError("the plait command is not built")
    with tempfile.TemporaryDirectory() as folder:
        compile_row(row, make_data(row), threads, "cpu")[1].save(path := f"{folder}/tiny.plait")
        options = ["--device", row.device, "--threads", str(threads), "--seconds", "0.3", "--json"]
        return float(json.loads(output_of(command, "bench", path, *options))["median_seconds"])
