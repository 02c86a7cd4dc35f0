"""The framework's queues and its done event, as the iterator sees them.

Runs on the caller. The supervisor calls each one's `close`, when the workers have gone.

The iterator keeps the objects that it has made, because programs and subclasses reach for them by
name. Our methods go on those instances, and lead to the workers' sockets instead of to the queue's
own pipe.
"""

import threading
from functools import partial
from multiprocessing import queues
from multiprocessing.context import BaseContext
from multiprocessing.queues import Queue
from queue import Empty
from typing import TYPE_CHECKING, Any, Optional

from .._base import stdlib
from .._base.protocols import Message
from .._channel.transport import Packet
from .._group.deferral import deferral
from .._group.group import Endpoint, WorkerGroup, WorkerHandle
from .._group.inbox import Inbox
from .._group.lifecycle import Phase
from .._supervisor.supervisor import Supervisor
from . import calls, stopping


class TaskQueue(Endpoint):
    """One worker's queue of tasks."""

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
            packet = self._pack(message)
            self._group.traffic.note_sent(self.worker.number, message, packet)
            self._send(packet)

    def _pack(self, message: Message) -> Packet:
        batch, sender = self._group.config.layout.messages.batch_of(message), self.worker.sender
        try:
            return sender.pack(batch, message)
        except Exception as error:
            if deferral.was_forced(error):  # A signal handler has raised it, and not this message.
                raise
            return sender.pack_failure(batch, error)  # The worker sends it back, in its turn.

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


class ResultQueue:
    """The one queue of all workers' batches."""

    def __init__(self, supervisor: Supervisor, queue: "Queue[Message]", is_in_order: bool) -> None:
        self._supervisor, self._group = supervisor, supervisor.group
        self.inbox = inbox = Inbox(self._group, queue, is_in_order)
        self._wait = partial(calls.wait, self._group)
        if hasattr(queue, "cancel_join_thread"):
            queue.cancel_join_thread()  # Otherwise the exit hangs on a message that nobody reads.
        vars(queue).update(get=self.get, put=self.put, empty=self.empty, qsize=inbox.qsize)
        vars(stdlib.reader_of(queue)).update(poll=inbox.poll)  # Programs wait for a batch with it.

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        if self.inbox.messages:
            message = self.inbox.messages.popleft()
        else:
            message = self.inbox.receive(self._wait, timeout if block else 0, is_caller=True)
        self._group.traffic.note_delivered(message)
        return message

    def put(self, message: Message, *args: Any, **kwargs: Any) -> None:
        queue = self.inbox.queue
        # The framework's own shutdown begins with such a message, to wake its pin thread.
        is_shutdown = message is None or (type(message) is tuple and message[0] is None)
        if is_shutdown and self._group.config.fixes.shutdown:
            stopping.stop(self._supervisor)
        elif queue is not None:
            type(queue).put(queue, message, *args, **kwargs)

    def empty(self) -> bool:
        return not self.inbox.poll()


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
