"""A worker's signal handlers. They obey the main process, and report everything else to it.

The invariant: a worker never decides what a signal to the whole job means, because only the main
process knows whether the program handles it.

The race: such a signal reaches every process at once. A worker that dies of it takes the loader
down while the program's handler is still saving a checkpoint.

Everything else stays as on stock: a handler of the dataset's own, a signal that the worker sends to
itself, and the signal set-up of a process that it starts.
"""

import _signal
import atexit
import importlib
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Callable, Dict, Iterable, List, Optional, Set, Tuple

from .._base import frames, signals, stdlib, system
from .._base.signals import Handler
from .._channel import control, status
from .._channel.link import Link
from .._channel.status import Status
from . import own_signals

_link: Optional[Link] = None
_status = Status()  # It is private and all zeros until there is a link.
_pid = 0
_may_unwind = True
_replaced: Dict[int, Tuple[Optional[Handler], signals.Action]] = {}  # stock's, in Python and in C
_published: Tuple[object, ...] = ()
_early: List[int] = []  # signals that came before there was a link to report them on
_own: Set[int] = set()  # signals that this process is sending to itself
_forking = threading.local()


class WorkerExit(KeyboardInterrupt):
    """Unwinds a worker. torch's loop returns on it, and datasets clean up as for a Ctrl-C."""


def install(
    unblock: Iterable[int],
    senders: Optional[List[str]] = None,
    is_dataset: Optional[Callable[[object], bool]] = None,
) -> None:
    """Put our handlers in, and unblock what the main process has blocked to start this worker.

    A spawned worker does this before it imports the program, whose subprocesses would otherwise
    inherit the blocked signals.
    """
    global _pid
    if not _pid:
        signals.at_fork(_before_fork, _after_fork, _restore)
        atexit.register(_before_finalization)
        own_signals.watch(senders or own_signals.find(), _before_own_signal)
    _pid = os.getpid()
    for signum in system.GROUP:
        handler = _signal.getsignal(signum)
        # Subprocesses inherit an ignored signal, and a native handler may be faulthandler's.
        stays = not (callable(handler) or system.has_default_action(signum))
        stays |= is_dataset is not None and is_dataset(getattr(handler, "__self__", None))
        if signum == signal.SIGTERM or not stays:  # Stock replaces any handler for SIGTERM.
            _replace(signum, _on_group_signal)
    system.sigmask(unblock, block=False)


def connect(link: Link, words: Status) -> None:
    """From here on signals are reported, and a handler that is installed is the dataset's."""
    global _link, _status
    _link, _status = link, words
    if link.config.fixes.worker:
        control.report_to(link.control)  # This also replaces asyncio's inherited descriptor.
        is_dataset = link.config.layout.is_dataset if link.is_forked else None
        install(link.unblock, link.senders, is_dataset)
        for signum in _early:
            _report(link, signum if signum == signal.SIGINT else signum | control.CONFIRMED)


def take_over(link: Link) -> None:
    """Install the framework's handlers now and never again, so that `worker_init_fn`'s win."""
    global _pid
    _pid = os.getpid()
    if link.config.layout.native_handlers:
        module, name = link.config.layout.native_handlers
        is_ours = link.config.fixes.worker and signal.SIGTERM in system.GROUP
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


def publish() -> None:
    """Say which signals are still ours, so that `kill` works even while we are in native code."""
    global _published
    handlers = tuple(map(_signal.getsignal, system.GROUP))
    if handlers != _published:
        _published = handlers
        ours = (s for s, handler in zip(system.GROUP, handlers) if handler is _on_group_signal)
        _status.follows = sum(1 << signum for signum in ours)


def nudge(main: int) -> None:
    """From another thread: make the main one read its order, unless the dataset has that signal."""
    if _signal.getsignal(system.NUDGE) is _on_nudge:
        system.send_to_thread(main, system.NUDGE)


def stop_unwinding() -> None:
    """The loop is over, and a `WorkerExit` would now land in the worker's exit hooks."""
    global _may_unwind
    _may_unwind = False


def _replace(signum: int, ours: Handler) -> None:
    action = signals.get_action(signum)
    handler = _signal.signal(signum, ours)
    if handler is not ours:
        _replaced[signum] = handler if callable(handler) else None, action
    elif action[0] != signals.get_action(signum)[0]:  # A native handler had gone in front of ours.
        _replaced[signum] = _replaced[signum][0], action
    if ours is _on_group_signal:
        system.restart_calls(signum, True)  # Native code in a sample must not see EINTR.


def _before_own_signal(signum: int) -> None:
    if os.getpid() != _pid or signum not in system.GROUP:
        return
    if signum == signal.SIGINT:
        _status.own_sigints += 1
    if _signal.getsignal(signum) is _on_group_signal:
        _own.add(signum)
        handler, action = _replaced[signum]
        if signum == signal.SIGTERM or handler is None:
            signals.set_action(signum, action)  # That ends the process, even from native code.
        else:
            system.restart_calls(signum, False)


def _on_group_signal(signum: int, frame: Optional[FrameType]) -> None:
    stock_handler = _replaced[signum][0] if signum in _own else None
    if os.getpid() != _pid:  # Native code has forked this child, so no fork hook has run.
        _restore()
        os.kill(os.getpid(), signum)
    elif _status.order:
        _on_nudge(signum, frame)
    elif stock_handler is not None:
        _own.discard(signum)
        system.restart_calls(signum, True)
        stock_handler(signum, frame)
    elif _link is None:
        _early.append(signum)
    else:
        _report(_link, signum | control.CONFIRMED)


def _report(link: Link, byte: int) -> None:
    with suppress(OSError):
        link.control.send(bytes([byte]))


def _on_nudge(signum: int, frame: Optional[FrameType]) -> None:
    order = _status.order if os.getpid() == _pid else 0
    if not order:
        stock_handler = _replaced[signum][0]
        if stock_handler is not None:
            stock_handler(signum, frame)
    elif order != status.UNWIND:
        _signal.signal(order, _signal.SIG_DFL)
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
    for signum, (handler, action) in _replaced.items():
        if _signal.getsignal(signum) in (_on_group_signal, _on_nudge):
            # Going by way of SIG_IGN would discard a SIGTERM that is already pending.
            _signal.signal(signum, _signal.SIG_DFL if handler is None else handler)
            signals.set_action(signum, action)
    _after_fork()


def _before_finalization() -> None:
    """A spawned worker's interpreter puts back the default action of each handler as it exits."""
    if os.getpid() != _pid:
        return
    # From Python 3.13 the exit hooks would come after this, and their subprocesses would inherit
    # the ignored signals.
    stdlib.run_exit_hooks()
    for signum in system.GROUP:
        if _signal.getsignal(signum) is _on_group_signal:
            _signal.signal(signum, _signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
