"""An SVG chart of each result as a share of its target, on a logarithmic scale."""

import math
from html import escape
from typing import Any

import wording

WIDTH, TOP, STEP = 1100, 62, 22
# Where the target lies, and the pixels for each doubling. The scale ends at a quarter and at four times.
CENTRE, DOUBLING = 560, 70
MET, MISSED, FAINT = "#1f6fb2", "#d1570f", "#57606a"


def place(score: float) -> float:
    return CENTRE + DOUBLING * math.log2(min(max(score, 0.25), 4))


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#1f2328") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def judged(row: dict[str, Any]) -> tuple[float | None, str]:
    """The score, unless the target is nothing at all, and the result in words."""
    if "limit" in row:
        median, unit = row["ours"]["median"], row["ours"]["unit"]
        score = row["limit"] / median if row["limit"] and median else None
        return score, f"{wording.number(median)} {unit}, target {wording.limit(row)}"
    comparison = row["against"]
    words = (
        f"{wording.result(comparison)}{wording.uncertainty(comparison)}, target {wording.target(comparison)}"
    )
    return comparison["score"], words


def svg(rows: list[dict[str, Any]], is_quick: bool) -> str:
    rows = [row for row in rows if row["met"] is not None]
    bottom = TOP + STEP * len(rows)
    title = f"Each result as a share of its target: {sum(row['met'] for row in rows)} of {len(rows)} met"
    parts = [f'<rect width="{WIDTH}" height="{bottom + 12}" fill="#ffffff"/>', text(12, 22, title)]
    if is_quick:
        parts.append(text(WIDTH - 12, 22, wording.NO_MEASUREMENT, "end", MISSED))
    for score, label in (0.25, "1/4"), (0.5, "1/2"), (1, "target"), (2, "2×"), (4, "4×"):
        line = f'x="{place(score):.0f}" y="{TOP - 4}" width="1" height="{bottom - TOP + 6}"'
        parts.append(f'<rect {line} fill="{FAINT if score == 1 else "#d8dee4"}"/>')
        parts.append(text(place(score), TOP - 10, label, "middle", FAINT))
    for index, row in enumerate(rows):
        (share, words), y = judged(row), TOP + STEP * index
        colour, verdict = (MET, "met") if row["met"] else (MISSED, "missed")
        if share is not None:
            left, right = sorted([CENTRE, place(share)])
            bar = f'x="{left:.1f}" y="{y + 4}" width="{max(right - left, 2):.1f}" height="14"'
            parts.append(f'<rect {bar} fill="{colour}"/>')
        parts.append(text(place(0.25) - 10, y + 15, row["work"], "end"))
        parts.append(text(place(4) + 10, y + 15, verdict, colour=colour))
        parts.append(text(place(4) + 62, y + 15, words))
    size = f'width="{WIDTH}" height="{bottom + 12}" viewBox="0 0 {WIDTH} {bottom + 12}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])
