"""torch's layouts, oldest first. Each states only what changed.

Runs anywhere. It is loaded during `import torch`, so all that needs torch's storages is in the
other modules of this folder, which the first loader with workers imports.
"""

import atexit
import sys
from contextlib import suppress
from types import MethodType
from typing import Any, List, Optional, Sequence, Tuple

from ..._base.protocols import Message
from ..._contract import (
    Builder,
    Config,
    Construction,
    EventKeys,
    Layout,
    Locate,
    Messages,
    SampleProbe,
    Transfer,
)
from .. import release_of


class TorchConstruction(Construction):
    def is_stream(self) -> bool:
        # 1.2 has another name for that attribute, and fastai sets it for a dataset of its own kind.
        kind = getattr(sys.modules["torch.utils.data"], "IterableDataset", ())  # from 1.2
        return bool(getattr(self.loader(), "_dataset_kind", isinstance(self.dataset(), kind)))

    def starts_workers_at_once(self) -> bool:
        # A BatchSampler runs nothing before its first batch. A data pipe may wait for other ranks.
        plain, loader = sys.modules["torch.utils.data.sampler"].BatchSampler, self.loader()
        is_map = not getattr(loader, "_dataset_kind", 0)
        return is_map and type(getattr(loader, "batch_sampler", None)) is plain

    def skip_exit_hook(self) -> None:
        # From 2.13, this puts the iterator in a WeakSet, whose callback could swallow a Ctrl-C.
        if hasattr(type(self.instance), "_register_persistent_workers_atexit"):
            self.instance._register_persistent_workers_atexit = int  # That does nothing.

    def after_init(self) -> None:
        # 1.11 to 2.12 register this for each pinned, persistent worker. It runs before our exit
        # hook, waits 5 s for each, and keeps each one's descriptors until then.
        if hasattr(self.instance, "_clean_up_worker"):
            atexit.unregister(self.instance._clean_up_worker)


class TorchMessages(Messages):
    """A worker sends `(batch number, data)`. The data may be an `ExceptionWrapper`, which `next()`
    raises, or the mark of an iterable's end."""

    def data_in(self, message: Message) -> Any:
        return message[-1] if type(message) is tuple and message else None

    def is_resume(self, message: Message) -> bool:
        return type(message).__name__ == "_ResumeIteration"

    def ends_stream(self, message: Message) -> bool:
        return type(self.data_in(message)).__name__ == "_IterableDatasetStopIteration"

    def failed_batch(self, batch: int, worker: int, error: BaseException) -> Message:
        def reraise() -> None:
            raise error

        wrapper = object.__new__(_exception_wrapper())
        wrapper.exc_type, wrapper.exc_msg, wrapper.where = type(error), str(error), "on its way"
        if hasattr(wrapper, "reraise"):
            wrapper.reraise = reraise
        else:  # Before 1.2, `next()` raises `exc_type(exc_msg)`.
            wrapper.exc_type = lambda text: error
        return batch, wrapper

    def error_in(self, message: Message) -> Optional[Tuple[type, str]]:
        data = self.data_in(message)
        return (data.exc_type, data.exc_msg) if type(data) is _exception_wrapper() else None

    def note_origin(self, message: Message, origin: str, keys: EventKeys) -> None:
        wrapper = self.data_in(message)
        # torch sends an error of `worker_init_fn` in the place of the first batch.
        if "init_fn(worker_id)" not in wrapper.exc_msg:
            wrapper.torchfix_origin = origin, keys  # `errors` reads this.


class Torch04(Layout):
    """0.4.0 and 0.4.1 differ only in the class of their index queues, which we make."""

    name = "torch-0.4"
    kind = "torch.utils.data.DataLoader"
    construction, messages = TorchConstruction, TorchMessages()
    patched_class = "_DataLoaderIter"  # Until 1.2, it also serves num_workers=0.
    context_global: Optional[str] = "multiprocessing"
    default_context = "torch.multiprocessing"
    pin_loop = "_worker_manager_loop"
    register_pids = "_update_worker_pids"
    data_queue, shutdown_flag, pids_flag = "data_queue", "shutdown", "worker_pids_set"
    pin_thread, pin_flag = "worker_manager_thread", "pin_memory"
    timeout, workers = "timeout", "workers"
    worker_loop = "_worker_loop"
    worker_arguments: Sequence[str] = ("dataset", "index_queue", "data_queue", "collate_fn")
    native_handlers = ("torch.utils.data.dataloader", "_set_worker_signal_handlers")

    def load(self) -> Builder:
        from ..._caller.construction import build
        from . import sources, transfer  # noqa: F401 - Only loaded code can be hidden from Dynamo.

        return build

    def pins(self, iterator: Any) -> bool:
        # 0.4 also starts that thread for a time-out alone.
        return (type(self) is Torch04 and iterator.timeout > 0) or super().pins(iterator)

    def stop_seconds(self, busy: int) -> float:
        # It waits for each worker in turn, and before 1.6 without a limit.
        waits_for_ever = release_of(sys.modules["torch"].__version__) < (1, 6)
        return float("inf") if waits_for_ever else super().stop_seconds(busy) * busy

    def unregister_pids(self, key: int) -> None:
        with suppress(ValueError):
            sys.modules["torch._C"]._remove_worker_pids(key)

    def is_timeout(self, error: BaseException) -> bool:
        return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")

    def stands_for(self, thing: Any) -> Sequence[object]:
        return thing, vars(thing).get("base_dataloader")  # Accelerate's loaders wrap one.

    def locator(self, dataset: object, is_workers_own: bool) -> Locate:
        from . import sources

        make = sources.locator if sources.is_wrapper(dataset) else super().locator
        return make(dataset, is_workers_own)

    def transfer(self, config: Config) -> Transfer:
        from .transfer import TorchTransfer

        return TorchTransfer(config, _exception_wrapper())

    def sharing_obstacle(self) -> Optional[str]:
        from .transfer import obstacle

        return obstacle()


class Torch10(Torch04):
    name = "torch-1.0"
    pin_loop = "_pin_memory_loop"
    pin_thread = "pin_memory_thread"
    worker_arguments: Sequence[str] = ("dataset", "index_queue", "data_queue", "done_event")


class Torch11(Torch10):
    name = "torch-1.1"
    pin_loop = "_utils.pin_memory._pin_memory_loop"
    register_pids = "_utils.signal_handling._set_worker_pids"
    worker_loop = "_utils.worker._worker_loop"
    native_handlers = ("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers")


class Torch12(Torch11):
    name = "torch-1.2"
    patched_class = "_MultiProcessingDataLoaderIter"
    context_global = None
    worker_arguments = (
        *("dataset_kind", "dataset", "index_queue", "data_queue", "done_event"),
        "auto_collation",
    )
    workers_status = "workers_status"

    def sample_probe(self, args: Sequence[Any]) -> SampleProbe:
        iterable, dataset, auto_collation = args[0], args[1], args[5]
        if type(dataset) is list and len(dataset) == 1:  # From 2.14, the loop pops it from a list.
            dataset = dataset[0]

        def probe() -> Tuple[bool, Sequence[MethodType], bool]:
            module = sys.modules["torch.utils.data._utils.fetch"]
            fetch = (
                module._IterableDatasetFetcher if iterable else module._MapDatasetFetcher
            ).fetch
            # A program that has replaced `fetch` may hand the indices to a call of its own.
            if not auto_collation or getattr(fetch, "__globals__", None) is not vars(module):
                return False, (), False
            try:
                if iterable or "__getitems__" not in fetch.__code__.co_names:  # before 1.13
                    return True, (), True
                loops, may_end = _loops_in(dataset)
                return not getattr(dataset, "__getitems__", None), loops, may_end
            except Exception:  # A dataset's `__getattr__` has raised. torch will report that.
                return False, (), False

        return probe


class Torch13(Torch12):
    name = "torch-1.3"
    reset = "_reset"  # from 1.7
    data_queue, shutdown_flag, pids_flag = "_data_queue", "_shutdown", "_worker_pids_set"
    pin_thread, pin_flag = "_pin_memory_thread", "_pin_memory"
    timeout, workers, workers_status = "_timeout", "_workers", "_workers_status"

    def prepare_exit(self) -> None:
        # 1.11 prints a traceback for each entry of this cache if Python clears `torch` first at
        # exit. Importing us can cause that order, even in a program that has no loader.
        if sys.modules["torch"].__version__.startswith("1.11."):
            clear = sys.modules["torch.multiprocessing.reductions"].shared_cache.clear
            atexit.unregister(clear)
            atexit.register(clear)


def _exception_wrapper() -> Any:
    module = sys.modules["torch.utils.data.dataloader"]
    return getattr(module, "ExceptionWrapper", None) or module._utils.ExceptionWrapper


def _loops_in(dataset: Any) -> Tuple[List[MethodType], bool]:
    """The innermost loops over a batch, which Subset and StackDataset pass to what they wrap.

    Also whether they may end early. A StackDataset loads the whole batch from each part in turn, so
    none of its samples is complete before the last part.
    """
    method: Any = getattr(dataset, "__getitems__", None)
    if getattr(method, "__globals__", {}).get("__name__") != "torch.utils.data.dataset":
        return [], False
    stacked = vars(method.__self__).get("datasets")
    parts = stacked.values() if isinstance(stacked, dict) else stacked or [method.__self__.dataset]
    inner = [_loops_in(part) for part in parts if getattr(part, "__getitems__", None)]
    loops = [loop for each, _ in inner for loop in each] if inner else [method]
    return loops, not stacked and all(may_end for _, may_end in inner)


ADAPTERS = (Torch04(), Torch10(), Torch11(), Torch12(), Torch13())
