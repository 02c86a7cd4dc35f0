"""Signal facilities that not every platform has."""

# On Python 3.7, the enums of `signal` leave a reference cycle through all of the caller's frames.
# That would keep an iterator, and so its workers, until the next collection.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
from contextlib import contextmanager
from typing import Any, Iterable, Iterator, Optional, Tuple


def existing(*names: str) -> Tuple[int, ...]:
    return tuple(int(getattr(signal, name)) for name in names if hasattr(signal, name))


# What a terminal, Slurm, Kubernetes or torchrun sends to a whole job.
GROUP = existing("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# Ours to send. It is ignored by default, so a late one does no harm.
NUDGE: Optional[int] = getattr(signal, "SIGURG", None)
# Ours to send too, only ever to a process that has registered it with faulthandler.
DUMP: Optional[int] = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None

libc: Any = ctypes.PyDLL(None) if os.name == "posix" else None


def new_action() -> Any:
    """Room for any platform's `struct sigaction`. Its first word is the handler."""
    return (ctypes.c_size_t * 64)()


def has_default_action(signum: int) -> bool:
    """Unlike `signal.getsignal`, this also sees handlers that native code has installed."""
    if libc is None:
        return _signal.getsignal(signum) == _signal.SIG_DFL
    action = new_action()
    libc.sigaction(int(signum), None, action)
    return not action[0]


def is_ignored(signum: int) -> bool:
    return _signal.getsignal(signum) == _signal.SIG_IGN


def mask(signums: Iterable[int], block: bool) -> None:
    if hasattr(signal, "pthread_sigmask"):
        _signal.pthread_sigmask(signal.SIG_BLOCK if block else signal.SIG_UNBLOCK, signums)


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


def describe(signum: int) -> str:
    """The C library's words for a signal ("Killed"), which torch's errors use too."""
    if libc is None:
        return f"signal {signum}"
    strsignal = libc["strsignal"]  # `signal.strsignal` needs Python 3.8
    strsignal.restype = ctypes.c_char_p
    return str(strsignal(int(signum)).decode(errors="replace"))
