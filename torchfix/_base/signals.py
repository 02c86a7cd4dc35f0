"""Signal handling on top of `system`: actions, masks and stack dumps."""

# On Python 3.7, the enums of `signal` leave a reference cycle through all of the caller's frames.
# That would keep an iterator, and so its workers, until the next collection.
import _signal
import ctypes
import faulthandler
import os
import signal
import sys
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, List, Optional, Tuple

from . import system

Handler = Callable[[int, Optional[FrameType]], object]


def existing(*names: str) -> Tuple[int, ...]:
    return tuple(int(getattr(signal, name)) for name in names if hasattr(signal, name))


# These go only to a process that has registered them with faulthandler. They ask for the stacks of
# all threads, and for a report of a hang in fork.
DUMP, FORK_ALARM = (signal.SIGRTMAX - n if hasattr(signal, "SIGRTMAX") else 0 for n in (3, 5))
# Our threads block these, which are all but the signals of a crash, so that the program gets them.
ASYNCHRONOUS = {*range(1, 32), *range(getattr(signal, "SIGRTMIN", 32), signal.NSIG)}.difference(
    existing("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
)

if TYPE_CHECKING:
    Action = ctypes.Array[ctypes.c_size_t]
else:
    Action = object
FLAGS = 17  # the word of an action that has its flags, on 64-bit Linux
_Words = ctypes.c_size_t * 64
_faulthandlers_own = 0  # the address of its handler, once we have registered a signal


def new_action() -> Action:
    """Room for any platform's `struct sigaction`. Its first word is the handler."""
    return _Words()


def get_action(signum: int) -> Action:
    action = new_action()
    system.sigaction(int(signum), None, action)
    return action


def set_action(signum: int, action: Action) -> None:
    system.sigaction(int(signum), action, None)


def register_dump(signum: int, file: int, all_threads: bool) -> bool:
    """`faulthandler.register`, unless the program has a use of its own for this signal.

    Repeat it for each loader. Python takes the signal to have its default action, and Lightning's
    teardown puts that "back".
    """
    global _faulthandlers_own
    handler = get_action(signum)[0] if signum else None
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


def set_wakeup_fd(descriptor: int) -> int:
    options = {"warn_on_full_buffer": False} if sys.version_info >= (3, 7) else {}
    return int(_signal.set_wakeup_fd(descriptor, **options))


def is_ignored(signum: int) -> bool:
    return bool(_signal.getsignal(signum) == _signal.SIG_IGN)


def unblocked(signums: Iterable[int]) -> List[int]:
    """Those that this thread has not blocked."""
    current = system.sigmask((), block=True)
    return [signum for signum in signums if signum not in current]


@contextmanager
def blocked(signums: Iterable[int]) -> Iterator[None]:
    added = unblocked(signums)
    try:
        system.sigmask(added, block=True)
        yield
    finally:
        system.sigmask(added, block=False)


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
