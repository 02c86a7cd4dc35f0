"""Decide how each storage of a message travels.

Stock torch makes a file for each storage, and the receiver keeps a descriptor for it. Making and
freeing those files is most of the cost of a batch, and /dev/shm and descriptors both run out. Here
the first of these that applies is taken:

    The program has shared it       torch's own way, so it stays shared or the batch fails.
    It is small                     Its bytes go in the pickle.
    It was collated in a segment    That segment.
    The dataset keeps it            torch moves it to /dev/shm once, if there is room.
    Any other                       It is copied to a segment.

Where no segment can be had, the bytes go in the pickle. Outside Linux, torch's way is taken
for all but the small ones.
"""

import ctypes
import os
import sys
from functools import wraps
from typing import Any, List, Optional, Tuple

from ..._base.transfer import ReducerTable
from ..._channel import framing, room, segments
from ..._channel.placement import SMALL, Placement
from ..._channel.segments import Pool, Segment
from . import storages
from .storages import Storage, Tensor, reductions, torch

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
        spared = room.QUARTER if self._shared >= framing.MOST_DESCRIPTORS else 0
        if room.lacks_descriptors(spared) or room.lacks_maps(len(reductions.shared_cache)):
            return False
        with room.claim_on_mount(storages.size_of(storage), self._workers) as has_room:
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
        if not (self.pool and storages.can_wrap(kind)) or room.lacks_descriptors(0):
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
        allocator.mark_kept()

    def dumps(self, message: object) -> memoryview:
        return self._placement.dumps(message) if self._placement else super().dumps(message)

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
        if storage._cdata in self.seen or self._segment_of(storage) or not framing.HAS_DESCRIPTORS:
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
        if (storage.is_shared() and not is_ours) or (size > SMALL and not framing.HAS_DESCRIPTORS):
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
        if not placement or room.lacks_descriptors(0):
            return storages.by_value(storage)
        if segment and placement.left > 0:
            place = placement.open(segment, segment.lock()), 0, size, True
        else:
            place = placement.copy(storages.memory_of(storage))
        return storages.receive, (type(storage), *place)
