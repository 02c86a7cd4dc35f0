"""What the main process and a worker tell each other besides tasks and batches.

Runs in both processes, on any thread and in signal handlers. `inspect` and `profile` read it too.

A stuck worker cannot answer a question, and a dead one cannot say what it was doing. So each worker
keeps its state in shared memory, where the main process can read it at any time. The main process's
requests to stop go there as well, because a message would wait behind the prefetched tasks. That
memory is the status file, of which each iterator has one:

    Header | Status of worker 0 | Status of worker 1 | ... | stacks of worker 0 | ...

It has no lock, because a killed worker would keep it. Each field is one aligned word with one
writing process. The file has no name, so that nothing can sweep it away and no death can leave it
behind.

Shared memory wakes nobody. For that each worker has a control socket, at the end of this file.
"""

import ctypes
import mmap
import os
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING, Callable, List, NamedTuple, Optional, Tuple

from .._base import files, system
from .._base.protocols import Duplicate


class State:
    """How far a worker has got. The order counts: code asks whether a state is before another."""

    STARTING = 0  # None of our code has run in it.
    IMPORTING = 1  # A spawned one is importing the program,
    UNPICKLING = 2  # and then unpickling the dataset.
    PROTECTED = 3  # A signal to the job can no longer end it.
    INITIALIZING = 4  # The framework's loop has begun, and runs `worker_init_fn`.
    IDLE = 5  # It waits for a task,
    LOADING = 6  # works on one,
    SENDING = 7  # and writes its batch.
    LEAVING = 8  # It is on its way out of the loop, and runs `finally` blocks.
    DONE = 9  # It has left the loop, and runs its exit hooks.


class Order:
    """How the main process wants a worker to end. A positive order is a signal to die of."""

    UNWIND = -1  # with a KeyboardInterrupt, so that `finally` blocks run
    TERMINATE = -2  # at once, as after stock's `terminate()`


class Whose:
    """The main process's verdict on a signal that a worker has got."""

    JOB = 0  # The main process got it too.
    WORKER = 1  # It did not.
    UNKNOWN = 2  # It cannot tell.


# What `status()` and `inspect` call each state.
STATE_NAMES = (
    "starting starting unpickling starting initializing idle loading sending leaving exiting"
).split()
NO_SAMPLE = -(2**63)
COLLATING, PICKLING = -2, -3  # the positions that come after a batch's last sample
STATUS_PREFIX = "torchfix-status-"
# A row has to hold a `Header`, which has 13 words and the names: 13 x 8 + 192 = 296 bytes. Rounded
# up to five cache lines, no two processes write to the same one.
_ROW_BYTES = 320
_NAME_BYTES = 192
DUMP_BYTES = 1 << 20  # for each worker, after the rows; only what is written takes room

if TYPE_CHECKING:  # The type checker would let a real structure have any attribute.
    _Structure = object
else:
    _Structure = ctypes.Structure


class Status(_Structure):
    """One worker's row. The main process writes the first six, and the worker the others."""

    pid: int  # 0 until it has started, and again once it has gone
    inherited: int  # the bytes of the main process's memory that a forked one has at first
    stop: int  # 1 asks it to end after the sample in hand
    order: int  # an `Order`, or 0
    verdicts: int  # a `Whose` for each signal, in two bits each
    answered: int  # the latest value of `asked` for which those are complete
    asked: int  # how often the worker has asked whose a signal is
    state: int  # a `State`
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
        """The same values in private memory, which does not keep the file open."""
        return Status.from_buffer_copy(self)  # type: ignore[attr-defined,no-any-return]


class Header(_Structure):
    """The main process's row, which `inspect` can read even while native code holds the GIL."""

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


def read_status(file: File) -> Tuple[Header, Rows]:
    """The live rows in another process's file."""
    header = Header.from_buffer(mmap.mmap(file.descriptor, _ROW_BYTES))  # type: ignore[attr-defined]
    memory = mmap.mmap(file.descriptor, _rows_end(header.workers))
    slots = [Slot(file, number, header.workers) for number in range(header.workers)]
    return header, [(slot, slot.status(memory)) for slot in slots]


def _open_new(count: int) -> List[File]:
    """That many openings of a new file. `inspect` tells one such file from another by its label."""
    with suppress(OSError), files.memory_file(STATUS_PREFIX + os.urandom(8).hex()) as file:
        return [File(files.reopen(file.fileno())) for _ in range(count)]
    # Outside Linux, or in a sandbox, it needs a name for a moment. A SIGKILL just then leaves an
    # empty file, as it does with each of multiprocessing's locks.
    descriptor, path = tempfile.mkstemp(prefix=STATUS_PREFIX, dir=files.shared_folder())
    os.close(descriptor)
    return list(map(File, system.reopen_and_remove(path, count)))


class StatusFile:
    """Makes the file, and has an opening of it ready for each worker.

    faulthandler writes at a descriptor's position, so each worker needs an opening of its own.
    Outside Linux, a file can be opened again only while it has its name.
    """

    def __init__(self, workers: int) -> None:
        self._file, *others = _open_new(workers + 1)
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


# The control socket. A worker's signals go up it, and requests to its helper thread come down. It
# is the worker's wake-up descriptor, so Python's C handler writes each signal's number to it at
# once, even while the worker is inside native code.


ASKING = 0x80  # Our Python handler sends the number again with this added, to ask for a verdict.
ASK_STACK, ASK_UNWIND = b"s", b"u"


def control_socket_pair() -> Tuple[socket.socket, socket.socket]:
    """Two ends, to read and to write the numbers of the `GROUP` signals that a process gets.

    Python writes every signal to its wake-up descriptor, a sampling profiler's ticks too. Each
    would take the main process's GIL. While native code holds that, 278 of them fill the socket,
    and then Python 3.6 prints an error for each. On Linux a socket filter drops them.
    """
    if sys.platform != "linux":
        reader, writer = system.socket_pair()
    else:
        reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with suppress(OSError):  # A sandbox may lack filters.
            reader.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, _FILTER)
    reader.setblocking(False)
    writer.setblocking(False)
    return reader, writer


def _filter_for(numbers: Tuple[int, ...]) -> "ctypes.Array[ctypes.c_uint64]":
    """A classic BPF program that passes a byte if its low 7 bits are one of these numbers."""
    load_byte, bitwise_and, jump_if_equal, pass_bytes = 0x30, 0x54, 0x15, 0x06
    steps = [(load_byte, 0, 0, 0), (bitwise_and, 0, 0, 0x7F)]
    steps += [(jump_if_equal, len(numbers) - i, 0, number) for i, number in enumerate(numbers)]
    steps += [(pass_bytes, 0, 0, 0), (pass_bytes, 0, 0, 1)]
    return (ctypes.c_uint64 * len(steps)).from_buffer_copy(
        b"".join(struct.pack("HBBI", *step) for step in steps)
    )


_SO_ATTACH_FILTER = 26
_PROGRAM = _filter_for((0, *system.GROUP))
_FILTER = struct.pack("HP", len(_PROGRAM), ctypes.addressof(_PROGRAM))
