"""The multiprocessing context that a framework's constructor gets from us.

It knows a worker's queues by their places among the worker's arguments. So the framework's own code
runs as it is, and whatever else that code makes stays stock.
"""

import multiprocessing
import sys
import threading
from multiprocessing import queues
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from typing import TYPE_CHECKING, Any, Callable, List, Optional, Sequence, Tuple

from .._base import stdlib, system
from .._base.config import Config, Fixes
from .._base.deferral import deferral
from .._base.layout import Construction, Layout
from .._base.protocols import Message, ProcessContext
from .._base.settings import Settings
from .._channel import writing
from .._channel.by_value import Sent
from .._channel.link import Positions
from .._group.handle import WorkerHandle
from .._reports import loaders
from . import launch, pin, registry, stopping
from .launch import FAILED, Launcher, Recipe
from .queues import Done, LazyQueue, TaskQueue
from .replacement import Places
from .results import ResultQueue
from .spawning import Launch
from .state import ATTRIBUTE


class _Local(threading.local):
    context: object = None  # what stands in for multiprocessing in this thread's constructor


_local = _Local()


def current() -> object:
    return _local.context


def use(context: object = None) -> None:
    _local.context = context


stdlib.after_fork(use)


def choose(
    layout: Layout, call: Construction, settings: Settings
) -> Optional[Tuple[ProcessContext, Config]]:
    """The real context to use, and the configuration that goes with it.

    None for a context that we cannot stand in for. That is a third party's (loky, threads), or one
    that the program has put in the place of our proxy.
    """
    default = sys.modules[layout.default_context]
    if layout.context_global:
        real: Any = getattr(getattr(call.module, layout.context_global), "__wrapped__", None)
    else:
        real = call.loader.multiprocessing_context or default
    process = getattr(real, "Process", None)
    if not settings.fixes:
        return None
    if not (isinstance(process, type) and issubclass(process, BaseProcess)):
        is_thread = isinstance(process, type) and issubclass(process, threading.Thread)
        reason = "its workers are threads" if is_thread else _foreign(real)
        loaders.note_stock(layout.kind, reason)
        return None
    is_by_setting = real is default and settings.start_method is not None
    if is_by_setting:
        real = multiprocessing.get_context(settings.start_method)
    method, fixes = real.get_start_method(), Fixes(*(n in settings.fixes for n in Fixes._fields))
    stall, size = settings.stall if fixes.stall_report else 0, layout.worker_count(call)
    obstacle = system.obstacle(size) if method in launch.METHODS else _foreign(real)
    if obstacle:
        loaders.note_stock(layout.kind, obstacle)
        return None
    own = getattr(call.loader, "timeout", None)
    timeout = settings.timeout if layout.timeout and not own else 0
    dataset = type(layout.dataset(call)).__name__
    config = Config(
        layout, fixes, settings.grace, stall, method, is_by_setting, size, timeout, dataset
    )
    return real, config._replace(is_stream=layout.is_stream(call), retries=settings.retries)


def _foreign(context: object) -> str:
    name = getattr(context, "__name__", f"{type(context).__module__}.{type(context).__name__}")
    return f"its multiprocessing context is a third party's{f' ({name})' if context else ''}"


class Context:
    """Makes a new group. Run the constructor in a `with` block, with its signals deferred."""

    pinned_type = pin.PinnedQueue

    def __init__(self, real: ProcessContext, config: Config, call: Construction) -> None:
        self._real, self._layout = real, config.layout
        self.supervisor = registry.add(config, call)
        self.group = self.supervisor.group
        stopping.restore_grace(self.group)
        deferral.hand_over(call.instance, self.group)
        self.iterator: object = None  # only while its constructor runs
        self.results: Optional[ResultQueue] = None
        self.pinned = self.pinned_type(self.group)
        self.recipes: Optional[List[Recipe]] = None  # the iterator's, if a worker can be replaced
        self.sent: Sent = {}
        self._launcher = Launcher(self.supervisor, self.sent)
        self._lazy: List[LazyQueue] = []

    # What the framework calls.

    if not TYPE_CHECKING:  # The type checker would then let this have any attribute.

        def __getattr__(self, name):
            return getattr(self._real, name)

    def Queue(self, *args: Any, **kwargs: Any) -> "queues.Queue[Message]":
        make: Any = self._real.Queue
        is_plain = not args and not kwargs and getattr(make, "__func__", None) is BaseContext.Queue
        # Between two workers, a new queue is most likely for the next one's tasks.
        if is_plain and 0 < len(self.group.workers) < self.group.config.size:
            self._lazy.append(LazyQueue(make.__self__.get_context()))
            return self._lazy[-1]
        with Launch():
            return self._real.Queue(*args, **kwargs)

    def SimpleQueue(self) -> "queues.SimpleQueue[Message]":
        with Launch():
            return self._real.SimpleQueue()

    def Event(self) -> Event:
        with Launch():
            return self._real.Event()

    def Process(self, *positional: Any, **options: Any) -> BaseProcess:
        group, at, args = self.group, _positions(self._layout), options.get("args", ())
        # `isinstance` could run a dataset's own `__class__`.
        kinds = [type(args[index]) for index in (at.tasks, at.results) if index < len(args)]
        is_worker = len(kinds) == 2 and all(map(_is_plain_queue, kinds))
        if positional or not is_worker or len(group.workers) == group.config.size:
            self._make_queues()
            return self._real.Process(*positional, **options)
        self._make_queues(but=args[at.tasks])
        if not (group.workers or group.config.fixes.pin_loop) and self._layout.pins(self.iterator):
            group.leave_shutdown_to_framework()
        return self.make_worker(at, **options)

    # Workers.

    def make_worker(
        self, at: Positions, target: Callable[..., None], args: Sequence[Any], **options: Any
    ) -> BaseProcess:
        group, config, args = self.group, self.group.config, list(args)
        prefetched = config.size * self._layout.prefetch_factor(self.iterator)
        allowed = writing.allowance(prefetched, len(registry.groups()))
        worker, slot = group.add_worker(len(group.workers), allowed)
        self._take_over(args, at, worker)
        recipe = Recipe(self._real, target, args, options.pop("kwargs", {}), options, at, allowed)
        if self.recipes is not None:
            self.recipes.append(recipe)
            self._launcher.can_retry = config.survives_death and config.retries > 0
        return self._launcher.make(recipe, worker, slot)

    def _take_over(self, args: List[Any], at: Positions, worker: WorkerHandle) -> None:
        """Put our methods on one worker's queues and event, and take those out of its `args`."""
        self.connect_tasks(args[at.tasks], TaskQueue(self.group, worker))
        if self.results is None:
            is_in_order = self._layout.is_in_order(self.iterator)
            self.results = ResultQueue(self.supervisor, args[at.results], is_in_order)
        self.results.listen_to(worker)
        args[at.tasks] = args[at.results] = None
        if at.done is not None and self.group.config.fixes.shutdown:
            if not worker.number:
                Done(self.supervisor, args[at.done])
            args[at.done] = None

    def connect_tasks(self, queue: object, tasks: TaskQueue) -> None:
        tasks.take_over(queue)

    def connect_pinned(self, iterator: object) -> None:
        setattr(iterator, self._layout.data_queue, self.pinned)

    def _make_queues(self, but: object = None) -> None:
        """A queue must be whole before another process gets it."""
        while self._lazy:
            queue = self._lazy.pop()
            if queue is not but and type(queue) is LazyQueue:
                queue.make()

    # The constructor's progress.

    def __enter__(self) -> None:
        pass

    def workers_started(self) -> None:
        """Called once the workers and the pin thread run, and before the first wait for them."""
        iterator, self.iterator, seconds = self.iterator, None, self.group.config.timeout
        if self.results is not None and iterator is not None:
            if seconds and self._layout.timeout:
                # torch's error shows this number, which should read as it was typed.
                setattr(iterator, self._layout.timeout, seconds if seconds % 1 else int(seconds))
            is_pinning = hasattr(iterator, self._layout.pin_thread)
            if is_pinning:
                pin.adopt(self.group, getattr(iterator, self._layout.pin_thread))
                self.connect_pinned(iterator)
            if self.group.config.survives_death:
                state = vars(iterator)[ATTRIBUTE]
                state.places = Places(state, self.results, self.pinned if is_pinning else None)
        self.supervisor.start()

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> None:
        group = self.group
        try:
            if error is None:
                self.workers_started()
                launch.wait_until_guarded(group)
            else:
                group.request_stop(FAILED, hurry=isinstance(error, KeyboardInterrupt))
        finally:
            group.lifecycle.start()
            self.iterator = self.recipes = None
            self._launcher.close()


def _positions(layout: Layout) -> Positions:
    at = {name: index for index, name in enumerate(layout.worker_arguments)}
    return Positions(
        at[layout.task_argument], at["data_queue"], at["dataset"], at.get("done_event")
    )


def _is_plain_queue(kind: type) -> bool:
    """One with a `put` or a `get` of its own may pickle in its own way, which we would bypass."""
    methods = getattr(kind, "put", None), getattr(kind, "get", None)
    bases = queues.Queue, queues.SimpleQueue
    return any(issubclass(kind, base) and methods == (base.put, base.get) for base in bases)
