"""How much room this process has for shared tensors: descriptors, memory maps and /dev/shm."""

import os
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Iterator

from .._base import processes
from . import framing

MOUNT = "/dev/shm"
# Tensors leave this share of the limit on open files alone: those that may be kept for ever, those
# that are only on their way, and those that the program itself has shared.
KEPT, IN_TRANSIT, PROGRAMS = 1 / 4, 1 / 8, 0.0
_LAST = 2 * framing.MOST_DESCRIPTORS  # None takes these, so that one more frame can always come.


def lacks_descriptors(share: float, margin: int = 0) -> bool:
    """Whether this process has got into that last share of its limit, or within a margin of it.

    The kernel hands out the lowest free number, so one number tells. Counting them all would take
    milliseconds in a process that has many.
    """
    try:
        os.get_inheritable(max(0, first_spared(share) - margin))
    except OSError:
        return bool(margin) and lacks_descriptors(share)  # That number may be a gap.
    return True


def first_spared(share: float) -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    return max(0, limit - max(_LAST, int(limit * share)))


def lacks_maps(used: int) -> bool:
    """Whether that many maps for tensors leave too few to the rest of the program."""
    return used > 1000 and used > _most_maps() * (1 - KEPT)


@lru_cache(maxsize=None)
def _most_maps() -> int:
    return int(processes.read("/proc/sys/vm/max_map_count") or 65530)


def free_on_mount() -> int:
    try:
        facts = os.statvfs(MOUNT)
    except OSError:
        return 0
    return facts.f_bavail * facts.f_frsize if facts.f_blocks else 1 << 62  # size=0 is no limit.


def _spare_on_mount() -> int:
    """Some room stays, because the next loader's semaphores need it."""
    return free_on_mount() - (8 << 20)


def mount_has_plenty(size: int, workers: int) -> bool:
    """Whether each worker of 16 such loaders could take that much at the same moment.

    The choice has to be made beforehand, as old torch dies of SIGBUS on a full mount.
    """
    return 16 * workers * size <= _spare_on_mount()


@contextmanager
def claim_on_mount(size: int, workers: int) -> Iterator[bool]:
    """Says whether this block may fill that much of the mount.

    Without plenty of room, processes take turns, or each would count the same free bytes. None
    waits for its turn, because the one that has it may be stopped.
    """
    with ExitStack() as stack:
        may = mount_has_plenty(size, workers)
        if not may and _fits(size):
            import fcntl  # Windows lacks it.

            with suppress(OSError):
                folder = os.open(MOUNT, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A fork may have a copy.
                may = _fits(size)
        yield may


def _fits(size: int) -> bool:
    return size <= _spare_on_mount() * 3 // 4  # The rest is for those that see plenty meanwhile.
