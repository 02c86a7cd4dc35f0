"""How much memory a worker has to itself, and how much of that is copy-on-read.

A forked worker shares the main process's pages until it writes to one, and the kernel then copies
that page. Python writes to each object that it reads, to count the reference. So a worker that only
reads a dataset's list of paths ends up with a copy of it. Its resident size stays the same all the
while, as that has counted the shared pages from the start.
"""

import mmap
import re
from typing import NamedTuple, Optional

from .._base import processes

MANY_COPIES = 32 << 20  # Every forked worker copies some 10 MiB of Python's and torch's objects.
CURE = "Hold the dataset's large lists and dicts of Python objects in NumPy arrays or tensors."


class Memory(NamedTuple):
    """In bytes. Files and batches in shared memory are not counted."""

    private: int
    anonymous: int  # private, or still shared with a relative
    faults: int  # the number of page faults so far

    def copied_since(self, before: "Memory") -> int:
        """New memory raises both sizes, and a copy only the first. A page also turns private when
        the main process writes to it, but that is no fault of this process's."""
        turned_private = (self.private - before.private) - (self.anonymous - before.anonymous)
        return max(0, min(turned_private, (self.faults - before.faults) * mmap.PAGESIZE))

    def copied_since_fork(self, inherited: int) -> int:
        return self.copied_since(Memory(private=0, anonymous=inherited, faults=0))


def of(pid: int) -> Optional[Memory]:
    """The kernel takes about 10 ms for each GB."""
    # `smaps_rollup` is hardly quicker, and its sums cannot tell a batch or a file from the heap.
    text, facts = processes.read(f"{processes.PROC}/{pid}/smaps"), processes.stat(pid)
    dirty, anonymous = (
        [int(size) << 10 for size in re.findall(rf"\n{name}: +(\d+)", text)]
        for name in ("Private_Dirty", "Anonymous")
    )
    # gVisor calls every page private. Linux always shows some as shared, if only those of libc.
    counts_sharing = re.search(r"\nShared_(Clean|Dirty): +[1-9]", text)
    # A process that exits meanwhile leaves the text cut short.
    if not counts_sharing or not facts or not processes.anonymous_bytes(pid):
        return None
    return Memory(sum(map(min, dirty, anonymous)), sum(anonymous), int(facts[7]))


def in_mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
