"""A worker's end of its channel, in the shape of the two queues that the framework's loop uses."""

import ctypes
import os
from contextlib import suppress
from queue import Empty
from typing import Optional

from .._base import naming, processes, system
from .._base.layout import SampleProbe
from .._base.protocols import Message, Poll
from .._channel import status
from .._channel.failures import Failure
from .._channel.link import Link
from .._channel.receiver import Receiver
from .._channel.sender import Sender
from .._channel.status import Status
from . import garbage, samples
from .handlers import WorkerExit

# After waiting this many seconds for a task, a worker frees its spare segments, so that it takes no
# more memory than stock's. It has the time to fill fresh ones. A worker that holds up the loop
# never waits that long.
_IDLE = 0.025
_NEVER = float("inf")


class Results:
    def __init__(self, link: Link, words: Status) -> None:
        self._link, self._layout, self._status = link, link.config.layout, words
        self._flushes, self._pid = True, os.getpid()
        self.task: object = None  # the one in hand
        self.locate: naming.Locate = naming.unknown
        where = f"in sending a batch from DataLoader worker process {link.slot.number}"
        self.transfer = link.config.transfer()
        self._sender = Sender(self._layout, self.transfer, link.allowed, where, link.channel)

    def put(self, message: Message, block: bool = True, timeout: Optional[float] = None) -> None:
        words = self._status
        if words.stop:
            return
        if self._link.config.fixes.stall_report and self._layout.error_in(message):
            self._note_origin(message)
        words.put, words.position = words.put + 1, status.PICKLING
        packet = self._sender.pack(message)
        # No batch may leave before a signal's handler has run. In a process that was forked from a
        # second thread, Python 3.13 and 3.14 do not run handlers between bytecodes.
        ctypes.pythonapi.PyErr_CheckSignals()
        # A worker is not unwound in this state, which could leave the sender's lock taken.
        before, words.state = words.state, status.SENDING
        self._sender.send(packet)
        words.state = before

    put_nowait = put

    def _note_origin(self, message: Message) -> None:
        words, number = self._status, self._link.slot.number
        with suppress(Exception):  # An index may have a `__repr__` of its own.
            indices = naming.listed(self._layout.indices(self.task))
            sample = naming.name_sample(words.batch, words.position, indices, self.locate)
            origin = f"DataLoader worker {number} (pid {self._pid}), while it loaded {sample}"
            index = naming.sample_at(words.position, indices)
            keys = naming.sample_keys(words.batch, index, self.locate)
            self._layout.note_origin(message, origin, {"worker": number, **keys})

    def cancel_join_thread(self) -> None:
        self._flushes = False

    def close(self) -> None:
        """The socket stays open until the worker exits."""

    def join_thread(self) -> None:
        words = self._status
        while self._flushes and not (words.stop or words.order or self._sender.wait(0.005)):
            pass

    def finish(self) -> None:
        """The loop is over. Do not wait for a reader that has left."""
        if os.getpid() != self._pid:  # A child of the dataset's is on its way out, by `sys.exit`.
            return
        self.join_thread()
        if self._layout.shares_by_file():
            self._sender.wait(0.2)  # Only the main process can release a pickled batch's files.


class Tasks:
    def __init__(self, link: Link, words: Status, results: Results, probe: SampleProbe) -> None:
        self._link, self._layout, self._status = link, link.config.layout, words
        self._results = results
        self._receiver = Receiver(link.channel)
        self._idle = _IDLE  # how long to wait before the next look for memory to give back
        self._probe: Optional[SampleProbe] = probe
        self._poll: Optional[Poll] = None
        self._is_by_sample = False

    def empty(self) -> bool:
        return not processes.readable([self._link.channel], 0)

    def get_nowait(self) -> Message:
        return self.get(False)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        words, layout, poll = self._status, self._layout, self._poll or self._begin()
        words.state, self._results.task = status.IDLE, None
        message = self._receive(poll, timeout if block else 0)
        if words.state == status.LEAVING:
            return message
        words.position = -1
        if layout.is_task(message):
            words.batch, task = message
            self._results.task = task
            try:
                indices = layout.indices(task)
                words.sample = samples.only_sample(indices)
                if self._is_by_sample and len(indices) > 1:
                    indices = samples.Indices(indices, words)
                    message = message[0], layout.with_indices(task, indices)
            except TypeError:  # It is not a sequence. What that means is for the framework to say.
                pass
        words.state = status.LOADING
        return message

    def _begin(self) -> Poll:
        """This waits for `worker_init_fn`, which may change the dataset or bring gevent's poll."""
        garbage.freeze()
        poll = self._poll = system.poller(self._link.channel, self._link.stopping)
        probe, self._probe = self._probe, None  # It is dropped because it holds the dataset.
        if probe is not None:
            self._is_by_sample, loops, may_end = probe()
            samples.watch_loops(loops, self._status, may_end)
        return poll

    def _receive(self, poll: Poll, timeout: Optional[float]) -> Message:
        words = self._status
        while self._wait(poll, timeout):
            if words.stop or words.order:
                words.state = status.LEAVING
                if not words.stop:
                    raise WorkerExit
                return self._layout.stop_message
            try:
                packet = self._receiver.read()
            except (EOFError, ConnectionError):  # The main process has gone.
                raise WorkerExit from None
            if packet is not None:
                words.taken, self._idle = words.taken + 1, _IDLE
                message = self._receiver.unpickle(packet)
                if type(message) is not Failure:
                    return message
                self._results.put(message)  # The main process raises it in that batch's turn.
        self._results.transfer.give_back()
        raise Empty

    def _wait(self, poll: Poll, timeout: Optional[float]) -> object:
        while self._idle < (_NEVER if timeout is None else timeout):
            if poll(self._idle):
                return True
            self._idle = 2 * self._idle if self._results.transfer.give_back() else _NEVER
        return poll(timeout)
