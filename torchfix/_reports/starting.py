"""Explain a worker's start that fails or hangs.

Runs on the caller.

Python's own errors say too little here: "Cannot allocate memory", "cannot pickle '_thread.lock'
object", or nothing at all. We add the cause and the cure to the error that the program gets anyway,
so its type stays what programs catch.
"""

import ctypes
import errno
import os
import reprlib
import sys
from collections import deque
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Callable, Dict, Iterator, Optional, Set, Tuple

from .._base import frames, processes, signals, system
from .._base.frames import names_in
from .._channel.link import Arguments, Pickler
from .._contract import Config
from .._group.deferral import deferral
from .._group.group import WorkerGroup
from . import log

_REFUSALS = {
    errno.EAGAIN: "raise the limit on processes and threads (`ulimit -u`, Docker: --pids-limit)",
    errno.ENOMEM: "free some memory",
}
_NAMES = {"init_fn": "worker_init_fn", "initargs": "dataset"}  # users' names for the framework's


def explain_refusal(error: OSError, config: Config, worker: int) -> None:
    """All that `fork` says is "Cannot allocate memory" or "Resource temporarily unavailable"."""
    cure = _REFUSALS.get(error.errno or 0)
    if cure:
        if error.errno == errno.ENOMEM and config.method == "fork":
            cure += ", or set TORCHFIX_START_METHOD=spawn, which needs no copy of this process"
        error.strerror = (
            f"{error.strerror}\n{log.prefix()}the system has refused a process for DataLoader "
            f"worker {worker}, with num_workers={config.size}. Lower num_workers (0 needs no "
            f"process), or {cure}."
        )


def explain_pickling(config: Config, arguments: Arguments, error: Exception) -> None:
    """pickle names only a type, as in "cannot pickle '_thread.lock' object"."""
    # No one object is to blame for the first two. With several arguments, a program may need each.
    is_other = isinstance(error, (MemoryError, RecursionError)) or len(error.args) > 1
    finder = _Finder()
    if is_other or deferral.was_forced(error) or finder.can_pickle(arguments):
        return
    culprit, kind = finder.last, type(finder.last)
    path = _path(_named(arguments), culprit, finder.seen)
    name = f"{kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
    what = f"{path}, of type {name}," if path else f"something of type {name}"
    if kind is FunctionType or issubclass(kind, type):
        cure = (
            "Define it at the top level of a module, or use cloudpickle with Python 3.8 or later."
        )
    else:
        cure = (
            "Have each worker open or make its own, at its first use or in worker_init_fn, and "
            "leave it out of what __getstate__ returns."
        )
    method = config.method
    if config.is_method_by_setting:
        method = f"TORCHFIX_START_METHOD={method}"
    note = f"{what} cannot be pickled, as a DataLoader's workers need under {method}. {cure}"
    error.args = (f"{error}\n{log.prefix()}{note}",)


class _Finder(Pickler):
    """Pickles once more, to see at which object that fails. No path leads through any other."""

    def __init__(self) -> None:
        super().__init__(len)
        self.last: object = None
        self.seen: Set[int] = set()

    def can_pickle(self, thing: object) -> bool:
        with suppress(Exception):
            self.dump(thing)
            return True
        return False

    def persistent_id(self, thing: object) -> None:
        self.last = thing
        if type(thing) not in (str, bytes, int, float):
            self.seen.add(id(thing))


def _named(arguments: Arguments) -> Dict[str, object]:
    named = dict(zip(frames.parameters(arguments.loop), arguments.args))
    if "dataset_holder" in named:  # From torch 2.14, it comes in a list.
        named["dataset"] = named.pop("dataset_holder")[0]
    return {_NAMES.get(name, name): thing for name, thing in named.items()}


def _path(roots: Dict[str, object], culprit: object, seen: Set[int]) -> Optional[str]:
    """The shortest, as in `dataset.datasets[1].index["train"]`."""
    queue = deque(roots.items())
    while queue:
        path, thing = queue.popleft()
        if thing is culprit:
            return path
        with suppress(Exception):  # A proxy can fail at anything.
            for step, part in _parts(thing):
                if id(part) in seen:
                    seen.remove(id(part))
                    queue.append((path + step, part))
    return None


def _parts(thing: Any) -> Iterator[Tuple[str, object]]:
    kind = type(thing)
    if issubclass(kind, dict):
        yield from ((f"[{reprlib.repr(key)}]", part) for key, part in dict.items(thing))
    elif issubclass(kind, (list, tuple, deque)):
        yield from ((f"[{index}]", part) for index, part in enumerate(thing))
    elif kind is FunctionType:
        code: CodeType = thing.__code__
        used = {name: thing.__globals__.get(name) for name in names_in(code)}
        used.update(zip(code.co_freevars, (cell.cell_contents for cell in thing.__closure__ or ())))
        yield from ((f".<variable {name}>", part) for name, part in used.items())
        yield ".__defaults__", thing.__defaults__
    elif kind in (MethodType, partial):
        names = ("__self__", "__func__") if kind is MethodType else ("func", "args", "keywords")
        yield from ((f".{name}", getattr(thing, name)) for name in names)
    if kind is not ModuleType:
        yield from ((f".{name}", part) for name, part in getattr(thing, "__dict__", {}).items())
    for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
        if type(member) is not MemberDescriptorType:  # such as a method that goes by value
            yield f".{name}", member
        elif not name.startswith("__"):  # one of its `__slots__`
            yield f".{name}", getattr(thing, name, None)


# A hang inside `fork`.
#
# A library's fork hook can wait for a lock for ever, and no Python code can run meanwhile, on any
# thread. So a kernel timer sends a private signal, and faulthandler prints the stack from its C
# handler. `faulthandler.dump_traceback_later` would do the same, but there is only one of those,
# and it belongs to the program or to pytest. faulthandler prints nothing but frames, so our message
# is the file name of a frame.
#
# On Python 3.11 that handler can crash a thread that is calling Python functions, as a slow fork
# hook may be. So each call restarts the timer, and it fires only when the frames have long stood
# still.


_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4
# A `struct itimerspec`: the seconds and nanoseconds of the interval, and then of the first expiry.
_Times = ctypes.c_long * 4


class _Event(ctypes.Structure):
    """A `struct sigevent`, padded to at least its 64 bytes."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signum", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    )


@lru_cache(maxsize=None)
def _timers() -> Optional[ctypes.CDLL]:
    """The library with POSIX timers."""
    if sys.platform != "linux":
        return None
    try:
        return system.libc if hasattr(system.libc, "timer_create") else ctypes.PyDLL("librt.so.1")
    except OSError:
        return None


class ForkAlarm:
    """One serves all of a loader's forks, as a page that is touched between two is copied again."""

    def __init__(self, group: WorkerGroup) -> None:
        self._seconds = seconds = min(group.config.stall, 1e9)
        is_safe = seconds and signals.register_dump(signals.FORK_ALARM, 2, all_threads=False)
        self._library = _timers() if is_safe else None
        thread = processes.thread_id()
        self._timer, self._prefix = ctypes.c_void_p(), log.prefix()
        self._on, self._off = _Times(0, 0, int(seconds), int(seconds % 1 * 1e9)), _Times()
        event = _Event(None, signals.FORK_ALARM, _SIGEV_THREAD_ID, thread)
        arguments = _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
        if not self._library or not thread or self._library.timer_create(*arguments):
            self._library = None

    def call(self, worker: int, start: Callable[[], None]) -> None:
        library, pid = self._library, os.getpid()
        if library is None or sys.getprofile() is not None:  # We need the profiler's place.
            return start()

        def restart(frame: object, event: str, argument: object) -> None:
            if os.getpid() != pid:
                sys.setprofile(None)
            elif event == "call":
                library.timer_settime(self._timer, 0, self._on, None)

        try:
            sys.setprofile(restart)
            exec(_announcing(self._prefix, worker, self._seconds), {"start": start})
        finally:
            sys.setprofile(None)
            library.timer_settime(self._timer, 0, self._off, None)

    def close(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            library.timer_delete(self._timer)


@lru_cache(maxsize=256)
def _announcing(prefix: str, worker: int, seconds: float) -> CodeType:
    message = (
        f"<{prefix}starting DataLoader worker {worker}. If this stack came unasked, "
        f"fork has hung for {seconds:g} s, likely on a lock in a library's fork hook. "
        "Set TORCHFIX_START_METHOD=spawn to start workers without fork>"
    )
    return compile("start()", message, "exec")
