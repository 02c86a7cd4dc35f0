"""Signal facilities that not every platform has."""

# On Python 3.7, the enums of `signal` leave a reference cycle through all of the caller's frames.
# That would keep an iterator, and so its workers, until the next collection.
import _signal
import _thread
import ctypes
import faulthandler
import os
import signal
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, List, Optional, Tuple

Handler = Callable[[int, Optional[FrameType]], object]


def existing(*names: str) -> Tuple[int, ...]:
    return tuple(int(getattr(signal, name)) for name in names if hasattr(signal, name))


# A terminal, Slurm, Kubernetes or torchrun sends these to a whole job.
GROUP = existing("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# We send this to get a thread's attention. It is ignored by default, so a late one does no harm.
NUDGE: Optional[int] = getattr(signal, "SIGURG", None)
# These go only to a process that has registered them with faulthandler. They ask for the stacks of
# all threads, for that of the thread that gets the signal, and for a report of a hang in fork.
DUMP, DUMP_OWN, FORK_ALARM = (
    signal.SIGRTMAX - below if hasattr(signal, "SIGRTMAX") else 0 for below in (3, 4, 5)
)
# Our threads block these, which are all but the signals of a crash, so that the program gets them.
ASYNCHRONOUS = {*range(1, 32), *range(getattr(signal, "SIGRTMIN", 32), signal.NSIG)}.difference(
    existing("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
)

libc = ctypes.PyDLL(None) if os.name == "posix" else None
if TYPE_CHECKING:
    Action = ctypes.Array[ctypes.c_size_t]
else:
    Action = object
_Words = ctypes.c_size_t * 64
_faulthandlers_own = 0  # the address of its handler, once we have registered a signal


def new_action() -> Action:
    """Room for any platform's `struct sigaction`. Its first word is the handler."""
    return _Words()


def get_action(signum: int) -> Action:
    action = new_action()
    if libc is not None:
        libc.sigaction(int(signum), None, action)
    return action


def set_action(signum: int, action: Action) -> None:
    if libc is not None:
        libc.sigaction(int(signum), action, None)


def has_default_action(signum: int) -> bool:
    """Unlike `signal.getsignal`, this also sees handlers that native code has installed."""
    if libc is None:
        return bool(_signal.getsignal(signum) == _signal.SIG_DFL)
    return not get_action(signum)[0]


def register_dump(signum: int, file: int, all_threads: bool) -> bool:
    """`faulthandler.register`, unless the program has a use of its own for this signal.

    Repeat it for each loader. Python takes the signal to have its default action, and Lightning's
    teardown puts that "back".
    """
    global _faulthandlers_own
    handler = get_action(signum)[0] if signum and libc else None
    if handler not in (0, _faulthandlers_own):
        return False
    if not handler:
        faulthandler.unregister(signum)  # Otherwise it may take its handler to be in place.
    try:
        faulthandler.register(signum, file, all_threads=all_threads)
    except OSError:  # A sandbox may refuse its alternate stack.
        return False
    _faulthandlers_own = get_action(signum)[0]
    return True


def unregister_dump(signum: int) -> None:
    if get_action(signum)[0] == _faulthandlers_own:
        faulthandler.unregister(signum)


def restart_calls(signum: int, restart: bool) -> None:
    if hasattr(signal, "siginterrupt"):
        signal.siginterrupt(signum, not restart)


def is_ignored(signum: int) -> bool:
    return bool(_signal.getsignal(signum) == _signal.SIG_IGN)


def send_to_thread(ident: int, signum: int) -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(ident, signum)
    else:
        _thread.interrupt_main()


def mask(signums: Iterable[int], block: bool) -> None:
    if hasattr(signal, "pthread_sigmask"):
        _signal.pthread_sigmask(signal.SIG_BLOCK if block else signal.SIG_UNBLOCK, signums)


def unblocked(signums: Iterable[int]) -> List[int]:
    """Those that this thread has not blocked."""
    if not hasattr(signal, "pthread_sigmask"):
        return []
    current = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return [signum for signum in signums if signum not in current]


@contextmanager
def blocked(signums: Iterable[int]) -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        mask(signums, block=True)
        yield
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, before)


def at_fork(
    before: Callable[[], None], in_parent: Callable[[], None], in_child: Callable[[], None]
) -> None:
    """`os.register_at_fork`. On Python 3.6 this replaces `os.fork`, so it is only for workers."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
    elif hasattr(os, "fork"):
        original = os.fork

        @wraps(original)
        def fork() -> int:
            pid = -1
            before()
            try:
                pid = original()
                return pid
            finally:
                (in_parent if pid else in_child)()

        os.fork = fork


def describe(signum: int) -> str:
    """The C library's words for a signal ("Killed"), which torch's errors use too."""
    if libc is None:
        return f"signal {signum}"
    strsignal = libc["strsignal"]  # `signal.strsignal` needs Python 3.8.
    strsignal.restype = ctypes.c_char_p
    return str(strsignal(int(signum)).decode(errors="replace"))
