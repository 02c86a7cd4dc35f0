"""Our workers in the shape of the `multiprocessing.Pool` on which MXNet's loader is built from 1.4.

The real pool cannot keep the promises. It hangs on the locks of a killed worker, and it silently
replaces a dead one, whose task is then lost.
"""

import itertools
import multiprocessing.pool
import pickle
import threading
import weakref
from queue import Empty
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, List, MutableMapping, Optional, Sequence, Tuple

from ..._base import stdlib
from ..._base.config import Config
from ..._base.layout import Construction
from ..._base.protocols import ProcessContext
from ..._caller import calls, context, finalizers, stopping, waiting
from ..._channel.link import Positions
from ..._reports import loaders
from ..._worker.queues import Results, Tasks
from .queues import Context, SharedTasks

ERROR, VALUE, BATCH = range(3)  # A BATCH is a value that the loader expects as a pickle.
Outcome = Tuple[int, Any]
Initializer = Optional[Callable[..., None]]
_loaded = threading.local()


def build(call: Construction, real: ProcessContext, config: Config) -> None:
    def make(processes: int, initializer: Initializer = None, initargs: Sequence[Any] = ()) -> Pool:
        ours = Context(real, config._replace(size=processes), call)
        return Pool(ours, initializer, initargs)

    context.use(SimpleNamespace(Pool=make))
    call.init(*call.args, **call.kwargs)
    if type(getattr(call.instance, "_worker_pool", None)) is not Pool:
        loaders.note_stock(config.layout.kind, "with thread_pool=True, its workers are threads")


class Pool(multiprocessing.pool.Pool):
    __del__ = int  # type: ignore[assignment]  # It runs no bytecode; see `finalizers`.

    def __init__(self, ours: Context, initializer: Initializer, initargs: Sequence[Any]) -> None:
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
                calls.attend(self.group, self._pool[-1].start)
        finalizers.stop_when_dropped(self, ours.supervisor, instead_of_del=False)

    def __bool__(self) -> bool:
        # The loader's `__del__` ends a pool that is truthy, in MXNet 1.4 even under a live
        # iterator. This pool ends when the last of them has dropped it.
        return False

    def __repr__(self) -> str:
        return f"<torchfix pool of {len(self._pool)} workers>"

    def apply_async(self, func: Any, args: Any = ()) -> "Result":  # type: ignore[override]
        lifecycle = self.group.lifecycle
        if lifecycle.is_stop_requested:
            raise waiting.failure(self.group) if lifecycle.error else ValueError("Pool not running")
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
            outcome = calls.deferring(group, calls.attend, group, self._pool.collect, self, timeout)
        except Empty:
            raise multiprocessing.TimeoutError from None
        except BaseException as error:
            del self
            calls.strip_frames(error, group)
            raise error
        stopping.restore_grace(group)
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
