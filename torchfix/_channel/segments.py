"""Shared memory for the large parts of a batch, which a worker uses again and again.

Runs on a worker's loading thread, and `receive` on the thread that reads batches.

Stock torch makes a new file in /dev/shm for each tensor. That runs out of room in Docker, and out
of descriptors if the program keeps its batches. It is also slow: filling fresh shared memory takes
six times as long as filling memory that is already there. So a worker keeps some files, its
segments, in a `Pool`, and the main process keeps them mapped.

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
import pickle
import sys
import time
import weakref
from _thread import allocate_lock
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any, Iterator, List, Optional, Sequence, Tuple

from .._base import files, processes, stdlib
from .._base.protocols import Message
from .._contract import ReducerTable
from . import pickling, transport
from .pickling import OnUnpickle

_MOST_AGE = 16  # A segment that this many messages have done without leaves the pool.
# Each segment takes a descriptor. A message can have 16, so this is enough for four messages: one
# that is being filled, two that are prefetched, and one that the program has.
_MOST_SEGMENTS = 64
_MAP_FIXED, _MADV_DONTFORK, _MADV_DOFORK = 0x10, 10, 11
# Each live map holds a reference to this, so its reference count is the number of maps. A counter
# would need a finalizer.
_counted = object()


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
    reserved = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED)
    arguments = address_of(reserved), size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0
    files.call_libc("mmap", *arguments)
    return view(arguments[0], size, (reserved, _counted))


def may_keep_map() -> bool:
    """Whether a batch that has arrived may stay in its segment, or has to be copied out."""
    return not lacks_maps(sys.getrefcount(_counted))


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _mapped(descriptor: int, size: int, earlier: Optional[memoryview]) -> memoryview:
    """The earlier map if it is long enough. A new one is a quarter longer than the file, so that
    batches whose sizes vary do not each need another."""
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

        opening = files.reopen(self.descriptor)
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
                surplus = self._segments[_MOST_SEGMENTS - 1 :]
                self._remove([*surplus, *self._old()], even_if_taken=True)
            else:
                self._segments.remove(segment)
            self._segments.insert(0, segment)
            segment.last_used, segment.user = self._messages, None
            # The program may keep this batch for good, and should not keep over an eighth more with
            # it.
            if segment.size > size + size // 8:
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
        return [each for each in self._segments if each.last_used < self._messages - _MOST_AGE]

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
            with suppress(OSError), closing(files.reopen(opening)) as unlocked:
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


# Laying out one message.


SMALL = 128 << 10  # Up to here, a segment's system calls cost more than the socket's copies.
Place = Tuple["_Opening", int, int, bool]  # a segment, a start, a size, and whether that is all


class _Opening:
    """A segment, as it is pickled. It arrives as that segment's memory."""

    def __init__(self, pool: Pool, segment: Segment, descriptor: int, is_private: bool) -> None:
        self.segment, self.descriptor, self.used = segment, descriptor, 0
        self._pool, self._is_private = pool, is_private

    def __reduce__(self) -> Tuple[Any, ...]:
        duplicate = stdlib.duplicate(self.descriptor)
        return receive, (duplicate, self._pool.inodes(), self._is_private)


class Placement:
    """Puts the large parts of one message in segments, so that it needs only a few descriptors.

    An adapter brings its tensors' storages here. NumPy's arrays and other buffers need no adapter.
    The first 15 parts each get a segment. All others share a 16th, so that one frame has all the
    descriptors.
    """

    left = transport.MOST_DESCRIPTORS - 1  # how many more parts may each have a descriptor
    _rest: Optional[_Opening] = None  # has all the parts that come after those

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._openings: List[_Opening] = []
        self._buffers: List[Place] = []

    def copy(self, data: memoryview, is_private: bool = False) -> Place:
        """The receiver copies out those that share the last segment. Otherwise one part that the
        program keeps would keep the memory of all."""
        pool = self._pool
        if self.left > 0:
            opening = self.open(*pool.take(len(data)), is_private)
        else:
            opening = self._rest = self._rest or self.open(*pool.take(max(len(data), pool.rest)))
            pool.rest = opening.used + len(data)
        start, opening.used = opening.used, opening.used + len(data)
        opening.segment.write(start, data)
        return opening, start, len(data), opening is not self._rest

    def open(self, segment: Segment, descriptor: int, is_private: bool = False) -> _Opening:
        self.left -= 1
        self._openings.append(_Opening(self._pool, segment, descriptor, is_private))
        return self._openings[-1]

    def dumps(self, message: Message) -> memoryview:
        try:
            data = stdlib.dumps(message, self._is_in_band)
            if self._buffers:
                return stdlib.dumps(OnUnpickle(_loads, bytes(data), self._buffers))
            return data
        finally:
            self._pool.count_message()
            for opening in self._openings:
                os.close(opening.descriptor)

    # On stock, arrays and buffers arrive in private memory. So they are mapped privately, or a
    # forked child that changes one would change its parent's.

    def add_to(self, table: ReducerTable) -> None:
        if hasattr(sys.modules.get("numpy"), "ndarray"):
            table.setdefault(sys.modules["numpy"].ndarray, self._reduce_array)

    def _reduce_array(self, array: Any) -> object:
        """NumPy's own way to give its buffer needs Python 3.8, and keeps an array read-only."""
        dtype = array.dtype
        is_plain = dtype.kind in "biufcmMSUV" and dtype.isnative and not dtype.hasobject
        if array.nbytes <= SMALL or not is_plain or lacks_descriptors(0):
            return array.__reduce__()
        order = "F" if array.flags.fnc else "C"
        flat = array.ravel(order)
        place = self.copy(view(flat.ctypes.data, flat.nbytes), is_private=True)
        return type(array), (array.shape, dtype, OnUnpickle(_buffer, *place), 0, None, order)

    def _is_in_band(self, buffer: "pickle.PickleBuffer") -> bool:
        if buffer.raw().nbytes <= SMALL or lacks_descriptors(0):
            return True
        self._buffers.append(self.copy(buffer.raw(), is_private=True))
        return False


def _buffer(memory: memoryview, start: int, size: int, is_alone: bool) -> object:
    part = memory[start : start + size]
    return part if is_alone and may_keep_map() else bytearray(part)


def _loads(data: bytes, places: List[Any]) -> Message:
    return pickle.loads(data, buffers=[_buffer(*place) for place in places])


# Three things can run out: descriptors, memory maps, and the space in /dev/shm. Near a limit we
# fall back to copying, which is slower but needs none of them.


MOUNT = "/dev/shm"
# Tensors that the program may keep for ever leave this part of each limit to its other needs.
PROGRAMS_SHARE = 1 / 4
_RESERVED_BYTES = 8 << 20  # This much of the mount stays free for those of the next loaders.
# Nothing of ours takes the last few, so that one more frame can always come.
_RESERVED_DESCRIPTORS = 2 * transport.MOST_DESCRIPTORS


def lacks_descriptors(share: float) -> bool:
    """Whether this process has got into that last share of its limit, or into the last few."""
    return free_descriptors() <= max(_RESERVED_DESCRIPTORS, share * os.sysconf("SC_OPEN_MAX"))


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
    """Whether that many maps for tensors leave too few to the rest of the program. The limit is
    65,530 by default, so the first 1,000 are spared the reading of it."""
    return used > 1000 and used > _most_maps() * (1 - PROGRAMS_SHARE)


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
        may = 16 * workers * size <= free_on_mount() - _RESERVED_BYTES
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
    return size <= (free_on_mount() - _RESERVED_BYTES) * (1 - PROGRAMS_SHARE)
