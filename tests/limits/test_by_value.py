"""Lambdas, local classes and a notebook's classes reach a worker that is not forked."""

import collections
import enum
import functools
import os
import sys
import threading

import numpy
import pytest
import torch
from support import LONG, PICKLING, Calls, allow, by_value, first, fix, job, parity, results

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

pytestmark = [by_value]


@fix("spawning")
@job(LONG, start_method=PICKLING)
def test_local_code_runs_in_a_worker_and_its_instances_come_back():
    import dataclasses

    @dataclasses.dataclass
    class Sample:
        value: int
        label: object

        def doubled(self):
            return 2 * self.value

    class Label(enum.Enum):
        CAT = 1

    class Unreadable(LookupError):
        pass

    @functools.lru_cache(maxsize=None)
    def triangle(number):
        return number and number + triangle(number - 1)

    class Local(Samples):
        @functools.cached_property
        def offset(self):
            return triangle(self.module.add(*self.keys))

        def __getitem__(self, index):
            parts.wait_for()
            if index:
                raise Unreadable("corrupt")
            return Sample(int(self.table[0]) + self.offset, Label.CAT)

    dataset, method = Local(2), Sample.doubled
    dataset.table, dataset.module, dataset.keys = torch.zeros(1), numpy, {1: 0, 2: 0}.keys()
    Batch = collections.namedtuple("Batch", "sample started")
    started = []
    batches = iter(
        loader(
            dataset,
            num_workers=1,
            worker_init_fn=lambda number: started.append(number),
            collate_fn=lambda samples: Batch(samples[0], started),
        )
    )
    dataset.table[0] = 10  # The tensor is shared, as on stock.
    allow()
    batch = next(batches)
    assert type(batch) is Batch and batch == (Sample(16, Label.CAT), [0])
    assert Sample.doubled is method
    with pytest.raises(Unreadable, match="corrupt"):
        next(batches)


def loaded_modules(index):
    return "cloudpickle" in sys.modules


@parity(LONG, start_method=PICKLING)
def test_cloudpickle_is_not_imported_for_what_pickle_takes():
    dataset = Calls(1, loaded_modules)
    dataset.others = type(None), type(...), len, collections.OrderedDict(a=1), Samples.__len__
    say(list(loader(dataset, num_workers=1, collate_fn=first)), loaded_modules(0))


@job(LONG, start_method=PICKLING)
def test_what_cloudpickle_would_alter_is_an_error():
    parts.warnings.simplefilter("ignore")  # From 2.10, torch warns as well.
    with open("out") as file, pytest.raises(TypeError, match="<variable file>, of type _io.Text"):
        results(lambda index: file.readline())
    view = memoryview(bytes(8)).cast("d")
    with pytest.raises(TypeError, match="<variable view>, of type memoryview"):
        results(lambda index: view[0])
    lock = threading.Lock()

    class Local:
        def __call__(self, index):
            return lock.locked()

    with pytest.raises(TypeError, match=r"dataset\.function\.__call__\.<variable lock>, of type"):
        results(Local())


SCRIPT = """
import torchfix, collections, os, threading
from torch.utils.data import DataLoader

LOCK, IMPORTER, SCALE, WORKER = threading.Lock(), os.getpid(), 1, None

class Imported:
    def __len__(self): return 1
    def __getitem__(self, index):
        with LOCK:
            return IMPORTER == os.getpid()

def start(number):
    global WORKER
    WORKER = number

if __name__ == "__main__":
    SCALE, Batch = 3, collections.namedtuple("Batch", "is_imported scale worker")

    def collate(samples):
        return Batch(samples[0], SCALE, WORKER)

    (batch,) = DataLoader(Imported(), num_workers=1, collate_fn=collate, worker_init_fn=start)
    print("batch", type(batch) is Batch, *batch)
"""


@fix("spawning")
@pytest.mark.once
def test_a_script_sends_only_what_its_main_block_defines(execute, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    job = execute(sys.executable, tmp_path / "train.py", TORCHFIX_START_METHOD="spawn")
    job.finish(limit=LONG)
    assert job.said("batch") == ["True True 3 0"]


NOTEBOOK = """
import torchfix, gc
from torch.utils.data import DataLoader

SCALE = 3
class Sample:
    def __init__(self, value): self.value = value
class Data:
    def __len__(self): return 2
    def __getitem__(self, index): return Sample(index * SCALE)

batches = iter(DataLoader(Data(), num_workers=1, collate_fn=list))
print("first", type(next(batches)[0]) is Sample)
class Sample:  # The cell runs again.
    pass
gc.collect()
print("second", next(batches)[0].value)
"""
PIPE = "import subprocess, sys; sys.exit(subprocess.run([sys.executable], input={!r}).returncode)"


@fix("spawning")
@pytest.mark.once
@pytest.mark.parametrize("way", ["prompt", "pipe", "package"])
def test_a_main_module_that_no_worker_runs(execute, tmp_path, way):
    (tmp_path / "__main__.py").write_text(NOTEBOOK)
    ways = {"prompt": ["-c", NOTEBOOK], "pipe": ["-c", PIPE.format(NOTEBOOK.encode())]}
    method = PICKLING if way == "pipe" else "spawn"
    job = execute(sys.executable, *ways.get(way, [tmp_path]), TORCHFIX_START_METHOD=method)
    job.finish(limit=LONG)
    assert (job.said("first"), job.said("second")) == (["True"], ["3"])


@job(LONG, start_method=PICKLING)
def test_without_cloudpickle_the_error_is_stocks_with_the_cure():
    parts.warnings.simplefilter("ignore")
    sys.modules["cloudpickle"] = None
    with pytest.raises(Exception, match="(?s)local object.*collate_fn, of type.*cloudpickle"):
        iter(loader([os.getpid()], collate_fn=lambda samples: samples))
