"""`system` on Windows, where it has run under Wine only. Runs anywhere.

Windows cannot wait for a pipe and a socket at once, so all our connections are loopback sockets. It
cannot block a signal or send one to another process. Each signal comes on a new thread instead,
which sets the event that the main thread's sleeps wait for.
"""

import sys

assert sys.platform == "win32"  # for the type checker

import _multiprocessing  # type: ignore[import-not-found,unused-ignore]
import _signal
import _thread
import _winapi
import ctypes
import msvcrt
import os
import select
import signal
import socket
import subprocess
from contextlib import suppress
from functools import lru_cache, wraps
from multiprocessing import connection, context, reduction
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple

from . import clock
from .protocols import Duplicate, HasFileno, Poll, Readable

PROC = SHARED_MEMORY = os.devnull  # Nothing is below it. Under Wine, "/proc" would be the host's.
# Not the temporary folder: a program may remove that, which an open file prevents.
SCRATCH = os.environ.get("LOCALAPPDATA", "")
MEMORY_PERSISTS = False  # It goes with its last handle.
GROUP = (_signal.SIGINT, _signal.SIGBREAK)  # A console sends these to all of its processes.
TERM = signal.SIGBREAK
WAKE_SIGNAL: int = _signal.SIGTERM  # No other process can send this one.
KILLS_WITH_PARENT = True
PIPE_CAPACITY = 2048  # of 4,096 bytes
_MOST_WORKERS = 500  # Python's `select` takes 512 sockets.

libc = ctypes.PyDLL("ucrtbase")
libc.signal.restype, libc.signal.argtypes = ctypes.c_size_t, (ctypes.c_int, ctypes.c_size_t)
_SIG_GET = 2  # With this as its handler, the C runtime's `signal` only returns the current one.
read_wakeup, write_wakeup = _multiprocessing.recv, _multiprocessing.send
_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = ctypes.c_void_p
_sigint_event = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("_PyOS_SigintEvent", ctypes.pythonapi))
_LOCKING_MODULES = ("multiprocessing.queues", "multiprocessing.synchronize")
_HANDLE_SECONDS = 0.25  # the time between looks at sources that `select` does not take


def obstacle(workers: int) -> Optional[str]:
    if workers > _MOST_WORKERS:
        return f"it has more than {_MOST_WORKERS} workers"
    try:
        pipe()
    except Exception as error:  # A firewall, or a test's ban on sockets. Stock torch needs none.
        return f"it cannot have sockets on the loopback interface ({type(error).__name__})"
    return None


# Signals.


def sigaction(signum: int, new: Any, old: Any) -> None:
    """An action is only its handler here."""
    if old is not None:
        old[0] = libc.signal(signum, _SIG_GET)
    # While a signal is delivered its handler reads as the default, which must not be put back.
    if new is not None and new[0]:
        libc.signal(signum, new[0])


def has_default_action(signum: int) -> bool:
    return _signal.getsignal(signum) == _signal.SIG_DFL and not libc.signal(signum, _SIG_GET)


def restart_calls(signum: int, restart: bool) -> None:
    """A wait on a pipe, such as a `Manager`'s, raises InterruptedError after a SIGINT's handler."""
    wait = _winapi.WaitForMultipleObjects

    @wraps(wait)
    def restarting(*args: Any) -> int:
        while True:
            with suppress(InterruptedError):
                return wait(*args)

    if restart and not hasattr(wait, "__wrapped__"):
        _winapi.WaitForMultipleObjects = restarting


def cannot_resume(frame: Optional[FrameType], signum: int) -> bool:
    """That is a wait on a pipe, or for one of multiprocessing's locks."""
    if frame is None or signum != _signal.SIGINT:
        return False
    is_locking = frame.f_globals.get("__name__") in _LOCKING_MODULES
    return is_locking or "WaitForMultipleObjects" in frame.f_code.co_names


def send_to_thread(ident: int, signum: int) -> None:
    """Only the main thread can be meant. Its sleeps end when the event is set."""
    if callable(_signal.getsignal(signum)):  # The default action would end the process.
        # `raise` resets the handler for a moment, in which a real Ctrl-C would find none.
        _thread.interrupt_main() if signum == _signal.SIGINT else libc["raise"](signum)
        _kernel.SetEvent(ctypes.c_void_p(_sigint_event()))


def sigmask(signums: Iterable[int], block: bool) -> Set[int]:
    return set()  # Each signal comes on a new thread.


def describe(signum: int) -> str:
    return "Terminated" if signum == _signal.SIGTERM else signal.Signals(signum).name


def wakeup_pipe() -> Tuple[connection.Connection, connection.Connection]:
    return pipe(is_blocking=False)


# Descriptors.


class _Socket(socket.socket):
    """multiprocessing would hand a socket over by a thread of its own, which never ends."""

    def __reduce__(self) -> Tuple[Callable[[bytes], socket.socket], Tuple[bytes]]:
        return _shared_socket, (self.share(_starting().pid),)


class _Connection(connection.Connection):
    def __reduce__(self) -> Tuple[Callable[[bytes], object], Tuple[bytes]]:
        borrowed = socket.socket(fileno=self.fileno())
        try:
            return _shared_connection, (borrowed.share(_starting().pid),)
        finally:
            borrowed.detach()


def _starting() -> Any:
    return context.get_spawning_popen()


def _shared_socket(facts: bytes) -> socket.socket:
    end = socket.fromshare(facts)
    end.set_inheritable(False)
    return end


def _shared_connection(facts: bytes) -> _Connection:
    return _as_connection(_shared_socket(facts))


def _as_connection(end: socket.socket, is_blocking: bool = True) -> _Connection:
    end.setblocking(is_blocking)  # The program may have set a default time-out for sockets.
    return _Connection(end.detach())


def socket_pair() -> Tuple[socket.socket, socket.socket]:
    """This is TCP on the loopback interface."""
    one, other = (_Socket(each.family, fileno=each.detach()) for each in socket.socketpair())
    # Before Python 3.12.5, a stranger could connect first (CVE-2024-3219), and we unpickle.
    if (one.getpeername(), other.getpeername()) != (other.getsockname(), one.getsockname()):
        raise ConnectionError("another process has connected to a DataLoader's socket")
    for end in (one, other):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return one, other


def pipe(is_blocking: bool = True) -> Tuple[connection.Connection, connection.Connection]:
    one, other = (_as_connection(end, is_blocking) for end in socket_pair())
    return one, other


def reopen_and_remove(path: str, count: int) -> Iterator[int]:
    flags = os.O_RDWR | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED
    return (os.open(path, flags) for _ in range(count))


class _Handle(NamedTuple):
    number: int

    def detach(self) -> int:
        return msvcrt.open_osfhandle(self.number, os.O_RDWR)


def duplicate(descriptor: int) -> Duplicate:
    """A temporary file cannot be opened by its name once any opening of it has been closed."""
    return _Handle(_starting().duplicate_for_child(msvcrt.get_osfhandle(descriptor)))


def poller(*sources: Readable) -> Poll:
    """Not `connection.wait`: that takes 63 sources, and fails after a SIGINT's handler."""
    processes = [each for each in sources if isinstance(each, int)]
    files = [each for each in sources if not isinstance(each, int)]
    pipes = [each.fileno() for each in files if isinstance(each, connection.PipeConnection)]
    sockets = [each.fileno() for each in files if each.fileno() not in pipes]

    def poll(seconds: Optional[float], _: object = sources) -> List[Tuple[int, int]]:
        deadline = clock.now() + (float("inf") if seconds is None else seconds)
        while True:
            ready = [*filter(_has_ended, processes), *filter(_has_input, pipes)]
            left = 0.0 if ready else max(0.0, deadline - clock.now())
            step = min(left, _HANDLE_SECONDS if processes or pipes else 3600)
            ready += _select(sockets, step)
            if ready or step == left:
                return [(number, 1) for number in ready]

    return poll


def _select(sockets: List[int], seconds: float) -> List[int]:
    try:
        return select.select(sockets, [], [], seconds)[0]
    except OSError:  # Another thread has closed one. `poll` would name it, and not fail.
        if len(sockets) == 1:
            return sockets
        return [number for number in sockets if _select([number], 0)]


def _has_ended(process: int) -> bool:
    with suppress(OSError):
        return not _winapi.WaitForSingleObject(process, 0)
    return True


def _has_input(pipe: int) -> bool:
    with suppress(OSError):
        return bool(_winapi.PeekNamedPipe(pipe)[0])
    return True


# Processes.


class _JobLimits(ctypes.Structure):  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("classes", ctypes.c_uint32 * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class Job:
    """A job object, whose processes the kernel kills when this process ends."""

    def __init__(self, takes_descendants: bool) -> None:
        self.handle = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        kill_on_close, silent_breakaway, extended_limits = 0x2000, 0x1000, 9
        limits = _JobLimits(flags=kill_on_close | (0 if takes_descendants else silent_breakaway))
        size = ctypes.sizeof(limits)
        _kernel.SetInformationJobObject(self.handle, extended_limits, ctypes.byref(limits), size)

    def add(self, pid: int) -> None:
        with suppress(OSError):
            process = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)
            _kernel.AssignProcessToJobObject(self.handle, ctypes.c_void_p(process))
            _winapi.CloseHandle(process)


@lru_cache(maxsize=None)
def _job() -> Job:
    """A process that a dataset starts may be meant to outlive its worker, so it stays outside."""
    return Job(takes_descendants=False)


def kill_with_parent(pid: int, lifeline: HasFileno) -> None:
    if pid != os.getpid():  # Only the parent can arrange this.
        _job().add(pid)


def release_pickle_pipe(pid: int, read_end: int) -> None:
    """The new process copies the read end from us, so that stays open, and a thread empties it."""

    def empty_if_dead(pipe: int) -> None:
        with suppress(OSError):  # The pipe breaks when all has been written and read.
            while wait_for(pid, 0.05) is None:
                _winapi.PeekNamedPipe(pipe)
            while True:
                _winapi.ReadFile(pipe, 1 << 16)
        _winapi.CloseHandle(pipe)

    _thread.start_new_thread(empty_if_dead, (reduction.duplicate(read_end),))


def wait_for(pid: int, seconds: float) -> Optional[int]:
    try:
        process = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)
    except OSError:  # It has gone, and nobody has kept its exit code.
        return 1
    try:
        is_running = _winapi.WaitForSingleObject(process, int(seconds * 1000))
        return None if is_running else _winapi.GetExitCodeProcess(process)
    finally:
        _winapi.CloseHandle(process)


def become(command: List[str]) -> int:
    """`exec` would return to the shell at once, so this process stays, and waits."""
    for signum in GROUP:
        signal.signal(signum, lambda *_: None)  # The program gets its own from the console.
    program = subprocess.Popen(command)
    _job().add(program.pid)
    return ctypes.c_int32(program.wait()).value  # `sys.exit` takes no larger number.
