"""One sleeping thread for each group, which does all the waiting for workers.

Runs on the supervisor. The caller only starts, pauses and joins it.

Stock torch learns of a worker's death from a SIGCHLD handler, which raises into whatever code is
running, and nothing at all watches a loader that hangs. A thread can do both without disturbing the
program. Each of its rounds is the same:

1. If workers have to go, take each one a stage further (`escalation`).
2. Sleep until a worker reports a signal or exits, someone wakes us, or a deadline is due.
3. Say whose each signal is (`signal_reports`), and note each death.
4. See whether the call that is under way has stalled (`StallClock`).

It starts with the group, and not when a stop needs it. A finalizer cannot safely start a thread,
and Python 3.12 refuses to during shutdown.
"""

import os
import threading
from contextlib import suppress
from functools import partial
from typing import Callable, Dict, List, Optional, Tuple

from .._base import clock, processes, signals, stdlib, system
from .._base.protocols import Readable
from .._base.settings import DEFAULT_GRACE
from .._group import received
from .._group.group import Call, WorkerGroup, WorkerHandle
from .._group.lifecycle import Phase
from .._reports import events, gather
from .escalation import REPEAT, TO_CLEAN_UP, Escalation
from .signal_reports import SignalReports

NAME = "torchfix-supervisor"
_BLOCKED = 5.0  # A thread that makes no round while it is awaited this long is taken for blocked.


class Supervisor:
    def __init__(self, group: WorkerGroup, registry: List["Supervisor"]) -> None:
        self.group, self._registry = group, registry  # That has all of this process's supervisors.
        self._escalation = Escalation(group)
        self._signals = SignalReports(group, self._escalation)
        self._clock = StallClock(
            group.config.stall, gather.is_paused, partial(gather.has_deadlock, group)
        )
        self._hung_up_at: Dict[Tuple[Readable, WorkerHandle], float] = {}
        self._has_named_semaphores = group.config.method != "fork"
        self._thread: Optional[threading.Thread] = None
        self._is_pausing = False
        self._awaited = 0.0  # the seconds of `join` since the thread's latest round

    # The caller uses these.

    def start(self) -> None:
        if self._thread is None and self.group.lifecycle.phase is not Phase.STOPPED:
            thread = threading.Thread(target=self._run_as_thread, name=NAME, daemon=True)
            # A signal that the program blocks later, for `sigwait`, must not land on our thread.
            with signals.blocked(signals.ASYNCHRONOUS - {signals.DUMP}):
                thread.start()
            self._thread = thread

    def pause(self) -> None:
        """End the thread until the next `start`, so that none of ours runs during a fork."""
        if self._thread is not None and self.group.lifecycle.phase is not Phase.STOPPED:
            self._is_pausing = True
            self.group.supervisor_wakeup.wake()
            self._thread.join()
            self._thread, self._is_pausing = None, False

    def can_be_joined(self) -> bool:
        """The collector can drop an iterator on any thread, also on one that this one waits for."""
        group, thread = self.group, stdlib.current_thread()
        if thread is not None and (thread.name == NAME or thread is group.pin.thread):
            return False
        return not group.is_inherited and not group.lifecycle.is_starting

    def join(self, seconds: float) -> bool:
        """Whether the wait is over, because the thread has ended or is blocked.

        The collector can free an iterator while its thread holds any lock, as it does inside
        `Process.start()` or `threading.enumerate()`. If the stop needs that lock, each thread would
        wait for the other for ever. So the caller goes on, and the stop ends without it.
        """
        thread = self._thread
        if thread is None:
            return self.group.lifecycle.phase is Phase.STOPPED
        thread.join(seconds)
        self._awaited += seconds
        return not thread.is_alive() or self._awaited >= _BLOCKED

    # The thread runs these.

    def _run_as_thread(self) -> None:
        self.group.header.helper = processes.thread_id()
        try:
            self.run()
        finally:
            self.group.header.helper = 0

    def run(self) -> None:
        group, polled_at = self.group, clock.now()
        try:
            while group.lifecycle.phase is not Phase.STOPPING or group.live_workers():
                if self._is_pausing:
                    return
                self._awaited = 0.0
                live = group.live_workers()
                self._escalation.advance(live, polled_at)
                polled_at = self._listen(live)
                self._clock.look(group.call, partial(events.on_stall, group))
                if group.lifecycle.is_stop_requested:
                    for endpoint in group.endpoints:
                        endpoint.drain()
                elif self._has_named_semaphores and group.lifecycle.phase is Phase.RUNNING:
                    # No worker opens them, and their names would outlive a killed main process.
                    self._has_named_semaphores = False
                    stdlib.unlink_semaphores(group.queues)
        except Exception as error:  # Without us, whoever waits for these workers would hang.
            group.request_stop(
                f"torchfix could no longer watch this DataLoader's workers: {error!r}"
            )
            processes.kill_trees([worker.pid for worker in group.live_workers()])
        self._finish()

    def _listen(self, live: List[WorkerHandle]) -> float:
        """Sleep until there is news or a deadline, and then act on signals and deaths.

        Returns the time at which it began to look for deaths.
        """
        group, wakeup = self.group, self.group.supervisor_wakeup.reader
        assert wakeup is not None
        is_stopping = group.lifecycle.is_stop_requested
        # With that fix off, torch's SIGCHLD handler has to find a dead worker not yet reaped.
        may_reap = group.config.fixes.dead_worker or is_stopping
        sources: Dict[Readable, WorkerHandle] = {w.control: w for w in live}
        # `start()` may be waiting for a spawned worker that is waiting for a verdict on a signal.
        sources.update({w.control: w for w in group.workers if not w.popen})
        sources.update({w.popen.sentinel: w for w in live if w.popen})
        is_escalating = is_stopping or any(worker.status.order for worker in live)
        seconds = REPEAT if is_escalating or self._signals.is_busy else self._clock.interval()
        # A replacement's sentinel may have the number of the dead worker's.
        hang_ups = {key: when for key, when in self._hung_up_at.items() if key in sources.items()}
        self._hung_up_at = hang_ups
        if hang_ups and may_reap:
            # An exit status follows a hang-up in a moment, unless the dataset has only closed our
            # socket. So look again soon, and then less and less often.
            seconds = min(seconds, max(0.001, clock.now() - max(hang_ups.values())))
        requests, news = group.requests, (received.pipe or [None])[0]
        ours = [each for each in (wakeup, requests, news) if each]
        still_open = [key[0] for key in sources.items() if key not in hang_ups]
        for source in system.readable([*ours, *still_open], seconds):
            if source is wakeup:
                wakeup.recv_bytes()
            elif requests and source is requests:
                os.read(requests.fileno(), 4096)
                events.on_inspect([each.group for each in list(self._registry)])
                group.header.dumps += 1
            elif source is news:
                continue  # `judge` reads that.
            elif isinstance(source, int) or not self._signals.read(sources[source]):
                hang_ups[source, sources[source]] = clock.now()
        self._signals.judge()
        polled_at = clock.now()
        for worker in live:
            if may_reap and (worker.has_exited() or not worker.is_live):  # It may outlive SIGKILL.
                self._on_exit(worker)
        return polled_at

    def _on_exit(self, worker: WorkerHandle) -> None:
        """A worker that has exited is a loss, unless the framework or a stop has told it to."""
        group, code = self.group, worker.popen.exit_code if worker.popen else None
        has_retired = worker.number in group.traffic.retired and not code
        if group.config.fixes.dead_worker and not (
            has_retired or group.lifecycle.is_stop_requested
        ):
            group.note_loss(
                worker, worker.timeout or events.on_death(group, worker, worker.pid, code)
            )
        worker.give_up()
        group.pin.news.wake()

    def _finish(self) -> None:
        """Wait for the pin thread, which may be inside a batch's own `pin_memory`, and close
        everything."""
        group = self.group
        try:
            events.on_stopped(self._escalation.cut_short, group.config.method)
            thread = group.pin.thread
            if thread is not None:
                grace = 0 if group.lifecycle.is_hurried else group.config.grace or DEFAULT_GRACE
                deadline = clock.now() + TO_CLEAN_UP + grace
                while thread.is_alive() and clock.now() < deadline:
                    self._awaited = 0.0
                    thread.join(REPEAT)
            for endpoint in group.endpoints:
                with suppress(OSError):
                    endpoint.close()
        finally:
            group.close()
            self._registry.remove(self)


_DEADLOCK_CHECK = 4.0  # the seconds between looks for a deadlock, until a call has had a report


class StallClock:
    """Times the call that is under way, at no cost to that call. A pause does not count."""

    def __init__(
        self, threshold: float, is_paused: Callable[[Call], bool], has_deadlock: Callable[[], bool]
    ) -> None:
        self._threshold, self._is_paused = threshold, is_paused
        self._has_deadlock = has_deadlock
        self._call: Optional[Call] = None
        self._looked_at = clock.now()
        self._waited = self._due = self._check_due = 0.0

    def interval(self) -> float:
        """The longest time until the next `look`. During a call that is a second. Otherwise it is
        30 s, so that an idle loader costs two wake-ups a minute. A short threshold gets four
        looks."""
        return min(self._threshold / 4 or 30, 1 if self._call and self._threshold else 30)

    def look(self, call: Optional[Call], report: Callable[[Call, float], None]) -> None:
        """Report at the threshold, and again each time that the wait has doubled. Waiting will
        not end a deadlock, so one of those is reported as soon as it is found."""
        now = clock.now()
        # A look that comes later than a busy machine can explain, by half the interval and 0.1 s,
        # means that the whole job was stopped, as by Ctrl-Z.
        has_overslept = now - self._looked_at > self.interval() * 1.5 + 0.1
        since, self._looked_at = max(self._looked_at, call.began_at if call else now), now
        if call is not self._call:
            self._call, self._waited, self._due = call, 0.0, self._threshold
            self._check_due = _DEADLOCK_CHECK
        if call is None or not self._threshold or has_overslept:
            return
        # Looking for a pause walks the caller's stack, which a call that has just begun is spared.
        if now - call.began_at >= min(self._threshold / 8, 1) and self._is_paused(call):
            return
        self._waited += now - since
        is_deadlocked = self._check_due <= self._waited < self._due and self._has_deadlock()
        if self._check_due <= self._waited:
            self._check_due = self._waited + _DEADLOCK_CHECK
        if self._waited >= self._due or is_deadlocked:
            self._due, self._check_due = max(self._threshold, 2 * self._waited), float("inf")
            report(call, self._waited)
            self._looked_at = clock.now()
