"""A worker's end of its channel, in the shape of the two queues that the framework's loop uses."""

import os
from queue import Empty
from typing import Any, Callable, List, Optional

from .._base import board, processes
from .._base.board import BATCH, LOADING, ORDER, POSITION, STATE, STOP
from .._channel.failures import Failure
from .._channel.receiver import Receiver
from .._channel.sender import Sender
from . import samples, worker_signals
from .worker_signals import Leave

_TORCHS_PATIENCE = 5.0
_NONE = type(None)
_BUDGET, _TENSOR = 128, 12  # in the time that one small object takes


def is_quick_to_pickle(message: object, is_quick_tensor: Callable[[object], bool]) -> bool:
    """Whether that takes under a millisecond, and runs no code of the program's.

    Then the loading thread does it: waking another costs more, and the next sample could keep the
    GIL from that one.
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
    def __init__(self, link: Any, row: Any) -> None:
        self._link, self._row, self._flushes, self._pid = link, row, True, os.getpid()
        where = f"in sending a batch from DataLoader worker process {link.slot.number}"
        self._sender = Sender(link.channel, link.prefetched, where, link.layout.error_in)

    def put(self, message: Any, block: bool = True, timeout: Optional[float] = None) -> None:
        row = self._row
        if not row[STOP]:
            before, row[STATE] = row[STATE], board.SENDING  # unwinding could leave a lock taken
            row[board.PUT] += 1
            if is_quick_to_pickle(message, self._link.layout.is_quick_tensor):
                self._sender.put_now(message)
            else:
                self._sender.put(message)
            row[STATE] = before

    put_nowait = put

    def cancel_join_thread(self) -> None:
        self._flushes = False

    def close(self) -> None:
        """The socket stays open until the worker exits."""

    def join_thread(self) -> None:
        row = self._row
        while self._flushes and not (row[STOP] or row[ORDER] or self._sender.wait(0.005)):
            pass

    def finish(self) -> None:
        """The loop is over. Do not wait for a reader that has left."""
        if os.getpid() != self._pid:  # a child of the dataset's, on its way out by `sys.exit`
            return
        sender, row = self._sender, self._row
        self.join_thread()
        sender.stop()
        if self._link.layout.shares_by_file():
            sender.wait(0.2)  # a half-sent batch has files that only the main process can release
            sender.close(0.2)
        if not self._link.forked:
            # Python's shutdown ends a thread that asks for the GIL. Inside torch, that is an abort.
            while not (sender.close(1) or row[ORDER]):
                pass


class Tasks:
    def __init__(self, link: Any, row: Any, results: Results, probe: Any) -> None:
        self._link, self._row, self._results, self._probe = link, row, results, probe
        self._receiver = Receiver(link.channel)
        self._wait: Any = None
        self._by_sample = False

    def _begin(self) -> None:
        """After `worker_init_fn`, which may change the dataset or bring in gevent's `poll`."""
        self._wait = processes.poller(self._link.channel, self._link.stop)
        probe, self._probe = self._probe, None  # dropped, because it holds the dataset
        self._by_sample, loops = probe()
        samples.watch_loops(loops, self._row)

    def empty(self) -> bool:
        return not processes.readable([self._link.channel], 0)

    def get_nowait(self) -> Any:
        return self.get(False)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        row, layout = self._row, self._link.layout
        if self._probe is not None:
            self._begin()
        row[STATE] = board.IDLE
        worker_signals.publish(row)
        # torch wakes up only to look for its parent, which the lifeline has made a second resort.
        if timeout == _TORCHS_PATIENCE and "worker" in self._link.fixes:
            timeout *= 4
        message = self._receive(timeout if block else 0)
        if row[STATE] == board.LEAVING:
            return message
        row[POSITION] = -1
        if layout.is_task(message):
            row[BATCH], task = message
            try:
                if self._by_sample and len(layout.indices(task)) > 1:
                    indices = samples.Indices(layout.indices(task), row)
                    message = message[0], layout.with_indices(task, indices)
            except TypeError:  # not a sequence: what that means is for the framework to say
                pass
        row[STATE] = LOADING
        return message

    def _receive(self, timeout: Optional[float]) -> Any:
        row = self._row
        while self._wait(timeout):
            if row[STOP] or row[ORDER]:
                row[STATE] = board.LEAVING
                if not row[STOP]:
                    raise Leave
                return self._link.layout.stop_message
            try:
                packet = self._receiver.read()
            except (EOFError, ConnectionError):  # the main process has gone
                raise Leave from None
            if packet is not None:
                row[board.TAKEN] += 1
                message = self._receiver.unpickle(packet)
                if type(message) is not Failure:
                    return message
                self._results.put(message)  # which the main process raises in that batch's turn
        raise Empty
