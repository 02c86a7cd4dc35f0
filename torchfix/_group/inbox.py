"""Reads the batches from all of one iterator's workers.

Runs on the reader, which is the pin thread if the loader pins, and otherwise the caller. There is
only one at a time, so there is no lock. When both have left, the supervisor calls `drain` and
`close`.

The reader takes one whole message at a time, from the worker that it has served least recently.
With `in_order=False` it takes the one that was sent first. It waits only through the function that
it is given, which for the caller is where a Ctrl-C may raise. Whatever is half read stays here, so
the next call loses nothing.

When a worker's socket ends before its time, the reader sets `group.paused_for`, and raises
`WorkerGone` until `_caller/replacement.py` has dealt with that.
"""

import time
from collections import deque
from contextlib import suppress
from multiprocessing.queues import Queue
from typing import Callable, Deque, Dict, List, Optional, Sequence, Tuple

from .._base import clock, stdlib, system
from .._base.protocols import Message, Poll, Readable
from .._channel import pickling, transport
from .._channel.pickling import Failure, Lock
from .._channel.transport import Packet, Receiver
from .._contract import NO_BATCH
from .deferral import deferral
from .group import Endpoint, WorkerGone, WorkerGroup, WorkerHandle
from .lifecycle import Phase

Ready = Callable[[Optional[float]], object]  # waits that many seconds, and is truthy for news
Wait = Callable[[Ready, Optional[float]], None]  # as `calls.wait`
# On Windows, the seconds that a batch which cannot be rebuilt waits for news of its worker's death.
# The supervisor looks every 0.25 s there, and this is four such looks.
_TO_SEE_DEATH = 1.0
_GONE = object()  # takes the place of a batch that has died with its worker
_READ_CUT_SHORT = (
    "This DataLoader iterator cannot go on: an exception was raised while a batch was being read. "
    "Call iter() on the loader again."
)


class Inbox(Endpoint):
    """It also reads the pipe of the framework's own queue, on which others may still put."""

    def __init__(self, group: WorkerGroup, queue: "Queue[Message]", is_in_order: bool) -> None:
        self.group, self._is_in_order = group, is_in_order
        self.queue: Optional["Queue[Message]"] = queue
        self._pipe = stdlib.reader_of(queue).fileno()
        # The key is the descriptor. Serving one moves it to the end, as the batches go round.
        self._sources: Dict[int, Tuple[WorkerHandle, Receiver]] = {}
        self._receivers: Dict[int, Receiver] = {}  # by worker id
        self.messages: Deque[Message] = deque()  # what a dead worker has left, unless we pin
        self._current: Optional[int] = None  # the source whose message is under way; never 0
        self._poll: Optional[Poll] = None
        self._events: Sequence[Tuple[int, int]] = ()
        group.endpoints.append(self)
        group.queues.append(queue)

    def listen_to(self, worker: WorkerHandle) -> None:
        """For a replacement, call this while reading is paused."""
        if worker.number in self._receivers:
            self._receivers[worker.number].close()
        receiver = self._receivers[worker.number] = Receiver(worker.channel)
        self._sources[worker.channel.fileno()] = worker, receiver
        self._poll = None

    def receive(self, wait: Wait, timeout: Optional[float], is_caller: bool = False) -> Message:
        group, queue, sources = self.group, self.queue, self._sources
        group.raise_if_stopping()
        # When the workers are ahead of the caller, the next in turn has a batch and no wait is due.
        source = self._current or (next(iter(sources), None) if self._is_in_order else None)
        packet = (
            self._read(source)
            if source and transport.DO_NOT_WAIT and not group.paused_for
            else None
        )
        while not packet:
            if group.paused_for:
                raise WorkerGone
            # As on stock, a message that has begun to arrive has no time-out, but with retries.
            is_timed = self._current is None or not timeout or group.config.retries
            wait(self._is_ready, timeout if is_timed else None)
            group.raise_if_stopping()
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
        """The segments of the batches from that one on, which the program cannot have got yet."""
        receivers = self._receivers.values() if self._is_in_order else ()
        latest = (entry for receiver in receivers for entry in list(receiver.latest))
        return [lock for batch, locks in latest if batch >= first for lock in locks]

    def _unpack(self, source: int, packet: Packet, is_caller: bool) -> Message:
        worker, receiver = self._sources[source] = self._sources.pop(source)
        worker.note_received()
        try:
            message = receiver.unpickle(packet)
        except Exception as error:
            if deferral.was_forced(error):  # A signal handler has raised it, and not this message.
                raise
            message = Failure(packet.batch, pickling.without_frames(error))
        if type(message) is Failure:
            if packet.kind == transport.MESSAGE and self._has_died(worker):
                return _GONE
            if not is_caller and packet.kind == transport.MESSAGE:
                message = Failure(message.batch, _in_pin_thread(message.error))
            message = self._in_its_turn(message, worker)
        self.group.traffic.note_arrived(worker.number, packet.batch, message)
        return message

    def _has_died(self, worker: WorkerHandle) -> bool:
        """A batch's memory can go with its worker: on Windows, and with `file_system` sharing when
        that worker has started its own manager. Such a batch counts as one that has not arrived.

        That manager exits 2 s after its worker. If the first batch from there is opened in the very
        instant of that exit, torch keeps the dead connection, and this process and its later forks
        get "Broken pipe" from `share_memory_()`. Stock torch has the same race, on 1.0 as on 2.13,
        and offers no way to drop the connection.
        """
        if not system.MEMORY_PERSISTS:  # It goes a moment before that death can be seen.
            deadline = clock.now() + _TO_SEE_DEATH
            while worker.is_live and clock.now() < deadline:
                self.group.raise_if_stopping()
                time.sleep(0.01)
        self.group.raise_if_stopping()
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
            # We no longer know where the next frame starts.
            self.group.request_stop(_READ_CUT_SHORT)
            raise
        if receiver.is_under_way:
            self._current = source
        return packet

    def _in_its_turn(self, failure: Failure, worker: WorkerHandle) -> Message:
        """A message that makes the framework raise the error in that batch's place."""
        group, error = self.group, failure.error
        if failure.batch != NO_BATCH:
            message = group.config.layout.messages.failed_batch(failure.batch, worker.number, error)
            if message is not None:
                return message
        group.request_stop(
            f"A message between this process and DataLoader worker {worker.number} was lost. "
            f"{type(error).__name__}: {error}"
        )
        group.raise_if_stopping()

    # Any thread may look at what has come.

    def qsize(self) -> int:
        if self.group.lifecycle.phase is Phase.STOPPED:
            return 0
        return len(self.messages) + sum(map(self.group.batches_in_transit, self.group.workers))

    def poll(self, timeout: Optional[float] = 0) -> bool:
        """Whether a message has begun to arrive, or does within that time."""
        group, queue, stop = self.group, self.queue, self.group.stopping.reader
        if queue is None or stop is None:
            return False
        if self.messages or group.lost:  # Only a `get` has a dead worker replaced.
            return True
        pipe, deadline = stdlib.reader_of(queue), None if timeout is None else clock.now() + timeout
        ends: Dict[Readable, WorkerHandle]
        ends = {receiver.end: worker for worker, receiver in list(self._sources.values())}
        while self._current is None and not group.lifecycle.is_stop_requested:
            left = None if deadline is None else max(0, deadline - clock.now())
            ready = system.readable([stop, pipe, *ends], left)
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
        if is_pinning or group.call or not group.transfer.shares_by_file():
            return
        for source, (_, receiver) in list(self._sources.items()):
            while source in self._sources and system.readable([receiver.end], 0):
                packet = self._read(source)
                if packet is not None:
                    with suppress(Exception):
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
    """On stock this ends the thread, and programs catch that error by its type and its text."""
    error = RuntimeError(
        f"The pin-memory thread could not receive a batch: {type(cause).__name__}: {cause}\n"
        '(torch reports this as "Pin memory thread exited unexpectedly".)'
    )
    error.__cause__ = cause
    return error
