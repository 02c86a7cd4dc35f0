"""A worker's signal handling: it obeys the main process, and reports all else to it."""

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import importlib
import os
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing import connection
from typing import Any, Dict, Tuple

from .._base import board, processes, shield, signals
from .._base.board import ORDER, STATE

ASK_STACK, ASK_UNWIND = b"s", b"u"

may_unwind = True  # until the loop is over
_link: Any = None
_row: Any = None
_pid = 0
_replaced: Dict[int, Any] = {}  # the handlers that a process would have here without workers
_published: Tuple[Any, ...] = ()
_stack_file = -1


class Leave(BaseException):
    """Unwinds a worker. Not an `Exception`, which datasets and torch would catch."""


def take_over(link: Any, row: Any) -> None:
    global _link, _row, _pid
    _link, _row, _pid = link, row, os.getpid()
    follow = "worker" in link.fixes
    signals.mask(signals.GROUP, block=follow)
    row[STATE] = board.GUARDED
    if not link.forked:
        with suppress(OSError):
            link.channel.send(b"\0")  # no signal: it wakes the keeper, to see that we have started
    if hasattr(os, "fork"):
        os.set_inheritable(link.channel.fileno(), False)  # spawn passes it inheritable
    if follow:
        # The main process does this too, for a spawned worker that is still importing.
        processes.kill_on_hangup(link.lifeline, _pid)
    sys.excepthook = _quiet(sys.excepthook)
    if hasattr(sys, "unraisablehook"):
        sys.unraisablehook = partial(_ask_again, sys.unraisablehook)
    _install_native_handlers(link)
    if follow:
        _follow_main(link)
    if signals.NUDGE:
        _replaced[signals.NUDGE] = signal.signal(signals.NUDGE, _on_nudge)
    _thread.start_new_thread(_help, (link, row, _thread.get_ident()))
    row[STATE] = board.INITIALIZING
    signals.mask((*signals.GROUP, *signals.existing("SIGURG")), block=False)


def step_down(link: Any, row: Any) -> None:
    # A spawned worker's interpreter puts back the default action of each handler as it exits.
    for signum in signals.GROUP:
        if signal.getsignal(signum) is _on_group_signal:
            signal.signal(signum, signal.SIG_IGN)
    with suppress(ValueError):
        signal.set_wakeup_fd(-1)
    row[STATE] = board.DONE


def publish(row: Any) -> None:
    """Say which signals are still ours, so that `kill` works even while we are in native code."""
    global _published
    handlers = tuple(map(_signal.getsignal, signals.GROUP))
    # Python 3.6 cannot stop a dataset's forked child from reporting its signals as ours.
    if handlers != _published and hasattr(os, "register_at_fork"):
        _published = handlers
        ours = (s for s, handler in zip(signals.GROUP, handlers) if handler is _on_group_signal)
        row[board.FOLLOWS] = sum(1 << signum for signum in ours)


def _install_native_handlers(link: Any) -> None:
    """Install the framework's now, and never again, so that ours and `worker_init_fn`'s win."""
    global _stack_file
    if link.stack_file:
        with suppress(OSError):
            _stack_file = os.open(link.stack_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.disable()  # or `enable` would not put its handlers in front again
    if link.layout.native_handlers:
        module, name = link.layout.native_handlers
        for signum in signals.GROUP:
            _replaced[signum] = signal.getsignal(signum)
        getattr(importlib.import_module(module), name)()
        setattr(sys.modules[module], name, lambda: None)
    if _stack_file >= 0:
        faulthandler.enable(_stack_file, all_threads=True)
        if signals.DUMP:
            faulthandler.register(signals.DUMP, _stack_file, all_threads=True)


def _follow_main(link: Any) -> None:
    for signum in signals.GROUP:
        # Not SIG_IGN unless the program has it so: the dataset's subprocesses would inherit that.
        handler = signal.SIG_IGN if signum in link.ignored else _on_group_signal
        _replaced[signum] = signal.signal(signum, handler)
        if hasattr(signal, "siginterrupt") and callable(handler):
            signal.siginterrupt(signum, False)  # native code in a sample must not see EINTR
    # This replaces asyncio's inherited descriptor, and reports even from inside native code.
    signal.set_wakeup_fd(link.channel.fileno())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_give_back)


def _give_back() -> None:
    """In a process that the dataset has forked."""
    if _link.channel.fileno() >= 0:
        previous = signal.set_wakeup_fd(-1)
        if previous != _link.channel.fileno():
            signal.set_wakeup_fd(previous)
        _link.channel.close()
    for signum, handler in _replaced.items():
        if signal.getsignal(signum) in (_on_group_signal, _on_nudge):
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)


def _on_group_signal(signum: int, frame: Any) -> None:
    if os.getpid() != _pid:  # a dataset's forked child, on Python 3.6
        _give_back()
        os.kill(os.getpid(), signum)
    elif _row[ORDER]:
        _on_nudge(signum, frame)
    else:
        with suppress(OSError):
            _link.channel.send(bytes([signum | board.CONFIRMED]))


def _on_nudge(signum: int, frame: Any) -> None:
    order = _row[ORDER]
    if not order or os.getpid() != _pid:
        return
    if order != board.UNWIND:
        signal.signal(order, signal.SIG_DFL)
        os.kill(_pid, order)
    # If this is a bad moment, the main process will ask again.
    elif _row[STATE] in (board.INITIALIZING, board.IDLE, board.LOADING) and _can_raise(frame):
        _row[STATE] = board.LEAVING
        raise Leave


def _can_raise(frame: Any) -> bool:
    """False inside a finalizer or weak reference's callback, which would print it and go on."""
    return may_unwind and not any(
        each.f_code.co_name in ("__del__", "cb")  # importlib's callback
        or each.f_globals.get("__name__") in ("weakref", "_weakrefset")
        for each, _ in traceback.walk_stack(frame)
    )


def _ask_again(unraisablehook: Any, lost: Any) -> None:
    """Leave has landed in a callback that `_can_raise` does not know."""
    if lost.exc_type is Leave:
        _row[STATE] = board.LOADING
    else:
        unraisablehook(lost)


def _help(link: Any, row: Any, main: int) -> None:
    """The helper thread. It sleeps until it is asked, or until the main process has gone."""
    signals.mask((*signals.GROUP, *signals.existing("SIGURG", "SIGALRM")), block=True)
    row[board.HELPER] = processes.thread_id()
    watched = [link.channel, link.lifeline] if "worker" in link.fixes else [link.channel]
    with suppress(OSError, ValueError):
        while link.lifeline not in connection.wait(watched):
            requests = link.channel.recv(64)
            if not requests:
                break
            if ASK_STACK in requests and _stack_file >= 0:
                # With the GIL in hand this is safe, and no system call of the sample's sees it.
                faulthandler.dump_traceback(_stack_file, all_threads=True)
                row[board.DUMPS] += 1
            if ASK_UNWIND in requests:
                shield.send_to_thread(main, signal.SIGINT)
    if "worker" in link.fixes and connection.wait([link.lifeline], 1):
        os._exit(1)


def _quiet(excepthook: Any) -> Any:
    """multiprocessing prints a traceback when we stop fetching a tensor halfway."""

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        module = trace and trace.tb_frame.f_globals.get("__name__")
        hung_up = isinstance(error, (OSError, EOFError))
        if not (hung_up and module == "multiprocessing.resource_sharer"):
            excepthook(kind, error, trace)

    return hook
