"""FAISS, for the search rows."""

from functools import partial

import faiss

from ..rows import Data, Row
from . import Call, Modes, warmed


def describe(device: str) -> str:
    # A build for no particular processor may count bits without POPCNT: its options tell.
    return f"FAISS {faiss.__version__}, {faiss.get_compile_options().strip()}"


def search(row: Row, data: Data, use_heap: bool) -> Call:
    index = faiss.IndexBinaryFlat(row["bits"])
    index.use_heap = use_heap
    index.add(data["codes"])
    return warmed(partial(index.search, data["queries"], row["k"]), list)


def modes(row: Row, data: Data, threads: int) -> Modes:
    faiss.omp_set_num_threads(threads)
    if row.kind == "top_k":
        yield "heap", lambda: warmed(partial(faiss.kmax, data["x"], row["k"]), list)
    if row.kind == "hamming":
        yield "heap", partial(search, row, data, use_heap=True)
        yield "counting", partial(search, row, data, use_heap=False)
