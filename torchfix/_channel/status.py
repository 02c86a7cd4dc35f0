"""Memory that the main process shares with one loader's workers: their status and their stacks.

It has no lock, because a killed worker would keep it. Each word has one writing process. The memory
is a file with no name, so that nothing can sweep it away and no death can leave it behind.
"""

import ctypes
import mmap
import os
import tempfile
from typing import TYPE_CHECKING, Callable, List, NamedTuple, Optional, Tuple

from .._base import system
from .._base.protocols import Duplicate
from . import files

STARTING, IMPORTING, UNPICKLING, GUARDED, INITIALIZING = range(5)
IDLE, LOADING, SENDING, LEAVING, DONE = range(5, 10)
NAMES = "starting starting unpickling starting initializing idle loading sending leaving exiting"
UNWIND, TERMINATE = -1, -2  # end with a KeyboardInterrupt, or at once as stock's `terminate()` does
JOBS, OWN, UNSURE = range(3)  # whose a signal is. The last means that the main process cannot tell.
NO_SAMPLE = -(2**63)
COLLATING, PICKLING = -2, -3  # the positions that come after a batch's last sample
PREFIX = "torchfix-status-"
_ROW_BYTES = 320
_NAME_BYTES = 192
DUMP_BYTES = 1 << 20  # for each worker, after the rows; only what is written takes room

if TYPE_CHECKING:  # The type checker would let a real structure have any attribute.
    _Structure = object
else:
    _Structure = ctypes.Structure


class Status(_Structure):
    """One worker's words. The main process writes the first six, and the worker the others."""

    pid: int  # 0 until it has started, and again once it has gone
    inherited: int  # the bytes of the main process's memory that a forked one has at first
    stop: int  # 1 asks it to end after the sample in hand
    order: int  # UNWIND, TERMINATE, or a signal to die of
    verdicts: int  # two bits for each signal; see `verdict`
    answered: int  # the latest value of `asked` for which those are complete
    asked: int  # how often the worker has asked whose a signal is
    state: int  # one of the ten above
    batch: int  # the number of the batch in hand
    position: int  # which of that batch's samples is in hand, or -1 if that is not known
    sample: int  # that sample's index if it is an `int`, or else NO_SAMPLE
    follows: int  # a bit for each signal whose handler is ours, and has never been the dataset's
    dies_of: int  # a bit for each signal that would end it on stock
    helper: int  # the kernel's id of the worker's helper thread
    pipe: int  # the inode of that thread's request pipe; see `requests`
    dumps: int  # how many requests for a stack that thread has answered
    taken: int  # how many messages it has taken off its socket
    put: int  # how many messages it has handed to its sender
    has_raised: int  # 1 if an `Exception` has come out of unpickling, or of the framework's loop
    has_read_arguments: int  # 1 once it has taken all of a large dataset's pickle off its socket

    def verdict(self, signum: int) -> int:
        return self.verdicts >> 2 * signum & 3

    def set_verdict(self, signum: int, verdict: int) -> None:
        self.verdicts = self.verdicts & ~(3 << 2 * signum) | verdict << 2 * signum

    def copy(self) -> "Status":
        """The same words in private memory, which does not keep the file open."""
        return Status.from_buffer_copy(self)  # type: ignore[attr-defined,no-any-return]


class Header(_Structure):
    """The main process's words, which `inspect` can read even while native code holds the GIL."""

    workers: int
    pid: int
    waiting_since: float  # when the call that is under way began, or 0
    helper: int  # This and the next two are as a worker's, for the supervisor while that runs.
    pipe: int
    dumps: int
    awaits_workers: int  # 1 while that call waits, and is not in the sampler or in unpickling
    is_pinning: int  # 1 while the pin-memory thread has a batch in hand
    # The rest is a copy of the loader's `Totals`.
    loader: int
    batches: int
    waited: float
    earlier_batches: int
    earlier_waited: float
    names: bytes  # This is written last.

    def set_names(self, kind: str, dataset: str) -> None:
        self.names = f"{kind} {dataset}".encode(errors="replace")[:_NAME_BYTES]

    def kind_and_dataset(self) -> Tuple[str, str]:
        kind, _, dataset = self.names.decode(errors="ignore").partition(" ")
        return kind, dataset


for _kind in (Status, Header):
    _types = {int: ctypes.c_int64, float: ctypes.c_double, bytes: ctypes.c_char * _NAME_BYTES}
    _kind._fields_ = [(name, _types[each]) for name, each in _kind.__annotations__.items()]  # type: ignore[union-attr]


def _rows_end(workers: int) -> int:
    return (workers + 1) * _ROW_BYTES  # The header has the first row.


class File:
    """One opening of the file, with a position of its own. It pickles, for a spawned worker."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> Tuple[Callable[..., "File"], Tuple[object]]:
        return _received, (system.duplicate(self.descriptor),)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


def _received(duplicate: Duplicate) -> File:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return File(descriptor)


class Slot(NamedTuple):
    """The way to one worker's part of the file."""

    file: File
    number: int
    workers: int

    def status(self, memory: Optional[mmap.mmap] = None) -> Status:
        memory = memory or mmap.mmap(self.file.descriptor, _rows_end(self.workers))
        return Status.from_buffer(memory, _rows_end(self.number))  # type: ignore[attr-defined,no-any-return]

    def rewind(self) -> int:
        """The descriptor, at the place where faulthandler writes this worker's stacks."""
        start = _rows_end(self.workers) + self.number * DUMP_BYTES
        os.lseek(self.file.descriptor, start, os.SEEK_SET)
        return self.file.descriptor

    def read_dump(self, most: int = DUMP_BYTES) -> str:
        return os.read(self.rewind(), most).partition(b"\0")[0].decode(errors="replace")

    def clear(self) -> None:
        """The main process wipes what a dead worker has left, for the next one in its place."""
        used = os.read(self.rewind(), DUMP_BYTES).rstrip(b"\0")
        os.write(self.rewind(), bytes(len(used)))
        os.lseek(self.file.descriptor, _rows_end(self.number), os.SEEK_SET)
        os.write(self.file.descriptor, bytes(_ROW_BYTES))

    def write_dump(self, text: bytes) -> None:
        """The worker replaces all that is there. faulthandler then goes on after this text."""
        end = os.lseek(self.file.descriptor, 0, os.SEEK_CUR)
        start = os.lseek(self.rewind(), 0, os.SEEK_CUR)
        os.write(self.file.descriptor, text.ljust(end - start, b"\0"))
        os.lseek(self.file.descriptor, start + len(text), os.SEEK_SET)


Rows = List[Tuple[Slot, Status]]


def read(file: File) -> Tuple[Header, Rows]:
    """The live words in another process's file."""
    header = Header.from_buffer(mmap.mmap(file.descriptor, _ROW_BYTES))  # type: ignore[attr-defined]
    memory = mmap.mmap(file.descriptor, _rows_end(header.workers))
    slots = [Slot(file, number, header.workers) for number in range(header.workers)]
    return header, [(slot, slot.status(memory)) for slot in slots]


class StatusFile:
    """The main process's opening of the file, and one in stock for each worker."""

    def __init__(self, workers: int) -> None:
        descriptor, path = tempfile.mkstemp(prefix=PREFIX, dir=files.shared_folder())
        os.close(descriptor)
        self._file, *others = map(File, system.reopen_and_remove(path, workers + 1))
        self._openings = dict(enumerate(others))
        self._workers = workers
        # The rows are written now because, once shared memory is full, a first touch is a SIGBUS.
        os.write(self._file.descriptor, bytes(_rows_end(workers)))
        self.memory = mmap.mmap(self._file.descriptor, _rows_end(workers))
        self.header: Header = Header.from_buffer(self.memory)  # type: ignore[attr-defined]
        self.header.workers, self.header.pid = workers, os.getpid()

    def slots(self, worker: int) -> Tuple[Slot, Slot]:
        """One for the main process, and one to give to that worker."""
        path = f"{system.PROC}/self/fd/{self._file.descriptor}"
        theirs = self._openings.pop(worker, None) or File(os.open(path, os.O_RDWR))
        if not os.path.exists(path):  # Only /proc can open the file again, for a replacement.
            self._openings[worker] = theirs
        return Slot(self._file, worker, self._workers), Slot(theirs, worker, self._workers)
