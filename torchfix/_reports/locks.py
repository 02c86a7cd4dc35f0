"""Tell from /proc whether a worker waits for a lock that nothing can release.

Python's locks and native ones all wait in the futex call. So does a worker that is only slow, while
a thread of its own does the work, or while another process holds a lock that the two share.
"""

import os

from .._base import processes
from .dumps import find_helper

_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}


def is_deadlocked(pid: int, helper: int) -> bool:
    """Whether each thread, but for our helper, waits with no time-out for one of the others."""
    helper = helper or find_helper(pid)
    threads = [thread for thread in processes.threads(pid) if thread != helper]
    return bool(threads) and all(_waits_for_ever(pid, thread) for thread in threads)


def _waits_for_ever(pid: int, thread: int) -> bool:
    folder = f"{processes.PROC}/{pid}/task/{thread}"
    call = processes.read(f"{folder}/syscall").split()  # its number, and then its arguments
    futex = _FUTEX.get(os.uname().machine)
    if not call or not futex:  # Reading that needs the right to trace, and this tells less.
        return "futex" in processes.waits_in(thread)
    if call[0] != futex:
        return False
    address, operation, _, timeout = (int(word, 16) for word in call[1:5])
    is_private = operation & 128  # FUTEX_PRIVATE_FLAG
    return not timeout and bool(is_private or not _is_shared(pid, address))


def _is_shared(pid: int, address: int) -> bool:
    for line in processes.read(f"{processes.PROC}/{pid}/maps").splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(word, 16) for word in span.split("-"))
        if start <= address < end:
            return permissions.endswith("s")
    return False
