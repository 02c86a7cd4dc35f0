"""What we do with torch's storages, whose private names have changed with its releases.

A storage here is of the kind that torch's `reduce_storage` gets: typed until 1.10, then untyped.
"""

import ctypes
import io
import os
import sys
from typing import Any, Callable, Optional, Tuple

from ..._base import stdlib
from ..._channel import files

Storage = Any
Tensor = Any
Reduced = Tuple[Callable[..., Any], Tuple[Any, ...]]

torch: Any = sys.modules["torch"]
reductions: Any = sys.modules["torch.multiprocessing.reductions"]
_NEEDED = "reduce_storage reduce_tensor rebuild_storage_fd shared_cache"
_METHODS = "_get_shared_fd _cdata _weak_ref _expired _free_weak_ref"
_CPU = torch.device("cpu")
BASE: Any = getattr(torch.storage, "_StorageBase", ())
CLASSES = [
    kind
    for kind in getattr(torch, "_storage_classes", ())
    if issubclass(kind, BASE) and kind.is_cuda is not True  # From 1.12 that is a property.
]


def missing() -> Optional[str]:
    """The first name that we need and this torch lacks."""
    if not CLASSES:
        return "_StorageBase"
    names = [(reductions, name) for name in _NEEDED.split()]
    names += [(BASE, "_new_shared"), (CLASSES[0], _mapper(CLASSES[0]))]
    names += [(CLASSES[0], name) for name in _METHODS.split()]
    return next((name for owner, name in names if not hasattr(owner, name)), None)


def _mapper(kind: type) -> str:
    return "_new_shared_fd" if hasattr(kind, "_new_shared_fd") else "_new_shared_fd_cpu"


def is_by_name() -> bool:
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_system")


def count_mapped() -> int:
    """At least as many as the live storages that this process has sent or received."""
    return len(reductions.shared_cache)


def is_cpu(storage: Storage) -> bool:
    device = getattr(storage, "device", None)
    return bool(not storage.is_cuda if device is None else device == _CPU)


def size_of(storage: Storage) -> int:
    return int(storage.size() * storage.element_size())


def behind(tensor: Tensor) -> Optional[Storage]:
    """The storage of a dense tensor in the CPU's memory that is no more than its values."""
    if tensor.requires_grad or tensor.layout is not torch.strided or tensor.device != _CPU:
        return None
    if getattr(tensor, "is_quantized", False) or getattr(tensor, "is_nested", False):
        return None
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage()
    storage = tensor.storage()
    return getattr(storage, "_storage", storage)


def copy_into(storage: Storage, tensor: Tensor) -> Tensor:
    """A copy of the tensor that fills this storage, which is of the kind that `behind` gives."""
    return tensor.new().set_(storage).view(tensor.size()).copy_(tensor)


def map_new_file(kind: type, count: int) -> Storage:
    """A shared storage of that many elements that takes no room in /dev/shm."""
    with files.memory_file() as file:
        file.truncate(count * kind().element_size())
        storage = getattr(kind, _mapper(kind))(file.fileno(), count)
    os.set_inheritable(descriptor_of(storage), False)  # torch's copy has lost that flag.
    return storage


def descriptor_of(storage: Storage) -> int:
    try:
        return int(storage._get_shared_fd())
    except RuntimeError:  # A change of the sharing strategy has moved it to a named file.
        return -1


def copy_to_file(storage: Storage) -> io.FileIO:
    return files.shared_copy(_memory(storage))


def by_descriptor(storage: Storage, descriptor: int) -> Reduced:
    """Pickle a storage as this file, which has its contents."""
    arguments = type(storage), stdlib.duplicate(descriptor), storage.size()
    return reductions.rebuild_storage_fd, arguments


def by_value(storage: Storage) -> Reduced:
    return _from_bytes, (type(storage), storage.size(), _memory(storage).tobytes())


def private_copy(storage: Storage) -> Storage:
    return _from_bytes(type(storage), storage.size(), storage.data_ptr())


def _from_bytes(kind: type, count: int, source: Any) -> Storage:
    storage = kind(count)
    ctypes.memmove(storage.data_ptr(), source, size_of(storage))
    return storage


def _memory(storage: Storage) -> memoryview:
    # ctypes makes a class for each length, so one huge length serves for all.
    return memoryview(_Bytes.from_address(storage.data_ptr())).cast("B")[: size_of(storage)]


_Bytes = ctypes.c_char * sys.maxsize
