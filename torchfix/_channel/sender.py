"""Sends messages in order, and never makes its caller wait for the receiver."""

import errno
import pickle
import socket
from _thread import allocate_lock, start_new_thread  # A dataset may hand `threading` to gevent.
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Callable, Deque, List

from .._base.deferral import deferral
from .._base.layout import Layout
from .._base.protocols import Message
from .._base.transfer import Transfer
from .._base.wakeup import LockWakeup
from . import failures, framing, pickling, writing
from .framing import Packet

# for one call, which goes on without the GIL. Linux takes 1,024, and pickle writes 64 KB at a time.
_MOST_PARTS = 256


class Sender:
    def __init__(
        self, layout: Layout, transfer: Transfer, allowed: int, where: str, end: socket.socket
    ) -> None:
        self._end, self._layout, self._transfer = end, layout, transfer
        self._allowed, self._where = allowed, where  # See `writing.allowance`.
        self._pending: Deque[Callable[[], None]] = deque()  # Each stays here until it is done.
        self._writing = allocate_lock()
        self._news = LockWakeup()  # for our thread, when it may have work
        self._drained = LockWakeup()  # for `wait`, when that thread may have none left
        self._running = allocate_lock()  # held for as long as that thread lives
        self._closed = False

    def pack(self, message: Message) -> Packet:
        """The caller's thread pickles, and at once. A dataset may go on to change what it has
        given: a buffer that it fills again, or the array that is its checkpoint."""
        if type(message) is failures.Failure:
            return self._failure(message.batch, message.error, None)
        batch = message[0] if self._layout.is_task(message) else framing.NO_BATCH
        collector, ours = pickling.Collector(), self._transfer.for_message()
        try:
            data = pickling.call(ours, collector, ours.dumps, message)
        except Exception as error:
            if deferral.has_forced(error):  # A signal handler has raised it, and not this message.
                raise
            return self._failure(batch, error, self._layout.error_in(message))
        return Packet(framing.MESSAGE, batch, data, collector.found)

    def send(self, packet: Packet) -> None:
        """Write as much as needs no wait. Our thread does the rest while the caller goes on."""
        if not self._pending and self._writing.acquire(False):
            try:
                rest = writing.write_now(self._end, packet, self._allowed)
                if rest:
                    self._later(partial(writing.write_parts, self._end, rest))
                if rest is not None:
                    return
            finally:
                self._writing.release()
        self._later(partial(self._write, packet))

    def send_bytes(self, parts: List[framing.Bytes]) -> None:
        """Send these with no frame, for a receiver that knows their size."""
        for start in range(0, len(parts), _MOST_PARTS):
            self._later(partial(writing.write_parts, self._end, parts[start : start + _MOST_PARTS]))

    def wait(self, seconds: float) -> bool:
        """Whether all has been sent, or dropped, within that time."""
        while self._pending:
            if not self._drained.wait(seconds):
                return False
        return True

    def close(self, seconds: float) -> bool:
        """Drop what has not been sent. True if our thread has ended within that time."""
        self._closed = True
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)  # This ends a write that is blocked.
        self._news.wake()
        has_ended = self._running.acquire(True, seconds)
        if has_ended:
            self._running.release()
        return has_ended

    def _later(self, work: Callable[[], None]) -> None:
        self._pending.append(work)
        self._news.wake()
        if self._running.acquire(False):
            try:
                start_new_thread(self._run, ())
            except RuntimeError:
                self._running.release()
                raise

    def _run(self) -> None:
        try:
            while self._pending or not self._closed:
                self._news.wait()
                while self._pending:
                    try:
                        with self._writing:
                            self._pending[0]()
                    except OSError as error:
                        # The receiver may have gone. macOS says ENOTCONN if it goes during a call.
                        if not isinstance(error, ConnectionError) and error.errno != errno.ENOTCONN:
                            raise
                    self._pending.popleft()
                self._drained.wake()
        except BaseException:
            # Closing the socket ends the worker, so `next()` reports a death and does not hang.
            self._pending.clear()
            self._end.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            self._running.release()

    def _write(self, packet: Packet) -> None:
        try:
            writing.write(self._end, packet, self._allowed)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            error.strerror = failures.IN_FLIGHT
            writing.write(self._end, self._failure(packet.batch, error, None), self._allowed)

    def _failure(self, batch: int, error: Exception, original: failures.Original) -> Packet:
        text = pickle.dumps(failures.describe(error, self._where, original))
        return Packet(framing.FAILURE, batch, text, None)
