"""Tell from /proc whether a worker waits for a lock that nothing can release.

Python's locks and native ones all wait in the futex call. So does a worker that is only slow, while
a thread of its own does the work, or while another process holds a lock that the two share.
"""

import os
from typing import Dict, List, Optional

from .._base import processes
from .dumps import find_helper

_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}


def is_deadlocked(pid: int, helper: int) -> bool:
    """Whether each thread, but for our helper, waits with no time-out for one of the others."""
    threads = _threads(pid, helper)
    return bool(threads) and all(_waits_for_ever(pid, thread) for thread in threads)


def is_surely_deadlocked(pid: int, helper: int) -> bool:
    """The same, as a reason to report a worker long before the threshold.

    We look at one thread after another, and two that hand work back and forth can each be seen
    waiting. So none may have run meanwhile. We must also be able to see whether a wait has a limit.
    """

    def switches() -> Dict[int, Optional[str]]:
        return {
            t: processes.details(t).get("voluntary_ctxt_switches") for t in _threads(pid, helper)
        }

    before = switches()
    can_see = (
        bool(processes.read(f"{processes.PROC}/{pid}/syscall")) and os.uname().machine in _FUTEX
    )
    return can_see and is_deadlocked(pid, helper) and switches() == before


def _threads(pid: int, helper: int) -> List[int]:
    helper = helper or find_helper(pid)
    return [thread for thread in processes.threads(pid) if thread != helper]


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
