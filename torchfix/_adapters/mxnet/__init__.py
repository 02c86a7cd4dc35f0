"""MXNet Gluon's layouts. Its iterator has one name in all, so only attributes tell them apart.

Runs anywhere. It is loaded during `import mxnet`, and `workers` only with the first loader.
"""

from typing import Any, Sequence

from ..._base.protocols import Message
from ..._contract import Builder, Construction, Layout, Messages


class IteratorConstruction(Construction):
    def worker_count(self) -> int:
        return int(self.argument(0, "num_workers"))

    def dataset(self) -> object:
        return self.argument(1, "dataset")

    def loader(self) -> object:
        # It gets only the sampler, and not the loader.
        return self.args[3] if len(self.args) > 3 else self.instance


class IteratorMessages(Messages):
    stop = (None, None)


class Gluon13(Layout):
    """The iterator owns the workers. Its fetcher thread has the place of torch's pin thread."""

    name = "mxnet-1.3"
    kind = "mxnet.gluon.data.DataLoader"
    construction, messages = IteratorConstruction, IteratorMessages()
    patched_class = "_MultiWorkerIter"
    context_global = "multiprocessing"
    pin_loop = "fetcher_loop"
    also_needs = ("Queue", "SimpleQueue")
    shutdown = "shutdown"
    data_queue, shutdown_flag, pin_thread = "_data_buffer", "_shutdown", "_fetcher"
    worker_loop = "worker_loop"
    worker_arguments, task_argument = ("dataset", "key_queue", "data_queue"), "key_queue"

    def load(self) -> Builder:
        from .workers import build_iterator

        return build_iterator

    def stands_for(self, thing: Any) -> Sequence[object]:
        return (thing if hasattr(thing, "__next__") else vars(thing).get("_batch_sampler"),)


class PoolConstruction(Construction):
    def worker_count(self) -> int:
        return self.argument(7, "num_workers") or 0

    def dataset(self) -> object:
        return self.argument(0, "dataset")

    def loader(self) -> object:
        return self.instance


class PoolMessages(Messages):
    """A task is `(function, (indices, ...))`, and a result is an `Outcome`."""

    def failed_batch(self, batch: int, worker: int, error: BaseException) -> Message:
        from .workers import ERROR

        return batch, (ERROR, error)

    def indices(self, task: Any) -> Any:
        return task[1][0]

    def with_indices(self, task: Any, indices: object) -> object:
        function, (_, *others) = task
        return function, (indices, *others)


class Gluon14(Layout):
    """The loader builds a pool in its constructor, and its iterators share that."""

    name = "mxnet-1.4"
    kind = Gluon13.kind
    construction, messages = PoolConstruction, PoolMessages()
    patched_class, is_pooled = "DataLoader", True
    context_global = "multiprocessing"
    shutdown_flag = "_worker_pool"
    worker_loop = "_worker_fn"
    worker_arguments = ("samples", "batchify_fn")

    def load(self) -> Builder:
        from .workers import build_pool

        return build_pool

    def constructor_names(self) -> Sequence[str]:
        return "multiprocessing", "Pool", "_worker_pool"

    def stands_for(self, thing: Any) -> Sequence[object]:
        return (vars(thing).get("_worker_pool"),)  # A loader and its iterators all have it.


class Gluon16(Gluon14):
    """The constructor ignores SIGINT while it forks, which loses a Ctrl-C and fails in a thread."""

    name = "mxnet-1.6"
    also_needs = ("signal",)


ADAPTERS = (Gluon13(), Gluon14(), Gluon16())
