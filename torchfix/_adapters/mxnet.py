"""MXNet Gluon's layouts. Its iterator has one name in both, so only attributes tell them apart."""

from types import FunctionType, SimpleNamespace

from .layout import Layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Sequence, Tuple


class Gluon13(Layout):
    """The iterator owns the workers. Its fetcher thread has the place of torch's pin thread."""

    name = "mxnet-1.3"
    gate = "_MultiWorkerIter"
    context_global = "multiprocessing"
    queue_classes = ("Queue", "SimpleQueue")
    pin_loop = "fetcher_loop"
    shared_index_queue = True
    shutdown = "shutdown"
    data_queue, shutdown_flag, pin_thread = "_data_buffer", "_shutdown", "_fetcher"
    worker_loop = "worker_loop"
    worker_arguments = ("dataset", "key_queue", "data_queue")
    stop_message = (None, None)

    @classmethod
    def worker_count(cls, args: "Sequence[Any]", kwargs: "Dict[str, Any]") -> int:
        return int(args[0] if args else kwargs["num_workers"])

    @classmethod
    def read_from(cls, iterator: "Any", pinned: "Any") -> None:
        iterator._data_buffer = _Buffer(pinned)


class _Buffer(dict):  # type: ignore[type-arg]
    """`next()` spins on `index in buffer`. Here that waits instead."""

    def __init__(self, pinned: "Any") -> None:
        self._pinned = pinned

    def __contains__(self, index: object) -> bool:
        while not super().__contains__(index):
            self.update([self._pinned.get()])
        return True


class Gluon14(Layout):
    """The loader builds a pool in its constructor, and its iterators share that."""

    name = "mxnet-1.4"
    gate = "DataLoader"
    pooled = shared_index_queue = True
    shutdown_flag = "_worker_pool"
    context_global = "multiprocessing"
    worker_loop = "_worker_fn"
    worker_arguments = ("samples", "batchify_fn")

    @classmethod
    def constructor_names(cls) -> "Sequence[str]":
        return "multiprocessing", "Pool", "_worker_pool"

    @classmethod
    def uses_workers(cls, args: "Sequence[Any]", kwargs: "Dict[str, Any]") -> bool:
        return bool(args[7] if len(args) > 7 else kwargs.get("num_workers"))

    @classmethod
    def failed_batch(cls, batch: int, worker: int, error: Exception) -> "Any":
        return batch, (False, error)

    @classmethod
    def call_task(cls, function: "Any", arguments: "Sequence[Any]") -> "Tuple[Any, bool]":
        """The task pickles its batch itself, which would leave the descriptors in the worker. So
        run it with globals of its own, whose pickler only keeps the batch for the channel."""
        kept: "List[Any]" = []
        if getattr(function, "__name__", "") == cls.worker_loop:
            keeper = SimpleNamespace(dump=kept.append)
            names = {**function.__globals__, "ForkingPickler": lambda *args: keeper}
            parts = function.__name__, function.__defaults__, function.__closure__
            function = FunctionType(function.__code__, names, *parts)
        result = function(*arguments)
        return (kept[0], True) if kept else (result, False)

    @classmethod
    def indices(cls, task: "Any") -> "Any":
        return task[1][0]

    @classmethod
    def with_indices(cls, task: "Any", indices: "Any") -> "Any":
        function, (_, *others) = task
        return function, (indices, *others)


class Gluon16(Gluon14):
    """The constructor ignores SIGINT while it forks, which loses a Ctrl-C and fails in a thread."""

    name = "mxnet-1.6"
    signal_global = "signal"


ADAPTERS: "Tuple[Any, ...]" = (Gluon13, Gluon14, Gluon16)
