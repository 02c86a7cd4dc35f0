"""Whether this process has sent a signal to itself. Only Linux tells.

A program that ignores SIGTERM keeps no record of it, so the main process cannot say whether a
worker's SIGTERM is the job's or numba's `raise(SIGTERM)`. The sender settles that.

Python does not tell a handler the sender. But the kernel leaves a `siginfo_t` on the stack on which
the C handler has run. So we have that handler run on a stack of ours, and look there afterwards.
The next signal overwrites it, and other threads have no such stack, so finding nothing proves
nothing.
"""

import ctypes
import os
import signal
import struct
import sys
from typing import Optional

from .._base import signals, system

BY_KILL, BY_RAISE = 0, -6  # SI_USER, which may have gone to the whole group too, and SI_TKILL
# These machines share the layouts of `struct sigaction`, `stack_t` and `siginfo_t` that we use.
_IS_KNOWN = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64", "ppc64le")
_FLAGS = 0x08000004  # SA_ONSTACK and SA_SIGINFO
_SIZE = 1 << 17  # Each of five signals that come together takes up to 12 KB, for its registers.
if _IS_KNOWN:  # The main process does this once, for all the workers that it forks.
    _allocate, _use_stack = system.libc["calloc"], system.libc["sigaltstack"]
    _allocate.restype = ctypes.c_size_t
    _STACK = _allocate(1, _SIZE)  # It is never freed, as a signal can come while Python exits.
    _DESCRIPTION = struct.pack("PiN", _STACK, 0, _SIZE)


def record(signum: int) -> None:
    """Call this on the main thread, after each `signal.signal` and `faulthandler.enable`."""
    if _IS_KNOWN and not _use_stack(_DESCRIPTION, None):
        action = signals.get_action(signum)
        action[signals.FLAGS] |= _FLAGS
        signals.set_action(signum, action)


def own_code(signum: int) -> Optional[int]:
    """`BY_KILL` or `BY_RAISE`, if the latest signal was this one and came from this process."""
    if not _IS_KNOWN:
        return None
    stack = ctypes.string_at(_STACK, _SIZE)
    for code in (BY_KILL, BY_RAISE):
        at = stack.find(struct.pack("5i", signum, 0, code, 0, os.getpid()))
        if at >= 0:
            ctypes.memset(_STACK + at, 0, 4)
            return code
    # `_thread.interrupt_main` runs the Python handler with no real signal.
    return BY_KILL if signum == signal.SIGINT and stack == bytes(_SIZE) else None
