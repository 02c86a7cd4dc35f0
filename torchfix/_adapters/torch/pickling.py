"""Our reducers of tensors and storages. They call torch's, or send a copy if `sharing` says so."""

import io
from functools import partial
from typing import Any, Callable, Dict, Optional, Set, Tuple

from ..._base.transfer import Reducers, ReducerTable
from ..._channel import files, room
from . import sharing, storages
from .storages import Storage, Tensor, reductions, torch

_FORKSERVER_MOST = 232  # It takes 256 descriptors for a new process, and some are not for tensors.


class _Proxy:
    """Stands for one storage in a pickle. Old torch makes a new object each time that a tensor is
    asked for its storage, so without this, each view would get a copy of its own."""

    is_under_view = False  # If so, a receiver that has to copy takes the tensors, and not this.
    file: Optional[io.FileIO] = None  # a copy, which stays open until the workers have it

    def __init__(self, storage: Storage, reduce: Callable[["_Proxy"], Any]) -> None:
        self.storage, self._reduce = storage, reduce

    def __reduce__(self) -> Any:
        return self._reduce(self)


def _same(storage: Storage) -> Storage:
    return storage


class _ByProxy(Reducers):
    def __init__(self, reduce: Callable[[_Proxy], object]) -> None:
        self._reduce = reduce
        self._proxies: Dict[int, _Proxy] = {}

    def add_to(self, table: ReducerTable) -> None:
        ours, torchs = self._reduce_storage, reductions.reduce_storage
        for kind in storages.CLASSES:
            if table.get(kind) is torchs:  # Some programs put a reducer of their own there.
                table[kind] = ours

    def _proxy(self, storage: Storage) -> _Proxy:
        return self._proxies.setdefault(storage._cdata, _Proxy(storage, self._reduce))

    def _reduce_storage(self, storage: Storage) -> object:
        if not storages.is_cpu(storage) or not storage.size():
            return reductions.reduce_storage(storage)
        return _same, (self._proxy(storage),)


# Tasks and batches.


class ForMessage(_ByProxy):
    def __init__(self, workers: int) -> None:
        super().__init__(partial(_send, workers, sharing.Allowance(workers)))
        self._workers = workers

    def add_to(self, table: ReducerTable) -> None:
        super().add_to(table)
        if table.get(torch.Tensor) is reductions.reduce_tensor:
            table[torch.Tensor] = self._reduce_tensor

    def _reduce_tensor(self, tensor: Tensor) -> object:
        storage = storages.behind(tensor)
        if storage is None:
            return reductions.reduce_tensor(tensor)
        proxy, size = self._proxies.get(storage._cdata), tensor.numel() * tensor.element_size()
        if proxy is None and storages.size_of(storage) > 2 * size + 1024:
            if not sharing.share(storage, self._workers):
                copy = sharing.copy_view(tensor, storage, self._workers) if size else tensor.clone()
                return reductions.reduce_tensor(copy)
            proxy = self._proxy(storage)
            proxy.is_under_view = True
        if proxy is None or not proxy.is_under_view:
            return reductions.reduce_tensor(tensor)
        return _receive_view, (*reductions.reduce_tensor(tensor), *_terms(storage))


def _terms(storage: Storage) -> Tuple[bool, bool]:
    return sharing.takes_descriptor(storage), sharing.is_programs(storage)


def _send(workers: int, allowance: sharing.Allowance, proxy: _Proxy) -> object:
    storage = proxy.storage
    if allowance.admits(storage):
        return _receive, (*reductions.reduce_storage(storage), True, False)
    if proxy.is_under_view or sharing.share(storage, workers):
        if storage in sharing.off_mount:  # Under `file_system`, torch would move it to the mount.
            reduced = storages.by_descriptor(storage, storages.descriptor_of(storage))
        else:
            reduced = reductions.reduce_storage(storage)
    elif room.lacks_descriptors(room.IN_TRANSIT) or files.why_no_memory_file():
        return storages.by_value(storage)
    else:
        with storages.copy_to_file(storage) as file:
            reduced = storages.by_descriptor(storage, file.fileno())
    return reduced if proxy.is_under_view else (_receive, (*reduced, *_terms(storage)))


def _receive(rebuild: Callable[..., Storage], args: Any, *terms: bool) -> Storage:
    storage = rebuild(*args)
    must_copy = sharing.must_copy_received(storage, *terms)
    return storages.private_copy(storage) if must_copy else storage


def _receive_view(rebuild: Callable[..., Tensor], args: Any, *terms: bool) -> Tensor:
    tensor = rebuild(*args)
    return tensor.clone() if sharing.must_copy_received(storages.behind(tensor), *terms) else tensor


# The dataset, on its way to a worker that is not forked.


class ForStart(_ByProxy):
    """One serves all workers of a loader, which so share one copy of what /dev/shm cannot hold."""

    def __init__(self, method: str) -> None:
        most = _FORKSERVER_MOST if method == "forkserver" else float("inf")
        super().__init__(partial(_hand_over, most, set()))

    def close(self) -> None:
        for proxy in self._proxies.values():
            if proxy.file is not None:
                proxy.file.close()
        self._proxies.clear()


def _hand_over(most: float, passed: Set[int], proxy: _Proxy) -> object:
    storage = proxy.storage
    if proxy.file is None and not storage.is_shared():
        # A copy doubles the dataset's memory, so torch's way is taken whenever that fits at all.
        fits = storages.size_of(storage) + (1 << 20) <= room.free_on_mount()
        is_on_mount = fits or files.why_no_memory_file()
        if is_on_mount and storages.is_by_name():
            return reductions.reduce_storage(storage)
        if len(passed) >= most or room.lacks_descriptors(room.KEPT):
            return storages.by_value(storage)
        proxy.file = None if is_on_mount else storages.copy_to_file(storage)
    passed.add(storage._cdata)
    if proxy.file is None:
        return reductions.reduce_storage(storage)
    return _receive_off_mount, storages.by_descriptor(storage, proxy.file.fileno())


def _receive_off_mount(rebuild: Callable[..., Storage], args: Any) -> Storage:
    storage = rebuild(*args)
    sharing.off_mount.add(storage)
    return storage
