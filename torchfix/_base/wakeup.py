"""Two ways to wake a thread. Neither waits, so a finalizer or a signal handler may use them."""

from _thread import allocate_lock  # Not `threading`, which a dataset may hand to gevent.
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Optional

from . import system


class LockWakeup:
    """For a thread that waits for nothing else. Unlike a condition, it survives an interrupt."""

    def __init__(self) -> None:
        self._lock = allocate_lock()  # It is unlocked while there may be news.

    def wake(self) -> None:
        with suppress(RuntimeError):
            self._lock.release()

    def wait(self, seconds: float = -1) -> bool:
        return self._lock.acquire(True, seconds)


class PipeWakeup:
    """For a thread or a process that polls `reader` among other descriptors."""

    def __init__(self, reader: Connection, writer: Connection) -> None:
        self.reader: Optional[Connection] = reader
        self._writer: Optional[Connection] = writer

    def wake(self) -> None:
        reader, writer = self.reader, self._writer
        with suppress(OSError):
            # Writing to a pipe that is already readable could fill it while nobody reads.
            if reader is not None and writer is not None and not system.poller(reader)(0):
                writer.send_bytes(b"")

    def close(self) -> None:
        """The ends are only dropped, so a thread that is polling one keeps it open."""
        self.reader = self._writer = None
