"""What a job keeps open for `inspect` and `profile`, which reach it through /proc/PID/fd.

Runs in both processes: on the importing thread, the caller, the supervisor and a worker's helper.

The kernel lets only the same user and root in there, and a file with no name cannot be left behind.

- The answer file marks a process as ours, and takes its answers and faulthandler's dumps. It is
  open from a framework's import, so that a rank which hangs between two loaders can be asked too.
- A request pipe wakes one of our threads: a loader's supervisor, or a worker's helper.
- A loader's status file says which thread and pipe those are, and all that needs no answer.
"""

import os
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Dict, List, NamedTuple, Optional

from .._base import files, signals, system

NAME = "torchfix-answers"
PROTOCOL = 3  # Raise it when an answer or the status file changes.
ASK_STACK, EXPECT_SAMPLE = b"?", b"!"  # The second is for a worker; see `helper._sample`.
SAMPLED_AT = b"\nSampled at "  # begins the last line of the answer that follows that


class _AnswerFile(NamedTuple):
    descriptor: int
    identity: os.stat_result

    def is_open(self) -> bool:
        """A program may close descriptors that are not its own, and then reuse their numbers."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.descriptor), self.identity)
        return False


_files: Dict[int, _AnswerFile] = {}  # by pid, as a forked child has its parent's at first


def accept() -> None:
    """Let this process be asked, where the system allows that. It is safe to repeat."""
    if not signals.DUMP:
        return
    import fcntl

    pid = os.getpid()
    with suppress(OSError, KeyError):
        _close(
            [owner for owner, file in list(_files.items()) if owner != pid or not file.is_open()]
        )
        if pid not in _files:
            with files.memory_file(f"{NAME}-{PROTOCOL}-{pid}") as made:
                fcntl.fcntl(made, fcntl.F_SETFL, os.O_APPEND)
                descriptor = fcntl.fcntl(made, fcntl.F_DUPFD_CLOEXEC, 3)  # stdin may be closed.
            new = _AnswerFile(descriptor, os.fstat(descriptor))
            if _files.setdefault(pid, new) is not new:  # Another thread has started a loader too.
                os.close(descriptor)
        if not signals.register_dump(signals.DUMP, _files[pid].descriptor, all_threads=True):
            refuse()


def refuse() -> None:
    if _files:
        signals.unregister_dump(signals.DUMP)
    _close(list(_files))


def _close(owners: List[int]) -> None:
    for file in [_files.pop(owner, None) for owner in owners]:
        if file is not None and file.is_open():
            os.close(file.descriptor)


def answer(text: bytes) -> None:
    file = _files.get(os.getpid())
    if file is not None and file.is_open():
        os.write(file.descriptor, text)


def pipe() -> Optional[Connection]:
    """One descriptor for both ends, so that it does not turn readable when a writer has left."""
    reader, writer = system.wakeup_pipe() if signals.DUMP else (None, None)
    return reader if reader is writer else None


def inode(pipe: Optional[Connection]) -> int:
    return 0 if pipe is None else os.fstat(pipe.fileno()).st_ino
