"""Which of our reducers a loader gets. This is loaded with the first loader that has workers."""

from contextlib import suppress
from functools import lru_cache
from typing import Optional

from ..._base import settings, system
from ..._base.config import Config
from ..._base.transfer import Reducers, ReducerTable, Transfer
from ..._channel import framing
from ..._channel.segments import Pool
from . import errors, shm_manager, storages
from .allocator import Allocator, ForMessage
from .dataset import ForStart


@lru_cache(maxsize=None)
def _missing() -> Optional[str]:
    name = storages.missing()
    return name and f"this torch's storages have no {name}"


def obstacle() -> Optional[str]:
    partly = "it needs Linux. Small tensors still travel in their batch's bytes"
    return _missing() or (None if framing.HAS_DESCRIPTORS else partly)


class TorchTransfer(Transfer):
    def __init__(self, config: Config, wrapper: type) -> None:
        self._config = config
        self._extra: ReducerTable = {wrapper: errors.reduce} if errors.is_stock(wrapper) else {}
        is_on = config.fixes.shared_memory and not _missing()
        self._allocator = Allocator(config.size) if is_on else None
        self.has_segments = is_on and framing.HAS_DESCRIPTORS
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
        if self._config.layout.name in shm_manager.LAYOUTS:
            shm_manager.guard_making()

    def give_back(self) -> bool:
        return bool(self._allocator and self._allocator.pool and self._allocator.pool.give_back())
