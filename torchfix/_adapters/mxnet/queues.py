"""MXNet's queues. All workers share one for tasks, and 1.3 keeps its batches in a dictionary."""

from typing import Any, Dict, Sequence

import wrapt

from ..._base.config import Config
from ..._base.layout import Construction
from ..._base.patch import Site, wrapper
from ..._base.protocols import Message, ProcessContext
from ..._caller import context, iterators, stopping
from ..._caller.pin import PinnedQueue
from ..._caller.queues import TaskQueue
from ..._supervisor.supervisor import Supervisor


class SharedTasks:
    """Stands in for the one queue of tasks, whose lock a killed worker would keep."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def put(self, message: Message) -> None:
        group = self._supervisor.group
        if message[0] is None:  # MXNet's own shutdown begins with this.
            return stopping.stop(self._supervisor)
        queues = [each for each in group.endpoints if isinstance(each, TaskQueue)]
        load = [worker for worker, _ in group.traffic.owed.values()]
        if queues:
            min(queues, key=lambda queue: load.count(queue.worker.number)).put(message)


class _Fetched(PinnedQueue):
    """The fetcher thread's view of the dictionary."""

    def __setitem__(self, index: int, batch: object) -> None:
        self.put((index, batch))


class _Buffer(Dict[int, object]):
    """The iterator's view of the dictionary. Its `next()` spins on `in`, so that waits instead."""

    def __init__(self, fetched: PinnedQueue) -> None:
        self._fetched = fetched

    def __contains__(self, index: object) -> bool:
        while not super().__contains__(index):
            self.update([self._fetched.get()])
        return True


class Context(context.Context):
    pinned_type = _Fetched

    def connect_tasks(self, queue: object, tasks: TaskQueue) -> None:
        vars(queue)["put"] = SharedTasks(self.supervisor).put

    def connect_pinned(self, iterator: object) -> None:
        setattr(iterator, self.group.config.layout.data_queue, _Buffer(self.pinned))


def build(call: Construction, real: ProcessContext, config: Config) -> None:
    iterators.build(call, real, config, Context)


@wrapper
def queue_init(wrapped: Any, instance: Any, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """1.3 makes its queues without a context. It must keep its classes, for their `super` calls."""
    if context.current() is None:
        return wrapped(*args, **kwargs)
    ours = getattr(context.current(), type(instance).__name__)()
    instance.__class__, instance.__dict__ = type(ours), vars(ours)
    return None


class _Signal(wrapt.ObjectProxy):  # type: ignore[misc]
    def signal(self, signum: int, handler: object) -> object:
        return None if context.current() else self.__wrapped__.signal(signum, handler)


def signal_module(site: Site) -> object:
    return _Signal(site.original)
