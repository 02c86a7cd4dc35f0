"""The keeper: one sleeping thread for each crew, which does all the waiting for workers.

It hears the workers' signals, notices deaths and stalls, and ends a released crew. It starts with
the crew because no thread can be started safely from a finalizer, or at all during exit.
"""

import os
import signal
import threading
from contextlib import suppress
from multiprocessing import synchronize, util
from typing import Any, Callable, Dict, List, Optional

from .._base import board, clock, processes, shield, signals
from . import deaths, stall
from .child import TO_CLEAN_UP, Child
from .crew import AFTER_SIGTERM, Crew

REPEAT = 0.05  # between nudges, and between looks at workers that are on their way out
UNKILLABLE = 5.0  # a process in uninterruptible sleep outlives SIGKILL; do not hang on it
NAME = "torchfix-keeper"


class Keeper:
    def __init__(self, crew: Crew, on_done: Callable[[Crew], None]) -> None:
        self._crew: Any = crew
        self._on_done = on_done
        self._thread: Optional[threading.Thread] = None
        self._parking = False
        self._watch: Any = stall.Watch(crew)
        self._hung_up: Dict[Any, float] = {}  # source: when
        self._ctrl_c_count = 0
        self._nudged_at = float("-inf")
        self._has_names = crew.method != "fork"
        self.done = False

    def start(self) -> None:
        if self._thread is None and not self.done:
            thread = threading.Thread(target=self.run, name=NAME, daemon=True)
            # A signal that the program blocks later, for `sigwait`, must not land on our thread.
            with signals.blocked(signals.ASYNCHRONOUS):
                thread.start()
            self._thread = thread

    def park(self) -> None:
        """End the thread until the next `start`, so that none of ours runs during a fork."""
        if self._thread is not None and not self.done:
            self._parking = True
            self._crew.wake_keeper()
            self._thread.join()
            self._thread, self._parking = None, False

    def can_be_joined(self) -> bool:
        """The collector can drop an iterator on any thread, and some must not wait for it."""
        crew, thread = self._crew, threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
        if thread is not None and (thread.name == NAME or (crew and thread is crew.pin_thread)):
            return False
        return crew is None or (crew.pid == os.getpid() and not crew.building)

    def join(self, seconds: float) -> bool:
        thread = self._thread
        if thread is None:
            return self.done
        thread.join(seconds)
        return not thread.is_alive()

    def run(self) -> None:
        crew = self._crew
        try:
            while not self._parking:
                live = [child for child in crew.children if child.pid and not child.gone]
                if crew.released_at is not None and not live and not crew.building:
                    break
                self._enforce(live)
                self._listen(live)
                self._watch.look()
                if crew.released_at is None:
                    self._unlink_semaphores()
                elif crew.inbox is not None:
                    crew.inbox.discard()
            else:
                return
        except Exception as error:  # without a keeper, whoever waits for this crew would hang
            crew.release(f"torchfix could no longer watch this DataLoader's workers: {error!r}")
            processes.kill_trees([c.pid for c in crew.children if c.pid and not c.gone])
        self._finish()

    def _listen(self, live: List[Child]) -> None:
        crew, bell = self._crew, self._crew.bell
        # With that fix off, torch's SIGCHLD handler must find a dead worker not yet reaped.
        reaps = "dead_worker" in crew.fixes or crew.released_at is not None
        sources = {child.popen.sentinel: child for child in live}
        sources.update({child.control: child for child in live})
        waiting = [source for source in sources if source not in self._hung_up]
        seconds = self._watch.interval()
        if crew.released_at is not None or any(child.ordered_at for child in live):
            seconds = REPEAT
        hang_ups = [when for source, when in self._hung_up.items() if source in sources]
        # The exit status follows in a moment, unless the dataset has closed our socket.
        if hang_ups and reaps:
            seconds = min(seconds, max(0.001, clock.now() - max(hang_ups)))
        for source in processes.readable([bell, *waiting], seconds):
            if source is bell:
                source.recv_bytes()
            elif type(source) is int or not self._hear(sources[source]):
                self._hung_up[source] = clock.now()
        for child in live:
            if reaps and child.has_exited():
                self._hear(child)
                self._bury(child)

    def _hear(self, child: Child) -> bool:
        """Act on the signals that a worker reports. False if it has hung up."""
        while True:
            try:
                reports = child.control.recv(4096)
            except OSError as error:
                return isinstance(error, BlockingIOError)
            if not reports:
                return False
            for report in reports:
                signum = report & ~board.CONFIRMED
                if report == signal.SIGINT:
                    self._hear_ctrl_c(child)
                elif signum in signals.GROUP and signum != signal.SIGINT:
                    self._hear_other(child, signum, bool(report & board.CONFIRMED))

    def _hear_other(self, child: Child, signum: int, confirmed: bool) -> None:
        # Native code can delay a confirmation for long, so the verdict on its first report stands.
        handled = (child.verdicts.pop(signum, False) and confirmed) or shield.is_handled(signum)
        if not confirmed:
            child.verdicts[signum] = handled
        # False if the dataset has a handler of its own, and until the worker has said whether so.
        follows = confirmed or child.row[board.FOLLOWS] >> signum & 1
        # Had it gone to the whole group, we would be dead or the program would handle it.
        if not handled and follows:
            child.order(signum)
        may_follow = follows or child.row[board.STATE] <= board.INITIALIZING
        if signum == signal.SIGTERM and handled and may_follow and shield.has_handler(signum):
            self._crew.sigterm_at = clock.now()

    def _hear_ctrl_c(self, child: Child) -> None:
        """Only the workers see a Ctrl-C that lands in the training step and is caught there."""
        child.sigint_count += 1
        count = child.sigint_count - child.row[board.OWN_SIGINTS]
        if count > self._ctrl_c_count:  # not just another worker's report of it
            self._ctrl_c_count = count
            known = clock.now() - self._crew.interrupted_at < 0.5
            if not known and shield.ctrl_c_raises():
                self._crew.interrupted = True

    def _unlink_semaphores(self) -> None:
        """No worker opens the queues' semaphores, so their names would only outlive a kill."""
        crew = self._crew
        if self._has_names and not crew.building:
            self._has_names = False
            parts = {id(part) for queue in crew.parts for part in vars(queue).values()}
            for finalizer in util._finalizer_registry.copy().values():  # type: ignore[attr-defined]
                reference = getattr(finalizer, "_weakref", None)
                owner = reference and reference()
                if id(owner) in parts and isinstance(owner, synchronize.SemLock):
                    finalizer()

    def _bury(self, child: Child) -> None:
        crew = self._crew
        child.gone = True
        expected = crew.released_at is not None or (child.retired and not child.exit_code)
        if not expected and "dead_worker" in crew.fixes:
            crew.release(deaths.explain(crew, child))

    def _enforce(self, live: List[Child]) -> None:
        """Walk each worker that has to go through: grace, unwinding, SIGKILL."""
        crew, now = self._crew, clock.now()
        late = False
        if crew.released_at is not None:
            # On stock, a SIGTERM ends the workers however long it would otherwise wait for them.
            grace = crew.settings.grace if now - crew.sigterm_at < AFTER_SIGTERM else crew.grace
            hurried = crew.hurried or crew.interrupted
            late = not hurried and now - crew.released_at >= grace
            for child in live if late or hurried else ():
                if late and child.ordered_at is None:
                    stall.note_cut_short(crew, child, killed=False)
                child.order(board.UNWIND)
        overdue = []
        repeat = now - self._nudged_at >= REPEAT
        for child in live:
            if child.ordered_at is None:
                continue
            if child.killed_at is not None:
                child.gone = now - child.killed_at > UNKILLABLE
            elif crew.aborted or child.is_overdue(now):
                if late:
                    stall.note_cut_short(crew, child, killed=True)
                child.killed_at = now
                overdue.append(child.pid)
            elif repeat or child.ordered_at > self._nudged_at:
                child.nudge()
        if repeat or any((child.ordered_at or 0) > self._nudged_at for child in live):
            self._nudged_at = clock.now()
        if overdue:
            processes.kill_trees(overdue)

    def _finish(self) -> None:
        crew = self._crew
        try:
            if crew.pin_thread is not None:
                crew.pin_thread.join(TO_CLEAN_UP + (0 if crew.hurried else crew.settings.grace))
            for queue in crew.queues:
                with suppress(OSError):
                    queue.dispose()
        finally:
            self._hung_up.clear()
            crew.let_go()
            self._crew = self._watch = None
            self.done = True
            self._on_done(crew)
