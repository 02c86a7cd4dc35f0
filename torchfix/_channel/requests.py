"""What a job keeps open for `torchfix-dataloader inspect`, which reaches it through /proc/PID/fd.

The kernel lets only the same user and root in there, and a file with no name cannot be left behind.

- The answer file marks a process as ours, and takes its answers and faulthandler's dumps. It is
  open from a framework's import, so that a rank which hangs between two loaders can be asked too.
- A request pipe wakes one of our threads: a loader's supervisor, or a worker's helper.
- A loader's status file says which thread and pipe those are, and all that needs no answer.
"""

import os
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, Optional

from .._base import processes, signals
from . import files

NAME = "torchfix-answers"
PROTOCOL = 1  # Raise it when an answer or the status file changes.


class _AnswerFile(NamedTuple):
    descriptor: int
    pid: int  # A forked child has its parent's, until it makes a loader.
    identity: os.stat_result

    def is_open(self) -> bool:
        """A program may close descriptors that are not its own, and then reuse their numbers."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.descriptor), self.identity)
        return False


_file: Optional[_AnswerFile] = None


def accept() -> None:
    """Let this process be asked, where the system allows that. It is safe to repeat."""
    global _file
    if not signals.DUMP:
        return
    import fcntl

    with suppress(OSError):
        if not (_file and _file.pid == os.getpid() and _file.is_open()):
            refuse()
            with files.memory_file(f"{NAME}-{PROTOCOL}-{os.getpid()}") as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)  # stdin may be closed.
            _file = _AnswerFile(descriptor, os.getpid(), os.fstat(descriptor))
        if not (
            signals.register_dump(signals.DUMP, _file.descriptor, all_threads=True)
            and signals.register_dump(signals.DUMP_OWN, _file.descriptor, all_threads=False)
        ):
            refuse()


def refuse() -> None:
    global _file
    file, _file = _file, None
    if file is not None:
        if file.is_open():
            os.close(file.descriptor)
        signals.unregister_dump(signals.DUMP)
        signals.unregister_dump(signals.DUMP_OWN)


def answer(text: bytes) -> None:
    file = _file
    if file is not None and file.is_open():
        os.write(file.descriptor, text)


def pipe() -> Optional[Connection]:
    """One descriptor for both ends, so that it does not turn readable when a writer has left."""
    with suppress(OSError, AttributeError):
        flags, ends = os.O_RDWR | os.O_NONBLOCK, os.pipe()
        try:
            return Connection(os.open(f"{processes.PROC}/self/fd/{ends[0]}", flags))
        finally:
            for end in ends:
                os.close(end)
    return None


def inode(pipe: Optional[Connection]) -> int:
    return 0 if pipe is None else os.fstat(pipe.fileno()).st_ino
