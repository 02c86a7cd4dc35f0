"""The generated parts of the manual."""

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import List

ROOT = Path(__file__).resolve().parents[1]
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end generated -->)", re.S)
_WHEN = {
    "import": "When the framework is imported",
    "load": "At the first loader with workers",
    "each": "At each loader with workers",
    "instance": "On the objects that an iterator makes",
    "worker": "In a worker alone",
}
_WORDS = ("gate", "reset", "shutdown", "context_global", "register_pids", "pin_loop")


def with_generated(page: Path, text: str) -> str:
    """The page, with this text between its two marks."""
    return _GENERATED.sub(lambda _: text, page.read_text(encoding="utf-8"))


def patches() -> str:
    """The table of patches, and what its words in braces are in each layout."""
    sys.path.append(str(ROOT))
    rows, lines = import_module("torchfix._patching.table").ROWS, []
    for when, title in _WHEN.items():
        lines += [f"### {title}\n", "| Name | Purpose | Code |", "|---|---|---|"]
        for row in (row for row in rows if row.when == when):
            names = ", ".join(f"`{name.replace(':', '.')}`" for name in row.name.split())
            module, _, function = row.made_by.partition(":")
            code = f"[`{function}`](../torchfix/{module.replace('.', '/')}.py)"
            lines.append(_row([f"{names} ({row.only})" if row.only else names, row.purpose, code]))
        lines.append("")
    lines += ["### The words in braces\n", _row(["Layout", *_WORDS]), "|---" * 7 + "|"]
    for framework in ("torch", "torchdata", "mxnet"):
        for layout in import_module(f"torchfix._adapters.{framework}").ADAPTERS:
            unused = ("shutdown",) if layout.is_pooled else ()
            values = [word not in unused and getattr(layout, word) for word in _WORDS]
            lines.append(_row([layout.name, *(f"`{value}`" if value else "" for value in values)]))
    return "\n".join([*lines, ""])


def _row(cells: List[str]) -> str:
    return f"| {' | '.join(cells)} |"
