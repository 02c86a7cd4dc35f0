"""Give MXNet's loaders workers of ours, in the shape that each release expects.

Runs on the caller, and the last part in a worker.

On 1.3, a `break` ends the workers while the fetcher thread is still fetching descriptors from them,
which raises ConnectionResetError (MXNet #13126). From 1.4 the loader has a `multiprocessing.Pool`.
That hangs on the locks of a killed worker, and silently replaces a dead one, whose task is then
lost.
"""

import itertools
import multiprocessing.pool
import pickle
import threading
import weakref
from queue import Empty
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, Dict, List, MutableMapping, Optional, Sequence, Tuple

import wrapt

from ..._base import stdlib
from ..._base.protocols import Message, ProcessContext
from ..._caller import calls, construction, stopping
from ..._caller.pin import PinnedQueue
from ..._caller.queues import TaskQueue
from ..._channel.link import Positions
from ..._contract import Config, Construction, Site, wrapper
from ..._reports import gather
from ..._supervisor.supervisor import Supervisor
from ..._worker.loop import Results, Tasks

# All workers share one queue for tasks, and 1.3 keeps its batches in a dictionary.


class SharedTasks:
    """Acts as the one queue of tasks, whose lock a killed worker would keep."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def put(self, message: Message) -> None:
        group = self._supervisor.group
        if message[0] is None:  # MXNet's own shutdown begins with this.
            return stopping.stop(self._supervisor)
        queues = [each for each in group.endpoints if isinstance(each, TaskQueue)]
        load = [worker for worker, _ in group.traffic.outstanding.values()]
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


class GluonContext(construction.Context):
    pinned_type = _Fetched

    def connect_tasks(self, queue: object, tasks: TaskQueue) -> None:
        vars(queue)["put"] = SharedTasks(self.supervisor).put

    def connect_pinned(self, iterator: object) -> None:
        setattr(iterator, self.group.config.layout.data_queue, _Buffer(self.pinned))


def build_iterator(call: Construction, real: ProcessContext, config: Config) -> None:
    construction.build(call, real, config, GluonContext)


@wrapper
def queue_init(wrapped: Any, instance: Any, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """1.3 makes its queues without a context. It must keep its classes, for their `super` calls."""
    if construction.current_context() is None:
        return wrapped(*args, **kwargs)
    ours = getattr(construction.current_context(), type(instance).__name__)()
    instance.__class__, instance.__dict__ = type(ours), vars(ours)
    return None


class _Signal(wrapt.ObjectProxy):  # type: ignore[misc]
    def signal(self, signum: int, handler: object) -> object:
        return None if construction.current_context() else self.__wrapped__.signal(signum, handler)


def signal_module(site: Site) -> object:
    return _Signal(site.original)


# From 1.4: our workers in the shape of a pool.


ERROR, VALUE, BATCH = range(3)  # A BATCH is a value that the loader expects as a pickle.
Outcome = Tuple[int, Any]
Initializer = Optional[Callable[..., None]]
_loaded = threading.local()


def build_pool(call: Construction, real: ProcessContext, config: Config) -> None:
    def make(processes: int, initializer: Initializer = None, initargs: Sequence[Any] = ()) -> Pool:
        ours = GluonContext(real, config._replace(size=processes), call)
        return Pool(ours, initializer, initargs)

    construction.use_context(SimpleNamespace(Pool=make))
    call.init(*call.args, **call.kwargs)
    if type(getattr(call.instance, "_worker_pool", None)) is not Pool:
        gather.note_stock(config.layout.kind, "with thread_pool=True, its workers are threads")


class Pool(multiprocessing.pool.Pool):
    __del__ = int  # type: ignore[assignment]  # It runs no bytecode; see `stopping`.

    def __init__(
        self, ours: GluonContext, initializer: Initializer, initargs: Sequence[Any]
    ) -> None:
        self._supervisor, self.group = ours.supervisor, ours.group
        self._tasks, self._tickets = SharedTasks(ours.supervisor), itertools.count()
        self._wanted: MutableMapping[int, Result] = weakref.WeakValueDictionary()
        self._pool: List[multiprocessing.process.BaseProcess] = []
        self.group.add_owner(self)
        with ours:
            ours.supervisor.start()
            self._results = ours.Queue()
            args = (SimpleNamespace(), self._results, initializer, initargs)
            for _ in range(self.group.config.size):
                self._pool.append(ours.make_worker(Positions(0, 1, 3), _serve, args, daemon=True))
                calls.supervised(self.group, self._pool[-1].start)
        stopping.stop_when_dropped(self, ours.supervisor, instead_of_del=False)

    def __bool__(self) -> bool:
        # The loader's `__del__` ends a pool that is truthy, in MXNet 1.4 even under a live
        # iterator. This pool ends when the last of them has dropped it.
        return False

    def __repr__(self) -> str:
        return f"<torchfix pool of {len(self._pool)} workers>"

    def apply_async(self, func: Any, args: Any = ()) -> "Result":  # type: ignore[override]
        lifecycle = self.group.lifecycle
        if lifecycle.is_stop_requested:
            raise (self.group.stop_error() if lifecycle.error else ValueError("Pool not running"))
        ticket, result = next(self._tickets), Result(self)
        self._wanted[ticket] = result
        calls.deferring(self.group, self._tasks.put, (ticket, (func, args)))
        return result

    def collect(self, result: "Result", timeout: Optional[float]) -> Outcome:
        while result.outcome is None:
            waited = self.group.call.waited if self.group.call else 0
            ticket, outcome = self._results.get(timeout=timeout and timeout - waited)
            wanted = self._wanted.pop(ticket, None)
            if wanted is not None:
                wanted.outcome = outcome
        kind, value = result.outcome
        if kind != BATCH:
            return kind, value
        _loaded.batch = value
        return VALUE, pickle.dumps(_Receipt())

    def terminate(self) -> None:
        self.group.request_stop(hurry=True)
        stopping.stop(self._supervisor)

    def close(self) -> None:
        self.group.request_stop()

    def join(self) -> None:
        for process in self._pool:
            process.join()


class Result:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.outcome: Optional[Outcome] = None

    def get(self, timeout: Optional[float] = None) -> object:
        group = self._pool.group
        try:
            outcome: Outcome
            outcome = calls.deferring(
                group, calls.supervised, group, self._pool.collect, self, timeout
            )
        except Empty:
            raise multiprocessing.TimeoutError from None
        except BaseException as error:
            del self
            calls.strip_frames(error, group)
            raise error
        group.lifecycle.resume()
        if outcome[0] == ERROR:
            raise outcome[1]
        group.count_batch()
        return outcome[1]


class _Receipt:
    """A pickle that only collects the batch that has already arrived."""

    def __reduce__(self) -> Tuple[Callable[[], object], Tuple[()]]:
        return _take_loaded, ()


def _take_loaded() -> object:
    return vars(_loaded).pop("batch")


# The rest runs in a worker.


def _serve(tasks: Tasks, results: Results, initializer: Initializer, args: Sequence[Any]) -> None:
    if initializer is not None:
        initializer(*args)
    for ticket, (function, arguments) in iter(tasks.get, None):
        try:
            outcome = _call(function, arguments)
        except Exception as error:
            outcome = ERROR, stdlib.pool_error(error)
        results.put((ticket, outcome))


def _call(function: Any, arguments: Sequence[Any]) -> Outcome:
    """MXNet's task pickles its batch itself, which would leave the descriptors in the worker. So we
    run it with globals of its own, whose pickler only keeps the batch for the channel."""
    kept: List[object] = []
    if getattr(function, "__name__", "") == "_worker_fn":
        pickler = SimpleNamespace(dump=kept.append)
        names = {**function.__globals__, "ForkingPickler": lambda *args: pickler}
        parts = function.__name__, function.__defaults__, function.__closure__
        function = FunctionType(function.__code__, names, *parts)
    value = function(*arguments)
    return (BATCH, kept[0]) if kept else (VALUE, value)
