"""One interface to the operating system. Runs anywhere.

`posix` and `windows` both define each name that is used as `system.X`. `posix` says what each one
does, and `windows` how it comes close. The ways to wait and to wake a thread are built on those.
"""

import sys
from _thread import allocate_lock  # Not `threading`, which a dataset may hand to gevent.
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import List, Optional, Sequence

from .protocols import Readable

if sys.platform == "win32":
    from .windows import *  # noqa: F403
else:
    from .posix import *  # noqa: F403

IS_FREE_THREADED = "free-threading" in sys.version  # The build counts, also with the GIL on.


def readable(sources: Sequence[Readable], seconds: Optional[float]) -> List[Readable]:
    """As `connection.wait`, which never times out while a program has frozen `time.monotonic`."""
    events = dict(poller(*sources)(seconds))  # noqa: F405
    return [each for each in sources if _number(each) in events]


def _number(source: Readable) -> int:
    return source if isinstance(source, int) else source.fileno()


# Finalizers and signal handlers have to wake other threads, and they can interrupt a thread that
# holds any lock. `threading.Event` and `Condition` take one, and so could deadlock. These two never
# wait.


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
            if reader is not None and writer is not None and not poller(reader)(0):  # noqa: F405
                writer.send_bytes(b"")

    def close(self) -> None:
        """The ends are only dropped, so a thread that is polling one keeps it open."""
        self.reader = self._writer = None
