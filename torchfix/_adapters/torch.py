"""torch's layouts, oldest first. Each states only what changed."""

import atexit
import sys
from contextlib import suppress

from .layout import Layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Optional, Sequence, Tuple


class Torch04(Layout):
    """0.4.0 and 0.4.1 differ only in the class of their index queues, which we make."""

    name = "torch-0.4"
    gate = "_DataLoaderIter"  # also for num_workers=0, until 1.2
    context_global: "Optional[str]" = "multiprocessing"
    default_context = "torch.multiprocessing"
    pin_loop = "_worker_manager_loop"
    sigchld_calls: "Sequence[str]" = ("_update_worker_pids", "_set_SIGCHLD_handler")
    index_queues_first = True
    data_queue, shutdown_flag, pids_flag = "data_queue", "shutdown", "worker_pids_set"
    pin_thread = "worker_manager_thread"
    worker_loop = "_worker_loop"
    worker_arguments: "Sequence[str]" = ("dataset", "index_queue", "data_queue", "collate_fn")
    native_handlers = ("torch.utils.data.dataloader", "_set_worker_signal_handlers")

    @classmethod
    def pins(cls, args: "Sequence[Any]", kwargs: "Dict[str, Any]") -> bool:
        for_timeout = cls is Torch04 and cls.loader(args, kwargs).timeout > 0
        return for_timeout or super().pins(args, kwargs)

    @classmethod
    def unregister(cls, key: int) -> None:
        with suppress(ValueError):
            sys.modules["torch._C"]._remove_worker_pids(key)

    @classmethod
    def is_timeout(cls, error: BaseException) -> bool:
        return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")

    @classmethod
    def rank(cls) -> "Optional[int]":
        try:
            return int(sys.modules["torch.distributed"].get_rank())
        except Exception:  # each release has its own way to say that there is no process group
            return None

    @classmethod
    def shares_by_file(cls) -> bool:
        return bool(sys.modules["torch.multiprocessing"].get_sharing_strategy() == "file_system")


class Torch10(Torch04):
    name = "torch-1.0"
    pin_loop = "_pin_memory_loop"
    index_queues_first = False
    pin_thread = "pin_memory_thread"
    worker_arguments: "Sequence[str]" = ("dataset", "index_queue", "data_queue", "done_event")


class Torch11(Torch10):
    name = "torch-1.1"
    pin_loop = "_utils.pin_memory._pin_memory_loop"
    sigchld_calls = (
        "_utils.signal_handling._set_worker_pids",
        "_utils.signal_handling._set_SIGCHLD_handler",
    )
    worker_loop = "_utils.worker._worker_loop"
    native_handlers = ("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers")


class Torch12(Torch11):
    name = "torch-1.2"
    gate = "_MultiProcessingDataLoaderIter"
    context_global = None
    worker_arguments = (
        *("dataset_kind", "dataset", "index_queue", "data_queue", "done_event"),
        "auto_collation",
    )

    @classmethod
    def sample_probe(cls, args: "Sequence[Any]") -> "Callable[[], bool]":
        iterable, dataset, auto_collation = args[0], args[1], args[5]
        if type(dataset) is list and len(dataset) == 1:  # from 2.14, so that the loop can pop it
            dataset = dataset[0]
        return lambda: bool(auto_collation and (iterable or _loads_by_sample(dataset)))


class Torch13(Torch12):
    name = "torch-1.3"
    reset = "_reset"  # from 1.7
    data_queue, shutdown_flag, pids_flag = "_data_queue", "_shutdown", "_worker_pids_set"
    pin_thread = "_pin_memory_thread"

    @classmethod
    def overrides(cls, base: "Any", keeps_batch: "Callable[[Any], bool]") -> "Dict[str, Any]":
        # From 2.13. It files the iterator in a WeakSet, whose callback could swallow a Ctrl-C.
        name = "_register_persistent_workers_atexit"
        return {name: lambda self: None} if hasattr(base, name) else {}

    @classmethod
    def after_init(cls, iterator: "Any") -> None:
        # 1.11 to 2.12 register this for each pinned, persistent worker. It runs before our exit
        # hook, waits 5 s for each, and keeps each one's descriptors until then.
        if hasattr(iterator, "_clean_up_worker"):
            atexit.unregister(iterator._clean_up_worker)

    @classmethod
    def prepare_exit(cls) -> None:
        # 1.11 prints a traceback for each entry that this cache still has as Python shuts down.
        if sys.modules["torch"].__version__.startswith("1.11."):
            clear = sys.modules["torch.multiprocessing.reductions"].shared_cache.clear
            atexit.unregister(clear)
            atexit.register(clear)


def _loads_by_sample(dataset: "Any") -> bool:
    batched = getattr(dataset, "__getitems__", None)
    if not batched:
        return True
    if getattr(batched, "__module__", "") != "torch.utils.data.dataset":
        return False
    # Subset and StackDataset loop over samples themselves, unless what they wrap loads batches.
    parts = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    parts = parts.values() if isinstance(parts, dict) else parts
    return not any(getattr(part, "__getitems__", None) for part in parts)


ADAPTERS: "Tuple[Any, ...]" = (Torch04, Torch10, Torch11, Torch12, Torch13)
