"""Measure how many misspelt attributes of our own objects mypy notices. It takes some minutes.

An attribute is ours if a class of the package defines its name. That also takes in a few uses on
other objects, such as a socket's `close`. Each round misspells one use in every function.
"""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Dict, Iterator, List, Set

ROOT = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]


def defined(tree: ast.AST) -> Iterator[str]:
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for member in kind.body:
            if isinstance(member, ast.FunctionDef):
                yield member.name
            else:
                yield from (node.id for node in _stored(member) if isinstance(node, ast.Name))
        for node in _stored(kind):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
                yield node.attr


def _stored(tree: ast.AST) -> Iterator[ast.AST]:
    return (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))


def uses(tree: ast.Module, ours: Set[str]) -> Iterator[List[ast.Attribute]]:
    """For each function, its reads of our attributes, other than a module's."""
    imports = (node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom)))
    names = {alias.name.partition(".")[0] for node in imports for alias in node.names}
    modules = {name for name in names if name.islower()} - {"deferral"}
    for top in tree.body:
        for function in top.body if isinstance(top, ast.ClassDef) else [top]:
            found = (node for node in ast.walk(function) if isinstance(node, ast.Attribute))
            reads = (node for node in found if isinstance(node.ctx, ast.Load) and node.attr in ours)
            yield [node for node in reads if getattr(node.value, "id", "") not in modules]


def main() -> None:
    sources = {path.relative_to(ROOT): path.read_bytes() for path in ROOT.glob("torchfix/**/*.py")}
    trees = {path: ast.parse(source) for path, source in sources.items()}
    ours = {name for tree in trees.values() for name in defined(tree) if not name.endswith("__")}
    rounds: Dict[int, Dict[Path, List[ast.Attribute]]] = {}
    for path, tree in trees.items():
        for function in uses(tree, ours):
            for number, node in enumerate(function):
                rounds.setdefault(number, {}).setdefault(path, []).append(node)
    total, missed = 0, []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("setup.cfg", "_torchfix_entry.py"):
            shutil.copy(ROOT / name, folder)
        for changes in rounds.values():
            marks = {}
            for path, source in sources.items():
                lines = source.split(b"\n")
                for node in changes.get(path, ()):
                    mark = f"{node.attr}_typo{len(marks)}x"
                    marks[mark] = f"{path}:{node.end_lineno}: {node.attr}"
                    line, end = lines[node.end_lineno - 1], node.end_col_offset
                    lines[node.end_lineno - 1] = (
                        line[: end - len(node.attr)] + mark.encode() + line[end:]
                    )
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(b"\n".join(lines))
            output = subprocess.run(["mypy"], cwd=folder, capture_output=True, text=True).stdout
            noticed = set(re.findall(r"\w+_typo\d+x", output))
            total += len(marks)
            missed += [place for mark, place in marks.items() if mark not in noticed]
    print(*sorted(missed), f"mypy noticed {total - len(missed)} of {total}.", sep="\n")


if __name__ == "__main__":
    main()
