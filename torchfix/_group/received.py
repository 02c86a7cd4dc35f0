"""Which of the job's signals this process has got, and when.

Runs on the main thread, which sets the descriptor, and on the supervisors, which read it.

A worker's signal is the job's only if the main process got it too. A handler of ours could not
tell: programs replace their handlers at any time, and Python runs none while the main thread is in
native code. But Python's C handler writes each signal's number to the wake-up descriptor at once.
So while a loader has workers, that descriptor is a pipe of ours, which the supervisors read.

asyncio, trio and Qt want that descriptor too, and trio warns if it finds one in place. So
`signal.set_wakeup_fd` shows the program its own descriptor, and we copy each byte there.

Only the main thread may set that descriptor. Other threads leave the change to it, and until it
has run, there is no record. An ignored signal leaves none either, nor one that has only a native
handler.
"""

import _signal
import ctypes
import os
import signal
from _thread import allocate_lock
from contextlib import suppress
from functools import wraps
from multiprocessing.connection import Connection
from threading import main_thread
from typing import Any, Container, Dict, Optional, Set, Tuple

from .._base import clock, system
from .._base.signals import set_wakeup_fd
from .._base.system import PipeWakeup
from .._contract import Site
from .deferral import on_main_thread

# These wake the supervisors. We keep the record while there is one; `update` follows a change.
users: Set[PipeWakeup] = set()
pipe: Optional[Tuple[Connection, Connection]] = None  # Its ends close when the last poll has ended.
_programs = -1  # the wake-up descriptor that the program has set
_times: Dict[int, float] = {}  # by signal, when it was last read
_blind_until = 0.0
_updating = allocate_lock()


def update(is_late: bool = False) -> None:
    """Put our descriptor in place or take it away, now or at the main thread's next bytecode."""
    if not on_main_thread():
        _Later.pid = os.getpid()
        if main_thread().is_alive():  # During the exit, Python 3.8 would print an error.
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, _LATER)
    elif not _updating.locked():  # That bytecode may be in here.
        with _updating, suppress(OSError, ValueError):  # This can run at any line of the program's.
            _take(is_late) if pipe is None else _check(pipe[1].fileno())


class _Later:
    """What the main thread runs for another thread, as a pending call.

    That has to be a C function. A ctypes callback would swallow a KeyboardInterrupt that lands in
    it, whereas `PyObject_IsTrue` calls `__bool__` and passes the exception on.
    """

    pid = 0  # A child inherits a pending call, and runs it in the middle of its fork.

    def __bool__(self) -> bool:
        if self.pid == os.getpid():
            update(is_late=True)
        return False


_LATER = ctypes.py_object(_Later())


def _take(is_late: bool) -> None:
    """Put our pipe in place, if a loader has workers."""
    global pipe, _programs, _blind_until
    if users:
        ends = system.wakeup_pipe()
        _programs, pipe = set_wakeup_fd(ends[1].fileno()), ends
        # A main thread that was asleep has perhaps been woken by the very signal in question.
        # Its worker's report comes within half a second, so for twice that we claim no knowledge.
        _blind_until = clock.now() + 1 if is_late else 0
        _wake_users()


def _check(ours: int) -> None:
    """See whether our pipe is still in place, and take it away if no loader has workers."""
    global pipe, _blind_until
    current = set_wakeup_fd(ours)  # Python has no way to only ask.
    if current != ours:
        # uvloop has gone around our wrapper. It will put ours back, so that must stay open.
        set_wakeup_fd(current)
        _blind_until = float("inf")
    elif users:
        _blind_until = min(_blind_until, clock.now() + 1)
    else:
        set_wakeup_fd(-1)  # The program may have closed its own, which makes the next call fail.
        try:
            set_wakeup_fd(_programs)
            read()
        finally:
            pipe = None


def read() -> Dict[int, float]:
    """By signal, when it last came."""
    numbers, ends = b"", pipe
    with suppress(OSError):
        numbers = system.read_wakeup(ends[0].fileno(), 1 << 16) if ends else b""
        if numbers and _programs >= 0:
            system.write_wakeup(_programs, numbers)
    for signum in set(numbers).intersection(system.GROUP):
        _times[signum] = clock.now()
        _wake_users()  # Only one supervisor gets to read each byte.
    return dict(_times)


def pending() -> Container[int]:
    """A signal has no record yet while the main thread blocks it, or is stuck in the kernel."""
    return signal.sigpending() if os.name == "posix" else ()


def _wake_users() -> None:
    for user in list(users):
        user.wake()


def could_miss(signum: int) -> bool:
    """Whether this process could get that signal, live on, and have no record of it."""
    if not callable(_signal.getsignal(signum)):
        return not system.has_default_action(signum)
    return pipe is None or clock.now() < _blind_until


def wrap_set_wakeup_fd(site: Site) -> object:
    """The program sees its own descriptor come and go, and ours stays in place."""

    @wraps(site.original)
    def wrapper(*args: Any, **kwargs: Any) -> int:
        global _programs
        previous: int = site.original(*args, **kwargs)
        if pipe is not None and previous == pipe[1].fileno():
            previous, _programs = _programs, set_wakeup_fd(previous)
        return previous

    return wrapper


def forget() -> None:
    """Called in a forked child. Its signals are not ours, and the pipe is its parent's to read."""
    global _updating, pipe
    ends, pipe, _updating = pipe, None, allocate_lock()
    users.clear()
    with suppress(OSError, ValueError):
        if ends is not None:
            current = set_wakeup_fd(-1)
            set_wakeup_fd(_programs if current == ends[1].fileno() else current)
