"""Where an event goes: to the logger `torchfix`, and to TORCHFIX_LOG_FILE.

Runs on any thread of the main process, and in finalizers. The writing has threads of its own.

A handler, stderr or a network file system can block for ever, and the supervisor must not. So each
of the two destinations has a queue, and a thread for as long as that queue is not empty.
"""

import _thread
import atexit
import io
import json
import logging
import os
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import Callable, Deque, Mapping, Optional, Tuple

from .._base import clock, settings, signals

FORMAT = 1  # of the file's lines. docs/reference.md is its specification.
LEVELS = {
    "stall": logging.WARNING,
    "recovery": logging.INFO,
    "interrupt": logging.WARNING,
    "sigterm": logging.WARNING,
    "timeout": logging.ERROR,
    "slow_stop": logging.WARNING,
    "cut_short": logging.WARNING,
    "worker_death": logging.ERROR,
    "worker_kill": logging.WARNING,
    "worker_replaced": logging.WARNING,
    "dataset_error": logging.INFO,
    "stock": logging.INFO,
}
# Without a handler, only these go to stderr. The others repeat an exception, or are routine.
_PRINTED = ("stall", "interrupt", "sigterm", "slow_stop", "cut_short", "worker_replaced")
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


class _Queue:
    """Finalizers and signal handlers put on this too, so that waits for no lock."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._writes: Deque[Tuple[float, Callable[[], None]]] = deque()
        self._writing = _thread.allocate_lock()

    def put(self, write: Callable[[], None]) -> None:
        if self._pid != os.getpid():  # The parent's thread has not come along into this fork.
            _Queue.__init__(self)
        if len(self._writes) < 10000:  # A handler that is stuck for good must not fill the memory.
            self._writes.append((clock.now(), write))
        if not self._writing.locked():
            try:
                with signals.blocked(signals.ASYNCHRONOUS):
                    _thread.start_new_thread(self._drain, ())
            except RuntimeError:  # Python 3.12 refuses to start a thread during shutdown.
                self._drain()

    def _drain(self) -> None:
        while self._writes and self._writing.acquire(False):
            try:
                if self._writes:
                    with suppress(Exception, SystemExit):
                        self._writes[0][1]()
                    self._writes.popleft()
            finally:
                self._writing.release()

    def flush(self, patience: float) -> bool:
        """Wait until the oldest write is that old, so that a stuck one costs the time only once."""
        since = clock.now()
        while self._writes and self._pid == os.getpid():
            with suppress(IndexError):
                since = min(since, self._writes[0][0])
            if clock.now() - since > patience:
                return False
            time.sleep(0.001)
        return True


_to_logger, _to_file = _Queue(), _Queue()
_path: Optional[str] = None


def use_file(path: Optional[str]) -> None:
    """A new path is tried at once, so that a bad one is known before the hang that it is for."""
    global _path
    if path and path != _path:
        _to_file.put(partial(_append, path, b""))
    _path = path


def emit(event: str, text: str, **details: object) -> None:
    """This never raises, and never waits."""
    with suppress(Exception):
        if _path:
            line = {
                "format": FORMAT,
                "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "rank": rank(),
                "event": event,
                "message": text,
            }
            _to_file.put(partial(_append, _path, json.dumps({**line, **details}).encode() + b"\n"))
    with suppress(Exception):
        # On the other thread, this would leave a dummy in `threading.enumerate()` for good.
        make = logging.getLogRecordFactory()
        record = make("torchfix", LEVELS[event], __file__, 0, prefix() + text, (), None)
        _to_logger.put(partial(_log, record, event in _PRINTED))


def flush(patience: float = 1.0) -> None:
    """The program's thread calls this before it raises, forks or dies."""
    _to_file.flush(patience)
    _to_logger.flush(patience)


def before_exit() -> None:
    _to_file.flush(settings.DEFAULT_GRACE)
    if not _to_logger.flush(settings.DEFAULT_GRACE):
        # `logging.shutdown` would wait for the lock that our thread holds in a stuck handler.
        for handler in (*logging.getLogger("torchfix").handlers, *logging.root.handlers):
            handler.createLock()


atexit.register(before_exit)


def prefix() -> str:
    number = rank()
    return "torchfix: " if number is None else f"torchfix: rank {number}: "


def rank() -> Optional[int]:
    try:
        return int(sys.modules["torch.distributed"].get_rank())
    except Exception:  # Each release has its own way to say that there is no process group.
        return rank_in(os.environ)


def rank_in(environment: Mapping[str, str]) -> Optional[int]:
    values = (environment.get(name, "").strip() for name in _RANKS)
    return next((int(value) for value in values if value.isdecimal()), None)


def _log(record: logging.LogRecord, is_printed: bool) -> None:
    # We do not make the logger, because a later `dictConfig` would disable it.
    exists = "torchfix" in logging.root.manager.loggerDict
    logger = logging.getLogger("torchfix" if exists else None)
    # Jobs raise the root's level on all ranks but the first, and any rank may be the one to hang.
    lowest = (exists and logger.level) or min(logging.WARNING, logger.getEffectiveLevel())
    if record.levelno < lowest or record.levelno <= logger.manager.disable:
        return
    if logger.hasHandlers():
        logger.handle(record)
    elif is_printed and logger.filter(record):
        sys.stderr.write(f"{record.getMessage()}\n")
        sys.stderr.flush()


def _append(path: str, line: bytes) -> None:
    try:
        # A buffer would split a long line, and Python 3.6 cannot open /dev/stdout to append.
        with io.FileIO(os.open(path, _APPEND, 0o666), "w") as file:
            # One appending write is atomic on a local disk. On NFS, that takes a lock.
            with suppress(OSError, AttributeError):
                os.lockf(file.fileno(), os.F_LOCK, 0)
            while line:
                line = line[os.write(file.fileno(), line) :]
    except OSError as error:
        settings.warn_once(f"TORCHFIX_LOG_FILE={path!r} cannot be written: {error.strerror}")
