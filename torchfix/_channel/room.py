"""How much room this process has for shared tensors: descriptors, memory maps and /dev/shm."""

import os
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Iterator

from .._base import processes
from . import framing

MOUNT = "/dev/shm"
QUARTER = 1 / 4  # of a limit, which tensors that may be kept for ever leave to the program
_SEMAPHORES = 8 << 20  # This much of the mount stays free for those of the next loaders.
_LAST = 2 * framing.MOST_DESCRIPTORS  # None takes these, so that one more frame can always come.


def lacks_descriptors(share: float) -> bool:
    """Whether this process has got into that last share of its limit, or into the last few."""
    return free_descriptors() <= max(_LAST, share * os.sysconf("SC_OPEN_MAX"))


def free_descriptors() -> int:
    """The kernel hands out the lowest free number, so that one tells. Counting them all would take
    milliseconds in a process that has many."""
    try:
        lowest = os.open("/", os.O_PATH)
    except OSError:
        return 0
    os.close(lowest)
    return os.sysconf("SC_OPEN_MAX") - lowest


def lacks_maps(used: int) -> bool:
    """Whether that many maps for tensors leave too few to the rest of the program."""
    return used > 1000 and used > _most_maps() * (1 - QUARTER)


@lru_cache(maxsize=None)
def _most_maps() -> int:
    return int(processes.read("/proc/sys/vm/max_map_count") or 65530)


def free_on_mount() -> int:
    try:
        facts = os.statvfs(MOUNT)
    except OSError:
        return 0
    return facts.f_bavail * facts.f_frsize if facts.f_blocks else 1 << 62  # size=0 is no limit.


@contextmanager
def claim_on_mount(size: int, workers: int) -> Iterator[bool]:
    """Says whether this block may fill that much of the mount.

    That has to be known beforehand, as old torch dies of SIGBUS on a full mount. Unless there is
    room for each worker of 16 such loaders, processes take turns, or each would count the same free
    bytes. Each waits only a second for its turn, because the one that has it may be stopped.
    """
    with ExitStack() as stack:
        may = 16 * workers * size <= free_on_mount() - _SEMAPHORES
        if not may and _fits(size):
            with suppress(OSError):
                may = _take_turn(stack) and _fits(size)
        yield may


def _take_turn(stack: ExitStack) -> bool:
    import fcntl  # Windows lacks it.

    folder = os.open(MOUNT, os.O_RDONLY)
    stack.callback(os.close, folder)
    for _ in range(100):
        with suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A fork may have a copy.
            return True
        time.sleep(0.01)
    return False


def _fits(size: int) -> bool:
    """The last quarter is for those that see plenty meanwhile."""
    return size <= (free_on_mount() - _SEMAPHORES) * (1 - QUARTER)
