"""The dataset's tensors, on their way to a worker that is not forked.

torch moves each to /dev/shm and passes a descriptor, so the workers see what the main process later
writes. Programs count on that. So a tensor is copied only where that way would fail.
"""

import os
from typing import Dict, Optional

from ..._base import settings
from ..._base.config import Config
from ..._channel import by_value, files, pickling, room
from . import storages
from .storages import Storage, reductions

# One message to a fork server takes 253 descriptors. Four are Python's, and five are ours.
_FORKSERVER_MOST = 244
_FORKSERVER_SAFE = 200  # This leaves some to whatever else the dataset holds.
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
        fits = storages.size_of(storage) + (1 << 20) <= room.free_on_mount()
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
            if not is_near and not room.lacks_descriptors(room.QUARTER):
                return True
            counter, collector = storages.StorageReducers(), pickling.Collector()
            pickling.call(counter, collector, lambda: by_value.Pickler(len).dump(self._arguments))
            total = len(counter.seen) + len(collector.found.numbers if collector.found else ())
            unshared = sum(not each.is_shared() for each in counter.seen.values())
            fits = unshared + _FOR_EACH_WORKER * (self._config.size + 2) <= room.free_descriptors()
            self._can_pass_all = fits and not (is_served and total > _FORKSERVER_MOST)
        return self._can_pass_all


def _warn(cause: str, cure: str) -> None:
    settings.warn_once(
        f"The dataset's tensors {cause}, so its workers get copies of some. They will "
        f"not see what this process writes to those later. {cure} if they should."
    )
