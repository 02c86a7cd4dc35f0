"""Decide whose signal a worker has got: it is the job's only if the main process got it too.

Runs on the supervisor.

A terminal or a scheduler signals every process, and then the worker has to live on. But numba ends
a forked worker with `raise(SIGTERM)`, and if that worker is spared, numba returns zeros. A
dataset's watchdog and an operator's `kill` also mean only the worker. Python does not tell a
handler who has sent its signal, so we compare notes:

    worker's C handler        writes the signal's number to its control socket
    worker's Python handler   writes it again with `ASKING`, and waits for the verdict
    main process's C handler  writes the number to the pipe of `_group/received.py`

The reports of the two processes can come in either order, so each waits `WINDOW` for the other.
`_worker/handlers.py` acts on the verdict.
"""

import signal
from typing import Dict, Set, Tuple

from .._base import clock, processes, signals, system
from .._channel.status import ASKING, State, Whose
from .._group import received
from .._group.deferral import deferral
from .._group.group import WorkerGroup, WorkerHandle
from .._reports import events
from .escalation import Escalation, wake_worker

# Slurm signals one process after another, and a container's CPU limit can stop it for 0.1 s between
# two. A signal to one worker takes effect this much later than on stock.
WINDOW = 0.5
_Key = Tuple[WorkerHandle, int]  # a worker and a signal


class SignalReports:
    def __init__(self, group: WorkerGroup, escalation: Escalation) -> None:
        self._group, self._escalation = group, escalation
        self._seen = received.read()  # What came before this loader is not its business.
        self._expected: Dict[_Key, float] = {}  # what the main process has got, and when
        self._reported: Dict[_Key, float] = {}  # what a worker has got, until its verdict
        self._unasked: Set[_Key] = set()  # reports for which no Python handler has run yet
        self._tickets: Dict[WorkerHandle, int] = {}  # each worker's latest request for verdicts

    @property
    def is_busy(self) -> bool:
        """Whether `judge` has to be called again soon."""
        return bool(self._expected or self._reported)

    def read(self, worker: WorkerHandle) -> bool:
        """Note all that this worker has reported. False if it has hung up."""
        while True:
            self._tickets[worker] = worker.status.asked  # This covers only what we read next.
            try:
                reports = worker.control.recv(4096)
            except OSError as error:
                return isinstance(error, BlockingIOError)
            if not reports:
                return False
            for report in reports:
                key, is_asking = (worker, report & ~ASKING), report & ASKING
                # If the dataset has taken the wake-up descriptor, the request is the only report.
                if key[1] in system.GROUP and not (is_asking and key in self._unasked):
                    self._reported.setdefault(key, clock.now())
                (self._unasked.discard if is_asking else self._unasked.add)(key)

    def judge(self) -> None:
        """Match the reports so far, and give each verdict that is due."""
        now = clock.now()  # All that had come by this time is read below.
        pending = received.pending() if self._reported else ()
        seen, self._seen = self._seen, received.read()
        news = [signum for signum, when in self._seen.items() if when != seen.get(signum)]
        for signum in news:
            self._expected.update({(each, signum): now for each in self._group.workers})
        for key in self._expected:
            if _is_held_up(*key):
                self._expected[key] = now
            self.read(key[0])
        for key, when in list(self._reported.items()):
            if key in self._expected or key[1] in pending:
                news += self._settle(key, Whose.JOB)
            elif received.could_miss(key[1]):
                news += self._settle(key, Whose.UNKNOWN)
            elif now - when > WINDOW:
                self._settle(key, Whose.WORKER)
        self._expected = {key: when for key, when in self._expected.items() if now - when <= WINDOW}
        self._unasked = {key for key in self._unasked if not key[0].loss}
        for worker in self._tickets.keys() - {worker for worker, _ in self._reported}:
            worker.status.answered = self._tickets.pop(worker)
        if seen.get(signal.SIGINT) != self._seen.get(signal.SIGINT) and deferral.ctrl_c_raises():
            self._group.lifecycle.hear_ctrl_c()  # The training step may catch it, unseen by us.
        if system.TERM in news:
            events.on_sigterm(self._group)

    def _settle(self, key: _Key, verdict: int) -> Tuple[int, ...]:
        """Gives the signal if the program acts on it."""
        worker, signum = key
        del self._reported[key]
        worker.status.set_verdict(signum, verdict)
        is_ours = worker.status.follows >> signum & 1  # Otherwise the dataset has a handler.
        if verdict == Whose.WORKER:
            # Our handler has not run, so the worker is in native code or in a system call.
            if is_ours and key in self._unasked and worker.is_live:
                is_fatal = worker.status.dies_of >> signum & 1
                self._escalation.order(worker, signum) if is_fatal else wake_worker(worker)
        elif verdict == Whose.JOB or not signals.is_ignored(signum):
            if is_ours and signum == system.TERM:
                self._group.lifecycle.hear_sigterm()
            return (signum,)
        return ()


def _is_held_up(worker: WorkerHandle, signum: int) -> bool:
    """A worker that is starting, stopped or stuck on a disk takes its signal much later."""
    if worker.status.state == State.STARTING and not worker.loss:
        return True
    details = processes.details(worker.pid) if worker.is_live else {}
    if "ShdPnd" not in details:  # gVisor does not list pending signals.
        return details.get("State", "").startswith(("T", "D"))
    return processes.in_mask(details["ShdPnd"], signum)
