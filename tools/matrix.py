"""Read compat_matrix.yaml, record results in it, and write every generated file."""

import json
import re
import sys
from pathlib import Path
from typing import Any, Dict, Tuple

import pages
import yaml

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "compat_matrix.yaml"


def load() -> Dict[str, Any]:
    return yaml.safe_load(SOURCE.read_text(encoding="utf-8"))


def runnable() -> Dict[str, Any]:
    return {name: row for name, row in load()["rows"].items() if "python" in row}


def record(row: str, result: Dict[str, Any]) -> None:
    import fcntl  # The tests also import this module on Windows.

    with open(str(SOURCE), "r+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # rows may run side by side
        text = file.read()
        matrix = yaml.safe_load(text)
        results = {**(matrix["results"] or {}), row: result}
        lines = [f"  {n}: {json.dumps(results[n])}\n" for n in matrix["rows"] if n in results]
        file.seek(0)
        file.write(text[: text.index("\nresults:")] + "\nresults:\n" + "".join(lines))
        file.truncate()
        file.flush()
        generate()


def layout_of(matrix: Dict[str, Any], row: str) -> str:
    def release(version: str) -> Tuple[int, ...]:
        return tuple(map(int, version.split(".")[:2]))

    package, version = row.split("-")[:2]
    return next(
        name
        for name, (first, last) in matrix["layouts"].items()
        if name.startswith(package + "-") and release(first) <= release(version) <= release(last)
    )


def derived() -> Dict[Path, str]:
    """Each generated file, with the text that it should have."""
    matrix, page = load(), ROOT / "docs" / "compatibility.md"
    layouts = "".join(f'    "{n}": ("{a}", "{b}"),\n' for n, (a, b) in matrix["layouts"].items())
    module = ROOT / "torchfix" / "_adapters" / "__init__.py"
    source = module.read_text(encoding="utf-8")
    return {
        module: re.sub(r"(?s)(?<=\nLAYOUTS = \{\n).*?(?=\})", layouts, source),
        page: pages.with_generated(page, _table(matrix)),
    }


def _table(matrix: Dict[str, Any]) -> str:
    lines = ["| Release | Python | Tests passed | Run on |", "|---|---|---|---|"]
    notes, faults = [], {}
    for name, row in matrix["rows"].items():
        result, title = (matrix["results"] or {}).get(name), " ".join(name.split("-")[:2])
        host = "Wine" if "wine" in row else "gVisor" if "gvisor" in row else ""
        title += f", under {host}" if host else ""
        if "note" in row:
            notes.append(f"- **{title}.** {row['note']}")
        elif result is None:
            lines.append(f"| {title} | {row['python']} | **not run** | |")
        else:
            failed = f", **{result['failed']} failed**" if result["failed"] else ""
            failed += ", **`doctor` fails**" if result.get("doctor") == "FAILS" else ""
            cells = [title, row["python"], f"{result['passed']}{failed}", result["date"]]
            lines.append(f"| {' | '.join(cells)} |")
            if "stock_fails" in result:
                faults.setdefault(", ".join(result["stock_fails"]), []).append(title)
    commonest = max(faults, key=lambda names: len(faults[names]))
    others = (f" On {' and '.join(t)} it fails {n}." for n, t in faults.items() if n != commonest)
    notes.append(
        f"- **Of `doctor`'s experiments,** stock torch fails {commonest}.{''.join(others)}"
    )
    frameworks = matrix["frameworks"]
    versions = ", ".join(f"{name} {version}" for name, version in frameworks["versions"].items())
    notes.append(f"- **Frameworks,** on {frameworks['row'].replace('-', ' ')}: {versions}.")
    return "\n".join([*lines, "", *notes, ""])


def _conda(python: str) -> str:
    return f"python-freethreading={python[:-1]}" if python.endswith("t") else f"python={python}"


def generate() -> None:
    for path, text in derived().items():
        if path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1:] == ["--jobs"]:  # for GitHub Actions
        native = {n: row for n, row in runnable().items() if not {"wine", "gvisor"} & {*row}}
        print(json.dumps([{"row": n, "conda": _conda(row["python"])} for n, row in native.items()]))
    elif sys.argv[1:] == ["--ci"]:
        print(*(name for name, row in runnable().items() if row.get("ci")))
    else:
        generate()
