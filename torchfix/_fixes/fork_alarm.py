"""Report a hang inside `fork`, during which no Python code can run, on any thread.

A kernel timer sends a private signal, and faulthandler prints the stack from its C handler.
`faulthandler.dump_traceback_later` would do the same, but there is only one of those, and it
belongs to the program or to pytest. faulthandler prints nothing but frames, so our message is the
file name of a frame.
"""

import ctypes
import faulthandler
import sys
from functools import lru_cache
from typing import Any, Callable

from .._base import processes, signals
from . import stall
from .crew import Crew

_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4


class _Event(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signum", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    )


@lru_cache(maxsize=None)
def _timers() -> Any:
    """The library with POSIX timers, once our signal is safe to send. It stays registered."""
    if sys.platform != "linux" or not signals.DUMP or not signals.has_default_action(signals.DUMP):
        return None
    try:
        library = (
            signals.libc if hasattr(signals.libc, "timer_create") else ctypes.PyDLL("librt.so.1")
        )
        faulthandler.register(signals.DUMP, 2, all_threads=False)
    except (OSError, RuntimeError, ValueError):
        return None
    return library


def call(crew: Crew, worker: int, start: Callable[[], None]) -> None:
    seconds = min(stall.threshold(crew), 1e9)
    library, thread, timer = seconds and _timers(), processes.thread_id(), ctypes.c_void_p()
    if not library or not thread:
        return start()
    event = _Event(None, signals.DUMP, _SIGEV_THREAD_ID, thread)
    if library.timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        return start()
    message = (
        f"<{stall.prefix(crew)}starting DataLoader worker {worker}. If this stack came unasked, "
        f"fork has hung for {seconds:g} s, likely on a lock in a library's fork hook. "
        "Set TORCHFIX_START_METHOD=spawn to start workers without fork>"
    )
    try:
        once = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        library.timer_settime(timer, 0, once, None)
        exec(compile("start()", message, "exec"), {"start": start})
    finally:
        library.timer_delete(timer)
