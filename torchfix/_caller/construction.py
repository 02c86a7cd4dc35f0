"""Run the framework's own constructor, so that the workers that it starts are ours.

Runs on the caller.

That constructor differs in each release, and subclasses extend it, so we do not copy it. It makes
its queues and processes from a multiprocessing context, and we hand it one of ours:

    Constructor.run   reads the settings, and decides whether this loader can be ours
    build             makes the group, and calls the constructor with a `Context`
    Context.Process   is called by the constructor for each worker

`Context.Process` knows a worker's queues by their places among the worker's arguments. It puts our
methods on those, and gives back a process that starts in our way. Whatever else the constructor
makes stays stock.
"""

import multiprocessing
import sys
import threading
from multiprocessing import queues
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Sequence, Tuple, Type

import wrapt

from .._base import stdlib, system
from .._base.protocols import Message, ProcessContext
from .._base.settings import Settings
from .._channel import requests, transport
from .._channel.link import Positions, Sent
from .._contract import Config, Construction, Fixes, Layout, Site, wrapper
from .._group.deferral import deferral
from .._group.group import WorkerHandle
from .._reports import gather, log
from . import calls, launch, pin, stopping
from .calls import IteratorState, WorkerSpec, state_of
from .launch import FAILED_TO_START, Launcher
from .queues import Done, LazyQueue, ResultQueue, TaskQueue
from .replacement import Replacer
from .spawning import Launch
from .stopping import ATTRIBUTE


class _Local(threading.local):
    context: object = None  # what replaces multiprocessing in this thread's constructor


_local = _Local()


def current_context() -> object:
    return _local.context


def use_context(context: object = None) -> None:
    _local.context = context


stdlib.after_fork(use_context)


def _choose_context(
    layout: Layout, module: ModuleType, call: Construction, settings: Settings
) -> Optional[Tuple[ProcessContext, Config]]:
    """The real context to use, and the configuration that goes with it.

    None for a context that we cannot wrap. That is a third party's (loky, threads), or one
    that the program has put in the place of our proxy.
    """
    default = sys.modules[layout.default_context]
    if layout.context_global:
        real: Any = getattr(getattr(module, layout.context_global), "__wrapped__", None)
    else:
        real = call.loader().multiprocessing_context or default
    process = getattr(real, "Process", None)
    if not settings.fixes:
        return None
    if not (isinstance(process, type) and issubclass(process, BaseProcess)):
        is_thread = isinstance(process, type) and issubclass(process, threading.Thread)
        reason = "its workers are threads" if is_thread else _foreign(real)
        gather.note_stock(layout.kind, reason)
        return None
    is_by_setting = real is default and settings.start_method is not None
    if is_by_setting:
        real = multiprocessing.get_context(settings.start_method)
    method, fixes = real.get_start_method(), Fixes(*(n in settings.fixes for n in Fixes._fields))
    stall, size = settings.stall if fixes.stall_report else 0, call.worker_count()
    obstacle = system.obstacle(size) if method in launch.METHODS else _foreign(real)
    if obstacle:
        gather.note_stock(layout.kind, obstacle)
        return None
    own = getattr(call.loader(), "timeout", None)
    timeout = settings.timeout if layout.timeout and not own else 0
    dataset = type(call.dataset()).__name__
    config = Config(
        layout, fixes, settings.grace, stall, method, is_by_setting, size, timeout, dataset
    )
    return real, config._replace(is_stream=call.is_stream(), retries=settings.retries)


def _foreign(context: object) -> str:
    name = getattr(context, "__name__", f"{type(context).__module__}.{type(context).__name__}")
    return f"its multiprocessing context is a third party's{f' ({name})' if context else ''}"


class Context:
    """Makes a new group. Run the constructor in a `with` block, with its signals deferred."""

    pinned_type = pin.PinnedQueue

    def __init__(self, real: ProcessContext, config: Config, call: Construction) -> None:
        self._real, self._layout = real, config.layout
        self.supervisor = stopping.register(config, call)
        self.group = self.supervisor.group
        self.group.lifecycle.resume()
        deferral.replace_owner(call.instance, self.group)
        self.iterator: object = None  # only while its constructor runs
        self.results: Optional[ResultQueue] = None
        self.pinned = self.pinned_type(self.group)
        self.specs: Optional[List[WorkerSpec]] = None  # the iterator's, if a worker can be replaced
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
        prefetched = config.size * getattr(self.iterator, self._layout.prefetch_factor, 2)
        allowed = transport.allowance(prefetched, len(stopping.groups()))
        worker, slot = group.add_worker(len(group.workers), allowed)
        self._take_over(args, at, worker)
        spec = WorkerSpec(self._real, target, args, options.pop("kwargs", {}), options, at, allowed)
        if self.specs is not None:
            self.specs.append(spec)
            self._launcher.can_retry = config.survives_death and config.retries > 0
        return self._launcher.make(spec, worker, slot)

    def _take_over(self, args: List[Any], at: Positions, worker: WorkerHandle) -> None:
        """Put our methods on one worker's queues and event, and take those out of its `args`."""
        self.connect_tasks(args[at.tasks], TaskQueue(self.group, worker))
        if self.results is None:
            is_in_order = bool(getattr(self.iterator, self._layout.in_order, True))
            self.results = ResultQueue(self.supervisor, args[at.results], is_in_order)
        self.results.inbox.listen_to(worker)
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
                state.replacer = Replacer(state, self.results, self.pinned if is_pinning else None)
        self.supervisor.start()

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> None:
        group = self.group
        try:
            if error is None:
                self.workers_started()
                launch.wait_until_protected(group)
            else:
                group.request_stop(FAILED_TO_START, hurry=isinstance(error, KeyboardInterrupt))
        finally:
            group.lifecycle.start()
            self.iterator = self.specs = None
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


# The ways by which a constructor gets our context. From torch 1.2 it asks the loader, and before
# that it uses a module global. Outside a constructor, each passes straight through.


class _LoaderProxy(wrapt.ObjectProxy):  # type: ignore[misc]
    """The loader as its iterator's constructor sees it."""

    @property
    def multiprocessing_context(self) -> object:
        return current_context() or self.__wrapped__.multiprocessing_context


def _from_context(name: str) -> property:
    return property(lambda self: getattr(current_context() or self.__wrapped__, name))


class _Multiprocessing(wrapt.ObjectProxy):  # type: ignore[misc]
    Queue, SimpleQueue, Event, Process, Pool = map(
        _from_context, ("Queue", "SimpleQueue", "Event", "Process", "Pool")
    )


def multiprocessing_proxy(site: Site) -> object:
    """For the module global from which old releases make their queues and processes."""
    return _Multiprocessing(site.original)


@wrapper
def register_pids(
    wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]
) -> object:
    """Keep our workers from torch's SIGCHLD handler, which raises into whatever code runs.

    That handler is still installed. It replaces an ignored SIGCHLD, and programs depend on that.
    """
    ours = current_context()
    if isinstance(ours, Context) and ours.group.workers:
        ours.workers_started()
        if ours.group.config.fixes.dead_worker:
            return None
        ours.group.note_pids_registered(args[0])
    return wrapped(*args, **kwargs)


# The way in, from `_patching/gate.py`.


class Constructor:
    """What the gate calls for a loader with workers."""

    def __init__(self, layout: Layout, module: ModuleType) -> None:
        self._layout, self._module, self._build = layout, module, layout.load()

    def run(self, call: Construction) -> None:
        settings = Settings()
        if "interrupts" in settings.fixes:
            return deferral.run(call.instance, self._run, call, settings)
        self._run(call, settings)

    def _run(self, call: Construction, settings: Settings) -> None:
        stopping.forget_inherited()
        log.use_file(settings.log_file)
        if "stall_report" in settings.fixes:
            requests.accept()
        chosen = _choose_context(self._layout, self._module, call, settings)
        outer = current_context()
        try:
            use_context(None)  # A sampler may build a loader inside another's constructor.
            if chosen is None:
                call.init(*call.args, **call.kwargs)
            else:
                self._build(call, *chosen)
        finally:
            use_context(outer)

    def abandon(self, iterator: object, error: BaseException) -> None:
        """`run` has raised, and a kept traceback may hold the iterator."""
        calls.strip_frames(error)
        state = state_of(iterator)
        if state is not None:
            state.group.request_stop(launch.FAILED_TO_START)
            stopping.stop(state.supervisor)


def build(
    call: Construction, real: ProcessContext, config: Config, kind: Type[Context] = Context
) -> None:
    """Build an iterator that starts its own workers."""
    layout, iterator, args, kwargs = config.layout, call.instance, call.args, call.kwargs
    can_skip_del = stopping.can_skip_del(type(iterator), call.patched_class, layout.shutdown)
    # A fork ends the supervisor's thread again, so start that first only if a wait can come first.
    may_wait_first = config.method != "fork" or not call.starts_workers_at_once()
    ours = kind(real, config, call)
    group = ours.group
    group.add_owner(iterator)
    group.add_owner(call.loader())
    try:
        with ours:
            if may_wait_first:
                ours.supervisor.start()
            state = IteratorState(call, ours.supervisor, ours.sent)
            setattr(iterator, ATTRIBUTE, state)
            ours.iterator = iterator
            ours.specs = state.specs if call.can_replace() else None
            if can_skip_del:
                call.skip_exit_hook()
            if not layout.context_global:
                args = (_LoaderProxy(call.loader()), *args[1:])
                kwargs = {name: value for name, value in kwargs.items() if name != "loader"}
            use_context(ours)
            calls.supervised(group, lambda: call.init(*args, **kwargs))
        if not group.workers:
            reason = f"{type(iterator).__name__} starts its workers in a way of its own"
            gather.note_stock(layout.kind, reason)
    finally:
        if group.workers:
            if layout.pids_flag:
                setattr(iterator, layout.pids_flag, False)
            call.after_init()
            instead_of_del = can_skip_del and group.config.fixes.shutdown
            stopping.stop_when_dropped(iterator, ours.supervisor, instead_of_del)
        else:  # It has failed early, or has started its workers in a way that we do not know.
            vars(iterator).pop(ATTRIBUTE, None)
            stopping.stop(ours.supervisor)
