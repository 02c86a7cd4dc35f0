"""Decide what a signal that a worker reports means, from what the program does with that signal."""

import signal
from typing import Dict, Tuple

from .._base import system
from .._base.deferral import deferral
from .._channel import control, status
from .._group.group import WorkerGroup
from .._group.handle import WorkerHandle
from .._reports import events
from .escalation import Escalation


class SignalReports:
    def __init__(self, group: WorkerGroup, escalation: Escalation) -> None:
        self._group, self._lifecycle, self._escalation = group, group.lifecycle, escalation
        self._sigints: Dict[int, int] = {}  # how many each worker has reported
        self._ctrl_c_count = 0
        self._was_handled: Dict[Tuple[int, int], bool] = {}  # by worker and unconfirmed signal

    def read(self, worker: WorkerHandle) -> bool:
        """Act on all that this worker has reported. False if it has hung up."""
        while True:
            try:
                reports = worker.control.recv(4096)
            except OSError as error:
                return isinstance(error, BlockingIOError)
            if not reports:
                return False
            for report in reports:
                signum = report & ~control.CONFIRMED
                if report == signal.SIGINT:
                    self._on_sigint(worker)
                elif signum in system.GROUP and signum != signal.SIGINT:
                    self._on_other(worker, signum, bool(report & control.CONFIRMED))

    def _on_sigint(self, worker: WorkerHandle) -> None:
        """Only the workers see a Ctrl-C that lands in the training step and is caught there."""
        self._sigints[worker.number] = self._sigints.get(worker.number, 0) + 1
        count = self._sigints[worker.number] - worker.status.own_sigints
        if count > self._ctrl_c_count:  # Otherwise another worker has reported the same one.
            self._ctrl_c_count = count
            if deferral.ctrl_c_raises():
                self._lifecycle.hear_ctrl_c()

    def _on_other(self, worker: WorkerHandle, signum: int, is_confirmed: bool) -> None:
        # Native code can delay a confirmation until the program has removed its handler, so what
        # was true at the first report still counts.
        was_handled = self._was_handled.pop((worker.number, signum), False) and is_confirmed
        is_handled = was_handled or deferral.is_handled(signum)
        if not is_confirmed:
            self._was_handled[worker.number, signum] = is_handled
        if signum == system.TERM and deferral.is_heeded(signum):
            events.on_sigterm(self._group)  # The worker must live until it has given its stack.
            call = self._group.call
            if call and call.sigterm_at and not is_handled:  # This process is about to die of it.
                return
        # A worker follows the main process unless the dataset has a handler of its own.
        follows = is_confirmed or worker.status.follows >> signum & 1
        # A signal to the whole group would have ended this process, so it was meant for the worker.
        if follows and not is_handled:
            self._escalation.order(worker, signum)
        may_follow = follows or worker.status.state <= status.INITIALIZING
        if signum == system.TERM and is_handled and may_follow and deferral.is_heeded(signum):
            self._lifecycle.hear_sigterm()
