"""Files with no name, in memory that processes can share."""

import ctypes
import errno
import io
import os
import stat
import sys
import tempfile
from functools import lru_cache
from typing import Optional, Union

from .._base import system

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_CLOSE_ON_EXEC = 1


def shared_folder() -> Optional[str]:
    # torch's own queues need /dev/shm. Asking `tempfile` for its folder would make it cache that
    # choice, and a program may set TMPDIR later.
    return system.SCRATCH if os.access(system.SCRATCH, os.W_OK) else None


def memory_file(label: str = "torchfix") -> io.FileIO:
    """A file that is on no mount, so that only the limit on memory bounds its size."""
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create(label), "r+")
    # Python before 3.8 lacks that function, and so do conda's builds and CentOS 7's C library.
    number = _MEMFD_CREATE.get(os.uname().machine) if sys.platform == "linux" else None
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    descriptor = _libc().syscall(number, label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(descriptor, "r+")


@lru_cache(maxsize=None)
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def why_no_memory_file() -> Optional[str]:
    try:
        memory_file().close()
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # Those can pass.
            return f"memfd_create fails here ({error.strerror or error})"
    return None


def is_nameless(descriptor: int) -> bool:
    facts = os.fstat(descriptor)
    return stat.S_ISREG(facts.st_mode) and not facts.st_nlink


def read_whole(descriptor: int) -> bytes:
    """Read a file without moving its position, which every copy of the descriptor shares."""
    step = 1 << 30  # Linux reads less than 2 GB in one call.
    size = os.fstat(descriptor).st_size
    return b"".join(os.pread(descriptor, min(step, size - at), at) for at in range(0, size, step))


def shared_copy(contents: Union[bytes, memoryview]) -> io.FileIO:
    if why_no_memory_file():
        file = tempfile.TemporaryFile(buffering=0, dir=shared_folder())
    else:
        file = memory_file()
    try:
        rest = memoryview(contents)
        while rest:
            rest = rest[os.write(file.fileno(), rest) :]
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file
