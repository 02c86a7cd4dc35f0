"""What we do with torch's storages, whose private names have changed with its releases.

Runs in both processes, on the thread that pickles or unpickles.

A tensor is a shape over a storage, which is its memory. A storage here is of the kind that torch's
`reduce_storage` gets: typed until 1.10, then untyped. `transfer` decides how each one travels, and
this module has the two halves of each way:

    by_value        _copy      in the pickle's bytes
    (a Placement)   receive    in a segment, which `wrap` makes a storage again with no copy
    by_descriptor   _map       in a file that torch has shared, and that may come again
"""

import ctypes
import sys
import weakref
from contextlib import suppress
from functools import lru_cache, partial, wraps
from typing import Any, Callable, Dict, Optional, Tuple, Union

from ..._base import signals, stdlib
from ..._base.protocols import Duplicate
from ..._channel import pickling, segments
from ..._contract import Reducers, ReducerTable, Site

Storage = Any
Tensor = Any
Reduced = Tuple[Callable[..., Any], Tuple[Any, ...]]

torch: Any = sys.modules["torch"]
reductions: Any = sys.modules["torch.multiprocessing.reductions"]
_NEEDED = "reduce_storage reduce_tensor rebuild_storage_fd shared_cache storage_from_cache fd_id"
_METHODS = "_new_shared _get_shared_fd _cdata _weak_ref _new_with_weak_ptr _free_weak_ref"
CPU = torch.device("cpu")
_HAS_BITS = hasattr(torch.Tensor, "is_neg")  # From 1.10, a view can be conjugated or negated.
BASE: Any = getattr(torch.storage, "_StorageBase", ())
CLASSES = [
    kind
    for kind in getattr(torch, "_storage_classes", ())
    if issubclass(kind, BASE) and kind.is_cuda is not True  # From 1.12 that is a property.
]
SHARE = "_share_fd_" if CLASSES and hasattr(CLASSES[0], "_share_fd_") else "_share_fd_cpu_"
# NumPy's code for the elements of each typed storage.
_CODES = dict(zip("Byte Char Short Int Long Half Float Double Bool".split(), "Bbhilefd?"))
_wrapped: Dict[int, Callable[[], object]] = {}  # by storage, a weak reference to its memory
_moved: Dict[object, object] = {}  # by a weak reference to a storage, the memory that it once had


def missing() -> Optional[str]:
    """The first name that we need and this torch lacks."""
    if not CLASSES:
        return "_StorageBase"
    names = [(reductions, name) for name in (*_NEEDED.split(), "StorageWeakRef")]
    names += [(CLASSES[0], name) for name in (*_METHODS.split(), SHARE)]
    names += [(torch, "empty_strided")]
    return next((name for owner, name in names if not hasattr(owner, name)), None)


def is_by_name() -> bool:
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_system")


@lru_cache(maxsize=None)
def element_size(kind: type) -> int:
    return int(kind().element_size())


def size_of(storage: Storage) -> int:
    return int(storage.size() * storage.element_size())


def behind(tensor: Tensor) -> Optional[Storage]:
    """The storage of a dense tensor in the CPU's memory that is no more than its values."""
    if tensor.requires_grad or tensor.layout is not torch.strided or tensor.device != CPU:
        return None
    if getattr(tensor, "is_quantized", False) or getattr(tensor, "is_nested", False):
        return None
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage()
    storage = tensor.storage()
    return getattr(storage, "_storage", storage)


def descriptor_of(storage: Storage) -> int:
    try:
        return int(storage._get_shared_fd())
    except RuntimeError:  # It is in a file that has a name.
        return -1


def identity(storage: Storage) -> Tuple[int, int]:
    return storage._cdata, storage.data_ptr()


def memory_of(storage: Storage) -> memoryview:
    return segments.view(storage.data_ptr(), size_of(storage))


def wrap(kind: type, memory: memoryview) -> Storage:
    """A storage in that memory, which it keeps alive."""
    code = _CODES.get(kind.__name__.replace("Storage", ""))
    if code:
        storage: Storage = behind(torch.from_numpy(sys.modules["numpy"].frombuffer(memory, code)))
    else:
        storage = behind(torch.frombuffer(memory, dtype=torch.uint8))
    # The callback runs no bytecode, in which a Ctrl-C would be lost.
    _wrapped[storage._cdata] = weakref.ref(memory.obj, partial(_wrapped.pop, storage._cdata))
    pickling.default = _Forwarding()
    for reference in filter(reductions.StorageWeakRef.expired, list(_moved)):
        _moved.pop(reference, None)
    return storage


def about_to_move(storage: Storage) -> Storage:
    """To share a batch, torch moves it, which it need not on stock. That would free its segment
    under an array from `numpy()`, or under a model on another thread. So we keep that memory for
    as long as the storage lives."""
    reference = _wrapped.get(storage._cdata)
    if reference and not storage.is_shared():
        _moved[reductions.StorageWeakRef(storage)] = reference()
    return storage


@lru_cache(maxsize=None)
def can_wrap(kind: type) -> bool:
    """Before 1.11 that takes NumPy, and a type that NumPy has."""
    with suppress(Exception):
        return type(wrap(kind, memoryview(ctypes.create_string_buffer(8)).cast("B"))) is kind
    return False


# Pickling, and the functions that the receiver calls.


class StorageReducers(Reducers):
    """Has `reduce_storage` called once for each storage in the CPU's memory.

    Old torch makes a new object each time that a tensor is asked for its storage. Pickle would take
    those for different storages, and so each view would get a copy of its own.
    """

    def __init__(self) -> None:
        self.seen: Dict[int, Any] = {}  # for each, the storage or tensor that it first came as

    def add_to(self, table: ReducerTable) -> None:
        super().add_to(table)
        ours, torchs = self._reduce, reductions.reduce_storage
        for kind in CLASSES:
            if table.get(kind) is torchs:  # Some programs put a reducer of their own there.
                table[kind] = ours

    def _reduce(self, storage: Storage) -> object:
        if getattr(storage, "device", CPU) != CPU or not storage.size():
            return reductions.reduce_storage(storage)
        first = self.seen.setdefault(storage._cdata, storage)
        if first is storage:
            return self.reduce_storage(storage)
        return _storage_in, (first, type(storage))

    def reduce_storage(self, storage: Storage) -> object:
        return int, ()


class _Forwarding(StorageReducers):
    """For the program's own picklers, as when it puts a batch on a queue."""

    def _reduce(self, storage: Storage) -> object:
        return reductions.reduce_storage(about_to_move(storage))


def _storage_in(first: Any, kind: Any) -> Storage:
    """Until 1.10, a complex tensor and its real part have one storage, but as two classes."""
    reference = reductions.StorageWeakRef(behind(first) if torch.is_tensor(first) else first)
    return kind._new_with_weak_ptr(reference.cdata)


def reduce_tensor(tensor: Tensor, contents: Union[Storage, bytes]) -> Reduced:
    """For one that `behind` accepts. torch's own takes three times as long, and drops the bits.

    A tensor that is all of its storage can have that as bytes, which saves half of the rest.
    """
    shape = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
    bits = (tensor.is_conj(), tensor.is_neg()) if _HAS_BITS else ()
    return _tensor, (str(tensor.dtype)[len("torch.") :], contents, shape, *bits)


def _tensor(dtype: str, contents: Any, shape: Any, conj: bool = False, neg: bool = False) -> Tensor:
    if type(contents) is bytes:
        tensor = torch.empty_strided(shape[1], shape[2], dtype=getattr(torch, dtype), device=CPU)
        ctypes.memmove(tensor.data_ptr(), contents, len(contents))
    else:
        tensor = torch.empty(0, dtype=getattr(torch, dtype), device=CPU).set_(contents, *shape)
    tensor = tensor.conj() if conj else tensor
    return tensor._neg_view() if neg else tensor


def by_value(storage: Storage) -> Reduced:
    return _copy, (type(storage), storage.size(), memory_of(storage).tobytes())


def _copy(kind: type, count: int, source: Any) -> Storage:
    storage = kind(count)
    ctypes.memmove(storage.data_ptr(), source, size_of(storage))
    return storage


def receive(kind: type, memory: memoryview, start: int, size: int, is_alone: bool) -> Storage:
    """The storage that is in this part of a segment."""
    if is_alone and can_wrap(kind) and segments.may_keep_map():
        return wrap(kind, memory[:size])
    return _copy(kind, size // element_size(kind), segments.address_of(memory) + start)


def by_descriptor(storage: Storage, descriptor: int) -> Reduced:
    """Pickle a storage as this file, which has its contents and may come again."""
    kind: type = type(storage)
    rebuild = _map if can_wrap(kind) else reductions.rebuild_storage_fd
    return rebuild, (kind, stdlib.duplicate(descriptor), storage.size())


def _map(kind: type, duplicate: Duplicate, count: int) -> Storage:
    """As torch's function, this gives one storage for one file. But it keeps no descriptor."""
    with segments.closing(duplicate.detach()) as descriptor:
        key, size = ("torchfix", reductions.fd_id(descriptor)), count * element_size(kind)
        storage = reductions.storage_from_cache(kind, key)
        if storage is None or storage.is_shared():  # If so, the program has moved it elsewhere.
            memory = segments.map_file(descriptor, size)
            storage = receive(kind, memory, 0, size, True)
            if storage.data_ptr() == segments.address_of(memory):
                reductions.shared_cache[key] = reductions.StorageWeakRef(storage)
        return storage


# `file_system` sharing before torch 1.1.
#
# A process tells torch_shm_manager of each storage that it makes or opens, and waits for the answer
# in `poll`. Any handled signal ends that wait, whatever SA_RESTART says, and torch raises
# "Interrupted system call" (pytorch #14314). That would cost a batch, so signals are held back
# during those calls.


INTERRUPTIBLE_LAYOUTS = ("torch-0.4", "torch-1.0")


def _uninterrupted(function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def call(*args: Any) -> object:
        with signals.blocked(signals.ASYNCHRONOUS):
            return function(*args)

    return call


def guard_opening(site: Site) -> object:
    return staticmethod(_uninterrupted(getattr(site.owner, site.name)))


def guard_making() -> None:
    for kind in CLASSES:
        kind._share_filename_ = _uninterrupted(kind._share_filename_)
        kind._new_using_filename = staticmethod(_uninterrupted(kind._new_using_filename))
