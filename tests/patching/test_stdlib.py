"""Promise 12 on a Python that lacks a private name of multiprocessing."""

import multiprocessing
import os
import re
import shutil
import sys
import threading
import warnings
from pathlib import Path

import pytest
from support import LONG, first, job

import torchfix
from torchfix._base import stdlib
from torchfix._doctor.parts import loader

NAMES = [
    (place, name)
    for table in (stdlib.ATTRIBUTES, stdlib.MENTIONS)
    for place, names in table.items()
    for name in names.split()
]
PROBE = "from torchfix._base import stdlib; print('missing', stdlib.missing())"
PROGRAM = """
import torchfix
from torch.utils.data import DataLoader
for _ in range(2):
    batches = iter(DataLoader(range(5), num_workers=2, collate_fn=sum))
    print("got", list(batches), hasattr(batches, "_torchfix"))
"""


def library_without(name, folder):
    """A copy of the standard library's modules that work as before, with that name changed."""
    shutil.copytree(
        str(Path(multiprocessing.__file__).parent),
        str(folder / "multiprocessing"),
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    shutil.copy(threading.__file__, str(folder))
    pattern = r"(?<=\.)_thread\b" if name == "_thread" else rf"(?<![\w-]){name}(?![\w-])"
    for path in folder.rglob("*.py"):
        text = re.sub(pattern, f"{name}2", path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8")
    return f"{folder}{os.pathsep}{Path(torchfix.__file__).parents[1]}"


def test_this_python_has_them_all():
    assert stdlib.missing() is None


@pytest.mark.once
@pytest.mark.parametrize("name", sorted({name for _, name in NAMES}))
def test_the_probe_notices_each_one_that_is_renamed(execute, tmp_path, name):
    job = execute(sys.executable, "-Sc", PROBE, PYTHONPATH=library_without(name, tmp_path))
    job.finish()
    assert job.wait_for("missing").startswith(f"{name} in ")


@pytest.mark.once
def test_a_whole_program_on_such_a_python(execute, tmp_path):
    job = execute(sys.executable, "-c", PROGRAM, PYTHONPATH=library_without("_popen", tmp_path))
    job.finish(limit=LONG)
    assert job.said("got") == ["[0, 1, 2, 3, 4] False"] * 2
    assert job.stderr.count("keeps its stock DataLoader: this Python has no _popen in") == 1


@pytest.mark.once
@job(start_method="fork")
@pytest.mark.parametrize("place, name", NAMES)
def test_each_missing_one_gives_one_warning_and_stock_loaders(place, name):
    # Stock torch needs these names, so in this process they are hidden from the probe alone.
    module, _, kind = place.partition(":")
    real = __import__(module, fromlist=["_"])
    real, mentioned = getattr(real, kind) if kind else real, stdlib._mentioned
    stdlib.dir = lambda owner: set(dir(owner)) - ({name} if owner is real else set())
    stdlib._mentioned = lambda owner: set(mentioned(owner)) - ({name} if owner is real else set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            batches = iter(loader(range(3), collate_fn=first, num_workers=1))
            assert list(batches) == [0, 1, 2] and not hasattr(batches, "_torchfix")
    reason = torchfix.status()["frameworks"]["torch"]["reason"]
    assert reason == f"this Python has no {name} in {place.replace(':', '.')}"
    told = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert len(told) == 1 and told[0].endswith(reason)
