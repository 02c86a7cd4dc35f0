"""A worker's signal handlers. They spare it from the job's signals, and from no other.

A terminal or a scheduler signals every process at once. A worker that dies of that takes the loader
down while the program's handler is still saving a checkpoint.

A worker cannot tell such a signal from one that is meant for it alone. So our handler asks the main
process (`_supervisor/signal_reports.py`), and waits for the verdict. The sample stands still
meanwhile, so no batch leaves, and an exception comes from the line where it would on stock.

Everything else stays as on stock: a handler that the dataset installs, and the signal set-up of a
process that it starts.
"""

import _signal
import atexit
import importlib
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial, wraps
from types import FrameType
from typing import Callable, Dict, Optional, Sequence, Tuple

from .._base import frames, processes, signals, stdlib, system
from .._base.signals import Handler
from .._channel import control, status
from .._channel.link import Link
from .._channel.status import Status
from . import origin, stop_flags

_link: Optional[Link] = None
_status = Status()  # It is private and all zeros until there is a link.
_pid = 0
_dataset: object = None  # while the loop runs
_may_unwind = True
_replaced: Dict[int, Tuple[Optional[Handler], signals.Action]] = {}  # stock's, in Python and in C
_forking = threading.local()
_set_handler = _signal.signal


class WorkerExit(KeyboardInterrupt):
    """Unwinds a worker. torch's loop returns on it, and datasets clean up as for a Ctrl-C."""


def install(spared: Sequence[int], unblock: Sequence[int]) -> None:
    """Put our handlers in, and unblock what the main process has blocked to start this process.

    A spawned worker or a fork server does this before it imports the program, whose subprocesses
    would otherwise inherit the blocked signals.
    """
    global _pid
    if not _pid:
        signals.at_fork(_before_fork, _after_fork, _restore)
        atexit.register(_before_finalization)
        _signal.signal = _note_handler
    _pid = os.getpid()
    for signum in spared:
        # Subprocesses inherit an ignored signal, and a native handler may be faulthandler's.
        is_plain = callable(_signal.getsignal(signum)) or system.has_default_action(signum)
        if is_plain or signum == signal.SIGTERM:  # Stock replaces any handler for SIGTERM.
            _replace(signum, _on_group_signal)
    system.sigmask(unblock, block=False)


def hand_down() -> None:
    """A fork server blocks the job's signals again, for itself and for each worker's start."""
    system.sigmask(system.GROUP, block=True)
    _restore()


def connect(link: Link, words: Status) -> None:
    """From here on signals are reported, and a handler that is installed is the dataset's."""
    global _link, _status
    _link, _status = link, words
    if link.config.fixes.worker:
        signals.set_wakeup_fd(link.control.fileno())  # This replaces asyncio's inherited one too.
        install(link.spared, link.unblock)


def take_over(link: Link, dataset: object) -> None:
    """Install the framework's handlers now and never again, so that `worker_init_fn`'s win."""
    global _pid, _dataset
    _pid, _dataset = os.getpid(), dataset
    if link.config.layout.native_handlers:
        module, name = link.config.layout.native_handlers
        is_ours = signal.SIGTERM in link.spared
        # Until our handler is back, torch's would end the worker on a SIGTERM to the job.
        with signals.blocked([signal.SIGTERM] if is_ours else ()):
            getattr(importlib.import_module(module), name)()
            if is_ours:
                _replace(signal.SIGTERM, _on_group_signal)
        setattr(sys.modules[module], name, lambda: None)
    if callable(_signal.getsignal(system.NUDGE)) or system.has_default_action(system.NUDGE):
        _replace(system.NUDGE, _on_nudge)
    if hasattr(sys, "unraisablehook"):
        sys.unraisablehook = partial(_on_unraisable, sys.unraisablehook)


def nudge(main: int) -> None:
    """From another thread: make the main one read its order, unless the dataset has that signal."""
    if _signal.getsignal(system.NUDGE) is _on_nudge:
        system.send_to_thread(main, system.NUDGE)


def stop_unwinding() -> None:
    """The loop is over, and a `WorkerExit` would now land in the worker's exit hooks."""
    global _may_unwind, _dataset
    _may_unwind, _dataset = False, None


def _replace(signum: int, ours: Handler) -> None:
    action = signals.get_action(signum)
    handler = _set_handler(signum, ours)
    if handler is not ours:
        _replaced[signum] = handler if callable(handler) else None, action
    elif action[0] != signals.get_action(signum)[0]:  # A native handler had gone in front of ours.
        _replaced[signum] = _replaced[signum][0], action
    if ours is _on_group_signal:
        system.restart_calls(signum, True)  # Native code in a sample must not see EINTR.
        origin.record(signum)
        _status.follows |= 1 << signum
        _status.dies_of = _status.dies_of & ~(1 << signum) | _is_fatal(signum) << signum


def _is_fatal(signum: int) -> bool:
    return signum == signal.SIGTERM or _replaced[signum][0] is None


@wraps(_set_handler)
def _note_handler(signum: int, handler: object) -> object:
    """The main process kills a worker that sits on a fatal signal in native code. It must not, once
    the dataset has had a handler of its own for that signal, if only for one sample."""
    previous = _set_handler(signum, handler)
    if os.getpid() == _pid:
        _status.follows &= ~(1 << signum)
    return previous


def _on_group_signal(signum: int, frame: Optional[FrameType]) -> None:
    handler = _replaced[signum][0]
    if os.getpid() != _pid:  # Native code has forked this child, so no fork hook has run.
        _restore()
        os.kill(os.getpid(), signum)
    elif _status.order:
        _on_nudge(signum, frame)
    elif _is_jobs(signum):
        if handler is not None and _is_datasets(handler, signum):
            handler(signum, frame)
    elif _is_fatal(signum):
        _restore_one(signum)
        os.kill(_pid, signum)
    elif handler is not None:
        handler(signum, frame)


def _is_jobs(signum: int) -> bool:
    code, link, words = origin.own_code(signum), _link, _status
    if link is None:  # This is a fork server.
        return code is None
    ticket = words.asked = words.asked + 1
    with suppress(OSError):
        link.control.send(bytes([signum | control.ASKING]))
    if code == origin.BY_RAISE:  # That goes to one thread, so it is never the job's.
        return False
    while words.answered < ticket:
        if processes.readable([link.lifeline], 0.002):  # The main process has died.
            return False
    verdict = words.verdict(signum)
    return verdict == status.JOBS or (verdict == status.UNSURE and code is None)


def _is_datasets(handler: Handler, signum: int) -> bool:
    with suppress(Exception):  # A proxy or an empty closure can make the search fail.
        return _dataset is not None and stop_flags.is_datasets(handler, signum, _dataset)
    return False


def _on_nudge(signum: int, frame: Optional[FrameType]) -> None:
    order = _status.order if os.getpid() == _pid else 0
    if not order:
        stock_handler = _replaced[signum][0]
        if stock_handler is not None:
            stock_handler(signum, frame)
    elif order == status.TERMINATE:
        os._exit(0)  # torch's handler does this when the worker's parent sends it a SIGTERM.
    elif order != status.UNWIND:
        _set_handler(order, _signal.SIG_DFL)
        os.kill(_pid, order)
    # At a bad moment we do nothing, because the main process repeats its nudge.
    elif _may_unwind and _status.state in (status.INITIALIZING, status.IDLE, status.LOADING):
        if not frames.in_finalizer(frame):
            _status.state = status.LEAVING
            raise WorkerExit


def _on_unraisable(
    hook: Callable[["sys.UnraisableHookArgs"], object], lost: "sys.UnraisableHookArgs"
) -> None:
    if lost.exc_type is WorkerExit:  # It has landed in a callback that `in_finalizer` misses.
        _status.state = status.LOADING  # This makes the main process nudge us again.
    else:
        hook(lost)


def _before_fork() -> None:
    # Python would drop a signal that reaches the new child before `_restore` has run, and would
    # report it as the worker's.
    _forking.blocked = signals.unblocked(system.GROUP)
    system.sigmask(_forking.blocked, block=True)


def _after_fork() -> None:
    system.sigmask(vars(_forking).pop("blocked", ()), block=False)


def _restore() -> None:
    """Give stock's handlers to a process that the dataset has forked."""
    if _link is not None and _link.control.fileno() >= 0:
        previous = signal.set_wakeup_fd(-1)
        if previous != _link.control.fileno():
            signal.set_wakeup_fd(previous)
        _link.control.close()
    for signum in _replaced:
        if _signal.getsignal(signum) in (_on_group_signal, _on_nudge):
            _restore_one(signum)
    _after_fork()


def _restore_one(signum: int) -> None:
    handler, action = _replaced[signum]
    # Going by way of SIG_IGN would discard a SIGTERM that is already pending.
    _set_handler(signum, _signal.SIG_DFL if handler is None else handler)
    signals.set_action(signum, action)


def _before_finalization() -> None:
    """A spawned worker's interpreter puts back the default action of each handler as it exits."""
    if os.getpid() != _pid:
        return
    # From Python 3.13 the exit hooks would come after this, and their subprocesses would inherit
    # the ignored signals.
    stdlib.run_exit_hooks()
    for signum in system.GROUP:
        if _signal.getsignal(signum) is _on_group_signal:
            _set_handler(signum, _signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
