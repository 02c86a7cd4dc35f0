"""MXNet Gluon's layouts. Its iterator has one name in all, so only attributes tell them apart."""

from typing import Any, Sequence

from ..._base.layout import Builder, Construction, Layout
from ..._base.protocols import Message


class Gluon13(Layout):
    """The iterator owns the workers. Its fetcher thread has the place of torch's pin thread."""

    name = "mxnet-1.3"
    kind = "mxnet.gluon.data.DataLoader"
    gate = "_MultiWorkerIter"
    context_global = "multiprocessing"
    pin_loop = "fetcher_loop"
    also_needs = ("Queue", "SimpleQueue")
    shutdown = "shutdown"
    data_queue, shutdown_flag, pin_thread = "_data_buffer", "_shutdown", "_fetcher"
    worker_loop = "worker_loop"
    worker_arguments, task_argument = ("dataset", "key_queue", "data_queue"), "key_queue"
    stop_message = (None, None)

    def load(self) -> Builder:
        from .queues import build

        return build

    def worker_count(self, call: Construction) -> int:
        return int(call.args[0] if call.args else call.kwargs["num_workers"])

    def dataset(self, call: Construction) -> object:
        return call.args[1] if len(call.args) > 1 else call.kwargs.get("dataset")

    def loader(self, call: Construction) -> object:
        # It gets only the sampler, and not the loader.
        return call.args[3] if len(call.args) > 3 else call.instance

    def stands_for(self, thing: Any) -> Sequence[object]:
        return (thing if hasattr(thing, "__next__") else vars(thing).get("_batch_sampler"),)


class Gluon14(Layout):
    """The loader builds a pool in its constructor, and its iterators share that."""

    name = "mxnet-1.4"
    kind = Gluon13.kind
    gate, is_pooled = "DataLoader", True
    context_global = "multiprocessing"
    shutdown_flag = "_worker_pool"
    worker_loop = "_worker_fn"
    worker_arguments = ("samples", "batchify_fn")

    def load(self) -> Builder:
        from .pool import build

        return build

    def constructor_names(self) -> Sequence[str]:
        return "multiprocessing", "Pool", "_worker_pool"

    def worker_count(self, call: Construction) -> int:
        return (call.args[7] if len(call.args) > 7 else call.kwargs.get("num_workers")) or 0

    def dataset(self, call: Construction) -> object:
        return call.args[0] if call.args else call.kwargs.get("dataset")

    def loader(self, call: Construction) -> object:
        return call.instance

    def stands_for(self, thing: Any) -> Sequence[object]:
        return (vars(thing).get("_worker_pool"),)  # A loader and its iterators all have it.

    def failed_batch(self, batch: int, worker: int, error: BaseException) -> Message:
        from .pool import ERROR

        return batch, (ERROR, error)

    def indices(self, task: Any) -> Any:
        return task[1][0]

    def with_indices(self, task: Any, indices: object) -> object:
        function, (_, *others) = task
        return function, (indices, *others)


class Gluon16(Gluon14):
    """The constructor ignores SIGINT while it forks, which loses a Ctrl-C and fails in a thread."""

    name = "mxnet-1.6"
    also_needs = ("signal",)


ADAPTERS = (Gluon13(), Gluon14(), Gluon16())
