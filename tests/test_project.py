"""The example, and the files that derive from compat_matrix.yaml."""

import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch

import torchfix

ROOT = Path(__file__).resolve().parents[1]
MATRIX = runpy.run_path(str(ROOT / "tools" / "matrix.py"))


@pytest.mark.once
def test_generated_files_are_current():
    for path, text in MATRIX["derived"]().items():
        assert path.read_text(encoding="utf-8") == text, "run ./dev generate"


def test_this_torch_has_the_layout_that_the_matrix_gives_it():
    matrix, row = MATRIX["load"](), "torch-" + torch.__version__.partition("+")[0]
    if row not in matrix["rows"]:
        pytest.skip("not a row")
    assert torchfix.status()["frameworks"]["torch"]["layout"] == MATRIX["layout_of"](matrix, row)


@pytest.mark.once
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_example_stops_cleanly(execute, name):
    job = execute(sys.executable, ROOT / "examples" / "train.py")
    job.wait_for("epoch", 2, limit=90)
    job.signal_group(getattr(signal, name))
    if name == "SIGINT":
        job.finish_interrupted()
    else:
        job.finish()
        assert torch.load(str(job.folder / "checkpoint.pt"))["step"] >= 16
