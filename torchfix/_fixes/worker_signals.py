"""A worker's signal handling: it obeys the main process, and reports all else to it.

We take only the signals that a job gets as a whole. A handler of the dataset's own stays, a signal
that the worker sends to itself acts as on stock, and a process that it starts gets stock's set-up.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import importlib
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing import util
from typing import Any, Callable, Dict, Iterable, List, Optional, Set, Tuple

from .._base import board, frames, signals, wakeup
from .._base.board import ORDER, STATE
from . import own_signals

may_unwind = True  # until the loop is over
_link: Any = None
_row: Any = None
_pid = 0
_replaced: Dict[int, Tuple[Any, Any]] = {}  # stock's handler in Python, and its native action
_published: Tuple[Any, ...] = ()
_early: List[int] = []  # signals that came before there was a link to report them on
_own: Set[int] = set()  # signals that this process is sending to itself
_forking = threading.local()


class Leave(KeyboardInterrupt):
    """Unwinds a worker. Torch's loop returns on it, and datasets clean up as for a Ctrl-C."""


def begin(
    unblock: Iterable[int],
    senders: Optional[List[str]] = None,
    is_datasets: Optional[Callable[[Any], bool]] = None,
) -> None:
    """Put our handlers in, and unblock what the main process has blocked to start this one.

    A spawned worker does this before it imports the program, whose subprocesses would otherwise
    inherit the blocked signals.
    """
    global _pid
    if not _pid:
        signals.at_fork(_before_fork, _after_fork, _give_back)
        atexit.register(_before_finalization)
        own_signals.watch(senders or own_signals.find(), _announce)
    _pid = os.getpid()
    for signum in signals.GROUP:
        handler = _signal.getsignal(signum)
        # Ignoring a signal is inherited by subprocesses. A native handler is faulthandler's, say.
        stays = not (callable(handler) or signals.has_default_action(signum))
        stays |= is_datasets is not None and is_datasets(getattr(handler, "__self__", None))
        if signum == signal.SIGTERM or not stays:  # stock replaces any handler for SIGTERM
            _replace(signum, _on_group_signal)
    signals.mask(unblock, block=False)


def connect(link: Any, row: Any) -> None:
    """From here on signals are reported, and a handler that is installed is the dataset's."""
    global _link, _row
    _link, _row = link, row
    if "worker" in link.fixes:
        # This replaces asyncio's inherited descriptor, and reports even from inside native code.
        wakeup.report_to(link.control)
        begin(link.unblock, link.senders, link.layout.is_dataset if link.forked else None)
        for signum in _early:
            _report(signum if signum == signal.SIGINT else signum | board.CONFIRMED)


def take_over(link: Any) -> None:
    """Install the framework's handlers now, and never again, so that `worker_init_fn`'s win."""
    global _pid
    _pid = os.getpid()
    if link.layout.native_handlers:
        module, name = link.layout.native_handlers
        getattr(importlib.import_module(module), name)()
        if "worker" in link.fixes:
            _replace(signal.SIGTERM, _on_group_signal)
        setattr(sys.modules[module], name, lambda: None)
    nudge = signals.NUDGE
    if nudge and (callable(_signal.getsignal(nudge)) or signals.has_default_action(nudge)):
        _replace(nudge, _on_nudge)
    if hasattr(sys, "unraisablehook"):
        sys.unraisablehook = partial(_ask_again, sys.unraisablehook)


def _replace(signum: int, ours: Any) -> None:
    action = signals.get_action(signum)
    handler = _signal.signal(signum, ours)
    if handler is not ours:
        _replaced[signum] = handler, action
    elif not signals.same_handler(action, signals.get_action(signum)):
        _replaced[signum] = _replaced[signum][0], action  # a native one had gone in front of ours
    if ours is _on_group_signal:
        signals.restart_calls(signum, True)  # native code in a sample must not see EINTR


def publish(row: Any) -> None:
    """Say which signals are still ours, so that `kill` works even while we are in native code."""
    global _published
    handlers = tuple(map(_signal.getsignal, signals.GROUP))
    if handlers != _published:
        _published = handlers
        ours = (s for s, handler in zip(signals.GROUP, handlers) if handler is _on_group_signal)
        row[board.FOLLOWS] = sum(1 << signum for signum in ours)


def _announce(signum: int) -> None:
    """This process is about to send itself that signal."""
    if os.getpid() != _pid or signum not in signals.GROUP:
        return
    if signum == signal.SIGINT and _row is not None:
        _row[board.OWN_SIGINTS] += 1
    if _signal.getsignal(signum) is _on_group_signal:
        _own.add(signum)
        handler, action = _replaced[signum]
        if signum == signal.SIGTERM or not callable(handler):
            signals.set_action(signum, action)  # it ends the process, also from native code
        else:
            signals.restart_calls(signum, False)


def _on_group_signal(signum: int, frame: Any) -> None:
    if os.getpid() != _pid:  # a child that was forked behind Python's back
        _give_back()
        os.kill(os.getpid(), signum)
    elif _row is not None and _row[ORDER]:
        _on_nudge(signum, frame)
    elif signum in _own and callable(_replaced[signum][0]):
        _own.discard(signum)
        signals.restart_calls(signum, True)
        _replaced[signum][0](signum, frame)
    elif _link is None:
        _early.append(signum)
    else:
        _report(signum | board.CONFIRMED)


def _report(byte: int) -> None:
    with suppress(OSError):
        _link.control.send(bytes([byte]))


def _on_nudge(signum: int, frame: Any) -> None:
    order = _row[ORDER] if os.getpid() == _pid else 0
    if not order:
        if callable(_replaced[signum][0]):
            _replaced[signum][0](signum, frame)
    elif order != board.UNWIND:
        _signal.signal(order, _signal.SIG_DFL)
        os.kill(_pid, order)
    # If this is a bad moment, the main process will ask again.
    elif may_unwind and _row[STATE] in (board.INITIALIZING, board.IDLE, board.LOADING):
        if not frames.in_finalizer(frame):
            _row[STATE] = board.LEAVING
            raise Leave


def _ask_again(unraisablehook: Any, lost: Any) -> None:
    """Leave has landed in a callback that `in_finalizer` does not know."""
    if lost.exc_type is Leave:
        _row[STATE] = board.LOADING
    else:
        unraisablehook(lost)


def _before_fork() -> None:
    # Python would drop a signal that reaches the new child before `_give_back` has run, and
    # report it as the worker's.
    _forking.blocked = signals.unblocked(signals.GROUP)
    signals.mask(_forking.blocked, block=True)


def _after_fork() -> None:
    signals.mask(vars(_forking).pop("blocked", ()), block=False)


def _give_back() -> None:
    """In a process that the dataset has forked."""
    if _link is not None and _link.control.fileno() >= 0:
        previous = signal.set_wakeup_fd(-1)
        if previous != _link.control.fileno():
            signal.set_wakeup_fd(previous)
        _link.control.close()
    for signum, (handler, action) in _replaced.items():
        if _signal.getsignal(signum) in (_on_group_signal, _on_nudge):
            # Never by way of SIG_IGN, which would discard a SIGTERM that is already pending.
            _signal.signal(signum, handler if callable(handler) else _signal.SIG_DFL)
            signals.set_action(signum, action)
    _after_fork()


def _before_finalization() -> None:
    """A spawned worker's interpreter puts back the default action of each handler as it exits."""
    if os.getpid() != _pid:
        return
    # From Python 3.13 the exit hooks would come after this, and their subprocesses would inherit
    # the ignored signals.
    util._exit_function()  # type: ignore[attr-defined]
    for signum in signals.GROUP:
        if _signal.getsignal(signum) is _on_group_signal:
            _signal.signal(signum, _signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
