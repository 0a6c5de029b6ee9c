"""Seeded random shapes off the table. A device's module has one function for each family of cases."""

import importlib
import inspect
import math
import random
from dataclasses import replace

from ..rows import Row


class Dice(random.Random):
    def size(self, low: int, high: int) -> int:
        """As likely in each doubling as in the next."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def odd(self, low: int, high: int) -> int:
        return self.size(low, high) | 1


def case(kind: str, dtype: str = "float32", order: str = "", **sizes: int) -> Row:
    """One of the table's kinds at other sizes."""
    return Row("", kind, sizes, dtype=dtype, options={"order": order} if order else {})


def sweep(device: str, seed: int, count: int) -> list[Row]:
    """`count` cases of each family. A case depends on its name and the seed alone."""
    module = importlib.import_module(f"{__package__}.{device}")
    return [
        replace(make(Dice(f"{seed} {name} {i}")), name=f"{name.replace('_', '-')}-{i}", device=device)
        for name, make in vars(module).items()
        if inspect.isfunction(make) and make.__module__ == module.__name__ and not name.startswith("_")
        for i in range(count)
    ]
