"""Decide where a storage is shared, by the room that there is.

Where there is room, torch's own code puts it in /dev/shm, and each process that has it keeps a
descriptor and a map. Otherwise:

    What is short                   What happens to the storage
    /dev/shm                        It is made in, or copied to, a file from memfd_create.
    The sender's descriptors        It is copied likewise, or at last pickled with its bytes.
    The receiver's, or its maps     The receiver copies it, and lets the shared one go.

Only torch's own code can move a storage in place. A copy is made anew for each message, as the
dataset may have written to its storage meanwhile. So of a small view, only the view is copied.
"""

from collections import deque
from contextlib import suppress
from functools import wraps
from typing import Any, Deque, Optional, Set

from ..._channel import files, room
from . import storages
from .storages import Storage, Tensor


class _WeakSet:
    """Storages by address. A weak reference is that address, and keeps it from being reused.

    torch's StorageWeakRef has a finalizer, which would print and lose a signal handler's
    exception in the thread that loads.
    """

    def __init__(self) -> None:
        self._addresses: Set[int] = set()
        self._to_check: Deque[int] = deque()  # Only the thread that takes one may free it.

    def add(self, storage: Storage) -> None:
        if storage in self:
            return
        address = storage._weak_ref()
        self._addresses.add(address)
        self._to_check.append(address)
        with suppress(IndexError):
            for _ in range(2):  # Two for each new one, so the dead never pile up.
                address = self._to_check.popleft()
                if storage._expired(address):
                    self._addresses.discard(address)
                    storage._free_weak_ref(address)
                else:
                    self._to_check.append(address)

    def __contains__(self, storage: Storage) -> bool:
        return storage._cdata in self._addresses


_for_sending = _WeakSet()  # These were shared only to be sent.
off_mount = _WeakSet()  # These are files from memfd_create.


def is_programs(storage: Storage) -> bool:
    """Whether the program has shared it, and so may count on both processes seeing a write."""
    return storage.is_shared() and storage not in _for_sending


def takes_descriptor(storage: Storage) -> bool:
    return not (storages.is_by_name() and storage.is_shared()) or storage in off_mount


def share(storage: Storage, workers: int) -> bool:
    """Share the storage itself, as torch would, if there is room. False if it must be copied."""
    if storage.is_shared():
        spared = room.PROGRAMS if is_programs(storage) else room.IN_TRANSIT
        return not (takes_descriptor(storage) and room.lacks_descriptors(spared))
    # The dataset may keep it, and with it the descriptor and the map.
    if room.lacks_maps(storages.count_mapped()):
        return False
    if not storages.is_by_name() and room.lacks_descriptors(room.KEPT):
        return False
    with room.claim_on_mount(storages.size_of(storage), workers) as has_room:
        if not has_room and not files.why_no_memory_file():
            return False
        storage.share_memory_()
    _for_sending.add(storage)
    return True


class Allowance:
    """Room for the next few small storages of a message, found with one look for all of them.

    A look for each, as `share` takes, costs about as much as sharing a small storage.
    """

    _COUNT, _SIZE = 16, 1 << 16

    def __init__(self, workers: int) -> None:
        self._workers, self._left = workers, 0

    def admits(self, storage: Storage) -> bool:
        """If so, the caller has torch share it by descriptor at once."""
        if storage.is_shared() or storages.size_of(storage) > self._SIZE:
            self._left = 0  # This one may take the room that was found.
            return False
        if not self._left:
            if not self._has_room():
                return False
            self._left = self._COUNT
        self._left -= 1
        _for_sending.add(storage)
        return True

    def _has_room(self) -> bool:
        return (
            not storages.is_by_name()
            and not room.lacks_descriptors(room.KEPT, 2 * self._COUNT)  # torch's, and the message's
            and not room.lacks_maps(storages.count_mapped() + self._COUNT)
            and room.mount_has_plenty(self._COUNT * self._SIZE, self._workers)
        )


def must_copy_received(storage: Storage, takes_descriptor: bool, is_programs: bool) -> bool:
    if takes_descriptor:
        # torch has closed the descriptor that came, which may be the one that tells of a lack.
        spared = room.first_spared(room.PROGRAMS if is_programs else room.KEPT)
        if storages.descriptor_of(storage) >= spared:
            return True
        if not is_programs and room.lacks_descriptors(room.KEPT):
            return True
    return not is_programs and room.lacks_maps(storages.count_mapped())


def copy_view(tensor: Tensor, storage: Storage, workers: int) -> Tensor:
    """A copy of this view of that storage, made where it can be sent from."""
    kind, count = type(storage), tensor.numel() * tensor.element_size() // storage.element_size()
    lacks_maps = room.lacks_maps(storages.count_mapped())
    small = kind(count) if lacks_maps else _allocate(kind, count, workers)
    if small is None:
        small = kind._new_shared(count)
    _for_sending.add(small)
    return storages.copy_into(small, tensor)


def allocate_in_worker(workers: int) -> None:
    """A collate function asks for shared memory, and stacks its batch straight into that."""
    original = storages.BASE._new_shared.__func__

    def new_shared(cls: Any, size: int, **options: Any) -> Storage:
        if size <= 0 or cls not in storages.CLASSES or str(options.get("device", "cpu")) != "cpu":
            return original(cls, size, **options)
        storage = _allocate(cls, size, workers)
        if storage is None:
            storage = original(cls, size, **options)
        _for_sending.add(storage)
        return storage

    method: Any = wraps(original)(new_shared)
    storages.BASE._new_shared = classmethod(method)


def _allocate(kind: type, count: int, workers: int) -> Optional[Storage]:
    """A storage to fill and send, or None if there is room for torch to make it."""
    size = count * kind().element_size()
    is_on_mount = room.mount_has_plenty(size, workers) or files.why_no_memory_file()
    if is_on_mount and storages.is_by_name():
        return None
    if room.lacks_descriptors(room.IN_TRANSIT):
        return kind(count)
    if is_on_mount:
        return None
    storage = storages.map_new_file(kind, count)
    off_mount.add(storage)
    return storage
