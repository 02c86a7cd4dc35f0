"""The main process's ends of a crew's queues. Every wait in them goes through `Crew.wait`.

The iterator keeps the queues and the event that it has made. Our methods go on those instances.
"""

import os
import pickle
import select
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, Deque, Optional

from .._base import processes
from . import descriptors, leaving
from .crew import Crew


class _End:
    def __init__(self, crew: Crew, queue: Any) -> None:
        self.crew, self.queue = crew, queue
        crew.queues.append(self)
        crew.parts.append(queue)
        if hasattr(queue, "cancel_join_thread"):
            queue.cancel_join_thread()  # or exit hangs on a message that no worker will read

    def dispose(self) -> None:
        """Close the queue and see its feeder thread out. Its workers have gone."""
        queue, self.queue = self.queue, None
        feeder = getattr(queue, "_thread", None)
        if feeder is None or not feeder.is_alive():
            return
        queue._buffer.clear()
        if queue._reader.closed or not hasattr(select, "poll"):
            queue.close()
            return feeder.join(1)
        # The feeder may be stuck in a long write. Other loaders' workers have inherited the read
        # end, so closing ours would not free it: read what it writes instead.
        spare = os.dup(queue._reader.fileno())
        try:
            readable = processes.poller(spare)
            queue.close()
            for _ in range(200):
                feeder.join(0.005)
                while readable(0) and os.read(spare, 1 << 16):
                    pass
                if not feeder.is_alive():
                    break
        finally:
            os.close(spare)


class Outbox(_End):
    """A worker's queue of tasks. It keeps a record of what is owed."""

    def __init__(self, crew: Crew, queue: Any, worker: int) -> None:
        super().__init__(crew, queue)
        self.worker = worker
        # Waking the queue's feeder thread costs more than all else that we add to a batch. So
        # write to its pipe ourselves, until a message is too large to go in whole and at once.
        self._direct = hasattr(select, "poll") and queue._thread is None
        if self._direct:
            os.set_blocking(queue._writer.fileno(), False)

    def put(self, message: Any, *args: Any, **kwargs: Any) -> None:
        queue = self.queue
        if queue is None or self.crew.released_at is not None:
            return
        self.crew.note_sent(self.worker, message)
        if self._direct:
            pipe = queue._writer.fileno()
            try:
                data = ForkingPickler.dumps(message)
                if len(data) + 4 <= select.PIPE_BUF:
                    queue._sem.acquire()
                    try:
                        os.write(pipe, len(data).to_bytes(4, "big") + data)
                        return
                    except BlockingIOError:
                        queue._sem.release()
                message = _Pickled(data)
            except (pickle.PicklingError, TypeError, AttributeError):
                pass  # the feeder reports that, as it always has
            self._direct = False
            os.set_blocking(pipe, True)
        type(queue).put(queue, message, *args, **kwargs)


class _Pickled:
    """Unpickles as the message. Pickling that twice would share its tensors twice."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __reduce__(self) -> Any:
        return pickle.loads, (bytes(self._data),)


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


class Inbox(_End):
    """The queue of results. A `get` that is cut short loses nothing: the next one carries on."""

    def __init__(self, crew: Crew, queue: Any) -> None:
        super().__init__(crew, queue)
        self._readable: Any = processes.poller(queue._reader, crew.stop)
        self._buffer = bytearray()
        self._message: Any = None
        self._fetcher = descriptors.Fetcher()
        # A worker can die halfway through a message, and a blocking read would never return.
        self._raw = hasattr(select, "poll")
        self._descriptor = queue._reader.fileno()
        self._count: Any = queue._sem.release if hasattr(queue, "_sem") else int
        queue.get, queue.put, queue.empty = self.get, self.put, self.empty

    def detach(self) -> None:
        """Leave the queue to the framework's own pin loop."""
        queue = self.queue
        del queue.get, queue.put, queue.empty

    def put(self, message: Any, *args: Any, **kwargs: Any) -> None:
        queue, crew = self.queue, self.crew
        # The framework's own shutdown begins with this, to wake its pin thread.
        wakes = message is None or (type(message) is tuple and message[0] is None)
        if wakes and "shutdown" in crew.fixes:
            leaving.stop(crew)
        elif queue is not None:
            type(queue).put(queue, message, *args, **kwargs)

    def empty(self) -> bool:
        queue = self.queue
        has_read = self._message is not None or self._buffer
        return queue is None or (not has_read and type(queue).empty(queue))

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        message = self.receive(self.crew.wait, timeout if block else 0)
        self.crew.note_received(message)
        return message

    def receive(self, wait: Any, timeout: Optional[float]) -> Any:
        queue, readable, crew = self.queue, self._readable, self.crew
        crew.check()
        while self._message is None and not (self._buffer and self._cut()):
            wait(readable, timeout)
            crew.check()
            self._read(queue)
        try:
            message = self._fetcher.loads(self._message, crew, wait, timeout)
        except descriptors.Unfinished as cut_short:
            error = cut_short.args[0]
            cut_short.args = ()
        except BaseException:
            self._message = None
            raise
        else:
            self._message = None
            return message
        try:
            raise error
        finally:
            del error  # or it would hold its own traceback, through this frame

    def _read(self, queue: Any) -> bool:
        if not self._raw:
            self._message = queue._reader.recv_bytes()
            self._count()
            return True
        chunk = os.read(self._descriptor, 1 << 16)
        self._buffer += chunk
        return bool(chunk)

    def _cut(self) -> bool:
        """Take a whole message off the buffer, as `multiprocessing.connection` frames it."""
        buffer = self._buffer
        start, size = 4, int.from_bytes(buffer[:4], "big")
        if size == 0xFFFFFFFF:  # over 2 GB
            start, size = 12, int.from_bytes(buffer[4:12], "big")
        end = start + size
        if len(buffer) < end:
            return False
        self._buffer = buffer[end:]
        self._message = memoryview(buffer)[start:end]
        self._count()
        return True

    def discard(self) -> None:
        """Empty the pipe of a released crew, so that no worker waits to write to it."""
        queue, crew = self.queue, self.crew
        pinning = crew.pin_thread is not None and crew.pin_thread.is_alive()
        if queue is None or not self._raw or pinning or crew.call:
            return
        with suppress(OSError):
            readable = processes.poller(queue._reader)
            while self._message is not None or self._cut() or readable(0):
                message, self._message = self._message, None
                if message is None and not self._read(queue):
                    break
                if message is not None and crew.layout.shares_by_file():
                    with suppress(Exception):
                        pickle.loads(message)  # dropping the batch is what removes its files

    def dispose(self) -> None:
        self.discard()
        self._fetcher.close()
        self._readable, self._message, self._buffer, self._count = None, None, bytearray(), int
        super().dispose()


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
