"""The main process's handle on one worker."""

import os
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import Optional

from .._base import stdlib
from .._base.wakeup import PipeWakeup
from .._channel import control, framing
from .._channel.status import IDLE, LOADING, Slot, Status


class WorkerHandle:
    def __init__(self, slot: Slot, status: Status, supervisor: PipeWakeup) -> None:
        self.number, self.status, self._supervisor = slot.number, status, supervisor
        self.slot: Optional[Slot] = slot
        self.process: Optional[BaseProcess] = None
        self.popen: Optional[stdlib.Popen] = None
        self.pid = 0  # until it has started
        self.is_terminated = False  # The program has called `Process.terminate()`.
        self.channel, self.far_channel = framing.socket_pair()
        self.control, self.far_control = control.socket_pair()
        self._lifeline: object  # Dropping this closes it.
        self.far_lifeline, self._lifeline = Pipe(duplex=False)
        self._parent = os.getpid()

    @property
    def is_live(self) -> bool:
        """Whether it has started, and the supervisor has not yet seen its end."""
        return self.popen is not None and not self.popen.is_given_up

    @property
    def is_busy(self) -> bool:
        """Whether the dataset's code may be running, before the worker's exit hooks."""
        return self.status.state < IDLE or self.status.state == LOADING

    def adopt(self, process: BaseProcess) -> None:
        """Take charge of the process, once it has started."""
        popen = stdlib.Popen(process, self._terminate)
        self._close_far_ends()
        self.process, self.pid, self.popen = process, popen.pid, popen
        self.status.pid = self.pid

    def has_exited(self) -> bool:
        return self.popen is not None and self.popen.has_exited()

    def give_up(self) -> None:
        if self.popen is not None:
            self.popen.give_up()
        self.status.pid = 0

    def ask(self, request: bytes) -> bool:
        with suppress(OSError):
            return bool(self.control.send(request))
        return False

    def close_our_ends(self) -> None:
        self.channel.close()
        self.control.close()
        # `Connection.close` notes that it is closed only afterwards. A child that another thread
        # forked in between would close the number again, which by then may be its own lifeline.
        self._lifeline = None

    def close(self) -> None:
        """Free every descriptor and break every cycle, as a program may turn the collector off."""
        self.close_our_ends()
        self._close_far_ends()
        self.status, self.slot = self.status.copy(), None
        if self.popen is not None:
            self.popen.close()

    def _close_far_ends(self) -> None:
        self.far_channel.close()
        self.far_control.close()
        self.far_lifeline.close()

    def _terminate(self) -> None:
        # A SIGTERM would pass for the job's, if the program calls this from its own handler.
        if os.getpid() == self._parent:
            self.is_terminated = True
            self._supervisor.wake()
