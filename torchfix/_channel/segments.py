"""Shared memory for the large parts of a batch, which a worker uses again and again.

Filling fresh shared memory takes six times as long as filling memory that is already there. So a
worker keeps its segments in a `Pool`, and the main process keeps them mapped.

A segment must not be filled again while anyone can read it, and we cannot know who can: the program
may keep a view, or fork. So the kernel keeps count. Each use of a segment opens its file anew, and
takes a shared `flock` on that opening. Such a lock lasts while any process has that opening: as a
descriptor, in a socket, or only as a map. A segment is free once an exclusive lock succeeds.

    worker     `Pool.take` locks a new opening. It is filled, sent, and closed.
    socket     The opening is in flight.
    receiver   `receive` maps one page of it, and closes it. That map goes with the batch's memory.

No finalizer in Python is involved, since Python drops a Ctrl-C that lands in one. Each segment is a
file of its own, so that a program which keeps one tensor of a batch does not keep the others.
"""

import ctypes
import mmap
import os
import sys
import weakref
from _thread import allocate_lock
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Iterator, List, Optional, Sequence, Tuple

from . import files, pickling

_AGE = 16  # A segment that this many messages have done without leaves the pool.
_MOST = 64  # Each takes a descriptor. This is enough for four messages that have the most.
_MAP_FIXED, _MADV_DONTFORK, _MADV_DOFORK = 0x10, 10, 11
_counted = object()  # Each live map holds a reference to this.


class _Bytes(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """The memory from some address on. ctypes makes a class for each length, so one has to do."""

    owner: object


def view(address: int, size: int, owner: object = None) -> memoryview:
    """That memory. The owner lives for as long as the view, or any that is made from it."""
    memory = _Bytes.from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B")[:size]


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def map_file(descriptor: int, size: int, is_private: bool = False) -> memoryview:
    """Python's `mmap` would keep a descriptor. So it maps no file, and we map ours over that."""
    room = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED)
    words = address_of(room), size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0
    files.call_libc("mmap", *words)
    return view(words[0], size, (room, _counted))


def count_maps() -> int:
    return sys.getrefcount(_counted)


def _reopen(descriptor: int) -> int:
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _mapped(descriptor: int, size: int, earlier: Optional[memoryview]) -> memoryview:
    """The earlier map if it is long enough. A new one has room for the file to grow."""
    if earlier is not None and len(earlier) >= size:
        return earlier
    return map_file(descriptor, size + size // 4)


def _locked_by(lock: memoryview, memory: memoryview, size: int) -> memoryview:
    """A view of that memory, which keeps a map of a locked opening for as long as it lives."""
    return view(address_of(memory), size, (memory, lock))


# In the worker.


class Segment:
    def __init__(self) -> None:
        self.descriptor = files.shared_file()
        self.inode = os.fstat(self.descriptor).st_ino
        self.size = self.last_used = 0
        self.user: object = None  # names the storage that a collate function has in it
        self._map: Optional[memoryview] = None

    def is_free(self) -> bool:
        import fcntl  # Windows lacks it.

        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return True

    def lock(self) -> int:
        """A new opening, for the caller to close. Until all its copies have gone, this is taken."""
        import fcntl

        opening = _reopen(self.descriptor)
        fcntl.flock(opening, fcntl.LOCK_SH)
        return opening

    def resize(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)
        self.size = size

    def write(self, start: int, data: memoryview) -> None:
        """Pages that exist fill faster through a map, and new ones faster by a system call."""
        old = min(len(data), self.size - start)
        if old:
            self._map = _mapped(self.descriptor, self.size, self._map)
            self._map[start : start + old] = data[:old]
        files.write_at(self.descriptor, start + old, data[old:])
        self.size = max(self.size, start + len(data))

    def lend(self, opening: int, size: int) -> memoryview:
        """Memory for this process to fill. It may hold anything."""
        if size > self.size:
            self.resize(size)
        self._map = _mapped(self.descriptor, size, self._map)
        return _locked_by(map_file(opening, 1), self._map, size)


@lru_cache(maxsize=None)
def _has_locks() -> bool:
    """Whether a lock lasts while its opening is only mapped. A sandbox may differ from Linux."""
    segment = Segment()
    with closing(segment.descriptor), suppress(OSError):
        with closing(segment.lock()) as opening:
            maps = [map_file(opening, 1)]
        is_taken = not segment.is_free()
        maps.clear()
        return is_taken and segment.is_free()
    return False


class Pool:
    def __init__(self) -> None:
        self._segments: List[Segment] = []  # the most recently used first
        self._messages = self.rest = 0  # That is the size of the latest `Placement._rest`.
        self._mutex = allocate_lock()  # A dataset's threads may collate too.

    def take(self, size: int) -> Tuple[Segment, int]:
        """A segment for that many bytes, and an opening that the caller has to close."""
        with self._mutex:
            # Cutting down a far larger one would waste what the batch's next tensor may need.
            fitting = (each for each in self._segments if each.size <= 2 * size)
            nearest = sorted(fitting, key=lambda each: abs(each.size - size))
            segment = next(filter(Segment.is_free, nearest), None)
            if segment is None:
                segment = Segment()
                if not _has_locks():
                    return segment, segment.descriptor
                self._remove([*self._segments[_MOST - 1 :], *self._old()], even_if_taken=True)
            else:
                self._segments.remove(segment)
            self._segments.insert(0, segment)
            segment.last_used, segment.user = self._messages, None
            if segment.size > size + size // 8:  # The program may keep this batch for good.
                segment.resize(size)
            return segment, segment.lock()

    def find(self, user: object) -> Optional[Segment]:
        return next((each for each in self._segments[:] if each.user == user), None)

    def inodes(self) -> List[int]:
        return [segment.inode for segment in self._segments]

    def count_message(self) -> None:
        self._messages += 1
        if self._segments:
            with self._mutex:
                self._remove(self._old())

    def give_back(self) -> bool:
        """Return the free segments' memory to the system. True if others remain."""
        with self._mutex:
            self._remove(self._segments[:])
        return bool(self._segments)

    def _old(self) -> List[Segment]:
        return [each for each in self._segments if each.last_used < self._messages - _AGE]

    def _remove(self, segments: List[Segment], even_if_taken: bool = False) -> None:
        """The receiver's map would keep a segment's memory. So we empty a free one, and let go of
        a taken one only on the way to a message, which tells the receiver to do likewise."""
        for segment in set(segments):
            is_free = segment.is_free()
            if is_free:
                segment.resize(0)
            if is_free or even_if_taken:
                self._segments.remove(segment)
                os.close(segment.descriptor)


# In the receiver.


def receive(reference: pickling.Reference, pooled: List[int], is_private: bool) -> memoryview:
    """All of a segment's memory. `pooled` has the inodes of those that may come again."""
    held = pickling.arrived[reference.message]
    maps = held.maps
    for inode in maps.keys() - pooled:
        maps.pop(inode, None)

    def noted(lock: memoryview) -> memoryview:
        held.locks.append((weakref.ref(lock.obj), address_of(lock), len(lock)))
        return lock

    with closing(reference.detach()) as opening:
        facts = os.fstat(opening)
        if not is_private and facts.st_ino in pooled:
            # The lasting map is of another opening, or it would keep the lock for good.
            with suppress(OSError), closing(_reopen(opening)) as unlocked:
                memory = _mapped(unlocked, facts.st_size, maps.get(facts.st_ino))
                maps[facts.st_ino] = memory
                return _locked_by(noted(map_file(opening, 1)), memory, facts.st_size)
        return noted(map_file(opening, facts.st_size, is_private))


@contextmanager
def not_inherited(locks: Sequence[pickling.Lock]) -> Iterator[None]:
    """A child that is forked in this block does not get these maps, and so takes no segment."""
    live = [(owner(), address, size) for owner, address, size in locks]  # This keeps them mapped.

    def advise(advice: int) -> None:
        for owner, address, size in live:
            if owner is not None:
                with suppress(OSError):
                    files.call_libc("madvise", address, size, advice)

    try:
        advise(_MADV_DONTFORK)
        yield
    finally:
        advise(_MADV_DOFORK)
