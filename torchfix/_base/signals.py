"""What Python's `signal` module leaves out: actions, masks and stack dumps. Runs anywhere.

`signal.signal` and `signal.getsignal` know only Python's handlers. Native libraries install their
own with `sigaction`, and a program that works on stock torch may depend on one. So wherever we
replace a handler, we first save the kernel's whole `struct sigaction`, which is called an action
here, and later put that back.
"""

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


# These two go only to a process that has registered them with faulthandler. They ask for the stacks
# of all threads, and for a report of a hang in fork. Libraries number their real-time signals
# upwards from SIGRTMIN or take the very last, so ours are a few below the end. macOS and Windows
# have none.
DUMP, FORK_ALARM = (signal.SIGRTMAX - n if hasattr(signal, "SIGRTMAX") else 0 for n in (3, 5))
# Our threads block these, which are all but the signals of a crash, so that the program gets them.
ASYNCHRONOUS = {*range(1, 32), *range(getattr(signal, "SIGRTMIN", 32), signal.NSIG)}.difference(
    existing("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
)

# A `struct sigaction`, as machine words. The largest is glibc's, with 19 words of 64 bits or 35 of
# 32 bits, so 64 words hold any. On 64-bit Linux they are:
#
#     0        the handler, or 0 for the default action
#     1 to 16  the signals that are blocked while it runs
#     17       the flags
if TYPE_CHECKING:

    class Action(ctypes.Array[ctypes.c_size_t]):
        _type_, _length_ = ctypes.c_size_t, 64

else:
    Action = ctypes.c_size_t * 64
HANDLER, MASK, FLAGS = 0, 1, 17
_faulthandlers_own = 0  # the address of its handler, once we have registered a signal


def get_action(signum: int) -> Action:
    action = Action()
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
    handler = get_action(signum)[HANDLER] if signum else None
    if handler not in (0, _faulthandlers_own):
        return False
    if not handler:
        faulthandler.unregister(signum)  # Otherwise it may take its handler to be in place.
    try:
        faulthandler.register(signum, file, all_threads=all_threads)
    except OSError:  # A sandbox may refuse its alternate stack.
        return False
    _faulthandlers_own = get_action(signum)[HANDLER]
    return True


def unregister_dump(signum: int) -> None:
    if get_action(signum)[HANDLER] == _faulthandlers_own:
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
    """`os.register_at_fork`. Python 3.6 lacks that, and there this replaces `os.fork`. So it is
    only for workers."""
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
