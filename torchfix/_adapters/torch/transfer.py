"""Which of our reducers a loader gets. This is loaded with the first loader that has workers."""

import sys
from contextlib import suppress
from functools import lru_cache
from typing import Optional

from ..._base import settings, system
from ..._base.config import Config
from ..._base.transfer import Reducers, ReducerTable, Transfer
from . import errors, pickling, sharing, shm_manager, storages


@lru_cache(maxsize=None)
def obstacle() -> Optional[str]:
    if sys.platform != "linux":
        return "it needs Linux"
    missing = storages.missing()
    return missing and f"this torch's storages have no {missing}"


class TorchTransfer(Transfer):
    def __init__(self, config: Config, wrapper: type) -> None:
        self._config, self._wrapper = config, wrapper if errors.is_stock(wrapper) else None
        self.may_copy = config.fixes.shared_memory and not obstacle()
        if config.fixes.shared_memory and sys.platform == "linux" and obstacle():
            settings.warn_once(f"The fix shared_memory is off: {obstacle()}")

    def for_message(self) -> Reducers:
        tensors = pickling.ForMessage(self._config.size) if self.may_copy else Reducers()
        return _WithErrors(tensors, self._wrapper) if self._wrapper else tensors

    def for_start(self) -> Reducers:
        return pickling.ForStart(self._config.method) if self.may_copy else Reducers()

    def for_worker(self) -> object:
        """With `file_system` sharing, a spawned worker starts a torch_shm_manager of its own. Once
        it has sent a tensor, that process and our socket to it stay for good. A worker that has got
        a tensor from us uses our manager."""
        if self._config.method != "fork" and system.MEMORY_PERSISTS and storages.is_by_name():
            with suppress(RuntimeError):  # torch 1.2.0 cannot start one, and may never need to.
                return storages.torch.empty(1, device="cpu").share_memory_()
        return None

    def prepare_worker(self) -> None:
        if self.may_copy:
            sharing.allocate_in_worker(self._config.size)
        if self._config.layout.name in shm_manager.LAYOUTS:
            shm_manager.guard_making()


class _WithErrors(Reducers):
    def __init__(self, others: Reducers, wrapper: type) -> None:
        self._others, self._wrapper = others, wrapper

    def add_to(self, table: ReducerTable) -> None:
        table.setdefault(self._wrapper, errors.reduce)
        self._others.add_to(table)
