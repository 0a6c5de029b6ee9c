"""Run this to write the manual's lists of operations from the built package."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "build/release/python"))

import plait  # noqa: E402

STORED_PAGE = ROOT / "docs/stored-operations.md"
STORED_INTRODUCTION = """# Operations in files

These are the nodes that a [`.plait` file](files.md) may hold. Every later Plait will read each of them.
`python tests/python/operation_pages.py` writes this page from the definitions, and refuses to drop a name.

An operand marked `...` stands for any number of them. Attributes mean what the builders' arguments and
options of the same name mean. One marked `?` may be absent. One marked `*` may be the string `"operand"`: a
further operand then supplies it, in the order given here. An enumeration is stored by name.

- `layout_tag` is the layout that the result carries.
- `expected` is the result's shape as far as it is known before the operands that supply attributes are read.
- With `copy_zeros`, a 0 in the shape keeps that length of `x`, as in ONNX.
- `index` keeps its axis, with length 1.

```
"""


def stored_page():
    return (
        STORED_INTRODUCTION + "".join(f"{op.name}({op.signature})\n" for op in plait.operations()) + "```\n"
    )


def promises(page):
    """What files written by that page's version may rely on, and the attributes that they must have."""
    allowed, required = set(), set()
    for name, operands, attributes in re.findall(r"^(\w+)\(([^;]*?)(?:; (.*))?\)$", page, re.MULTILINE):
        allowed.add(f"{name}({operands})")
        for attribute, marks, kind in re.findall(r"(\w+)([?*]*): ([\w|]+)", attributes):
            allowed |= {f"{name} {attribute} {part}" for part in [*marks, *kind.split("|")]}
            required |= set() if "?" in marks else {(name, attribute)}
    return allowed, required


def broken_promises(old_page, new_page):
    (allowed, required), (still_allowed, now_required) = promises(old_page), promises(new_page)
    newly_required = [pair for pair in now_required - required if f"\n{pair[0]}(" in old_page]
    return sorted(allowed - still_allowed) + [
        f"{name} needs {attribute}" for name, attribute in newly_required
    ]


if __name__ == "__main__":
    if broken := broken_promises(STORED_PAGE.read_text(), stored_page()):
        sys.exit(f"older files would no longer load: {', '.join(broken)}")
    STORED_PAGE.write_text(stored_page())
