"""The multiprocessing context that a framework's constructor gets from us.

It knows a worker's queues by their places among its arguments, so the framework's own code can stay
as it is, and whatever else that makes stays stock.
"""

import multiprocessing
import sys
from functools import partial
from multiprocessing import queues
from multiprocessing.process import BaseProcess
from typing import Any, Dict, Optional, Sequence, Tuple

from .._base import shield, signals
from .._base.settings import Settings
from . import launch, leaving, own_signals, roster, worker
from .crew import Crew
from .queues import Done, Fanout, Inbox, Outbox, Pinned

_QUEUES = (queues.Queue, queues.SimpleQueue)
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


class Context:
    def __init__(self, crew: Crew, real: Any, by_setting: bool) -> None:
        self.crew, self.real, self._by_setting = crew, real, by_setting
        self.iterator: Any = None
        self._senders = own_signals.find() if crew.method == "fork" else None
        crew.pinned = Pinned(crew)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def Queue(self, *args: Any, **kwargs: Any) -> Any:
        with launch.starting():
            return self.real.Queue(*args, **kwargs)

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
        is_worker = len(ends) == 2 and all(issubclass(end, _QUEUES) for end in ends)
        if positional or not is_worker or len(crew.children) == crew.size:
            return self.real.Process(*positional, **options)
        if not crew.children and "pin_loop" not in crew.fixes and crew.layout.pins(self.iterator):
            crew.fixes -= {"shutdown", "dead_worker"}  # only torch's shutdown stops torch's loop
        return self.worker(roles, **options)

    def worker(
        self, roles: Dict[str, int], target: Any, args: Sequence[Any], **options: Any
    ) -> Any:
        crew, args = self.crew, list(args)
        child = crew.add_child()
        self._take_over(args, roles, child.number)
        link = worker.Link(
            layout=crew.layout,
            fixes=crew.fixes,
            slot=crew.board.claim(child.number),
            stop=crew.stop,
            lifeline=child.far_lifeline,
            channel=child.far_channel,
            unblock=signals.unblocked(signals.GROUP),
            forked=crew.method == "fork",
            senders=self._senders,
            roles=roles,
        )
        # Our own module-level function: a wrapper would pickle as the original, or not at all.
        args = [link, target, args, options.pop("kwargs", {})]
        child.process = self.real.Process(target=worker.main, args=args, **options)
        child.process.start = partial(launch.start, crew, child, self._by_setting)
        return child.process

    def _take_over(self, args: Any, roles: Dict[str, int], number: int) -> None:
        """Put our methods on one worker's queues and event, and say in `args` what it gets."""
        crew, tasks = self.crew, args[roles["tasks"]]
        is_shared = crew.layout.shared_index_queue
        if is_shared or isinstance(tasks, queues.SimpleQueue):  # whose `put` can block
            args[roles["tasks"]] = self.Queue()
        outbox = Outbox(crew, args[roles["tasks"]], number)
        tasks.put = Fanout(crew).put if is_shared else outbox.put
        if crew.inbox is None:
            crew.inbox = Inbox(crew, args[roles["results"]])
        if "done" in roles and "shutdown" in crew.fixes:
            if not number:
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
