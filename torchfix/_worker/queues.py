"""A worker's end of its channel, in the shape of the two queues that the framework's loop uses."""

import ctypes
import os
from contextlib import suppress
from queue import Empty
from typing import Any, Callable, List, Optional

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

_NONE = type(None)
_BUDGET, _TENSOR = 128, 12  # The unit is the time that one small object takes to pickle.


def is_quick_to_pickle(message: object, is_quick_tensor: Callable[[object], bool]) -> bool:
    """Whether that takes under a millisecond, and runs no code of the program's.

    If so, the loading thread does it. Waking another thread costs more, and the next sample could
    keep the GIL from that one.
    """
    things: List[Any] = [message]
    budget = _BUDGET
    for thing in things:
        kind = type(thing)
        if kind is tuple or kind is list or kind is dict:
            budget -= len(thing)
            if budget >= 0:
                things += (*thing, *thing.values()) if kind is dict else thing
        elif kind is str or kind is bytes:
            budget -= len(thing) >> 8
        elif not (kind is int or kind is float or kind is bool or kind is _NONE):
            budget -= _TENSOR if is_quick_tensor(thing) else _BUDGET + 1
        if budget < 0:
            return False
    return True


class Results:
    def __init__(self, link: Link, words: Status) -> None:
        self._link, self._layout, self._status = link, link.config.layout, words
        self._flushes, self._pid = True, os.getpid()
        self.task: object = None  # the one in hand
        where = f"in sending a batch from DataLoader worker process {link.slot.number}"
        transfer = link.config.transfer()
        self._sender = Sender(link.channel, self._layout, transfer, link.prefetched, where)

    def put(self, message: Message, block: bool = True, timeout: Optional[float] = None) -> None:
        words = self._status
        # No batch may leave before a signal's handler has run. In a process that was forked from a
        # second thread, Python 3.13 and 3.14 do not run handlers between bytecodes.
        ctypes.pythonapi.PyErr_CheckSignals()
        if not words.stop:
            # A worker is not unwound in this state, which could leave the sender's lock taken.
            before, words.state = words.state, status.SENDING
            words.put += 1
            # If both threads pickled, one could move a storage that the other is copying.
            is_idle = not self._sender.is_busy
            if is_idle and is_quick_to_pickle(message, self._layout.is_quick_tensor):
                self._sender.put_now(message)
            else:
                if self._link.config.fixes.stall_report and self._layout.error_in(message):
                    self._note_origin(message)
                self._sender.put(message)
            words.state = before

    put_nowait = put

    def _note_origin(self, message: Message) -> None:
        words, number = self._status, self._link.slot.number
        with suppress(Exception):  # An index may have a `__repr__` of its own.
            indices = naming.listed(self._layout.indices(self.task))
            sample = naming.name_sample(words.batch, words.position, indices)
            origin = f"DataLoader worker {number} (pid {self._pid}), while it loaded {sample}"
            self._layout.note_origin(message, origin)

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
        self._sender.stop()
        if self._layout.shares_by_file():
            self._sender.wait(0.2)  # Only the main process can release a half-sent batch's files.
            self._sender.close(0.2)
        if not self._link.is_forked:
            # Python's shutdown ends a thread that asks for the GIL. Inside torch, that is an abort.
            while not (self._sender.close(1) or self._status.order):
                pass


class Tasks:
    def __init__(self, link: Link, words: Status, results: Results, probe: SampleProbe) -> None:
        self._link, self._layout, self._status = link, link.config.layout, words
        self._results = results
        self._receiver = Receiver(link.channel, link.config.transfer().may_copy)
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
        while poll(timeout):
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
                words.taken += 1
                message = self._receiver.unpickle(packet)
                if type(message) is not Failure:
                    return message
                self._results.put(message)  # The main process raises it in that batch's turn.
        raise Empty
