"""Datasets and helpers for jobs. They run on every supported torch."""

import ctypes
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


def _ignore_hardware_warnings() -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create|CUDA initialization")


def loader(dataset: Any, **options: Any) -> Any:
    _ignore_hardware_warnings()
    return DataLoader(dataset, **{"num_workers": 2, "worker_init_fn": announce, **options})


def index_of(batch: Any) -> int:
    return int(batch.view(-1)[0])


def mount_shared_memory(megabytes: int) -> bool:
    """Give this process and its children a /dev/shm of their own. False if that is not allowed."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_mounts, new_users, recursive_private = 0x20000, 0x10000000, 0x44000
    if libc.unshare(new_mounts):
        if libc.unshare(new_users | new_mounts):
            return False
        for name, text in (("setgroups", "deny"), ("uid_map", user), ("gid_map", group)):
            with suppress(OSError), open(f"/proc/self/{name}", "w") as file:
                file.write(text if isinstance(text, str) else f"{text} {text} 1")
    if libc.mount(None, b"/", None, ctypes.c_ulong(recursive_private), None):
        return False  # The new mount could otherwise show outside.
    size = f"size={megabytes}m".encode()
    return not libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), size)


def allow_pinning() -> None:
    """Without a GPU, stand in for the device calls alone, so that the real pin thread runs."""
    _ignore_hardware_warnings()
    if torch.cuda.is_available():
        return
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self.clone()
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = lambda device: None
    if hasattr(torch, "accelerator"):
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda *args, **kwargs: torch.device("cuda")
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda device: None
