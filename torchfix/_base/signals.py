"""Signal facilities that not every platform has."""

# On Python 3.7, the enums of `signal` leave a reference cycle through all of the caller's frames.
# That would keep an iterator, and so its workers, until the next collection.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
from contextlib import contextmanager
from functools import wraps
from typing import Any, Callable, Iterable, Iterator, List, Optional, Tuple


def existing(*names: str) -> Tuple[int, ...]:
    return tuple(int(getattr(signal, name)) for name in names if hasattr(signal, name))


# What a terminal, Slurm, Kubernetes or torchrun sends to a whole job.
GROUP = existing("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# Ours to send. It is ignored by default, so a late one does no harm.
NUDGE: Optional[int] = getattr(signal, "SIGURG", None)
# Ours to send too, only ever to a process that has registered it with faulthandler.
DUMP: Optional[int] = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None
# All that a thread of ours must leave to the program's threads: all but a crash's own.
ASYNCHRONOUS = {*range(1, 32), *range(getattr(signal, "SIGRTMIN", 32), signal.NSIG)}.difference(
    existing("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
)

libc: Any = ctypes.PyDLL(None) if os.name == "posix" else None
_Action = ctypes.c_size_t * 64


def new_action() -> Any:
    """Room for any platform's `struct sigaction`. Its first word is the handler."""
    return _Action()


def get_action(signum: int) -> Any:
    action = new_action()
    if libc is not None:
        libc.sigaction(int(signum), None, action)
    return action


def set_action(signum: int, action: Any) -> None:
    if libc is not None:
        libc.sigaction(int(signum), action, None)


def same_handler(action: Any, other: Any) -> bool:
    return bool(action[0] == other[0])


def has_default_action(signum: int) -> bool:
    """Unlike `signal.getsignal`, this also sees handlers that native code has installed."""
    if libc is None:
        return _signal.getsignal(signum) == _signal.SIG_DFL
    return not get_action(signum)[0]


def restart_calls(signum: int, restart: bool) -> None:
    if hasattr(signal, "siginterrupt"):
        signal.siginterrupt(signum, not restart)


def is_ignored(signum: int) -> bool:
    return _signal.getsignal(signum) == _signal.SIG_IGN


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
    strsignal = libc["strsignal"]  # `signal.strsignal` needs Python 3.8
    strsignal.restype = ctypes.c_char_p
    return str(strsignal(int(signum)).decode(errors="replace"))
