"""The main process's handle on one worker process.

Its `number` is its place, which the framework calls the worker's id. After a death the place gets a
new handle, so whatever concerns the process is kept on the handle or is keyed by it.
"""

import os
import socket
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import Callable, NamedTuple, Optional, Type

from .._base import stdlib
from .._base.naming import EventKeys
from .._base.wakeup import PipeWakeup
from .._channel import control, failures, framing
from .._channel.sender import Sender
from .._channel.status import IDLE, LOADING, Slot, Status


class Loss(NamedTuple):
    """How a worker has gone before its time, in words."""

    pid: int
    error: str  # for `next()` to raise
    summary: str  # for one line, as in "is killed by signal: Killed. It was loading batch 3"
    kind: Type[Exception] = RuntimeError  # or that of its own error, if unpickling has raised one
    keys: EventKeys = {}  # what it had in hand, for the log

    def exception(self, more: str = "") -> Exception:
        return failures.rebuild(self.kind, self.error + more)


class WorkerHandle:
    def __init__(
        self,
        slot: Slot,
        status: Status,
        supervisor: PipeWakeup,
        sender: Callable[[socket.socket], Sender],
    ) -> None:
        self.number, self.status, self._supervisor = slot.number, status, supervisor
        self.slot: Optional[Slot] = slot
        self.process: Optional[BaseProcess] = None
        self.popen: Optional[stdlib.Popen] = None
        self.pid = 0  # until it has started
        self.is_terminated = False  # The program has called `Process.terminate()`.
        self.timeout: Optional[Loss] = None  # The caller wants it killed, as it is stuck.
        self.loss: Optional[Loss] = None  # It has died, and the iterator can go on.
        self.has_hung_up = False  # All that it has sent has been read.
        self.sent = self.received = 0  # counts of messages
        self.channel, self.far_channel = framing.socket_pair()
        self.sender = sender(self.channel)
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

    def end_as_stuck(self, timeout: Loss) -> None:
        self.timeout = timeout
        self._supervisor.wake()

    def note_loss(self, loss: Loss) -> None:
        """The channel's reader gets what is in the socket and then its end, even if a child that
        the worker has forked still holds the other side."""
        self.loss = loss
        self._close_far_ends()  # They are still open if it has died inside `Process.start`.
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def note_sent(self) -> None:
        self.sent += 1

    def note_received(self) -> None:
        self.received += 1

    def note_hang_up(self) -> None:
        self.has_hung_up = True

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
        if os.getpid() == self._parent and not self.loss:  # As on stock, a dead one is left alone.
            self.is_terminated = True
            self._supervisor.wake()
