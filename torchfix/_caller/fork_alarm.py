"""Report a hang inside `fork`, during which no Python code can run, on any thread.

A kernel timer sends a private signal, and faulthandler prints the stack from its C handler.
`faulthandler.dump_traceback_later` would do the same, but there is only one of those, and it
belongs to the program or to pytest. faulthandler prints nothing but frames, so our message is the
file name of a frame.

On Python 3.11 that handler can crash a thread that is calling Python functions, as a slow fork hook
may be. So each call restarts the timer, and it fires only when the frames have long stood still.
"""

import ctypes
import os
import sys
from functools import lru_cache
from types import CodeType
from typing import Callable, Optional

from .._base import processes, signals, system
from .._group.group import WorkerGroup
from .._reports import log

_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4
_Times = ctypes.c_long * 4


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signum", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    )


@lru_cache(maxsize=None)
def _timers() -> Optional[ctypes.CDLL]:
    """The library with POSIX timers."""
    if sys.platform != "linux":
        return None
    try:
        return system.libc if hasattr(system.libc, "timer_create") else ctypes.PyDLL("librt.so.1")
    except OSError:
        return None


class Alarm:
    """One serves all of a loader's forks, as a page that is touched between two is copied again."""

    def __init__(self, group: WorkerGroup) -> None:
        self._seconds = seconds = min(group.config.stall, 1e9)
        is_safe = seconds and signals.register_dump(signals.FORK_ALARM, 2, all_threads=False)
        self._library = _timers() if is_safe else None
        thread = processes.thread_id()
        self._timer, self._prefix = ctypes.c_void_p(), log.prefix()
        self._on, self._off = _Times(0, 0, int(seconds), int(seconds % 1 * 1e9)), _Times()
        event = _Event(None, signals.FORK_ALARM, _SIGEV_THREAD_ID, thread)
        arguments = _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
        if not self._library or not thread or self._library.timer_create(*arguments):
            self._library = None

    def call(self, worker: int, start: Callable[[], None]) -> None:
        library, pid = self._library, os.getpid()
        if library is None or sys.getprofile() is not None:  # We need the profiler's place.
            return start()

        def restart(frame: object, event: str, argument: object) -> None:
            if os.getpid() != pid:
                sys.setprofile(None)
            elif event == "call":
                library.timer_settime(self._timer, 0, self._on, None)

        try:
            sys.setprofile(restart)
            exec(_announcing(self._prefix, worker, self._seconds), {"start": start})
        finally:
            sys.setprofile(None)
            library.timer_settime(self._timer, 0, self._off, None)

    def close(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            library.timer_delete(self._timer)


@lru_cache(maxsize=256)
def _announcing(prefix: str, worker: int, seconds: float) -> CodeType:
    message = (
        f"<{prefix}starting DataLoader worker {worker}. If this stack came unasked, "
        f"fork has hung for {seconds:g} s, likely on a lock in a library's fork hook. "
        "Set TORCHFIX_START_METHOD=spawn to start workers without fork>"
    )
    return compile("start()", message, "exec")
