"""The main process's stand-ins for a worker's queue of tasks, and for the done event.

The iterator keeps the queues and the event that it has made. Our methods go on those instances.
"""

import threading
from multiprocessing import queues
from multiprocessing.context import BaseContext
from queue import Empty
from typing import TYPE_CHECKING, Optional

from .._base import stdlib
from .._base.protocols import Message
from .._channel.framing import Packet
from .._group.group import Endpoint, WorkerGroup
from .._group.handle import WorkerHandle
from .._group.lifecycle import Phase
from .._supervisor.supervisor import Supervisor
from . import stopping


class TaskQueue(Endpoint):
    def __init__(self, group: WorkerGroup, worker: WorkerHandle) -> None:
        self._group = group
        self.connect(worker)
        group.endpoints.append(self)

    def connect(self, worker: WorkerHandle) -> None:
        """A replacement first gets all that the dead worker has not answered."""
        self.worker = worker
        for packet in list(self._group.traffic.unanswered[worker.number].values()):
            self._send(packet)

    def take_over(self, queue: object) -> None:
        if type(queue) is not LazyQueue:
            self._group.queues.append(queue)
            stdlib.close_pipe(queue)
        vars(queue).update(put=self.put, get=self.get, qsize=self.qsize, empty=self.empty)
        vars(queue).update(close=_nothing, join_thread=_nothing)

    def put(self, message: Message, block: bool = True, timeout: Optional[float] = None) -> None:
        if not self._group.lifecycle.is_stop_requested:
            packet = self.worker.sender.pack(message)
            self._group.traffic.note_sent(self.worker.number, message, packet)
            self._send(packet)

    def _send(self, packet: Packet) -> None:
        if not self.worker.loss:
            self.worker.note_sent()
            self.worker.sender.send(packet)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        raise Empty  # Stock does this too, when the worker has got there first.

    def qsize(self) -> int:
        if self._group.lifecycle.phase is Phase.STOPPED:
            return 0
        return self.worker.sent - self.worker.status.taken

    def empty(self) -> bool:
        return not self.qsize()

    def close(self) -> None:
        self.worker.sender.close(1)


def _nothing() -> None:
    pass


class LazyQueue(queues.Queue):  # type: ignore[type-arg]  # It is generic only from Python 3.12.
    """Makes its pipe and its semaphores at its first use, which a queue of tasks never sees.

    Making them between two forks takes longer than all that we add to a worker's start.
    """

    def __init__(self, context: BaseContext) -> None:
        self._context, self._is_cancelled = context, False

    def cancel_join_thread(self) -> None:
        self._is_cancelled = True

    if not TYPE_CHECKING:  # The type checker would then let this have any attribute.

        def __getattr__(self, name):
            self.make()
            return getattr(self, name)

    def make(self) -> None:
        context, is_cancelled = self._context, self._is_cancelled
        del self._context, self._is_cancelled
        self.__class__ = queues.Queue  # type: ignore[assignment]
        queues.Queue.__init__(self, ctx=context)
        if is_cancelled:
            self.cancel_join_thread()


class Done(Endpoint):
    """Takes over the done event, whose lock a killed worker may hold."""

    def __init__(self, supervisor: Supervisor, event: object) -> None:
        self._supervisor, self._flag = supervisor, threading.Event()
        supervisor.group.endpoints.append(self)
        vars(event).clear()  # This frees its semaphores.
        vars(event).update(is_set=self._flag.is_set, wait=self._flag.wait, set=self.set)

    def set(self) -> None:
        self._flag.set()
        stopping.stop(self._supervisor)

    def close(self) -> None:
        self._flag.set()
