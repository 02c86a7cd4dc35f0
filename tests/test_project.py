"""The example, and the generated files."""

import importlib
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from support import LONG

import torchfix

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def matrix(monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "tools"))
    return importlib.import_module("matrix")


@pytest.mark.once
def test_generated_files_are_current(matrix):
    for path, text in matrix.derived().items():
        assert path.read_text(encoding="utf-8") == text, "run ./dev generate"


@pytest.mark.once
def test_each_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = [
        (page.parent / path if path else page, anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 20
    assert [(to, at) for to, at in links if not to.exists() or (at and at not in anchors(to))] == []


def test_this_torch_has_the_layout_that_the_matrix_gives_it(matrix):
    data, row = matrix.load(), "torch-" + torch.__version__.partition("+")[0]
    if row not in data["rows"]:
        pytest.skip("not a row")
    assert torchfix.status()["frameworks"]["torch"]["layout"] == matrix.layout_of(data, row)


@pytest.mark.once
@pytest.mark.parametrize(
    "name", ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.posix("SIGTERM"))]
)
def test_the_example_stops_cleanly(execute, name):
    job = execute(sys.executable, ROOT / "examples" / "train.py")
    job.wait_for("epoch", 2, limit=LONG)
    job.signal_group(getattr(signal, name))
    if name == "SIGINT":
        job.finish_interrupted()
    else:
        job.finish()
        assert torch.load(str(job.folder / "checkpoint.pt"))["step"] >= 16
