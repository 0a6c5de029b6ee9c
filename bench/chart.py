"""A run's ratios as bars on a logarithmic scale. Its colours suit light and dark pages alike."""

import math
from html import escape
from typing import Any

LETTER, MARGIN, TOP, LINE = 7, 60, 52, 22
TEXT, FASTER, SLOWER = "#757c85", "#2f8fdd", "#e0732c"


def draw(rows: list[dict[str, Any]], caption: str) -> str:
    """Takes the records of rows that have a ratio."""
    rows = sorted(rows, key=lambda row: -row["ratio"])
    low = min(-1, math.floor(math.log2(rows[-1]["ratio"])))
    high = max(1, math.ceil(math.log2(rows[0]["ratio"])))
    labels = LETTER * max(len(row["title"]) for row in rows) + 20
    width = labels + max(390, 48 * (high - low)) + MARGIN
    bottom = TOP + LINE * len(rows)

    def across(ratio: float) -> float:
        return round(labels + (math.log2(ratio) - low) / (high - low) * (width - labels - MARGIN), 1)

    def text(x: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 8}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT}">',
        f"<title>{escape(caption)}</title>",
        text(width / 2, 18, "middle", caption),
    ]
    for power in range(low, high + 1):
        x = across(2**power)
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="{TEXT}" opacity="{0.2 if power else 1}"/>')
        parts.append(text(x, TOP - 10, "middle", f"{2**power:g}x"))
    for position, row in enumerate(rows):
        y, ratio = TOP + LINE * position, row["ratio"]
        left, right = sorted([across(1), across(ratio)])
        parts += [
            text(labels - 10, y + 15, "end", row["title"]),
            f'<rect x="{left}" y="{y + 3}" width="{max(right - left, 1):.1f}" height="{LINE - 6}" '
            f'fill="{FASTER if ratio >= 1 else SLOWER}"/>',
            text(right + 6, y + 15, "start", f"{ratio:.2f}x"),
        ]
    return "\n".join([*parts, "</svg>\n"])
