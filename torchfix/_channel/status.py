"""Memory that the main process shares with one loader's workers: their status and their stacks.

It has no lock, because a killed worker would keep it. Each word has one writing process. The memory
is a file with no name, so that nothing can sweep it away and no death can leave it behind.
"""

import ctypes
import mmap
import os
import tempfile
from typing import TYPE_CHECKING, Callable, NamedTuple, Optional, Tuple

from .._base import stdlib
from . import files
from .descriptors import Duplicate

STARTING, UNPICKLING, GUARDED, INITIALIZING, IDLE, LOADING, SENDING, LEAVING, DONE = range(9)
UNWIND = -1
_ROW_BYTES = 128
_DUMP_BYTES = 1 << 20  # for each worker, after the rows; only what is written takes room
_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)

if TYPE_CHECKING:  # The type checker would let a real structure have any attribute.
    _Structure = object
else:
    _Structure = ctypes.Structure


class Status(_Structure):
    """One worker's words. The main process writes the first two, and the worker the others."""

    stop: int  # 1 asks it to end after the sample in hand
    order: int  # UNWIND, or a signal to die of
    state: int  # one of the nine above
    batch: int  # the number of the batch in hand
    position: int  # which of that batch's samples is in hand, or -1 if that is not known
    follows: int  # a bit for each signal that the worker leaves to the main process
    helper: int  # the kernel's id of the worker's helper thread
    dumps: int  # how many requests for a stack that thread has answered
    pings: int  # how many pings it has answered
    own_sigints: int  # how many SIGINTs the worker has sent to itself
    taken: int  # how many messages it has taken off its socket
    put: int  # how many messages it has handed to its sender

    def copy(self) -> "Status":
        """The same words in private memory, which does not keep the file open."""
        return Status.from_buffer_copy(self)  # type: ignore[attr-defined,no-any-return]


Status._fields_ = [(name, ctypes.c_int64) for name in Status.__annotations__]  # type: ignore[attr-defined]


class _File:
    """One opening of the file, with a position of its own. It pickles, for a spawned worker."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self._path = descriptor, path

    def __reduce__(self) -> Tuple[Callable[..., "_File"], Tuple[object]]:
        if os.name == "posix":
            return _received, (stdlib.duplicate(self.descriptor),)
        return _opened, (self._path,)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


def _opened(path: str) -> _File:
    return _File(os.open(path, _FLAGS), path)


def _received(duplicate: Duplicate) -> _File:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return _File(descriptor, "")


class Slot(NamedTuple):
    """The way to one worker's part of the file."""

    file: _File
    number: int
    workers: int

    def status(self, memory: Optional[mmap.mmap] = None) -> Status:
        memory = memory or mmap.mmap(self.file.descriptor, self.workers * _ROW_BYTES)
        return Status.from_buffer(memory, self.number * _ROW_BYTES)  # type: ignore[attr-defined,no-any-return]

    def rewind(self) -> int:
        """The descriptor, at the place where faulthandler writes this worker's stacks."""
        start = self.workers * _ROW_BYTES + self.number * _DUMP_BYTES
        os.lseek(self.file.descriptor, start, os.SEEK_SET)
        return self.file.descriptor

    def read_dump(self) -> str:
        return os.read(self.rewind(), _DUMP_BYTES).replace(b"\0", b"").decode(errors="replace")

    def clear_dump(self) -> None:
        used = len(os.read(self.rewind(), _DUMP_BYTES).rstrip(b"\0"))
        os.write(self.rewind(), bytes(used))


class StatusFile:
    """The main process's opening of the file, and one in stock for each worker."""

    def __init__(self, workers: int) -> None:
        descriptor, path = tempfile.mkstemp(prefix="torchfix-", dir=files.shared_folder())
        os.close(descriptor)
        try:
            self._file, *self._unclaimed = (_opened(path) for _ in range(workers + 1))
        finally:
            if os.name == "posix":  # Windows removes it when the last opening is closed.
                os.unlink(path)
        self._workers = workers
        # The rows are written now because, once shared memory is full, a first touch is a SIGBUS.
        os.write(self._file.descriptor, bytes(workers * _ROW_BYTES))
        self.memory = mmap.mmap(self._file.descriptor, workers * _ROW_BYTES)

    def slots(self, worker: int) -> Tuple[Slot, Slot]:
        """One for the main process, and one to give to that worker."""
        ours, theirs = self._file, self._unclaimed.pop()
        return Slot(ours, worker, self._workers), Slot(theirs, worker, self._workers)
