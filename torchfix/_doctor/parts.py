"""Datasets and helpers for jobs. They run on every supported torch."""

import importlib
import os
import signal
import time
import warnings
from contextlib import suppress
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, Dataset

from .harness import TICK, block_with_the_gil

# torch imports this when it sends its first tensor, which takes each worker seconds in 2.2 to 2.4.
with suppress(ImportError):
    importlib.import_module("torch.nested._internal.nested_tensor")


def say(*words: object) -> None:
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def announce(worker_id: int) -> None:
    say("worker", os.getpid())


def wait_for(gate: str = "go") -> None:
    """Until the watcher calls `Job.allow`."""
    while not os.path.exists(gate):
        time.sleep(TICK)


def wait_for_signal() -> None:
    """Python runs the handler of a signal that comes just before a sleep only after that sleep."""
    while True:
        time.sleep(TICK)


def quick(index: int) -> None:
    pass


def blocked(index: int) -> None:
    say("busy", os.getpid())
    time.sleep(600)


def blocked_in_native_code(index: int) -> None:
    """Never returns to Python, holds the GIL, and is deaf to SIGTERM, as some decoders are."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    block_with_the_gil(lambda: say("busy", os.getpid()))


class Samples(Dataset):  # type: ignore[misc]
    """Sample i is a tensor that holds i. From index `first` on, loading it calls `work`."""

    def __init__(self, size: int = 10000, work: Callable[[int], None] = quick, first: int = 0):
        self.size, self.work, self.first = size, work, first

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        if index >= self.first:
            self.work(index)
        return torch.full((4,), float(index))


class Records(Samples):
    """A batch of 32 has many tensors, a large one, and a pickle that a socket cannot hold."""

    def __getitem__(self, index: int) -> Any:
        labels = {f"label {n}": torch.full((3,), float(index + n)) for n in range(20)}
        texts = {"path": f"/data/train/{index:05}.jpeg", "caption": f"{index:10}" * 1000}
        return {"image": torch.full((3, 64, 64), float(index)), **labels, **texts}


def are_equal(one: Any, other: Any) -> bool:
    """For two batches of `Records`."""
    pairs = ((one[key], other[key]) for key in other)
    return all(a.equal(b) if torch.is_tensor(a) else a == b for a, b in pairs)


def ignore_hardware_warnings() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create|CUDA initialization")


def loader(dataset: Any, **options: Any) -> Any:
    ignore_hardware_warnings()
    return DataLoader(dataset, **{"num_workers": 2, "worker_init_fn": announce, **options})


def index_of(batch: Any) -> int:
    return int(batch.view(-1)[0])
