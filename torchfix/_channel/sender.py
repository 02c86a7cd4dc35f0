"""Sends messages in order, and never makes its caller wait for the receiver."""

import errno
import pickle
import socket

# Not `threading`, which a dataset may hand to gevent.
from _thread import LockType, allocate_lock, start_new_thread
from collections import deque
from contextlib import suppress
from functools import partial
from multiprocessing import queues
from typing import Callable, Deque, List

from .._base import shield
from . import descriptors, failures, frames, writing
from .frames import Packet


class _Stopped(Exception):
    pass


class Sender:
    def __init__(
        self,
        end: socket.socket,
        prefetched: int,
        where: str,
        error_in: Callable[[object], failures.Original],
    ) -> None:
        self._end, self._prefetched, self._where, self._error_in = end, prefetched, where, error_in
        self._pending: Deque[Callable[[], None]] = deque()  # each stays until it is done
        self._writing = allocate_lock()
        self._news = allocate_lock()  # unlocked when our thread may have work
        self._drained = allocate_lock()  # unlocked when it may have none left
        self._running = allocate_lock()  # held for as long as it lives
        self._stopped = self._closed = False

    def put(self, message: object) -> None:
        """Leave all the work to our thread, so that the caller can load the next batch."""
        self._later(partial(self._send, [message]))

    def put_now(self, message: object) -> None:
        """Pickle here, and send too if that needs no wait. Waking our thread costs more."""
        packet = self._pack(message)
        if not self._pending and self._writing.acquire(False):
            try:
                rest = writing.write_now(self._end, packet, self._prefetched)
                if rest:
                    self._later(partial(writing.write_rest, self._end, rest))
                if rest is not None:
                    return
            finally:
                self._writing.release()
        self._later(partial(self._write, packet))

    def wait(self, seconds: float) -> bool:
        """Whether all has been sent, or dropped, within that time."""
        while self._pending:
            if not self._drained.acquire(True, seconds):
                return False
        return True

    def stop(self) -> None:
        """Drop each message that has not begun."""
        self._stopped = True

    def close(self, seconds: float) -> bool:
        """Drop the message in hand too. True if our thread has ended within that time."""
        self._stopped = self._closed = True
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)  # which ends a write that is blocked
        _unlock(self._news)
        has_ended = self._running.acquire(True, seconds)
        if has_ended:
            self._running.release()
        return has_ended

    def _later(self, work: Callable[[], None]) -> None:
        self._pending.append(work)
        _unlock(self._news)
        if self._running.acquire(False):
            try:
                start_new_thread(self._run, ())
            except RuntimeError:
                self._running.release()
                raise

    def _run(self) -> None:
        try:
            while self._pending or not self._closed:
                self._news.acquire()
                while self._pending:
                    with self._writing, suppress(ConnectionError):  # the receiver has gone
                        self._pending[0]()
                    self._pending.popleft()
                _unlock(self._drained)
        except BaseException:
            # The worker leaves when its socket does, and `next()` reports that. It must not hang.
            self._pending.clear()
            self._end.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            self._running.release()

    def _send(self, box: List[object]) -> None:
        """The message comes in a list, so that its memory need not wait for the receiver."""
        if not self._stopped:
            self._write(self._pack(box.pop()))

    def _write(self, packet: Packet) -> None:
        try:
            writing.write(self._end, packet, self._prefetched)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            writing.write(self._end, self._failure(packet.batch, error, None), self._prefetched)

    def _pack(self, message: object) -> Packet:
        if type(message) is failures.Failure:
            return self._failure(message.batch, message.error, None)
        is_numbered = type(message) is tuple and len(message) == 2 and type(message[0]) is int
        batch = message[0] if is_numbered else frames.NO_BATCH  # type: ignore[index]
        collector = descriptors.Collector(self._check)
        try:
            # Where a queue looks it up, as programs put dill or cloudpickle there.
            data = collector.call(queues._ForkingPickler.dumps, message)  # type: ignore[attr-defined]
        except Exception as error:
            if shield.has_torn(error):  # it is a signal handler's, and not this message's
                raise
            return self._failure(batch, error, self._error_in(message))
        return Packet(frames.MESSAGE, batch, data, collector.found)

    def _failure(self, batch: int, error: Exception, original: failures.Original) -> Packet:
        text = pickle.dumps(failures.describe(error, self._where, original))
        return Packet(frames.FAILURE, batch, text, None)

    def _check(self) -> None:
        if self._closed:
            raise _Stopped


def _unlock(lock: LockType) -> None:
    with suppress(RuntimeError):
        lock.release()
