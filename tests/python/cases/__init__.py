"""The table of operation cases, which test_operations.py runs on every back end."""

from . import accumulate, algebra, elementwise, formulas, movement, ordering, search, windows

CASES = [
    case
    for family in (elementwise, movement, accumulate, algebra, ordering, search, windows, formulas)
    for case in family.cases()
]
assert len({case.name for case in CASES}) == len(CASES)
