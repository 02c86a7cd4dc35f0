"""What the framework's loop gets in the place of its two queues and its done event.

Runs on a worker's loading thread.

That loop takes a task, loads its samples, collates them and puts the batch. It differs in each
release, so we leave it as it is, and learn all that we need from its calls of `get` and `put`. They
keep the worker's status up to date, and end the loop at a request to stop.

Stock looks at its done event only between batches, so a `break` waits for a whole one. To stop
after the sample in hand, `get` gives the loop a task whose list of indices looks at the status each
time that the loop takes one.
"""

import ctypes
import os
import time
from contextlib import suppress
from functools import wraps
from multiprocessing.synchronize import Event
from queue import Empty
from types import MethodType
from typing import Callable, Iterable, Iterator, Optional, Sequence

from .._base import clock, system
from .._base.protocols import Message, Poll
from .._channel import pickling
from .._channel.link import Link
from .._channel.pickling import Failure
from .._channel.status import COLLATING, NO_SAMPLE, PICKLING, Order, State, Status
from .._channel.transport import Packet, Receiver, Sender
from .._contract import Locate, SampleProbe
from .._reports import facts
from . import inherited
from .handlers import WorkerExit

# After waiting this many seconds for a task, a worker frees its spare segments, so that it takes no
# more memory than stock's. It has the time to fill fresh ones. A worker that holds up the loop
# never waits that long.
_IDLE = 0.025
_NEVER = float("inf")


class Results:
    """The queue on which the loop puts its batches."""

    def __init__(self, link: Link, status: Status) -> None:
        self._link, self._messages, self._status = link, link.config.layout.messages, status
        self._flushes, self._pid = True, os.getpid()
        self.task: object = None  # the one in hand
        self.locate: Locate = facts.unknown
        where = f"in sending a batch from DataLoader worker process {link.slot.number}"
        self.transfer = link.config.layout.transfer(link.config)
        self._sender = Sender(self.transfer, link.allowed, where, link.channel)

    def put(self, message: Message, block: bool = True, timeout: Optional[float] = None) -> None:
        status = self._status
        if status.stop:
            return
        if self._link.config.fixes.stall_report and self._messages.error_in(message):
            self._note_origin(message)
        status.put, status.position = status.put + 1, PICKLING
        packet = self._pack(message)
        # No batch may leave before a signal's handler has run. In a process that was forked from a
        # second thread, Python 3.13 and 3.14 do not run handlers between bytecodes.
        ctypes.pythonapi.PyErr_CheckSignals()
        # A worker is not unwound in this state, which could leave the sender's lock taken.
        before, status.state = status.state, State.SENDING
        self._sender.send(packet)
        status.state = before

    put_nowait = put

    def _pack(self, message: Message) -> Packet:
        if type(message) is Failure:
            return self._sender.pack_failure(*message)
        batch = self._messages.batch_of(message)
        try:
            return self._sender.pack(batch, message)
        except Exception as error:
            return self._sender.pack_failure(batch, error, self._messages.error_in(message))

    def _note_origin(self, message: Message) -> None:
        """torch's text for a dataset's error names the worker, but not the sample."""
        status, number = self._status, self._link.slot.number
        with suppress(Exception):  # An index may have a `__repr__` of its own.
            indices = facts.listed(self._messages.indices(self.task))
            in_hand = State.LOADING, status.batch, status.position, indices
            worker = facts.Worker(number, self._pid, *in_hand, self.locate)
            origin = f"DataLoader worker {number} (pid {self._pid}), while it loaded"
            self._messages.note_origin(message, f"{origin} {worker.in_hand}", worker.event_keys)

    def cancel_join_thread(self) -> None:
        self._flushes = False

    def close(self) -> None:
        """The socket stays open until the worker exits."""

    def join_thread(self) -> None:
        status = self._status
        while self._flushes and not (status.stop or status.order or self._sender.wait(0.005)):
            pass

    def finish(self) -> None:
        """The loop is over. Do not wait for a reader that has left."""
        if os.getpid() != self._pid:  # A child of the dataset's is on its way out, by `sys.exit`.
            return
        self.join_thread()
        if self.transfer.shares_by_file():
            self._sender.wait(0.2)  # Only the main process can release a pickled batch's files.


class Tasks:
    """The queue from which the loop gets its tasks."""

    def __init__(self, link: Link, status: Status, results: Results, probe: SampleProbe) -> None:
        self._link, self._messages, self._status = link, link.config.layout.messages, status
        self._results = results
        self._receiver = Receiver(link.channel)
        self._idle = _IDLE  # how long to wait before the next look for memory to give back
        self._probe: Optional[SampleProbe] = probe
        self._poll: Optional[Poll] = None
        self._is_by_sample = False

    def empty(self) -> bool:
        return not system.readable([self._link.channel], 0)

    def get_nowait(self) -> Message:
        return self.get(False)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        status, messages, poll = self._status, self._messages, self._poll or self._begin()
        status.state, self._results.task = State.IDLE, None
        message = self._receive(poll, timeout if block else 0)
        if status.state == State.LEAVING:
            return message
        status.position = -1
        if messages.is_task(message):
            status.batch, task = message
            self._results.task = task
            try:
                indices = messages.indices(task)
                status.sample = only_sample(indices)
                if self._is_by_sample and len(indices) > 1:
                    indices = Indices(indices, status)
                    message = message[0], messages.with_indices(task, indices)
            except TypeError:  # It is not a sequence. What that means is for the framework to say.
                pass
        status.state = State.LOADING
        return message

    def _begin(self) -> Poll:
        """This waits for `worker_init_fn`, which may change the dataset or bring gevent's poll."""
        inherited.freeze_garbage()
        poll = self._poll = system.poller(self._link.channel, self._link.stopping)
        probe, self._probe = self._probe, None  # It is dropped because it holds the dataset.
        if probe is not None:
            self._is_by_sample, loops, may_end = probe()
            watch_loops(loops, self._status, may_end)
        return poll

    def _receive(self, poll: Poll, timeout: Optional[float]) -> Message:
        status = self._status
        while self._wait(poll, timeout):
            if status.stop or status.order:
                status.state = State.LEAVING
                if not status.stop:
                    raise WorkerExit
                return self._messages.stop
            try:
                packet = self._receiver.read()
            except (EOFError, ConnectionError):  # The main process has gone.
                raise WorkerExit from None
            if packet is not None:
                status.taken, self._idle = status.taken + 1, _IDLE
                try:
                    message = self._receiver.unpickle(packet)
                except Exception as error:
                    message = Failure(packet.batch, pickling.without_frames(error))
                if type(message) is not Failure:
                    return message
                self._results.put(message)  # The main process raises it in that batch's turn.
        self._results.transfer.give_back()
        raise Empty

    def _wait(self, poll: Poll, timeout: Optional[float]) -> object:
        """Wait for a task, and meanwhile free spare segments. Those that are still taken are tried
        again after twice as long each time."""
        while self._idle < (_NEVER if timeout is None else timeout):
            if poll(self._idle):
                return True
            self._idle = 2 * self._idle if self._results.transfer.give_back() else _NEVER
        return poll(timeout)


class DoneEvent:
    """Acts as the done event. The real one has a lock, which a killed worker may hold."""

    def __init__(self, status: Status, event: Optional[Event]) -> None:
        self._status, self._event = status, event  # The real one comes only if `shutdown` is off.

    def is_set(self) -> bool:
        return bool(self._status.stop or (self._event is not None and self._event.is_set()))

    def wait(self, timeout: Optional[float] = None) -> bool:
        start = clock.now()
        while not self.is_set() and (timeout is None or clock.now() - start < timeout):
            time.sleep(0.005)
        return self.is_set()


class Stopped(Exception):
    """The framework takes this for a failed batch, so its loop and any wrapper end as usual."""


class Indices(list):  # type: ignore[type-arg]  # Python 3.6's generic classes are slow to make.
    """A batch's indices, which look at the worker's status before each sample.

    At a request to stop, the batch ends early. It still goes through `collate_fn`, which may have
    to remove its samples' temporary files.
    """

    def __init__(self, indices: Iterable[object], status: Status, may_end: bool = True) -> None:
        super().__init__(indices)
        self._status, self._may_end = status, may_end

    def __iter__(self) -> Iterator[object]:
        status = self._status
        for position, index in enumerate(list.__iter__(self)):
            if status.order == Order.UNWIND:
                raise WorkerExit
            if status.stop and self._may_end:
                if not position:
                    raise Stopped
                del self[position:]  # With `drop_last`, torch drops a batch shorter than this list.
                break
            status.position, status.sample = position, index if type(index) is int else NO_SAMPLE
            yield index
        status.position, status.sample = COLLATING, NO_SAMPLE


def only_sample(indices: object) -> int:
    """For the status, the index in a batch of one."""
    index = indices[0] if type(indices) is list and len(indices) == 1 else indices
    return index if type(index) is int else NO_SAMPLE


def watch_loops(methods: Sequence[MethodType], status: Status, may_end: bool) -> None:
    """These methods each loop over samples, and their callers give them lists of their own."""
    datasets = {id(method.__self__) for method in methods}

    def watching(original: Callable[..., object]) -> Callable[..., object]:
        @wraps(original)
        def method(self: object, indices: Iterable[object]) -> object:
            is_watched = id(self) in datasets
            return original(self, Indices(indices, status, may_end) if is_watched else indices)

        return method

    for function, kind in {method.__func__: type(method.__self__) for method in methods}.items():
        owner = next(base for base in kind.__mro__ if function in vars(base).values())
        setattr(owner, function.__name__, watching(function))
