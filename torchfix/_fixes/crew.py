"""A crew: one iterator's workers, with all that they share and the one place where it waits.

It never holds the iterator, so that dropping the iterator can release it.
"""

import os
from contextlib import suppress
from multiprocessing import Pipe
from queue import Empty
from typing import Any, Callable, Dict, FrozenSet, List, Optional, Tuple

from .._base import board, clock, processes, shield
from .._base.settings import DEFAULT_GRACE, Settings
from .child import Child

NOTHING: Any = object()
# A signal that comes just before a system call, or to another thread, does not end that call.
SLICE = 0.25
AFTER_SIGTERM = 60.0  # for this long after a handled SIGTERM, a wait for a batch has a limit


class Ended(BaseException):
    """Comes out of a wait when the crew has ended. torch would replace an `Exception`."""


class Preempted(BaseException):
    """Comes out of a wait that has gone on for too long after a handled SIGTERM."""


class Crew:
    def __init__(self, layout: Any, settings: Settings, size: int, method: str) -> None:
        self.layout, self.settings, self.fixes = layout, settings, settings.fixes
        self.size, self.method = size, method
        self.pid = os.getpid()
        self.shielded: Callable[..., Any] = shield.run if "interrupts" in self.fixes else _bare
        self.gate: Any = None  # the framework's iterator class
        self.iterator: Any = None  # a weak reference
        self.children: List[Child] = []
        self.parts: List[Any] = []  # the multiprocessing queues behind those below
        self.queues: List[Any] = []
        self.inbox: Any = None
        self.pinned: Any = None
        self.pin_thread: Any = None
        self.keeper: Any = None
        self.registered: Any = None  # its key with torch's SIGCHLD handler, if that watches it
        self.building = True
        self.starting: Optional[int] = None  # the worker whose `start()` is under way

        self.released_at: Optional[float] = None
        self.error: Optional[str] = None  # why `next()` must fail from now on
        self.interrupted = False
        self.interrupted_at = float("-inf")  # when a call into the iterator last saw that
        self.past_interrupts: FrozenSet[int] = frozenset()  # see `leaving.interrupts`
        self.sigterm_at = float("-inf")  # when a worker last got one that the program handles
        self.grace = settings.grace
        self.hurried = False  # skip the grace
        self.aborted = False  # skip the workers' clean-up too
        self.cut_short: List[str] = []  # what the end of the grace has cost, until that is told
        self.exiting = False

        self.kept: Any = NOTHING  # what `next()` has made but not handed out
        self.redo_reset: Any = None  # a weak reference to the loader, while a reset is cut short
        self.call: Optional[Tuple[int, float]] = None  # thread and start of the call under way
        self.waited = self.waited_since_sigterm = 0.0  # in that call
        self.owed: Dict[int, Tuple[int, Any]] = {}  # batch: worker, task
        self.acknowledgements = 0  # that workers still owe, for a persistent loader's reset

        explains = "stall_report" in self.fixes
        self.oom_kills = processes.oom_kills() if explains else None
        self._occupied = processes.occupy_standard_descriptors()
        self.board: Any = board.Board(size)
        # Writing to one end rings the other. `stop` is rung once, and is then readable for good.
        # `bell` wakes the keeper.
        self.stop, self.bell = Pipe()

    def add_child(self) -> Child:
        child = Child(len(self.children), self.board.row(len(self.children)), self.wake_keeper)
        self.children.append(child)
        return child

    def release(self, error: Optional[str] = None, hurry: bool = False) -> None:
        """Tell everyone to stop. This takes no lock and does not wait, so anything may call it."""
        if self.pid != os.getpid():
            return
        if error and not self.error:
            self.error = error
        self.hurried |= hurry
        if self.released_at is None:
            self.grace = self._choose_grace()
            self.released_at = clock.now()
        self.unregister()
        # Every step may be repeated, so a call that a handler has cut short can be made again.
        for child in self.children:
            with suppress(TypeError):  # the keeper has already let go of the row
                child.row[board.STOP] = 1
        _ring(self.stop, self.bell)
        pinned = self.pinned
        if pinned is not None:
            pinned.wake()
        self.wake_keeper()

    def _choose_grace(self) -> float:
        """Workers that have delivered everything get as long for their exit hooks as on stock."""
        usual, owing = self.settings.grace, [worker for worker, _ in list(self.owed.values())]
        if self.error or not all(self.children[worker].retired for worker in owing):
            return usual
        longer = self.layout.grace_after_epoch(usual, self.size)
        # Only inside `next()` does the stall report explain a wait that has no limit.
        return longer if self.call or longer < float("inf") else usual

    def abort(self) -> None:
        self.aborted = True
        self.release(hurry=True)

    def unregister(self) -> None:
        if self.registered is not None:
            self.layout.unregister(self.registered)
            self.registered = None

    def wake_keeper(self) -> None:
        _ring(self.bell, self.stop)

    def wait(self, ready: Callable[[float], Any], timeout: Optional[float]) -> None:
        """Call `ready(seconds)` until it is truthy. Signal handlers may raise from here."""
        waited, is_extended = 0.0, False
        while True:
            self.check()
            seconds = SLICE if timeout is None else max(0.0, min(SLICE, timeout - waited))
            start = clock.now()
            if shield.wait(self, ready, seconds):
                return
            # Any more than that was a pause: Ctrl-Z, a debugger, the program's own handler.
            spent = min(clock.now() - start, seconds + 0.05)
            waited += spent
            self.waited += spent
            # After Empty, torch would find a fresh death before the keeper can explain it.
            if timeout is not None and waited >= timeout and not self._has_lost_worker():
                if is_extended or not timeout or not shield.wait(self, self._is_late_in_transit):
                    raise Empty
                timeout, is_extended = timeout + max(timeout, DEFAULT_GRACE), True
            if self.call and start > self.sigterm_at > self.call[1] - AFTER_SIGTERM:
                self.waited_since_sigterm += spent
                if self.waited_since_sigterm >= 2 * (self.settings.grace or DEFAULT_GRACE):
                    raise Preempted
            self.wake_keeper()  # a dead worker's forked child can hide the death from it

    def _is_late_in_transit(self) -> bool:
        """Whether a time-out must be put off, once. A worker that is stuck must still trip it."""
        pinned = self.pinned
        if self.pin_thread is not None and pinned and (pinned.busy or not pinned.settled.is_set()):
            return False  # it is the pin thread that is slow
        with suppress(TypeError):  # the keeper has just let go of the rows
            return any(c.has_batch_on_its_way() or c.holds_up_fetch() for c in self.children)
        return False

    def _has_lost_worker(self) -> bool:
        serving = (child for child in self.children if child.pid and not child.retired)
        return "dead_worker" in self.fixes and any(child.has_exited() for child in serving)

    def check(self) -> None:
        if self.released_at is not None:
            # Only a call of ours can turn Ended into an error, and a subclass may go around them.
            raise Ended if self.call else self.failure()

    def failure(self) -> BaseException:
        if self.pid != os.getpid():
            return RuntimeError(
                f"This DataLoader iterator belongs to process {self.pid}, and this is a fork of "
                "it. Call iter() on the loader to get workers of this process's own."
            )
        if self.exiting and not shield.on_main_thread():
            return SystemExit()  # ends a daemon thread without a traceback
        return RuntimeError(self.error or "This DataLoader iterator has been shut down.")

    def note_sent(self, worker: int, message: Any) -> None:
        if self.layout.is_task(message):
            self.owed[message[0]] = worker, message[1]
        elif message is None:
            self.children[worker].retired = True
        elif self.layout.is_resume(message):
            self.acknowledgements += 1

    def note_received(self, message: Any) -> None:
        key = message[0] if type(message) is tuple and message else message
        if type(key) is int:
            self.owed.pop(key, None)
        elif self.layout.is_resume(key):
            self.acknowledgements -= 1
            if not self.acknowledgements:
                self.owed.clear()  # an exhausted iterable's worker never answers its last tasks

    def let_go(self) -> None:
        """Drop every descriptor. Threads that still use one keep it open until they are done."""
        for child in self.children:
            child.let_go()
        self.queues, self.parts, self.owed = [], [], {}
        self.inbox = self.pinned = self.board = None
        self.stop = self.bell = None  # type: ignore[assignment]
        processes.vacate(self._occupied)


def _bare(owner: object, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _ring(reader: Any, writer: Any) -> None:
    """Make a pipe readable. Only if it is not yet, or it could fill up while nobody reads."""
    if reader is not None and writer is not None:  # or else already let go of
        with suppress(OSError):
            if not processes.poller(reader)(0):
                writer.send_bytes(b"")
