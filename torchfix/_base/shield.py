"""Hold back the program's signal handlers while the main thread does something fragile.

A handler can raise between any two bytecodes. Inside `run`, a relay stands in for each handler and
only notes the signal. The handler runs at the next safe point (`wait`), when `run` ends, or after
`PATIENCE`, whichever comes first. It runs at once where a sampler may be waiting to catch its
exception. Relays never outlast `run`: frameworks save and restore handlers, and asyncio and trio
look for Python's default one.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds 10 µs of enum lookups a call
import _thread
import os
import signal
import sys
import threading
import time
from functools import partial
from operator import itemgetter
from typing import Any, Callable, Dict, List, Optional, Tuple, TypeVar

from . import clock, frames, signals

T = TypeVar("T")
PATIENCE = 0.25
_WATCHED = (signals.GROUP + signals.existing("SIGALRM", "SIGBREAK"))[::-1]  # SIGINT comes last
_SIGINT = int(signal.SIGINT)
_sigaction = signals.libc and signals.libc.sigaction
_raise = signals.libc and signals.libc["raise"]
# The words of a `struct sigaction` that hold its handler, mask and flags, on any platform.
_essence = itemgetter(0, 1, 17, 33)
_plain: Any = None  # those words as `signal.signal` leaves them

# Only the main thread changes any of this.
_owners: List[object] = []  # one for each `run` under way, outermost first
# Each signal that had a handler at the latest `run`, and whether that was Python's own for SIGINT.
# Keeping the handlers would keep the program's objects, and its files open at exit.
_seen: Dict[int, bool] = {}
_swapped: List["_Relay"] = []  # the relays that are in place now
_pending: Dict[int, Callable[..., Any]] = {}
_timer: Optional["_Timer"] = None
_safe = False
_former: Dict[int, Tuple[bool, float]] = {}  # earlier entries of `_seen`, and when they went
_owed: List[BaseException] = []  # what `raise_soon` has yet to raise
_torn_by = 0  # the id of the exception that a handler has last raised outside a safe point


def run(owner: object, function: Callable[..., T], *args: Any) -> T:
    """Call `function`, shielded. `owner` stands for the state that it keeps whole."""
    global _torn_by
    if _thread.get_ident() != threading.main_thread().ident:
        return function(*args)
    depth = len(_owners)
    try:
        _owners.append(owner)
        if not depth:
            _torn_by = 0
            _swap()
        return function(*args)
    finally:
        try:
            _leave(depth)
        finally:
            # A handler that was already back in place may have cut that short.
            if len(_owners) > depth or _pending:
                _leave(depth)


def wait(owner: object, block: Callable[..., T], *args: Any) -> T:
    """Call `block` at a point where an exception leaves `owner` whole, so handlers run at once."""
    global _safe
    # A loader inside another's sampler waits in the middle of the outer one's bookkeeping.
    if not _owners or _owners.count(owner) < len(_owners) or not on_main_thread():
        return block(*args)
    try:
        _safe = True
        if _pending:
            _interrupt(sys._getframe())
        return block(*args)
    finally:
        _safe = False


def hand_over(owner: object, heir: object) -> None:
    if _owners and _owners[-1] is owner:
        _owners[-1] = heir


def has_torn(error: BaseException) -> bool:
    """Whether a handler has raised this inside the current `run`, outside a safe point."""
    return bool(_owners) and id(error) == _torn_by


def on_main_thread() -> bool:
    return _thread.get_ident() == threading.main_thread().ident


def is_handled(signum: int) -> bool:
    """Whether the program handles or ignores this signal. Any thread may ask."""
    return _recent_handler(signum) is not None or not signals.has_default_action(signum)


def has_handler(signum: int) -> bool:
    """For a signal that `is_handled`: whether the program does more than ignore it."""
    return _recent_handler(signum) is not None or not signals.is_ignored(signum)


def ctrl_c_raises() -> bool:
    """Whether a SIGINT that came just now meant `KeyboardInterrupt`. Any thread may ask."""
    handler = _signal.getsignal(_SIGINT)
    if not callable(handler):
        return bool(_recent_handler(_SIGINT))
    if isinstance(handler, _Relay):
        handler = handler.handler
    return handler is signal.default_int_handler


def _recent_handler(signum: int) -> Optional[bool]:
    """A program often takes its handler down on a signal, before a worker tells us of that signal.

    Some restore the default for a second one. Lightning and ipykernel go on to ignore SIGINT.
    """
    entry, until = _former.get(signum, (None, 0.0))
    return _seen.get(signum, entry if clock.now() - until < 1 else None)


def runs_handler(frame: Any) -> bool:
    """Whether this frame is the one from which we call the program's handlers."""
    return frame.f_code is _deliver.__code__


def forget() -> None:
    """For a child that was forked inside `run`."""
    global _safe, _timer
    _pending.clear()
    _owed.clear()
    _safe, _timer = False, None
    _restore()
    _owners.clear()


class _Relay:
    def __init__(self, signum: int, handler: Any) -> None:
        self.signum, self.handler = signum, handler
        self.action, self.is_special = signals.new_action(), False

    def install(self, handler: Any) -> None:
        global _plain
        _signal.signal(self.signum, handler)
        if self.is_special:
            # That has overwritten a native handler in front of Python's (polars,
            # `faulthandler.register`), or the flags that asyncio sets. Put them back.
            replaced = signals.new_action()
            _sigaction(self.signum, self.action, replaced)
            _plain = _plain or _essence(replaced)

    def __call__(self, signum: int, frame: Any) -> None:
        global _timer
        if not _owners:  # someone (pdb) saved this relay, and has put it back
            if callable(self.handler):
                self.handler(signum, frame)
            return
        if not (_timer and _timer.has_sent(signum)) and callable(self.handler):
            _pending[signum] = self.handler
        overdue = _timer is not None and _timer.due <= clock.now()
        if _safe or overdue or frames.program_may_catch(frame, signum, below=run.__code__):
            _interrupt(frame)
        elif _timer is None:
            _timer = _Timer()


class _Timer:
    """Breaks into the main thread after `PATIENCE`, as its sampler may block for ever."""

    def __init__(self) -> None:
        self.due = clock.now() + PATIENCE
        self._signum, self._sent = _SIGINT, False
        if signals.NUDGE and signals.has_default_action(signals.NUDGE):
            # Not the same signal again: asyncio would count it, through its wake-up descriptor.
            self._signum = int(signals.NUDGE)
            _swapped.append(_Relay(self._signum, _signal.SIG_DFL))
            _signal.signal(self._signum, _swapped[-1])
        self._over, self._firing = _thread.allocate_lock(), _thread.allocate_lock()
        self._over.acquire()
        self._cancelled = False
        if any(relay.signum == self._signum for relay in _swapped):
            _start_thread(self._run, _thread.get_ident())

    def _run(self, main: int) -> None:
        if not self._over.acquire(True, PATIENCE):
            with self._firing:
                # A second signal can make a timer while the first one's is being made. Only one
                # of them is kept, and the other's SIGINT would be taken for a Ctrl-C.
                if _timer is self and not self._cancelled:
                    self._sent = True
                    send_to_thread(main, self._signum)

    def has_sent(self, signum: int) -> bool:
        sent, self._sent = self._sent and signum == self._signum, False
        return sent

    def cancel(self) -> None:
        if not self._cancelled:
            self._cancelled, self.due = True, float("inf")
            with self._firing:  # a signal that is on its way must still find its relay
                self._over.release()


def send_to_thread(ident: int, signum: int) -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(ident, signum)
    else:
        _thread.interrupt_main()


def _start_thread(function: Callable[..., None], *args: Any) -> None:
    try:
        _thread.start_new_thread(function, args)  # `threading` takes locks that we may interrupt
    except RuntimeError:  # the interpreter is shutting down
        pass


def _swap() -> None:
    global _seen
    seen = {}
    for signum in _WATCHED:
        handler = _signal.getsignal(signum)
        if callable(handler):
            relay = _Relay(signum, handler.handler if type(handler) is _Relay else handler)
            seen[signum] = relay.handler is signal.default_int_handler
            if _sigaction:
                _sigaction(signum, None, relay.action)
                relay.is_special = _essence(relay.action) != _plain
            _swapped.append(relay)
            relay.install(relay)
    if seen != _seen:
        _former.update({signum: (entry, clock.now()) for signum, entry in _seen.items()})
        _seen = seen


def _restore() -> None:
    while _swapped:
        relay = _swapped[-1]
        current = _signal.getsignal(relay.signum)
        if current is relay or current is relay.handler:
            relay.install(relay.handler)
        _swapped.remove(relay)


def _stand_down() -> None:
    global _timer
    if _timer is not None:
        _timer.cancel()
    _restore()
    while _timer is not None:  # a signal came meanwhile, to a relay that was still in place
        timer, _timer = _timer, None
        timer.cancel()
        _restore()


def _leave(depth: int) -> None:
    if depth:
        del _owners[depth:]
        return
    if _timer is None:
        _restore()
    if _timer is not None:
        _stand_down()
    _owners.clear()
    if _pending:
        _deliver(sys._getframe())


def _interrupt(frame: Any) -> None:
    """Run the handlers from inside `run`, and show them the program's own signal set-up."""
    global _safe, _torn_by
    safe, _safe, owners = _safe, False, _owners[:]
    try:
        try:
            _leave_for_handlers(frame)
        finally:
            _owners[:] = owners
            _restore()
            _swap()
    except BaseException as error:
        _torn_by = 0 if safe else id(error)
        raise
    _safe = safe
    if safe and _pending:
        _interrupt(frame)


def _leave_for_handlers(frame: Any) -> None:
    _stand_down()
    _owners.clear()
    _deliver(frame)


def _deliver(frame: Any) -> None:
    if _pending:
        signum = next(iter(_pending))
        handler = _pending.pop(signum)
        try:
            handler(signum, frame)
        finally:
            _deliver(frame)


def raise_soon(error: BaseException) -> None:
    """Raise what a finalizer has caught from a handler, once no finalizer is running.

    The object's last finalizer says when, with a `reminder`. A thread does if there is none.
    """

    def deliver(signum: int, frame: Any) -> None:
        if frames.in_finalizer(frame):
            return _start_thread(send, _thread.get_ident(), signum, 0.001)
        _signal.signal(signum, _signal.SIG_DFL)
        _owed.clear()
        raise error

    sleep = time.sleep  # Python 3.6 can start the thread after it has cleared this module

    def send(main: int, signum: int, delay: float) -> None:
        sleep(delay)
        send_to_thread(main, signum)

    # The frames would keep the dying object, and the context is the finalizer's GeneratorExit.
    error.__traceback__ = error.__context__ = None
    if _owed:
        return  # two interrupts in quick succession merge, as signals do
    if signals.NUDGE and signals.has_default_action(signals.NUDGE):
        _signal.signal(signals.NUDGE, _Relay(signals.NUDGE, deliver))
        _owed.append(error)
        _start_thread(send, _thread.get_ident(), signals.NUDGE, PATIENCE)
    elif isinstance(error, KeyboardInterrupt):
        _start_thread(send, _thread.get_ident(), _SIGINT, 0.001)
    else:
        raise error


def reminder() -> object:
    """For a finalizer to return. Freeing it signals this thread, with no bytecode run meanwhile.

    So what `raise_soon` owes is raised at the program's next line.
    """
    if not (_owed and signals.libc and on_main_thread()):
        return None
    return type("Reminder", (), {"__del__": staticmethod(partial(_raise, signals.NUDGE))})()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: forget() if _owners else None)
