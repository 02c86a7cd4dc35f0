"""The main process's stand-ins for a crew's task queues, its pinned batches and its done event.

The iterator keeps the queues and the event that it has made. Our methods go on those instances.
"""

import threading
from collections import deque
from contextlib import suppress
from multiprocessing import queues
from queue import Empty
from typing import Any, Deque, Optional

from .._base import board
from .._channel.sender import Sender
from . import leaving
from .child import Child
from .crew import Crew


class LazyQueue(queues.Queue):  # type: ignore[type-arg]
    """Makes its pipe and its semaphores when it is first used. A worker's task queue never is, and
    making those between two forks takes longer than all that we add to a worker's start."""

    def __init__(self, context: Any) -> None:
        self._context, self._cancelled = context, False

    def cancel_join_thread(self) -> None:
        self._cancelled = True

    def __getattr__(self, name: str) -> Any:
        self.make()
        return getattr(self, name)

    def make(self) -> None:
        context, cancelled = vars(self).pop("_context"), vars(self).pop("_cancelled")
        queue: Any = self
        queue.__class__ = queues.Queue
        queue.__init__(ctx=context)
        if cancelled:
            queue.cancel_join_thread()


class Outbox:
    """A worker's queue of tasks. It keeps a record of what is owed."""

    def __init__(self, crew: Crew, child: Child, prefetched: int) -> None:
        self.crew, self.worker, self._sent = crew, child.number, 0
        where = f"in sending a task to DataLoader worker process {child.number}"
        self._sender = Sender(child.channel, prefetched, where, lambda message: None)
        crew.queues.append(self)

    def take_over(self, queue: Any) -> None:
        if type(queue) is not LazyQueue:
            self.crew.parts.append(queue)
            queue._reader.close()
            queue._writer.close()
        queue.close = queue.join_thread = _nothing
        queue.put, queue.get, queue.qsize, queue.empty = self.put, self.get, self.qsize, self.empty

    def put(self, message: Any, block: bool = True, timeout: Optional[float] = None) -> None:
        if self.crew.released_at is None:
            self.crew.note_sent(self.worker, message)
            self._sent += 1
            self._sender.put_now(message)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        raise Empty  # as on stock when the worker has got there first

    def qsize(self) -> int:
        row = self.crew.children[self.worker].row
        return 0 if row is None else self._sent - int(row[board.TAKEN])

    def empty(self) -> bool:
        return not self.qsize()

    def dispose(self) -> None:
        self._sender.close(1)


def _nothing() -> None:
    pass


class Fanout:
    """Stands in for one queue that all workers share, whose lock a killed worker would keep."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def put(self, message: Any) -> None:
        outboxes = [queue for queue in self._crew.queues if isinstance(queue, Outbox)]
        if message[0] is None:  # the framework's own shutdown
            return leaving.stop(self._crew)
        load = [worker for worker, _ in self._crew.owed.values()]
        if outboxes:
            min(outboxes, key=lambda outbox: load.count(outbox.worker)).put(message)


class Pinned:
    """From the pin thread to the caller. Unlike `queue.Queue`, it can be interrupted anywhere."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._messages: Deque[Any] = deque()
        self._news = threading.Lock()  # unlocked when there may be some
        self.settled = threading.Event()  # the pin thread has set itself up
        self.busy = False  # it has a batch in hand
        crew.queues.append(self)

    def put(self, message: Any, timeout: Optional[float] = None) -> None:
        if self._crew.released_at is None:
            self._messages.append(message)
        self.wake()

    def __setitem__(self, key: int, batch: Any) -> None:
        self.put((key, batch))

    def wake(self) -> None:
        with suppress(RuntimeError):
            self._news.release()

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        while not self._messages:
            self._crew.wait(self._wait, timeout if block else 0)
        message = self._messages.popleft()
        self._crew.note_received(message)
        return message

    def get_nowait(self) -> Any:
        return self.get(False)

    def _wait(self, seconds: float) -> bool:
        return bool(self._messages) or self._news.acquire(True, seconds)

    def qsize(self) -> int:
        return len(self._messages)

    def empty(self) -> bool:
        return not self._messages

    def dispose(self) -> None:
        self._messages.clear()


class Done:
    """Takes over the done event, whose lock a killed worker may hold."""

    def __init__(self, crew: Crew, event: Any) -> None:
        self._crew, flag = crew, threading.Event()
        self.dispose = flag.set
        crew.queues.append(self)
        vars(event).clear()  # which frees its semaphores
        event.is_set, event.wait, event.set = flag.is_set, flag.wait, self.set

    def set(self) -> None:
        self.dispose()
        leaving.stop(self._crew)
