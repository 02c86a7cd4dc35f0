"""A crew in the shape of a `multiprocessing.Pool`, for loaders that are built on one.

The real pool cannot keep the promises: it hangs on the locks of a killed worker, and silently
replaces a dead one, whose task is then lost.
"""

import itertools
import multiprocessing.pool
import pickle
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from queue import Empty
from types import SimpleNamespace
from typing import Any, Callable, Optional, Sequence, Tuple

from . import calls, context, drops, leaving
from .crew import Crew

_loaded = threading.local()


class Maker:
    """What the loader's constructor sees of multiprocessing."""

    def __init__(self, layout: Any, settings: Any, real: Any, by_setting: bool, owner: Any) -> None:
        self._begin: Callable[[int], context.Context] = lambda size: context.begin(
            layout, settings, size, real, by_setting, owner
        )

    def Pool(self, processes: int, initializer: Any = None, initargs: Sequence[Any] = ()) -> "Pool":
        return Pool(self._begin(processes), initializer, initargs)


class Pool(multiprocessing.pool.Pool):
    __del__ = int  # type: ignore[assignment]  # see `drops`

    def __init__(self, ours: context.Context, initializer: Any, initargs: Sequence[Any]) -> None:
        self._crew = ours.crew
        self._tickets = itertools.count()
        self._results: Any = weakref.WeakValueDictionary()
        with ours:
            # Each worker gets a queue of its own, and this gets a `put` that chooses among them.
            self._tasks, self._inbox = SimpleNamespace(), ours.Queue()
            args = (self._tasks, self._inbox, ours.crew.layout, initializer, initargs)
            self._pool = []
            for _ in range(ours.crew.size):
                self._pool.append(
                    ours.worker({"tasks": 0, "results": 1}, _serve, args, daemon=True)
                )
                calls.attend(ours.crew, self._pool[-1].start)
        drops.stop_when_dropped(self, ours.crew, instead_of_del=False)

    def __bool__(self) -> bool:
        # The loader's `__del__` ends a pool that is truthy, in MXNet 1.4 even under a live
        # iterator. This one ends when the last of them has dropped it.
        return False

    def __repr__(self) -> str:
        return f"<torchfix pool of {len(self._pool)} workers>"

    def apply_async(self, func: Any, args: Any = ()) -> "Result":  # type: ignore[override]
        if self._crew.released_at is not None:
            raise self._crew.failure() if self._crew.error else ValueError("Pool not running")
        ticket, result = next(self._tickets), Result(self)
        self._results[ticket] = result
        self._crew.shielded(self._crew, self._tasks.put, (ticket, (func, args)))
        return result

    def collect(self, result: "Result", timeout: Optional[float]) -> Any:
        while result.outcome is None:
            left = None if timeout is None else timeout - self._crew.waited
            ticket, outcome = self._inbox.get(timeout=left)
            wanted = self._results.pop(ticket, None)
            if wanted is not None:
                wanted.outcome = outcome
        succeeded, value = result.outcome
        if not succeeded or not value[1]:
            return value[0] if succeeded else value
        _loaded.batch = value[
            0
        ]  # the loader expects a pickle, so it gets one that only collects it
        return pickle.dumps(_Receipt())

    def terminate(self) -> None:
        self._crew.release(hurry=True)
        leaving.stop(self._crew)

    def close(self) -> None:
        self._crew.release()

    def join(self) -> None:
        for process in self._pool:
            process.join()


class Result:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.outcome: Optional[Tuple[bool, Any]] = None

    def get(self, timeout: Optional[float] = None) -> Any:
        crew: Crew = self._pool._crew
        try:
            value = crew.shielded(crew, calls.attend, crew, self._pool.collect, self, timeout)
        except Empty:
            raise multiprocessing.TimeoutError from None
        except BaseException as error:
            del self
            calls.tidy(error, crew)
            raise error
        assert self.outcome is not None
        leaving.end_interruption(crew)
        if not self.outcome[0]:
            raise value
        return value


class _Receipt:
    def __reduce__(self) -> Any:
        return _take_loaded, ()


def _take_loaded() -> Any:
    return vars(_loaded).pop("batch")


def _serve(tasks: Any, results: Any, layout: Any, initializer: Any, args: Any) -> None:
    if initializer is not None:
        initializer(*args)
    outcome: Tuple[bool, Any]
    for ticket, (function, arguments) in iter(tasks.get, None):
        try:
            outcome = True, layout.call_task(function, arguments)
        except Exception as error:
            outcome = False, _sendable(error)
        results.put((ticket, outcome))


def _sendable(error: Exception) -> Any:
    pool: Any = multiprocessing.pool
    try:
        ForkingPickler.dumps(error)
    except Exception as problem:
        return pool.MaybeEncodingError(problem, error)
    return pool.ExceptionWithTraceback(error, error.__traceback__)
