"""Files with no name, in memory that processes can share. Runs anywhere.

A file in /dev/shm needs room on that mount, which has 64 MB in Docker, and it stays behind if its
process is killed. One from `memfd_create` is on no mount, and goes with its last descriptor.
"""

import ctypes
import errno
import io
import os
import sys
import tempfile
from contextlib import suppress
from functools import lru_cache
from typing import List, Optional, Sequence

from . import system

# The number of that system call on each machine, and its flag MFD_CLOEXEC.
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
    name = ctypes.create_string_buffer(label.encode())
    return io.FileIO(call_libc("syscall", number, ctypes.addressof(name), _CLOSE_ON_EXEC), "r+")


def call_libc(name: str, *words: int) -> int:
    """Call a function of the C library whose arguments are all integers or addresses."""
    function = getattr(_libc(), name)
    function.restype = ctypes.c_long
    result: int = function(*map(ctypes.c_long, words))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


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


def shared_file() -> int:
    """The descriptor of an empty file, which is in /dev/shm only if there is no other way."""
    try:
        file = memory_file()
    except OSError:
        file = tempfile.TemporaryFile(buffering=0, dir=shared_folder())
    with file:
        return os.dup(file.fileno())


def reopen(descriptor: int) -> int:
    """Another opening of that file, with a position and locks of its own. It needs /proc."""
    return os.open(f"{system.PROC}/self/fd/{descriptor}", os.O_RDWR)


def write_at(descriptor: int, start: int, data: memoryview) -> None:
    while data:  # Linux writes less than 2 GB in one call.
        count = os.pwrite(descriptor, data, start)
        data, start = data[count:], start + count


def occupy_standard_descriptors() -> List[int]:
    """Hold those of 0, 1 and 2 that are closed, until `vacate`.

    A daemon may run with stderr closed. Our next socket would then get the number 2, and a warning
    that a library prints would land in the middle of a batch.
    """
    held: List[int] = []
    while True:
        descriptor = os.open(os.devnull, os.O_RDONLY)  # It is read-only, so a write still fails.
        if descriptor > 2:
            os.close(descriptor)
            return held
        os.set_inheritable(descriptor, True)
        held.append(descriptor)


def vacate(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        with suppress(OSError):  # The program may have put a file of its own there.
            if os.path.samestat(os.fstat(descriptor), os.stat(os.devnull)):
                os.close(descriptor)
