"""The queue of results, as the main process reads it."""

import time
from collections import deque
from functools import partial
from multiprocessing.queues import Queue
from typing import Any, Callable, Deque, Dict, List, Optional, Sequence, Tuple

from .._base import clock, processes, stdlib, system
from .._base.protocols import Message, Poll, Source
from .._channel import framing
from .._channel.failures import Failure
from .._channel.framing import Packet
from .._channel.pickling import Lock
from .._channel.receiver import Receiver
from .._group.group import Endpoint
from .._group.handle import WorkerHandle
from .._group.lifecycle import Phase
from .._supervisor.supervisor import Supervisor
from . import stopping, waiting

Ready = Callable[[Optional[float]], object]  # waits that many seconds, and is truthy for news
Wait = Callable[[Ready, Optional[float]], None]  # as `waiting.wait`
_TO_SEE_DEATH = 1.0
_GONE = object()  # takes the place of a batch that has died with its worker
_CUT_SHORT = (
    "This DataLoader iterator cannot go on: an exception was raised while a batch was being read. "
    "Call iter() on the loader again."
)


class ResultQueue(Endpoint):
    """Reads each worker's channel, and also the queue's own pipe, on which others may still put.

    A `get` that is cut short loses nothing, and the next one carries on.
    """

    def __init__(self, supervisor: Supervisor, queue: "Queue[Message]", is_in_order: bool) -> None:
        self._supervisor, self.group, self._is_in_order = supervisor, supervisor.group, is_in_order
        self.queue: Optional["Queue[Message]"] = queue
        self._pipe = stdlib.reader_of(queue).fileno()
        self._wait_as_caller: Wait = partial(waiting.wait, self.group)
        # The key is the descriptor. Serving one moves it to the end, as the batches go round.
        self._sources: Dict[int, Tuple[WorkerHandle, Receiver]] = {}
        self._receivers: Dict[int, Receiver] = {}  # by place
        self.messages: Deque[Message] = deque()  # what a dead worker has left, unless we pin
        self._current: Optional[int] = None  # the source whose message is under way; never 0
        self._poll: Optional[Poll] = None
        self._events: Sequence[Tuple[int, int]] = ()
        self.group.endpoints.append(self)
        self.group.queues.append(queue)
        if hasattr(queue, "cancel_join_thread"):
            queue.cancel_join_thread()  # Otherwise the exit hangs on a message that nobody reads.
        vars(queue).update(get=self.get, put=self.put, empty=self.empty, qsize=self.qsize)
        vars(stdlib.reader_of(queue)).update(poll=self.poll)  # Programs wait for a batch with this.

    def listen_to(self, worker: WorkerHandle) -> None:
        """For a replacement, call this during the vacancy, when no other thread reads."""
        if worker.number in self._receivers:
            self._receivers[worker.number].close()
        receiver = self._receivers[worker.number] = Receiver(worker.channel)
        self._sources[worker.channel.fileno()] = worker, receiver
        self._poll = None

    # A batch's way in.

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        if self.messages:
            message = self.messages.popleft()
        else:
            message = self.receive(self._wait_as_caller, timeout if block else 0, is_caller=True)
        self.group.traffic.note_delivered(message)
        return message

    def receive(self, wait: Wait, timeout: Optional[float], is_caller: bool = False) -> Message:
        group, queue, sources = self.group, self.queue, self._sources
        waiting.check(group)
        # When the workers are ahead of the caller, the next in turn has a batch and no wait is due.
        source = self._current or (next(iter(sources), None) if self._is_in_order else None)
        packet = (
            self._read(source) if source and framing.DO_NOT_WAIT and not group.vacancy else None
        )
        while not packet:
            if group.vacancy:
                raise waiting.Vacancy
            # As on stock, a message that has begun to arrive has no time-out, but with retries.
            is_timed = self._current is None or not timeout or group.config.retries
            wait(self._is_ready, timeout if is_timed else None)
            waiting.check(group)
            events = dict(self._events)
            if self._pipe in events and queue is not None:
                return type(queue).get(queue)
            readable = list(filter(events.__contains__, sources))
            if not self._is_in_order:  # The program then gets batches as they came, as on stock.
                readable.sort(key=lambda source: sources[source][1].sent_at())
            source = readable[0] if readable else None
            packet = self._read(source) if source else None
        assert source
        message = self._unpack(source, packet, is_caller)
        return self.receive(wait, timeout, is_caller) if message is _GONE else message

    def read_rest(self, worker: WorkerHandle) -> None:
        """Take all out of a dead worker's socket. That has been shut down, so no read waits."""
        source = worker.channel.fileno()
        while source in self._sources and not self.group.lifecycle.is_stop_requested:
            packet = self._read(source)
            message = self._unpack(source, packet, is_caller=True) if packet else _GONE
            if message is not _GONE:
                self.messages.append(message)

    def segments_from(self, first: int) -> List[Lock]:
        """Those of the batches from that one on, which the program cannot have got before it."""
        receivers = self._receivers.values() if self._is_in_order else ()
        latest = (entry for receiver in receivers for entry in list(receiver.latest))
        return [lock for batch, locks in latest if batch >= first for lock in locks]

    def _unpack(self, source: int, packet: Packet, is_caller: bool) -> Message:
        worker, receiver = self._sources[source] = self._sources.pop(source)
        worker.note_received()
        message = receiver.unpickle(packet)
        if type(message) is Failure:
            if packet.kind == framing.MESSAGE and self._has_died(worker):
                return _GONE
            if not is_caller and packet.kind == framing.MESSAGE:
                message = Failure(message.batch, _in_pin_thread(message.error))
            message = self._in_its_turn(message, worker)
        self.group.traffic.note_arrived(worker.number, packet.batch, message)
        return message

    def _has_died(self, worker: WorkerHandle) -> bool:
        """A batch's memory can go with its worker: on Windows, and with `file_system` sharing when
        that worker has started its own manager. Such a batch counts as one that has not arrived."""
        if not system.MEMORY_PERSISTS:  # It goes a moment before that death can be seen.
            deadline = clock.now() + _TO_SEE_DEATH
            while worker.is_live and clock.now() < deadline:
                waiting.check(self.group)
                time.sleep(0.01)
        waiting.check(self.group)
        return worker.loss is not None

    def _is_ready(self, seconds: Optional[float]) -> object:
        poll, stop, queue = self._poll, self.group.stopping.reader, self.queue
        if stop is None or queue is None or self.group.lifecycle.is_stop_requested:
            return True
        if self._current is not None:
            # We read one message at a time, so that we hold the descriptors of only one.
            poll = system.poller(stop, self._sources[self._current][1].end)
        elif poll is None:
            ends = (receiver.end for _, receiver in self._sources.values())
            poll = self._poll = system.poller(stop, stdlib.reader_of(queue), *ends)
        self._events = poll(seconds)
        return self._events

    def _read(self, source: int) -> Optional[Packet]:
        worker, receiver = self._sources[source]
        self._current = None
        try:
            packet = receiver.read()
        except (EOFError, ConnectionError):  # If it should not have gone, the supervisor says so.
            del self._sources[source]
            receiver.maps.clear()
            self._poll = None
            self.group.note_hang_up(worker)
            return None
        except BaseException:
            if self.group.lifecycle.is_stop_requested:
                return None  # The supervisor has closed the socket under us.
            self.group.request_stop(_CUT_SHORT)  # We no longer know where the next frame starts.
            raise
        if receiver.is_under_way:
            self._current = source
        return packet

    def _in_its_turn(self, failure: Failure, worker: WorkerHandle) -> Message:
        """A message that makes the framework raise the error in that batch's place."""
        group, error = self.group, failure.error
        if failure.batch != framing.NO_BATCH:
            message = group.config.layout.failed_batch(failure.batch, worker.number, error)
            if message is not None:
                return message
        group.request_stop(
            f"A message between this process and DataLoader worker {worker.number} was lost. "
            f"{type(error).__name__}: {error}"
        )
        waiting.check(group)

    # The rest of a queue's methods.

    def put(self, message: Message, *args: Any, **kwargs: Any) -> None:
        queue = self.queue
        # The framework's own shutdown begins with such a message, to wake its pin thread.
        is_shutdown = message is None or (type(message) is tuple and message[0] is None)
        if is_shutdown and self.group.config.fixes.shutdown:
            stopping.stop(self._supervisor)
        elif queue is not None:
            type(queue).put(queue, message, *args, **kwargs)

    def qsize(self) -> int:
        if self.group.lifecycle.phase is Phase.STOPPED:
            return 0
        return len(self.messages) + sum(map(self.group.batches_in_transit, self.group.workers))

    def empty(self) -> bool:
        return not self.poll()

    def poll(self, timeout: Optional[float] = 0) -> bool:
        """Whether a message has begun to arrive, or does within that time."""
        group, queue, stop = self.group, self.queue, self.group.stopping.reader
        if queue is None or stop is None:
            return False
        if self.messages or group.lost:  # Only a `get` has a dead worker replaced.
            return True
        pipe, deadline = stdlib.reader_of(queue), None if timeout is None else clock.now() + timeout
        ends: Dict[Source, WorkerHandle]
        ends = {receiver.end: worker for worker, receiver in list(self._sources.values())}
        while self._current is None and not group.lifecycle.is_stop_requested:
            left = None if deadline is None else max(0, deadline - clock.now())
            ready = processes.readable([stop, pipe, *ends], left)
            for end in ready:
                # A worker that has gone leaves its socket readable.
                if end is pipe or (end in ends and group.batches_in_transit(ends.pop(end)) > 0):
                    return True
            if not ready:
                return False
        return not group.lifecycle.is_stop_requested

    # The supervisor and the group call these.

    def drain(self) -> None:
        """A batch that is shared by file leaves its files behind, unless it is unpickled."""
        if not system.MEMORY_PERSISTS:
            return  # For memory that has gone, torch holds the GIL for seconds to word its error.
        group = self.group
        is_pinning = group.pin.thread is not None and group.pin.thread.is_alive()
        if is_pinning or group.call or not group.config.layout.shares_by_file():
            return
        for source, (_, receiver) in list(self._sources.items()):
            while source in self._sources and processes.readable([receiver.end], 0):
                packet = self._read(source)
                if packet is not None:
                    receiver.unpickle(packet)

    def disown(self) -> None:
        for receiver in self._receivers.values():
            receiver.maps.clear()  # A forked child would keep the segments' memory while it lives.

    def close(self) -> None:
        self.drain()
        self.messages.clear()
        queue, self.queue, self._poll = self.queue, None, None
        for receiver in self._receivers.values():
            receiver.close()
        stdlib.end_feeder(queue)


def _in_pin_thread(cause: Exception) -> Exception:
    """On stock this ends the thread, and programs catch that error by its type and its words."""
    error = RuntimeError(
        f"The pin-memory thread could not receive a batch: {type(cause).__name__}: {cause}\n"
        '(torch reports this as "Pin memory thread exited unexpectedly".)'
    )
    error.__cause__ = cause
    return error
