"""How a worker that has to go is made to go. `Escalation.advance` has the stages in order.

Runs on the supervisor.

Stock torch waits 5 s for one worker, sends it a SIGTERM, and turns to the next. So eight stuck
workers take 40 s, and one that ignores SIGTERM is never ended. Here all go through the same stages
at once.

There are two ways. After a Ctrl-C or `release()` the user wants the worker gone: it is *unwound* by
a KeyboardInterrupt, and killed with its children if that fails. After a plain `break` nobody has
asked for that, and a dataset's bare `except:` would take the exception for a corrupt file. So that
worker gets the time that stock gives it, the *grace*, and is then terminated as on stock.
"""

import os
import signal
from contextlib import suppress
from typing import Dict, List, Optional, Set

from .._base import clock, processes, system
from .._base.settings import DEFAULT_GRACE
from .._channel.status import ASK_UNWIND, Order, State
from .._group.group import WorkerGroup, WorkerHandle
from .._reports import events, gather, probes
from .._reports.facts import Stack, Worker

REPEAT = 0.05  # the time between wake signals, and between looks at workers on their way out
TO_ANSWER = 0.25  # A worker that has not obeyed its order by then is stuck in native code,
TO_ANSWER_IF_BUSY = 1.0  # unless it is computing or reading a disk, and so may yet return.
TO_CLEAN_UP = 2.0  # the time for `finally` blocks that have begun, and again for exit hooks
TO_DIE = 5.0  # A process in uninterruptible sleep outlives SIGKILL, and we must not hang on it.
TO_LOOK = 0.1  # the time for each attempt at the stacks of workers that are about to be cut short


class _Stop:
    """The progress of one worker that has had its order."""

    def __init__(self) -> None:
        self.ordered_at = self.woken_at = clock.now()
        self.unwound_at: Optional[float] = None
        self.killed_at: Optional[float] = None


class Escalation:
    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._stops: Dict[WorkerHandle, _Stop] = {}
        self._slow: Set[int] = set()  # the workers that did not exit as soon as they were asked to
        self._has_said_why = False
        self._stacks: Optional[Dict[int, Stack]] = None
        self.cut_short: List[Worker] = []  # those that were busy at the end of the grace

    def advance(self, live: List[WorkerHandle], now: float) -> None:
        """`now` is when these workers were last seen alive. By a later time, one that has exited
        while this thread was held up would be reported as slow, or as cut short."""
        lifecycle = self._group.lifecycle
        is_hurried = lifecycle.is_stop_requested and (
            lifecycle.is_hurried or lifecycle.is_interrupted
        )
        overrun = float("-inf") if is_hurried else self._overrun(live, now)
        overdue = []
        self._stops = {worker: self._stops[worker] for worker in live if worker in self._stops}
        for worker in live:
            stop = self._stops.get(worker)
            # 1. During the grace, a worker finishes the sample in hand and exits by itself.
            # 2. It gets its order.
            if stop is None:
                if worker.timeout:
                    self._kill_stuck(worker)
                elif worker.is_terminated:
                    self.order(worker, Order.TERMINATE)
                elif is_hurried:
                    self.order(worker, Order.UNWIND)
                elif overrun >= (0 if worker.is_busy else TO_CLEAN_UP):
                    facts = gather.worker(self._group, worker)._replace(
                        stack=(self._stacks or {}).get(worker.pid, ()),
                        is_deadlocked=probes.is_surely_deadlocked(worker.pid, worker.status.helper),
                    )
                    self.cut_short.append(facts)
                    self.order(worker, Order.TERMINATE)
            elif stop.killed_at is None:
                # 3. A signal makes it read the order, and is repeated as it may come at a bad time.
                if not lifecycle.is_aborted and not _is_overdue(worker, stop, now):
                    if now - stop.woken_at >= REPEAT:
                        stop.woken_at = now
                        _remind(worker)
                # 4. It is killed.
                else:
                    stop.killed_at = now
                    overdue.append(worker)
            # 5. If it outlives even that, nobody waits for it.
            elif now - stop.killed_at > TO_DIE:
                worker.give_up()
        unwound = [worker.pid for worker in overdue if worker.status.order == Order.UNWIND]
        if unwound:
            processes.kill_trees(unwound)
        for worker in overdue:
            processes.send(worker.pid, processes.KILL)
            if worker.status.state >= State.INITIALIZING:
                events.on_kill(self._group, worker)

    def order(self, worker: WorkerHandle, order: int) -> None:
        """Tell a worker to unwind, to exit, or to die of a signal. The first order stands."""
        if worker not in self._stops:
            worker.status.order, self._stops[worker] = order, _Stop()
            if order == Order.TERMINATE and not _obeys(worker):
                processes.send(worker.pid, signal.SIGTERM)
            _remind(worker)

    def _kill_stuck(self, worker: WorkerHandle) -> None:
        """A batch is to be tried again after its time-out. If we unwound this worker, a dataset's
        bare `except:` could finish that batch with another sample. Its children go too, because a
        hung read is often a hung subprocess, and each time-out would leave one behind."""
        processes.kill_trees([worker.pid])
        worker.status.order, self._stops[worker] = processes.KILL, _Stop()
        self._stops[worker].killed_at = clock.now()

    def _overrun(self, live: List[WorkerHandle], now: float) -> float:
        """The seconds since the end of the grace, which are negative until then."""
        group = self._group
        waited = group.lifecycle.since_stop(now)
        if waited >= 1:  # An idle worker's slow exit hooks keep stock waiting too.
            self._slow.update(worker.number for worker in live)
        grace = self._grace()
        if DEFAULT_GRACE <= waited < grace and live and not self._has_said_why:
            self._has_said_why = True
            events.on_slow_stop([gather.worker(group, worker) for worker in live], waited, grace)
        # Doing this just before the end of the grace keeps it from making the stop any longer.
        # It takes two attempts of `TO_LOOK`, and a watch between them that is shorter than one.
        is_near_end = waited + 3 * TO_LOOK >= grace
        if is_near_end and self._stacks is None and group.config.fixes.stall_report:
            self._stacks = {}
            with suppress(Exception):
                self._stacks = gather.busy_stacks([each for each in live if each.is_busy], TO_LOOK)
        return waited - grace

    def _grace(self) -> float:
        """The seconds that the workers have in all."""
        config, lifecycle = self._group.config, self._group.lifecycle
        if lifecycle.is_preempted:
            return 0
        if config.grace is not None:
            return config.grace
        # Stock does not wait at exit, and a SIGTERM to the job would have ended its workers.
        if lifecycle.is_exiting or lifecycle.follows_sigterm(clock.now()):
            return DEFAULT_GRACE
        busy = len(self._slow | lifecycle.busy_at_stop) or 1
        limit = max(config.stall or float("inf"), busy * DEFAULT_GRACE)
        return min(config.layout.stop_seconds(busy), limit)


def wake_worker(worker: WorkerHandle) -> None:
    """End the system call that the worker is in, so that its Python handlers run."""
    if os.name == "posix":
        processes.send(worker.pid, system.WAKE_SIGNAL)
    else:  # There, only a thread of its own can signal a process.
        worker.ask(ASK_UNWIND)


def _obeys(worker: WorkerHandle) -> bool:
    """To be terminated, a worker with a SIGTERM handler that is not ours gets that signal."""
    status = worker.status
    return status.order != Order.TERMINATE or bool(status.follows >> signal.SIGTERM & 1)


def _remind(worker: WorkerHandle) -> None:
    """Wake a worker, unless it is already running its `finally` blocks."""
    status = worker.status
    if _obeys(worker) and not (status.order == Order.UNWIND and status.state >= State.LEAVING):
        wake_worker(worker)


def _is_overdue(worker: WorkerHandle, stop: _Stop, now: float) -> bool:
    """Whether a worker that has had its order is now to be killed."""
    state, is_unwound = worker.status.state, worker.status.order == Order.UNWIND
    if state < State.INITIALIZING:  # It is still importing, so the dataset has nothing to lose.
        return True
    if is_unwound and state == State.DONE:
        stop.unwound_at = stop.unwound_at or now
        return now - stop.unwound_at >= TO_CLEAN_UP
    if (is_unwound and state == State.LEAVING) or not _obeys(worker):
        return now - stop.ordered_at >= TO_CLEAN_UP
    is_busy = processes.state(worker.pid) in ("R", "D", "")  # Without /proc, it may be.
    return now - stop.ordered_at >= (TO_ANSWER_IF_BUSY if is_busy else TO_ANSWER)
