"""How a worker that has to go is made to go. `Escalation.advance` has the stages in order."""

import os
from contextlib import suppress
from typing import Dict, List, Optional

from .._base import clock, processes, system
from .._channel import control, status
from .._group.group import WorkerGroup
from .._group.handle import WorkerHandle
from .._reports import events, gather, stall
from .._reports.facts import Stack

REPEAT = 0.05  # the time between nudges, and between looks at workers on their way out
TO_ANSWER = 0.25  # A worker that has not begun to unwind by then is stuck in native code,
TO_ANSWER_IF_BUSY = 1.0  # unless it is computing or reading a disk, and so may yet return.
TO_CLEAN_UP = 2.0  # the time for `finally` blocks that have begun, and again for exit hooks
TO_DIE = 5.0  # A process in uninterruptible sleep outlives SIGKILL, and we must not hang on it.
TO_LOOK = 0.1  # the time for each attempt at the stacks of workers that are about to be cut short


class _Stop:
    """The progress of one worker that has had its order."""

    def __init__(self) -> None:
        self.ordered_at, self.nudged_at = clock.now(), float("-inf")
        self.unwound_at: Optional[float] = None
        self.killed_at: Optional[float] = None


class Escalation:
    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._stops: Dict[int, _Stop] = {}
        self._stacks: Optional[Dict[int, Stack]] = None
        self.cut_short: List[stall.CutShort] = []  # what the end of the grace has cost

    def advance(self, live: List[WorkerHandle]) -> None:
        lifecycle, grace = self._group.lifecycle, self._group.config.grace
        has_no_grace = lifecycle.is_hurried or lifecycle.is_interrupted
        # Doing this just before the end of the grace keeps it from making the stop any longer.
        if not has_no_grace and lifecycle.is_grace_over(clock.now() + 2 * TO_LOOK, grace):
            self._take_stacks(live)
        now, overdue = clock.now(), []
        is_hurried = has_no_grace and lifecycle.is_stop_requested
        is_late = not has_no_grace and lifecycle.is_grace_over(now, grace)
        for worker in live:
            stop = self._stops.get(worker.number)
            # 1. During the grace, a worker finishes the sample in hand and exits by itself.
            if stop is None and not (is_late or is_hurried or worker.is_terminated):
                continue
            # 2. It gets the order to unwind.
            if stop is None:
                if is_late and not worker.is_terminated:
                    self._note_cut_short(worker, is_killed=False)
                stop = self.order(worker, status.UNWIND)
            if stop.killed_at is None:
                # 3. A signal makes it read the order, and is repeated as it may come at a bad time.
                if not lifecycle.is_aborted and not _is_overdue(worker, stop, now):
                    if now - stop.nudged_at >= REPEAT:
                        stop.nudged_at = now
                        _nudge(worker)
                # 4. It is killed, with its children.
                else:
                    if is_late:
                        self._note_cut_short(worker, is_killed=True)
                    stop.killed_at = now
                    overdue.append(worker)
            # 5. If it outlives even that, nobody waits for it.
            elif now - stop.killed_at > TO_DIE:
                worker.give_up()
        if overdue:
            processes.kill_trees([worker.pid for worker in overdue])
        for worker in overdue:
            if worker.status.state >= status.INITIALIZING:
                events.on_kill(worker)

    def order(self, worker: WorkerHandle, order: int) -> _Stop:
        """Tell a worker to unwind, or to die of a signal. The first order stands."""
        if worker.number not in self._stops:
            worker.status.order, self._stops[worker.number] = order, _Stop()
        return self._stops[worker.number]

    def _note_cut_short(self, worker: WorkerHandle, is_killed: bool) -> None:
        stack = () if is_killed else (self._stacks or {}).get(worker.pid, ())
        facts = gather.worker(self._group, worker)._replace(stack=stack)
        self.cut_short.extend(filter(None, [stall.cut_short(facts, is_killed)]))

    def _take_stacks(self, live: List[WorkerHandle]) -> None:
        if self._stacks is None and self._group.config.fixes.stall_report:
            loading = (status.INITIALIZING, status.LOADING)
            self._stacks, busy = {}, [each for each in live if each.status.state in loading]
            with suppress(Exception):
                self._stacks = gather.busy_stacks(busy, TO_LOOK)


def _nudge(worker: WorkerHandle) -> None:
    if worker.status.state < status.LEAVING:
        if os.name == "posix":
            processes.send(worker.pid, system.NUDGE)
        else:  # There, only a thread of its own can signal a process.
            worker.ask(control.ASK_UNWIND)


def _is_overdue(worker: WorkerHandle, stop: _Stop, now: float) -> bool:
    state = worker.status.state
    if state < status.INITIALIZING:  # It is still importing, so the dataset has nothing to lose.
        return True
    if state == status.DONE:
        stop.unwound_at = stop.unwound_at or now
        return now - stop.unwound_at >= TO_CLEAN_UP
    if state == status.LEAVING:
        return now - stop.ordered_at >= TO_CLEAN_UP
    is_busy = processes.state(worker.pid) in ("R", "D", "")  # Without /proc, it may be.
    return now - stop.ordered_at >= (TO_ANSWER_IF_BUSY if is_busy else TO_ANSWER)
