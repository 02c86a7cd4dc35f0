"""Turn the benchmark's figures into its table and its chart."""

import json
import math
import random
from pathlib import Path
from statistics import median
from typing import Any, Dict, List, Optional, Sequence, Tuple

from tools.pages import with_generated

ROOT = Path(__file__).resolve().parents[1]
RUNS = ROOT / "build" / "benchmark"  # the latest run on each torch
HEADER = (
    "| Measure | Stock | torchfix | Ratio | SPDL | Control | Target | |\n"
    "|---|--:|--:|---|---|---|---|---|"
)
Interval = Tuple[float, float, float]


def ratio(result: Dict[str, Any], side: str) -> Optional[Interval]:
    """The median of the rounds' ratios to stock, between the ends of its 95 % interval."""
    values = [*result["stock"], *result[side]]
    is_compared = result["unit"] in ("s", "/s") or result["ratio"] or result["extra"]
    if not (result[side] and is_compared and all(1e-5 < v < math.inf for v in values)):
        return None
    ratios = [ours / stock for ours, stock in zip(result[side], result["stock"])]
    rng = random.Random(0)
    medians = sorted(median(rng.choices(ratios, k=len(ratios))) for _ in range(2000))
    return medians[50], median(ratios), medians[-51]


def _amount(value: float, result: Dict[str, Any]) -> str:
    if value == math.inf:
        return f"over {result['endless']:g} s"
    if result["unit"] == "B":
        return f"{value / 1e6:.1f} MB"
    if result["unit"] == "s":
        return f"{value:.3g} s" if value >= 1 else f"{round(value * 1e3, 3):.3g} ms"
    return f"{value:.0f}"


def _judge(result: Dict[str, Any]) -> Tuple[str, str]:
    stock, ours, interval = (
        median(result["stock"]),
        median(result["patched"]),
        ratio(result, "patched"),
    )
    if result["ratio"] is not None and interval:
        target, (low, _, high) = result["ratio"], interval
        return (
            f"≤ {target:g}×",
            "met" if high <= target else "**missed**" if low > target else "unclear",
        )
    if result["ratio"] is not None and stock == math.inf:
        return f"≤ {result['ratio']:g}×", "met" if ours < math.inf else "unclear"
    for key, sign, base in (("extra", "+", stock), ("limit", "", 0)):
        if result[key] is not None:
            met = ours <= base + result[key]
            return f"≤ {sign}{_amount(result[key], result)}", "met" if met else "**missed**"
    return "", ""


def row(result: Dict[str, Any]) -> str:
    cells = [result["title"], *(_amount(median(result[s]), result) for s in ("stock", "patched"))]
    for interval in (ratio(result, side) for side in ("patched", "spdl", "control")):
        form = "{1:.2f} ({0:.2f}–{2:.2f})" if len(result["stock"]) > 1 else "{1:.2f}"
        cells.append(form.format(*interval) if interval else "")
    return f"| {' | '.join([*cells, *_judge(result)])} |"


def _summary(result: Dict[str, Any]) -> str:
    """The ratio, or else our own figure, and whether that misses its target."""
    interval, verdict = ratio(result, "patched"), _judge(result)[1]
    value = f"{interval[1]:.2f}" if interval else _amount(median(result["patched"]), result)
    return value if verdict in ("", "met") else f"{value}, {verdict}"


def _chart(runs: Sequence[Dict[str, Any]]) -> str:
    def x(value: float) -> str:
        return f"{250 + 300 * min(value, 1.5):.1f}"

    titles = [
        r["title"]
        for r in runs[0]["results"]
        if r["unit"] == "s" and r["ratio"] and ratio(r, "patched")
    ]
    bottom = 50 + 36 * len(titles)
    shapes: List[str] = []
    for tick in (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5):
        colour, label = ("#333", "stock") if tick == 1 else ("#ddd", f"{tick:g}×")
        shapes.append(f'<path d="M{x(tick)} 44V{bottom}" stroke="{colour}"/>')
        shapes.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{label}</text>')
    for line, title in enumerate(titles):
        shapes.append(f'<text x="10" y="{72 + 36 * line}">{title.replace("`", "")}</text>')
    for number, (run, colour) in enumerate(zip(runs, ("#e69f00", "#0072b2", "#009e73"))):
        name = run["title"].partition(",")[0]
        shapes.append(f'<text x="{480 + 110 * number}" y="24" fill="{colour}">■ {name}</text>')
        for result in run["results"]:
            interval = ratio(result, "patched")
            if result["title"] in titles and interval:
                y = 62 + 36 * titles.index(result["title"]) + 12 * number
                low, middle, high = map(x, interval)
                shapes.append(f'<path d="M250 {y}H{middle}" stroke="{colour}" stroke-width="10"/>')
                shapes.append(f'<path d="M{low} {y}H{high}" stroke="#000" stroke-width="1.5"/>')
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="730" height="{bottom + 30}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            '<text x="10" y="24" font-weight="bold">Time with torchfix, against stock '
            "(shorter is better)</text>",
            *shapes,
            "</svg>\n",
        ]
    )


def write_docs() -> None:
    """The newest torch gets the whole table. Each older one adds a column, with its result."""
    paths = sorted(RUNS.glob("*.json"), key=lambda path: [*map(int, path.stem.split("."))])
    newest, *older = runs = [json.loads(path.read_text()) for path in reversed(paths)]
    lines = [*HEADER.split("\n"), *map(row, newest["results"])]
    for run in older:
        cells = {result["name"]: _summary(result) for result in run["results"]}
        column = [run["title"].rpartition(",")[0], "---"]
        column += [cells.get(result["name"], "") for result in newest["results"]]
        lines = [f"{line} {cell} |" for line, cell in zip(lines, column)]
    page = ROOT / "docs" / "benchmark.md"
    text = "\n".join([f"## {newest['title']}\n", *lines, "\n"])
    page.write_text(with_generated(page, text), encoding="utf-8")
    page.with_suffix(".svg").write_text(_chart(runs), encoding="utf-8")
