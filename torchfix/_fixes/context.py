"""The multiprocessing context that a framework's constructor gets from us.

It knows a worker's queues by their places among its arguments, so the framework's own code can stay
as it is, and whatever else that makes stays stock.
"""

import multiprocessing
import sys
from functools import partial
from multiprocessing import queues
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .._base import shield, signals
from .._base.settings import Settings
from . import launch, leaving, own_signals, roster, worker
from .child import Child
from .crew import Crew
from .fork_alarm import Alarm
from .inbox import Inbox
from .queues import Done, Fanout, LazyQueue, Outbox, Pinned

FAILED = "This DataLoader iterator failed to start."


def choose(layout: Any, module: Any, loader: Any, settings: Settings) -> Tuple[Any, bool]:
    """The real context to use, and whether TORCHFIX_START_METHOD chose it.

    None for a context that we cannot stand in for: a third party's (loky, threads), or one that the
    program has put in the place of our seam.
    """
    default = sys.modules[layout.default_context]
    real: Any
    if layout.context_global:
        real = getattr(getattr(module, layout.context_global), "__wrapped__", None)
    else:
        real = loader.multiprocessing_context or default
    process = getattr(real, "Process", None)
    if not (settings.fixes and isinstance(process, type) and issubclass(process, BaseProcess)):
        return None, False
    if real is default and settings.start_method:
        return multiprocessing.get_context(settings.start_method), True
    return real if real.get_start_method() in launch.METHODS else None, False


def _is_plain_queue(kind: type) -> bool:
    """One with a `put` or a `get` of its own may pickle in its own way, which we would bypass."""
    bases: Sequence[Any] = (queues.Queue, queues.SimpleQueue)
    methods = getattr(kind, "put", None), getattr(kind, "get", None)
    return any(issubclass(kind, base) and methods == (base.put, base.get) for base in bases)


class Context:
    def __init__(self, crew: Crew, real: Any, by_setting: bool) -> None:
        self.crew, self.real, self._by_setting = crew, real, by_setting
        self.iterator: Any = None
        self._senders = own_signals.find() if crew.method == "fork" else None
        self._alarm: Optional[Alarm] = None
        self.watches_from_start = True  # whether the keeper runs before the first worker does
        self._lazy: List[LazyQueue] = []
        crew.pinned = Pinned(crew)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def Queue(self, *args: Any, **kwargs: Any) -> Any:
        make, crew = self.real.Queue, self.crew
        is_plain = not args and not kwargs and getattr(make, "__func__", None) is BaseContext.Queue
        if is_plain and 0 < len(crew.children) < crew.size:  # most likely the next worker's tasks
            self._lazy.append(LazyQueue(make.__self__.get_context()))
            return self._lazy[-1]
        with launch.starting():
            return make(*args, **kwargs)

    def _make_queues(self, but: object = None) -> None:
        """A queue must be whole before another process gets it."""
        while self._lazy:
            queue = self._lazy.pop()
            if queue is not but and type(queue) is LazyQueue:
                queue.make()

    def SimpleQueue(self) -> Any:
        with launch.starting():
            return self.real.SimpleQueue()

    def Event(self) -> Any:
        with launch.starting():
            return self.real.Event()

    def Process(self, *positional: Any, **options: Any) -> Any:
        crew, roles, args = self.crew, self.crew.layout.roles(), options.get("args", ())
        # Not `isinstance`, which could run a dataset's own `__class__`.
        ends = [type(args[roles[n]]) for n in ("tasks", "results") if roles[n] < len(args)]
        is_worker = len(ends) == 2 and all(map(_is_plain_queue, ends))
        if positional or not is_worker or len(crew.children) == crew.size:
            self._make_queues()
            return self.real.Process(*positional, **options)
        self._make_queues(but=args[roles["tasks"]])
        if not crew.children and "pin_loop" not in crew.fixes and crew.layout.pins(self.iterator):
            crew.fixes -= {"shutdown", "dead_worker"}  # only torch's shutdown stops torch's loop
        return self.worker(roles, **options)

    def worker(
        self, roles: Dict[str, int], target: Any, args: Sequence[Any], **options: Any
    ) -> Any:
        crew, args = self.crew, list(args)
        if self._alarm is None and crew.method == "fork":
            self._alarm = Alarm(crew)
        child = crew.add_child()
        prefetched = crew.size * crew.layout.prefetch_factor(self.iterator)
        self._take_over(args, roles, child, prefetched)
        link = worker.Link(
            layout=crew.layout,
            fixes=crew.fixes,
            slot=crew.board.claim(child.number),
            stop=crew.stop,
            lifeline=child.far_lifeline,
            control=child.far_control,
            channel=child.far_channel,
            prefetched=prefetched,
            unblock=signals.unblocked(signals.GROUP),
            forked=crew.method == "fork",
            senders=self._senders,
            roles=roles,
        )
        # Our own module-level function: a wrapper would pickle as the original, or not at all.
        args = [link, target, args, options.pop("kwargs", {})]
        child.process = self.real.Process(target=worker.main, args=args, **options)
        child.process.start = partial(launch.start, crew, child, self._by_setting, self._alarm)
        return child.process

    def _take_over(self, args: Any, roles: Dict[str, int], child: Child, prefetched: int) -> None:
        """Put our methods on one worker's queues and event, and take those out of its `args`."""
        crew, tasks = self.crew, args[roles["tasks"]]
        outbox = Outbox(crew, child, prefetched)
        if crew.layout.shared_index_queue:
            tasks.put = Fanout(crew).put
        else:
            outbox.take_over(tasks)
        if crew.inbox is None:
            crew.inbox = Inbox(crew, args[roles["results"]], crew.layout.in_order(self.iterator))
        crew.inbox.listen_to(child)
        args[roles["tasks"]] = args[roles["results"]] = None
        if "done" in roles and "shutdown" in crew.fixes:
            if not child.number:
                Done(crew, args[roles["done"]])
            args[roles["done"]] = None

    def workers_started(self) -> None:
        """Called once the workers and the pin thread run, and before the first wait for them."""
        crew, iterator, self.iterator = self.crew, self.iterator, None
        if crew.children and iterator is not None and hasattr(iterator, crew.layout.pin_thread):
            crew.pin_thread = getattr(iterator, crew.layout.pin_thread)
            crew.layout.read_from(iterator, crew.pinned)
        crew.keeper.start()

    def __enter__(self) -> None:
        try:
            if self.watches_from_start:
                self.crew.keeper.start()
        except RuntimeError as error:  # no thread can start, so no feeder thread could either
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: Any, error: Optional[BaseException], trace: Any) -> None:
        crew = self.crew
        try:
            if error is None:
                self.workers_started()
                launch.wait_until_guarded(crew)
            else:
                crew.release(FAILED, hurry=isinstance(error, KeyboardInterrupt))
        finally:
            crew.building, self.iterator = False, None
            if self._alarm is not None:
                self._alarm.close()
            crew.wake_keeper()
            try:
                crew.keeper.start()
            except RuntimeError:
                crew.release(FAILED, hurry=True)
                crew.keeper.run()


def begin(
    layout: Any, settings: Settings, size: int, real: Any, by_setting: bool, owner: object
) -> Context:
    """A context with a new crew, to build in a `with` block. It takes over `owner`'s shield."""
    crew = Crew(layout, settings, size, real.get_start_method())
    leaving.end_interruption(crew)
    roster.add(crew)
    shield.hand_over(owner, crew)
    return Context(crew, real, by_setting)
