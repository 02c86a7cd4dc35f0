"""The queue of results, as the main process reads it."""

from functools import partial
from multiprocessing.queues import Queue
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from .._base import clock, processes, stdlib, system
from .._base.protocols import Message, Poll, Source
from .._channel import framing
from .._channel.failures import Failure
from .._channel.framing import Packet
from .._channel.receiver import Receiver
from .._group.group import Endpoint
from .._group.handle import WorkerHandle
from .._group.lifecycle import Phase
from .._supervisor.supervisor import Supervisor
from . import stopping, waiting

Ready = Callable[[Optional[float]], object]  # waits that many seconds, and is truthy for news
Wait = Callable[[Ready, Optional[float]], None]  # as `waiting.wait`
_TO_SEE_DEATH = 1.0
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
        self._queue: Optional["Queue[Message]"] = queue
        self._pipe = stdlib.reader_of(queue).fileno()
        self._wait_as_caller: Wait = partial(waiting.wait, self.group)
        # The key is the descriptor. Serving one moves it to the end, as the batches go round.
        self._sources: Dict[int, Tuple[WorkerHandle, Receiver]] = {}
        self._receivers: List[Receiver] = []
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
        self._receivers.append(Receiver(worker.channel))
        self._sources[worker.channel.fileno()] = worker, self._receivers[-1]
        self._poll = None

    # A batch's way in.

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        message = self.receive(self._wait_as_caller, timeout if block else 0, is_caller=True)
        self.group.traffic.note_delivered(message)
        return message

    def receive(self, wait: Wait, timeout: Optional[float], is_caller: bool = False) -> Message:
        group, queue, sources = self.group, self._queue, self._sources
        waiting.check(group)
        # When the workers are ahead of the caller, the next in turn has a batch and no wait is due.
        source = self._current or (next(iter(sources), None) if self._is_in_order else None)
        packet = self._read(source) if source and framing.DO_NOT_WAIT else None
        while not packet:
            # As on stock, a message that has begun to arrive has no time-out.
            wait(self._is_ready, timeout if self._current is None or not timeout else None)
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
        worker, receiver = sources[source] = sources.pop(source)
        group.traffic.note_arrived(worker.number)
        message = receiver.unpickle(packet)
        if type(message) is not Failure:
            return message
        if not system.MEMORY_PERSISTS and packet.kind == framing.MESSAGE and group.stopping.reader:
            # A batch's memory goes with its worker, a moment before that death can be seen.
            processes.readable([group.stopping.reader], _TO_SEE_DEATH)
            waiting.check(group)
        if not is_caller and packet.kind == framing.MESSAGE:
            message = Failure(message.batch, _in_pin_thread(message.error))
        return self._in_its_turn(message, worker)

    def _is_ready(self, seconds: Optional[float]) -> object:
        poll, stop, queue = self._poll, self.group.stopping.reader, self._queue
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
        receiver = self._sources[source][1]
        self._current = None
        try:
            packet = receiver.read()
        except (EOFError, ConnectionError):  # If it should not have gone, the supervisor says so.
            del self._sources[source]
            receiver.maps.clear()
            self._poll = None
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
        queue = self._queue
        # The framework's own shutdown begins with such a message, to wake its pin thread.
        is_shutdown = message is None or (type(message) is tuple and message[0] is None)
        if is_shutdown and self.group.config.fixes.shutdown:
            stopping.stop(self._supervisor)
        elif queue is not None:
            type(queue).put(queue, message, *args, **kwargs)

    def qsize(self) -> int:
        if self.group.lifecycle.phase is Phase.STOPPED:
            return 0
        return sum(map(self.group.batches_in_transit, self.group.workers))

    def empty(self) -> bool:
        return not self.poll()

    def poll(self, timeout: Optional[float] = 0) -> bool:
        """Whether a message has begun to arrive, or does within that time."""
        group, queue, stop = self.group, self._queue, self.group.stopping.reader
        if queue is None or stop is None:
            return False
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
        for receiver in self._receivers:
            receiver.maps.clear()  # A forked child would keep the segments' memory while it lives.

    def close(self) -> None:
        self.drain()
        queue, self._queue, self._poll = self._queue, None, None
        for receiver in self._receivers:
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
