"""Memory that the main process shares with one loader's workers: their states and their stacks.

It has no lock, because a killed worker would keep it. Each word has one writer. It is a file with
no name, so that nothing can sweep it away and no death can leave it behind.
"""

import mmap
import os
import tempfile
from multiprocessing import reduction
from typing import Any, Callable, NamedTuple, Tuple

from . import files

# A worker's row. The main process writes the first two words, and the worker the others.
STOP = 0  # 1: end after the sample in hand
ORDER = 1  # UNWIND, or a signal to die of
STATE = 2
BATCH = 3  # the number of the batch in hand
POSITION = 4  # which of its samples is in hand, or -1 if that is not known
FOLLOWS = 5  # a bit for each signal that the worker leaves to the main process
HELPER = 6  # the kernel's id of the worker's helper thread
DUMPS = 7  # how many requests for a stack that thread has answered
OWN_SIGINTS = 8  # how many the worker has sent to itself
PINGS = 9  # how many pings its helper thread has answered
TAKEN = 10  # how many messages it has taken off its socket
PUT = 11  # how many it has handed to its sender
_ROW_BYTES = 128
_DUMP_BYTES = 1 << 20  # for each worker, after the rows. Only what is written takes room.

UNWIND = -1
STARTING, UNPICKLING, GUARDED, INITIALIZING, IDLE, LOADING, SENDING, LEAVING, DONE = range(9)

# A worker sends the main process the number of each signal that it gets, as one byte.
CONFIRMED = 0x80  # added when our own handler has run, and so no handler of the dataset's

_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)


class _File:
    """One opening of the file, with a position of its own. It pickles, for a spawned worker."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self._path = descriptor, path

    def __reduce__(self) -> Tuple[Any, ...]:
        if os.name == "posix":
            return _received, (reduction.DupFd(self.descriptor),)
        return _opened, (self._path,)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


def _opened(path: str) -> _File:
    return _File(os.open(path, _FLAGS), path)


def _received(duplicate: Any) -> _File:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return _File(descriptor, "")


class Slot(NamedTuple):
    """A worker's way to the board."""

    file: _File
    number: int
    workers: int

    def row(self) -> Any:
        return _row(mmap.mmap(self.file.descriptor, self.workers * _ROW_BYTES), self.number)

    def rewind(self) -> int:
        """The descriptor for faulthandler, at the start of this worker's part of the file."""
        os.lseek(self.file.descriptor, _dump_start(self.number, self.workers), os.SEEK_SET)
        return self.file.descriptor


class Board:
    def __init__(self, workers: int) -> None:
        descriptor, path = tempfile.mkstemp(prefix="torchfix-", dir=files.shared_folder())
        os.close(descriptor)
        try:
            self._file, *self._unclaimed = (_opened(path) for _ in range(workers + 1))
        finally:
            if os.name == "posix":  # Windows removes it when the last opening is closed
                os.unlink(path)
        self._workers = workers
        # Write the rows now: once shared memory is full, a first touch of a page is a SIGBUS.
        os.write(self._file.descriptor, bytes(workers * _ROW_BYTES))
        self._memory = mmap.mmap(self._file.descriptor, workers * _ROW_BYTES)

    def row(self, worker: int) -> Any:
        return _row(self._memory, worker)

    def claim(self, worker: int) -> Slot:
        return Slot(self._unclaimed.pop(), worker, self._workers)

    def forget_unclaimed(self) -> None:
        self._unclaimed.clear()

    def dump(self, worker: int) -> str:
        """What faulthandler has written in this worker since `clear_dump`."""
        return self._read_dump(worker).replace(b"\0", b"").decode(errors="replace")

    def clear_dump(self, worker: int) -> None:
        used = len(self._read_dump(worker).rstrip(b"\0"))
        self._seek_dump(worker)
        os.write(self._file.descriptor, bytes(used))

    def _read_dump(self, worker: int) -> bytes:
        self._seek_dump(worker)
        return os.read(self._file.descriptor, _DUMP_BYTES)

    def _seek_dump(self, worker: int) -> None:
        os.lseek(self._file.descriptor, _dump_start(worker, self._workers), os.SEEK_SET)


def _row(memory: mmap.mmap, worker: int) -> Any:
    return memoryview(memory)[worker * _ROW_BYTES : (worker + 1) * _ROW_BYTES].cast("q")


def _dump_start(worker: int, workers: int) -> int:
    return workers * _ROW_BYTES + worker * _DUMP_BYTES
