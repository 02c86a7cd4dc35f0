"""Decide how each of torch's storages travels: in a batch, in a task, or to a new worker.

Runs in both processes, on the thread that pickles.

Stock torch makes a file for each storage, and the receiver keeps a descriptor for it. Making and
freeing those files is most of the cost of a batch, and /dev/shm and descriptors both run out. For a
message, the first of these that applies is taken:

    The program has shared it       torch's own way, so it stays shared or the batch fails.
    It is small                     Its bytes go in the pickle.
    It was collated in a segment    That segment.
    The dataset keeps it            torch moves it to /dev/shm once, if there is room.
    Any other                       It is copied to a segment.

Where no segment can be had, the bytes go in the pickle. Outside Linux, torch's way is taken for all
but the small ones.

A dataset may return its whole embedding table with each batch. Stock sends that once, and we must
not copy it each time. We know that a storage is kept when it has outlived its message, so the first
time it arrives as a copy. Two kinds are taken to be kept at once: those in a worker's first large
batch, and one of which a view leaves most, and over `_HUGE`, unused.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, Dict, List, Optional, Tuple

from ..._base import files, settings, system
from ..._channel import pickling, segments, transport
from ..._channel.link import Pickler
from ..._channel.segments import SMALL, Placement, Pool, Segment
from ..._contract import Config, Reducers, ReducerTable, Transfer
from . import errors, storages
from .storages import Storage, Tensor, reductions, torch


@lru_cache(maxsize=None)
def _missing() -> Optional[str]:
    name = storages.missing()
    return name and f"this torch's storages have no {name}"


def obstacle() -> Optional[str]:
    partly = "it needs Linux. Small tensors still travel in their batch's bytes"
    return _missing() or (None if transport.HAS_DESCRIPTORS else partly)


class TorchTransfer(Transfer):
    def __init__(self, config: Config, wrapper: type) -> None:
        self._config = config
        self._extra: ReducerTable = {wrapper: errors.reduce} if errors.is_stock(wrapper) else {}
        is_on = config.fixes.shared_memory and not _missing()
        self._allocator = Allocator(config.size) if is_on else None
        self.has_segments = is_on and transport.HAS_DESCRIPTORS
        if config.fixes.shared_memory and not is_on:
            settings.warn_once(f"The fix shared_memory is off: {_missing()}")

    def for_message(self) -> Reducers:
        ours = ForMessage(self._allocator) if self._allocator else Reducers()
        ours.extra = self._extra
        return ours

    def for_start(self, arguments: object) -> Reducers:
        return ForStart(self._config, arguments) if self.has_segments else Reducers()

    def for_worker(self) -> object:
        """With `file_system` sharing, a spawned worker starts a torch_shm_manager of its own. Once
        it has sent a tensor, that process and our socket to it stay for good. A worker that has got
        a tensor from us uses our manager."""
        if self._config.method != "fork" and system.MEMORY_PERSISTS and storages.is_by_name():
            with suppress(RuntimeError):  # torch 1.2.0 cannot start one, and may never need to.
                return storages.torch.empty(1, device="cpu").share_memory_()
        return None

    def prepare_worker(self) -> None:
        if self._allocator:
            self._allocator.pool = Pool() if self.has_segments else None
            self._allocator.serve_collate()
        if self._config.layout.name in storages.INTERRUPTIBLE_LAYOUTS:
            storages.guard_making()

    def give_back(self) -> bool:
        return bool(self._allocator and self._allocator.pool and self._allocator.pool.give_back())

    def shares_by_file(self) -> bool:
        return storages.is_by_name()


# Batches and tasks.


_HUGE = 16 << 20  # We would not copy this much in vain, to learn whether the dataset keeps it.
_KEPT, _SHARED = "kept by the dataset", "shared by torchfix"


def _mark(label: str, storage: Storage) -> None:
    """torch's cache has a weak reference, during which no other storage can get this address."""
    reductions.shared_cache[label, storage._cdata] = reductions.StorageWeakRef(storage)


def _is(label: str, storage: Storage) -> bool:
    return (label, storage._cdata) in reductions.shared_cache


class Allocator:
    """What one sender remembers from message to message."""

    pool: Optional[Pool] = None  # Only a worker has one.
    has_sent_large = False

    def __init__(self, workers: int) -> None:
        self._workers, self._shared = workers, 0
        self.copied: List[Tuple[Any, int]] = []  # the last message's: a class and a weak reference

    def mark_kept(self) -> None:
        """Those that have outlived their message are kept. Marking all would leave the remains of
        dead ones between the heap's large blocks, and malloc could not use those again."""
        copied, self.copied = self.copied, []
        for kind, reference in copied:
            storage = kind._new_with_weak_ptr(reference)
            kind._free_weak_ref(reference)
            if storage is not None:
                _mark(_KEPT, storage)

    def share(self, storage: Storage) -> bool:
        """Have torch move a storage to shared memory, if there is room. It keeps a descriptor."""
        if storage.is_shared():
            return True
        spared = segments.PROGRAMS_SHARE if self._shared >= transport.MOST_DESCRIPTORS else 0
        if segments.lacks_descriptors(spared) or segments.lacks_maps(len(reductions.shared_cache)):
            return False
        with segments.claim_on_mount(storages.size_of(storage), self._workers) as has_room:
            if has_room:
                getattr(storages.about_to_move(storage), storages.SHARE)()
                _mark(_SHARED, storage)
                self._shared += 1
        return has_room

    def serve_collate(self) -> None:
        """In a worker, a collate function asks `_new_shared` for the memory to stack a batch in."""
        original, pid = storages.BASE._new_shared.__func__, os.getpid()

        def new_shared(cls: Any, count: int, **options: Any) -> Storage:
            is_cpu = options.get("device", "cpu") in (storages.CPU, "cpu")
            if cls not in storages.CLASSES or not is_cpu:
                return original(cls, count, **options)
            size = count * storages.element_size(cls)
            if size > SMALL and not (self.pool and os.getpid() == pid):  # A fork has no pool.
                return original(cls, count, **options)
            storage = self._in_segment(cls, size) if size > SMALL else None
            storage = cls(count) if storage is None else storage
            # Another function may pad its batch, and count on the zeros of fresh shared memory.
            if size <= SMALL or not _is_called_by_torchs_collate():
                ctypes.memset(storage.data_ptr(), 0, size)
            return storage

        method: Any = wraps(original)(new_shared)
        storages.BASE._new_shared = classmethod(method)

    def _in_segment(self, kind: type, size: int) -> Optional[Storage]:
        if not (self.pool and storages.can_wrap(kind)) or segments.lacks_descriptors(0):
            return None
        segment, opening = self.pool.take(size)
        with segments.closing(opening):
            storage = storages.wrap(kind, segment.lend(opening, size))
        segment.user = storages.identity(storage)
        return storage


def _is_called_by_torchs_collate() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("torch.utils.data.")


class ForMessage(storages.StorageReducers):
    def __init__(self, allocator: Allocator) -> None:
        super().__init__()
        self._allocator = allocator
        self._placement = Placement(allocator.pool) if allocator.pool else None
        # A table that comes with every batch is in the first one too. Copying it there would leave
        # it in memory twice, so the first large storages are all taken to be kept.
        self._is_first = not allocator.has_sent_large
        self.dumps = self._placement.dumps if self._placement else None
        allocator.mark_kept()

    def add_to(self, table: ReducerTable) -> None:
        super().add_to(table)
        if table.get(torch.Tensor) is reductions.reduce_tensor:
            table[torch.Tensor] = self._reduce_tensor
        if self._placement:
            self._placement.add_to(table)

    def _reduce_tensor(self, tensor: Tensor) -> object:
        storage = storages.behind(tensor)
        if storage is None:
            return reductions.reduce_tensor(tensor)
        size, whole = tensor.numel() * tensor.element_size(), storages.size_of(storage)
        if whole > SMALL:
            if whole > 2 * size and self._must_go_alone(storage, whole - size):
                return self._reduce_tensor(tensor.clone())
        elif size == whole and tensor.is_contiguous() and not storage.is_shared():
            if self.seen.setdefault(storage._cdata, tensor) is tensor:
                return storages.reduce_tensor(tensor, ctypes.string_at(tensor.data_ptr(), size))
        return storages.reduce_tensor(tensor, storage)

    def _must_go_alone(self, storage: Storage, unused: int) -> bool:
        """For a row of a table that cannot be shared, or each batch would copy the whole table."""
        if (
            storage._cdata in self.seen
            or self._segment_of(storage)
            or not transport.HAS_DESCRIPTORS
        ):
            return False
        is_table = unused > _HUGE or _is(_KEPT, storage)
        return is_table and not self._allocator.share(storage)

    def _segment_of(self, storage: Storage) -> Optional[Segment]:
        pool = self._allocator.pool
        return pool.find(storages.identity(storage)) if pool else None

    def reduce_storage(self, storage: Storage) -> object:
        allocator, placement, size = self._allocator, self._placement, storages.size_of(storage)
        # One that we have shared has no descriptor if the program has since shared it by name.
        is_ours = _is(_SHARED, storage) and storages.descriptor_of(storage) >= 0
        is_programs = storage.is_shared() and not is_ours
        if is_programs or (size > SMALL and not transport.HAS_DESCRIPTORS):
            return reductions.reduce_storage(storage)
        if size <= SMALL:
            return storages.by_value(storage)
        allocator.has_sent_large, segment = True, self._segment_of(storage)
        if not segment:
            is_first = self._is_first and placement and placement.left > 0
            is_kept = is_ours or is_first or _is(_KEPT, storage) or not placement
            if is_kept and allocator.share(storage):
                if placement:
                    placement.left -= 1
                return storages.by_descriptor(storage, storages.descriptor_of(storage))
            # torch's own weak reference has a finalizer, in which a Ctrl-C would be printed.
            allocator.copied.append((type(storage), storage._weak_ref()))
        if not placement or segments.lacks_descriptors(0):
            return storages.by_value(storage)
        if segment and placement.left > 0:
            place = placement.open(segment, segment.lock()), 0, size, True
        else:
            place = placement.copy(storages.memory_of(storage))
        return storages.receive, (type(storage), *place)


# The dataset's tensors, on their way to a worker that is not forked.
#
# torch moves each to /dev/shm and passes a descriptor, so the workers see what the main process
# later writes. Programs count on that. So a tensor is copied only where that way would fail.


# One message to a fork server takes 253 descriptors. Four are Python's, and five are ours.
_FORKSERVER_MOST = 244
_FORKSERVER_SAFE = 200  # This leaves some to whatever else the dataset holds.
# The most descriptors that the main process keeps for a worker: its two sockets, its lifeline, and
# up to two of Python's. The loader's own count as two more workers.
_FOR_EACH_WORKER = 5


class ForStart(storages.StorageReducers):
    """One serves all workers of a loader, which so share one copy of what /dev/shm cannot hold."""

    def __init__(self, config: Config, arguments: object) -> None:
        super().__init__()
        self._config, self._arguments = config, arguments
        self._copies: Dict[int, int] = {}  # by storage, the descriptor of its copy
        self._can_pass_all: Optional[bool] = None

    def close(self) -> None:
        while self._copies:
            os.close(self._copies.popitem()[1])
        self.seen.clear()
        self._arguments = None

    def reduce_storage(self, storage: Storage) -> object:
        if storage._cdata in self._copies:
            return storages.by_descriptor(storage, self._copies[storage._cdata])
        if storage.is_shared():
            return reductions.reduce_storage(storage)
        # A megabyte stays free, for the semaphores of the loader's queues.
        fits = storages.size_of(storage) + (1 << 20) <= segments.free_on_mount()
        is_on_mount = fits or files.why_no_memory_file()
        if not (is_on_mount and storages.is_by_name()) and not self._has_descriptor():
            _warn("are too many to pass to a new process", "Hold them in fewer, larger tensors")
            return storages.by_value(storage)
        if is_on_mount:
            return reductions.reduce_storage(storages.about_to_move(storage))
        _warn("do not fit in /dev/shm", "Enlarge it (Docker: --shm-size)")
        self._copies[storage._cdata] = files.shared_file()
        files.write_at(self._copies[storage._cdata], 0, storages.memory_of(storage))
        return self.reduce_storage(storage)

    def _has_descriptor(self) -> bool:
        """Near a limit, we count all that the dataset needs. If that fails on stock too, we stop
        here, so that the program has descriptors left for its own files."""
        is_served = self._config.method == "forkserver"
        if self._can_pass_all is None:
            is_near = is_served and len(self.seen) > _FORKSERVER_SAFE
            if not is_near and not segments.lacks_descriptors(segments.PROGRAMS_SHARE):
                return True
            counter, collector = storages.StorageReducers(), pickling.Collector()
            pickling.call(counter, collector, lambda: Pickler(len).dump(self._arguments))
            total = len(counter.seen) + len(collector.found.numbers if collector.found else ())
            unshared = sum(not each.is_shared() for each in counter.seen.values())
            needed = unshared + _FOR_EACH_WORKER * (self._config.size + 2)
            fits = needed <= segments.free_descriptors()
            self._can_pass_all = fits and not (is_served and total > _FORKSERVER_MOST)
        return self._can_pass_all


def _warn(cause: str, cure: str) -> None:
    settings.warn_once(
        f"The dataset's tensors {cause}, so its workers get copies of some. They will "
        f"not see what this process writes to those later. {cure} if they should."
    )
