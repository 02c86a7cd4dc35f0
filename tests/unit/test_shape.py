"""The rules in docs/architecture.md, checked against the source."""

import ast
import re
from pathlib import Path

import pytest

from torchfix._base import stdlib

PACKAGE = Path(__file__).resolve().parents[2] / "torchfix"
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}
# A folder may import those after it.
ORDER = "__init__ cli doctor status patching adapters caller supervisor worker reports group"
ORDER = [name.strip("_") for name in f"{ORDER} channel contract base".split()]
WRITERS = {
    "lifecycle": ["_group/lifecycle.py"],
    "traffic": ["_group/group.py"],
    "config": [],
    "pin": ["_caller/pin.py"],
    "call": ["_caller/calls.py", "_caller/launch.py", "_reports/events.py"],
    "header": [
        *("_caller/calls.py", "_caller/pin.py", "_supervisor/supervisor.py"),
        *("_group/group.py", "_channel/status.py"),
    ],
    "group": ["_caller/calls.py"],
    "worker": [],
    "supervisor": [],
}


def nodes(kind):
    everything = ((file, node) for file, tree in TREES.items() for node in ast.walk(tree))
    return [(file, node) for file, node in everything if isinstance(node, kind)]


def imports():
    """Each file, with the path of each module of ours that it imports."""
    modules = {re.sub(r"(/?__init__)?\.py$", "", file) for file in TREES}
    for file, node in nodes(ast.ImportFrom):
        if node.level:
            base = [*file.split("/")[: -node.level], *filter(None, (node.module or "").split("."))]
            for alias in node.names:
                inner = "/".join([*base, alias.name])
                yield file, inner if inner in modules else "/".join(base)


def test_imports_point_down():
    def rank(path):
        return ORDER.index(re.sub(r"\.py$", "", path.partition("/")[0]).strip("_"))

    edges = set(imports())
    assert len(edges) > 50
    assert [edge for edge in edges if rank(edge[1]) < rank(edge[0])] == []


def test_no_two_modules_of_the_core_import_each_other():
    """An adapter's package loads its own modules late, and those import the package."""
    edges = {(file[:-3], module) for file, module in imports() if "__init__" not in file}
    while edges:
        leaves = {module for _, module in edges} - {file for file, _ in edges}
        assert leaves, sorted(edges)
        edges = {edge for edge in edges if edge[1] not in leaves}


def test_a_worker_imports_nothing_of_the_main_processs_state():
    used = {module for file, module in imports() if file.startswith("_worker/")}
    assert {each for each in used if each.startswith(("_reports", "_group"))} == {"_reports/facts"}


def test_each_module_of_the_runtime_says_where_it_runs():
    runtime = {f: tree for f, tree in TREES.items() if not f.startswith(("_cli/", "_doctor/"))}
    with_code = {file: tree for file, tree in runtime.items() if len(tree.body) > 1}
    assert [file for file, tree in with_code.items() if "Runs " not in ast.get_docstring(tree)] == [
        "__init__.py"
    ]


@pytest.mark.parametrize("holder", WRITERS)
def test_only_its_writer_assigns_to_a_piece_of_state(holder):
    def holder_of(node):
        return getattr(node.value, "id", None) or getattr(node.value, "attr", "").lstrip("_")

    stores = [each for each in nodes(ast.Attribute) if isinstance(each[1].ctx, ast.Store)]
    files = {file for file, node in stores if holder_of(node) == holder}
    assert files <= set(WRITERS[holder])


def test_only_one_module_spells_the_private_names_of_multiprocessing():
    probed = " ".join([*stdlib.ATTRIBUTES.values(), *stdlib.MENTIONS.values()]).split()
    private = {name for name in probed if name.startswith("_") or name[0].isupper()}
    spelt = {
        (file, node.attr)
        for file, node in nodes(ast.Attribute)
        if node.attr in private and getattr(node.value, "id", "") not in ("self", "stdlib")
    }
    assert {file for file, _ in spelt} == {"_base/stdlib.py"}


@pytest.mark.posix("the names of fork servers")
def test_that_module_probes_each_private_name_that_it_uses():
    probed = " ".join([*stdlib.ATTRIBUTES.values(), *stdlib.MENTIONS.values()]).split()
    source = (PACKAGE / "_base" / "stdlib.py").read_text(encoding="utf-8")
    used = set(re.findall(r'(?:(?<!self)\.|")(_[A-Za-z]\w+)', source))
    assert len(used) > 10 and used - {"_forkserver_pid"} <= set(probed)  # On 3.6, that is optional.
