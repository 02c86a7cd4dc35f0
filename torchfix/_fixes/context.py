"""The multiprocessing context that a framework's constructor gets from us.

Its queues, event and processes are all made here, so the framework's own code can stay as it is.
"""

import multiprocessing
import sys
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, Optional, Sequence, Tuple

from .._base import shield, signals
from .._base.settings import Settings
from . import launch, roster, worker
from .crew import Crew
from .queues import Done, Fanout, Inbox, Outbox, Pinned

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
        self._queues_made = 0
        crew.pinned = Pinned(crew)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def Queue(self) -> Any:
        return self._queue(self.real.Queue)

    def SimpleQueue(self) -> Any:
        return self._queue(self.real.SimpleQueue)

    def _queue(self, make: Any) -> Any:
        crew, layout = self.crew, self.crew.layout
        index_queues = 1 if layout.shared_index_queue else crew.size
        self._queues_made += 1
        if self._queues_made == (index_queues + 1 if layout.index_queues_first else 1):
            return self.results(make)
        return Fanout(crew) if layout.shared_index_queue else self._outbox()

    def results(self, make: Any) -> Any:
        with launch.starting():
            self.crew.inbox = Inbox(self.crew, make())
        return self.crew.inbox

    def _outbox(self) -> Outbox:
        with launch.starting():  # never a SimpleQueue, whose `put` can block
            return Outbox(self.crew, self.real.Queue())

    def Event(self) -> Any:
        if "shutdown" in self.crew.fixes:
            return Done(self.crew)
        with launch.starting():
            return self.real.Event()

    def Process(self, target: Any, args: Sequence[Any]) -> Any:
        crew, args, roles = self.crew, list(args), {}
        child = crew.add_child()
        for position, value in enumerate(args):
            kind = type(value)  # `isinstance` could run a dataset's own `__class__`
            if kind in (Outbox, Fanout):
                outbox = value if kind is Outbox else self._outbox()
                outbox.worker = child.number
                roles["tasks"], args[position] = position, outbox.queue
            elif kind is Inbox:
                roles["results"], args[position] = position, value.queue
            elif kind is Done:
                roles["done"], args[position] = position, None
        link = worker.Link(
            layout=crew.layout,
            fixes=crew.fixes,
            number=child.number,
            board=crew.board,
            stop=crew.stop,
            lifeline=child.far_lifeline,
            channel=child.far_channel,
            ignored=[*filter(signals.is_ignored, signals.GROUP)],
            forked=crew.method == "fork",
            stack_file=crew.stack_file(child),
            roles=roles,
        )
        # Our own module-level function: a wrapper would pickle as the original, or not at all.
        child.process = self.real.Process(target=worker.main, args=(link, target, args))
        if crew.folder:
            child.process._config["tempdir"] = crew.folder
        child.process.start = partial(launch.start, crew, child, self._by_setting)
        return child.process

    def workers_started(self) -> None:
        """Called once the workers and the pin thread run, and before the first wait for them."""
        crew, iterator, self.iterator = self.crew, self.iterator, None
        if iterator is not None and hasattr(iterator, crew.layout.pin_thread):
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
                crew.release(FAILED, roster.is_interrupt(error))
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
    roster.wait_for_released(owner)
    crew = Crew(layout, settings, size, real.get_start_method())
    roster.add(crew)
    shield.hand_over(owner, crew)
    return Context(crew, real, by_setting)
