"""`system` on Linux and macOS. Runs anywhere."""

import _signal
import ctypes
import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing import connection
from types import FrameType
from typing import Callable, Iterable, Iterator, List, Optional, Set, Tuple

from . import clock, stdlib
from .protocols import Duplicate, HasFileno, Poll, Readable

PROC, SHARED_MEMORY = "/proc", "/dev/shm"  # macOS has neither, so reading there fails.
# This is a folder for files that live only as long as they are open.
SCRATCH = SHARED_MEMORY if sys.platform == "linux" else "/tmp"
MEMORY_PERSISTS = True  # Shared memory that has a name outlives its processes.
# A terminal, Slurm, Kubernetes or torchrun sends these to a whole job.
GROUP = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGUSR1, _signal.SIGUSR2)
TERM = signal.SIGTERM  # That one asks the job to end.
# We send this to end a system call, so that the thread runs its Python handlers. It is SIGURG
# because that is ignored by default, so a late one does no harm, and few programs use it.
WAKE_SIGNAL: int = _signal.SIGURG
KILLS_WITH_PARENT = hasattr(fcntl, "F_SETSIG")  # whether `kill_with_parent` works
# A pipe holds 65,536 bytes. This many fit in it beside the rest of a new process's pickle.
PIPE_CAPACITY = 60000

libc = ctypes.PyDLL(None)
sigaction: Callable[[int, object, object], object] = libc.sigaction
send_to_thread: Callable[[int, int], None] = signal.pthread_kill
read_wakeup, write_wakeup = os.read, os.write  # for a wake-up descriptor


def obstacle(workers: int) -> Optional[str]:
    """Why a loader with that many workers has to stay stock."""
    return None


def has_default_action(signum: int) -> bool:
    """Unlike `signal.getsignal`, this also sees handlers that native code has installed."""
    action = (ctypes.c_size_t * 64)()  # as `signals.Action`
    sigaction(int(signum), None, action)
    return not action[0]


def restart_calls(signum: int, restart: bool) -> None:
    """Whether a system call goes on after this signal's handler."""
    signal.siginterrupt(signum, not restart)


def cannot_resume(frame: Optional[FrameType], signum: int) -> bool:
    """Whether the call that this signal has interrupted fails if the handler returns."""
    return False  # Python makes the call again (PEP 475).


def sigmask(signums: Iterable[int], block: bool) -> Set[int]:
    """Block or unblock these in this thread. Gives those that were blocked before."""
    how = _signal.SIG_BLOCK if block else _signal.SIG_UNBLOCK
    return _signal.pthread_sigmask(how, signums)  # type: ignore[no-any-return]


def describe(signum: int) -> str:
    """The C library's text for a signal ("Killed"), which torch's errors use too."""
    strsignal = libc["strsignal"]  # `signal.strsignal` needs Python 3.8.
    strsignal.restype = ctypes.c_char_p
    return str(strsignal(int(signum)).decode(errors="replace"))


def wakeup_pipe() -> Tuple[connection.Connection, connection.Connection]:
    """Two ends that never wait. A pipe holds 65,536 signals, and a socket only some hundreds."""
    ends = connection.Pipe(duplex=False)
    with suppress(OSError):  # On Linux one descriptor can be both.
        both = connection.Connection(os.open(f"{PROC}/self/fd/{ends[0].fileno()}", os.O_RDWR))
        ends = both, both
    for end in ends:
        os.set_blocking(end.fileno(), False)
    return ends


def socket_pair() -> Tuple[socket.socket, socket.socket]:
    """The two ends of a stream. They pickle, for the process that is being started."""
    return socket.socketpair()


def pipe() -> Tuple[connection.Connection, connection.Connection]:
    """The same, with ends that may be dropped without being closed."""
    return connection.Pipe()


def reopen_and_remove(path: str, count: int) -> Iterator[int]:
    """That many descriptors, each with a position of its own. The file goes with the last."""
    try:
        for _ in range(count):
            yield os.open(path, os.O_RDWR)
    finally:
        os.unlink(path)


def duplicate(descriptor: int) -> Duplicate:
    """What a file's descriptor pickles as, for the process that is being started."""
    return stdlib.duplicate(descriptor)


def poller(*sources: Readable) -> Poll:
    """A function that waits some seconds for readable sources, and gives each one's descriptor and
    events, as `poll` does."""
    if not hasattr(select, "poll"):  # Python removes it where macOS's is broken.
        numbers = [each if isinstance(each, int) else each.fileno() for each in sources]
        wait: Callable[..., List[int]] = connection.wait  # type: ignore[assignment]
        return lambda seconds, _=sources: [(n, 1) for n in wait(numbers, seconds)]  # type: ignore[misc]
    poll = select.poll()  # It is kept, whereas `connection.wait` builds a selector for each call.
    for source in sources:
        poll.register(source, select.POLLIN)
    # Naming `sources` keeps their descriptors open, and so keeps those numbers from being reused.
    return lambda seconds, _=sources: poll.poll(  # type: ignore[misc]
        None if seconds is None else seconds * 1000
    )


def kill_with_parent(pid: int, lifeline: HasFileno) -> None:
    """Have the kernel kill `pid` when this pipe's write end closes. macOS cannot.

    After `kill -9` of the main process, stock's workers notice only between two batches, so a stuck
    one keeps its memory for good. The main process holds the write end of a pipe, the lifeline,
    which the kernel closes however that process dies. O_ASYNC has the kernel signal the reader
    then, and F_SETSIG makes that signal SIGKILL.

    A thread that watches the parent would need the GIL. PR_SET_PDEATHSIG fires when the *thread*
    that forked ends. Give each process its own pipe: before Linux 5.7, any closed end signals all
    readers.
    """
    with suppress(AttributeError, OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def release_pickle_pipe(pid: int, read_end: int) -> None:
    """Make the write of a new process's pickle end if that process dies.

    Python keeps its own copy of the read end open while it writes. If the worker dies before it has
    read a large pickle, the pipe never breaks, and `Process.start()` hangs. So we close that copy.
    Python closes the number later, and so /dev/null keeps it from being reused meanwhile.
    """
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, read_end, inheritable=False)
    os.close(nothing)


def wait_for(pid: int, seconds: float) -> Optional[int]:
    """Reap a child that has no `Popen`, and give its exit code if it ends within that time."""
    deadline = clock.now() + seconds
    with suppress(ChildProcessError):  # The program may ignore SIGCHLD.
        while clock.now() < deadline:
            has_exited, word = os.waitpid(pid, os.WNOHANG)
            if has_exited:
                return -os.WTERMSIG(word) if os.WIFSIGNALED(word) else os.WEXITSTATUS(word)
            time.sleep(0.005)
    return None


def become(command: List[str]) -> int:
    """Run a program in this process's place, so that signals and its status pass."""
    # Python ignores these two, and a shell script's pipelines would inherit that.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    os.execv(command[0], command)
