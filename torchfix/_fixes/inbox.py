"""The queue of results, as the main process reads it. Every wait goes through `Crew.wait`."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from .._base import board, clock, processes
from .._channel import frames
from .._channel.failures import Failure
from .._channel.frames import Packet
from .._channel.receiver import Receiver
from . import leaving
from .child import Child
from .crew import Crew

Ready = Callable[[Optional[float]], Sequence[Tuple[int, int]]]
Wait = Callable[[Callable[[Optional[float]], object], Optional[float]], None]
_TORN = (
    "This DataLoader iterator cannot go on: an exception was raised while a batch was being read. "
    "Call iter() on the loader again."
)


class Inbox:
    """It reads each worker's channel, and the queue's own pipe, on which others may still put.

    A `get` that is cut short loses nothing: the next one carries on.
    """

    def __init__(self, crew: Crew, queue: Any, in_order: bool) -> None:
        self.crew, self._queue, self._in_order = crew, queue, in_order
        # By descriptor. The one that was served last comes last, which is the order of the batches.
        self._sources: Dict[int, Tuple[Child, Receiver]] = {}
        self._receivers: List[Receiver] = []
        self._pipe = queue._reader.fileno()
        self._current: Optional[int] = None  # the source whose message is under way; never 0
        self._poll: Optional[Ready] = None
        self._ready: Sequence[Tuple[int, int]] = ()
        crew.queues.append(self)
        crew.parts.append(queue)
        if hasattr(queue, "cancel_join_thread"):
            queue.cancel_join_thread()  # or exit hangs on a message that nobody will read
        queue.get, queue.put, queue.empty, queue.qsize = self.get, self.put, self.empty, self.qsize
        queue._reader.poll = self.poll  # programs wait for a batch with this

    def listen_to(self, child: Child) -> None:
        self._receivers.append(Receiver(child.channel))
        self._sources[child.channel.fileno()] = child, self._receivers[-1]
        self._poll = None

    def put(self, message: Any, *args: Any, **kwargs: Any) -> None:
        queue, crew = self._queue, self.crew
        # The framework's own shutdown begins with this, to wake its pin thread.
        wakes = message is None or (type(message) is tuple and message[0] is None)
        if wakes and "shutdown" in crew.fixes:
            leaving.stop(crew)
        elif queue is not None:
            type(queue).put(queue, message, *args, **kwargs)

    def qsize(self) -> int:
        rows = [(child.row, child.received) for child in self.crew.children]
        return sum(row[board.PUT] - received for row, received in rows if row is not None)

    def empty(self) -> bool:
        return not self.poll()

    def poll(self, timeout: Optional[float] = 0) -> bool:
        """Whether a message has begun to arrive, or does within that time."""
        queue, crew = self._queue, self.crew
        ends = {receiver.end: child for child, receiver in list(self._sources.values())}
        stop, deadline = crew.stop, None if timeout is None else clock.now() + timeout
        while self._current is None and crew.released_at is None:
            left = None if deadline is None else max(0, deadline - clock.now())
            ready = processes.readable([stop, queue._reader, *ends], left)
            for end in ready:
                # A worker that has gone leaves its socket readable.
                if end is queue._reader or (end in ends and ends.pop(end).has_batch_on_its_way()):
                    return True
            if not ready:
                return False
        return crew.released_at is None

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        message = self.receive(self.crew.wait, timeout if block else 0, is_caller=True)
        self.crew.note_received(message)
        return message

    def receive(self, wait: Wait, timeout: Optional[float], is_caller: bool = False) -> Any:
        crew, queue, sources = self.crew, self._queue, self._sources
        crew.check()
        # When the workers are ahead of the caller, the next in turn has a batch and no wait is due.
        guesses = self._in_order and frames.DO_NOT_WAIT
        source = self._current or (next(iter(sources), None) if guesses else None)
        packet = source and self._read(source)
        while not packet:
            # As on stock, a message that has begun to arrive has no time-out.
            wait(self._wait, timeout if self._current is None or not timeout else None)
            crew.check()
            ready = dict(self._ready)
            if self._pipe in ready:
                return type(queue).get(queue)
            readable = list(filter(ready.__contains__, sources))
            if not self._in_order:  # then the program gets batches as they came, as on stock
                readable.sort(key=lambda source: sources[source][1].sent_at())
            source = readable[0] if readable else None
            packet = source and self._read(source)
        assert source
        child, receiver = sources[source] = sources.pop(source)
        child.received += 1
        row = child.row
        if packet.descriptors is not None and is_caller and row is not None:
            child.task_at_receipt = row[board.TAKEN]
        message = receiver.unpickle(packet)
        if type(message) is not Failure:
            return message
        if not is_caller and packet.kind == frames.MESSAGE:
            message = Failure(message.batch, _in_pin_thread(message.error))
        return self._in_its_turn(message, child)

    def _wait(self, seconds: Optional[float]) -> object:
        poll, stop, queue = self._poll, self.crew.stop, self._queue
        if self.crew.released_at is not None:
            return True
        if self._current is not None:
            # One message at a time, so that the descriptors of only one are held.
            poll = processes.poller(stop, self._sources[self._current][1].end)
        elif poll is None:
            ends = (receiver.end for _, receiver in self._sources.values())
            poll = self._poll = processes.poller(stop, queue._reader, *ends)
        self._ready = poll(seconds)
        return self._ready

    def _read(self, source: int) -> Optional[Packet]:
        receiver = self._sources[source][1]
        self._current = None
        try:
            packet = receiver.read()
        except (EOFError, ConnectionError):  # the keeper says why, if it should not have gone
            del self._sources[source]
            self._poll = None
            return None
        except BaseException:
            if self.crew.released_at is None:
                self.crew.release(_TORN)  # bytes may have been lost, and so each frame's start
                raise
            return None  # the keeper has closed the socket under us
        if receiver.is_under_way:
            self._current = source
        return packet

    def _in_its_turn(self, failure: Failure, child: Child) -> Any:
        """A message that makes the framework raise the error in that batch's place."""
        crew, error = self.crew, failure.error
        if failure.batch != frames.NO_BATCH:
            message = crew.layout.failed_batch(failure.batch, child.number, error)
            if message is not None:
                return message
        crew.release(
            f"A message between this process and DataLoader worker {child.number} was lost. "
            f"{type(error).__name__}: {error}"
        )
        return crew.check()

    def discard(self) -> None:
        """A batch that is shared by file leaves its files behind, unless it is unpickled."""
        crew = self.crew
        pinning = crew.pin_thread is not None and crew.pin_thread.is_alive()
        if pinning or crew.call or not crew.layout.shares_by_file():
            return
        for source, (_, receiver) in list(self._sources.items()):
            while source in self._sources and processes.readable([receiver.end], 0):
                packet = self._read(source)
                if packet is not None:
                    receiver.unpickle(packet)

    def dispose(self) -> None:
        self.discard()
        queue, self._queue, self._poll = self._queue, None, None
        for receiver in self._receivers:
            receiver.close()
        if getattr(queue, "_thread", None) is not None:
            queue.close()
            queue._thread.join(1)


def _in_pin_thread(cause: Exception) -> Exception:
    """On stock this ends the thread, and programs catch that error by its type and its words."""
    error = RuntimeError(
        f"The pin-memory thread could not receive a batch: {type(cause).__name__}: {cause}\n"
        '(torch reports this as "Pin memory thread exited unexpectedly".)'
    )
    error.__cause__ = cause
    return error
