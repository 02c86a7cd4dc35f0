"""Defer the program's signal handlers while the main thread is inside a loader.

Runs on the main thread, where Python runs all handlers. Other threads only ask it questions.

Python runs a handler between any two bytecodes. Suppose that it raises KeyboardInterrupt after
torch has taken a batch off its queue, and before torch has counted it. A program that catches the
interrupt and calls `next()` again then waits for ever, for a batch that has already come.

The invariant: inside `run`, a handler runs only where its exception leaves the loader usable, and
outside `run`, every handler is the program's own.

So `run` puts a relay in the place of each handler, and the relay only notes the signal. The handler
runs at the next safe point (`wait`), or when `run` ends. There are two exceptions, because the
program's sampler runs in here too. It may block for ever, so after `MAX_DELAY` a handler is
*forced*: it runs wherever the thread is. The sampler may also expect the handler's exception, as
from an alarm, and then gets it at once.

Two simpler designs fail. Blocking the signals only sends them to another thread, and Python still
runs the handler on this one. Leaving the relays in place breaks frameworks that save and restore
handlers, and asyncio and trio, which look for Python's default one.

What still fails:

- A handler can raise after `next()` has returned and before the program has stored the batch. That
  batch is lost, as it is with `num_workers=0`.
- Only the handlers of `_WATCHED` are deferred. An exception from another one can land in torch's
  bookkeeping, as on stock.
- A forced KeyboardInterrupt ends that iterator. Any other forced exception costs a batch, as on
  stock.
"""

import _signal  # The `signal` module would add 10 µs of enum lookups to each call.
import _thread
import os
import signal
import sys
import threading
import time
from functools import partial
from operator import itemgetter
from types import FrameType
from typing import Callable, Dict, List, Optional, TypeVar

from .._base import clock, frames, signals, system
from .._base.signals import Handler

T = TypeVar("T")
# The seconds for which a handler can be put off. Bookkeeping takes microseconds, and a person
# notices a Ctrl-C that takes much longer than this.
MAX_DELAY = 0.25
# The signals whose handlers programs have raise: the job's, and the alarm of a time limit.
_WATCHED = (system.GROUP + signals.existing("SIGALRM"))[::-1]
_SIGINT = int(signal.SIGINT)
# Two actions that mean the same can differ in the rest of glibc's 128-byte mask, which it leaves
# unset. So we compare only the handler, the mask's first word, and the flags. Those are in word 17
# on 64-bit Linux, in word 33 on 32-bit Linux, and on macOS they share word 1 with the mask.
_comparable = itemgetter(signals.HANDLER, signals.MASK, signals.FLAGS, 33)


def on_main_thread() -> bool:
    return _thread.get_ident() == threading.main_thread().ident


class Deferral:
    """Only the main thread changes this. On other threads, `run` and `wait` are plain calls."""

    def __init__(self) -> None:
        self._owners: List[object] = []  # one for each `run` under way, outermost first
        self._relays: List[_Relay] = []  # those that are in place now
        self._pending: Dict[int, Handler] = {}
        self._timer: Optional[_Timer] = None
        self._is_safe = False
        self._raised_id = 0  # of the last exception that a handler raised outside a safe point
        self._postponed: List[BaseException] = []  # what `raise_soon` has yet to raise
        self._own_sigint_until = 0.0  # when the program last had its own handler, plus a second
        # This is called with the owner when a SIGTERM ends a wait, before its handler can exit.
        self.before_sigterm: Callable[[object], None] = lambda owner: None

    def run(self, owner: object, function: Callable[..., T], *args: object) -> T:
        """Call `function` with handlers deferred. `owner` stands for the state to keep whole."""
        if _thread.get_ident() != threading.main_thread().ident:
            return function(*args)
        depth = len(self._owners)
        try:
            self._owners.append(owner)
            if not depth:
                self._raised_id = 0
                self._install_relays()
            return function(*args)
        finally:
            try:
                self._leave(depth)
            finally:
                # A handler that was already back in place may have cut the first attempt short.
                if len(self._owners) > depth or self._pending:
                    self._leave(depth)

    def wait(self, owner: object, block: Callable[..., T], *args: object) -> T:
        """Call `block` where an exception leaves `owner` whole, so that handlers run at once."""
        owners = self._owners
        # A loader inside another's sampler waits in the middle of the outer one's bookkeeping.
        if not owners or owners.count(owner) < len(owners) or not on_main_thread():
            return block(*args)
        try:
            self._is_safe = True
            if self._pending:
                self._interrupt(sys._getframe())
            return block(*args)
        finally:
            self._is_safe = False

    def run_pending(self, owner: object) -> None:
        """A safe point that does not wait."""
        self.wait(owner, lambda: None)

    def replace_owner(self, owner: object, heir: object) -> None:
        """Name an owner that did not exist yet when `run` began."""
        if self._owners and self._owners[-1] is owner:
            self._owners[-1] = heir

    def was_forced(self, error: BaseException) -> bool:
        """Whether a handler has raised this inside the current `run`, outside a safe point."""
        return bool(self._owners) and id(error) == self._raised_id

    def note_harmless(self, owner: object) -> None:
        """A forced exception has left this owner whole, as one from `wait` does."""
        if on_main_thread() and self._owners.count(owner) == len(self._owners):
            self._raised_id = 0

    def forget(self) -> None:
        """Called in a forked child, which may never return from `run`."""
        self._pending.clear()
        self._postponed.clear()
        self._is_safe, self._timer = False, None
        self._remove_relays()
        self._owners.clear()

    # What the program does with signals. Any thread may ask.

    def ctrl_c_raises(self) -> bool:
        """Whether a SIGINT that came just now meant `KeyboardInterrupt`.

        The handler may have changed since. Lightning and ipykernel go on to ignore the signal, and
        a program that stops gently puts Python's own back for a second Ctrl-C. So a handler of the
        program's still counts for a second after we last saw it.
        """
        handler = _signal.getsignal(_SIGINT)
        handler = handler.handler if isinstance(handler, _Relay) else handler
        is_programs = callable(handler) and handler is not signal.default_int_handler
        return not is_programs and clock.now() > self._own_sigint_until

    def runs_handler(self, file: str, function: str) -> bool:
        """Whether this function is the one from which we call the program's handlers."""
        code = Deferral._deliver.__code__
        return (file, function) == (code.co_filename, code.co_name)

    # Exceptions from finalizers, which Python would print and drop.

    def raise_soon(self, error: BaseException) -> None:
        """Raise what a finalizer has caught from a handler, once no finalizer is running.

        Python prints and drops an exception that leaves `__del__`, so a Ctrl-C that lands while a
        loop is left would be lost. We raise it again from a handler for the wake signal. The
        object's last finalizer sends that, with `signal_when_freed`, or else a thread does.
        """

        def deliver(signum: int, frame: Optional[FrameType]) -> None:
            if frames.in_finalizer(frame):
                return _start_thread(send, _thread.get_ident(), signum, 0.001)
            _signal.signal(signum, _signal.SIG_DFL)
            self._postponed.clear()
            raise error

        sleep = time.sleep  # Python 3.6 can start the thread after it has cleared this module.

        def send(main: int, signum: int, delay: float) -> None:
            sleep(delay)
            system.send_to_thread(main, signum)

        # The frames would keep the dying object, and the context is the finalizer's GeneratorExit.
        error.__traceback__ = error.__context__ = None
        if self._postponed:
            return  # Two interrupts in quick succession merge, as signals do.
        if system.has_default_action(system.WAKE_SIGNAL):
            _signal.signal(system.WAKE_SIGNAL, _Relay(system.WAKE_SIGNAL, deliver))
            self._postponed.append(error)
            _start_thread(send, _thread.get_ident(), system.WAKE_SIGNAL, MAX_DELAY)
        elif isinstance(error, KeyboardInterrupt):
            _start_thread(send, _thread.get_ident(), _SIGINT, 0.001)
        else:
            raise error

    def signal_when_freed(self) -> object:
        """An object for a finalizer to return. Freeing it signals this thread and runs no bytecode,
        so what `raise_soon` has put off is raised at the program's next line."""
        if not (self._postponed and on_main_thread()):
            return None
        send = partial(system.libc["raise"], system.WAKE_SIGNAL)
        return type("Reminder", (), {"__del__": staticmethod(send)})()

    # Relays.

    def _on_signal(
        self, handler: Optional[Handler], signum: int, frame: Optional[FrameType]
    ) -> None:
        """What each relay does: note the signal, and then run its handler now or see that it runs
        soon."""
        if not self._owners:  # pdb saves a relay, and puts it back after `run` has ended.
            if handler is not None:
                handler(signum, frame)
            return
        if not (self._timer and self._timer.has_sent(signum)) and handler is not None:
            self._pending[signum] = handler
        is_overdue = self._timer is not None and self._timer.due <= clock.now()
        is_due = self._is_safe or is_overdue or system.cannot_resume(frame, signum)
        if is_due or frames.may_catch(frame, signum, Deferral.run.__code__):
            self._interrupt(frame)
        elif self._timer is None:
            self._timer = self._start_timer()

    def _start_timer(self) -> "_Timer":
        timer = _Timer(_SIGINT)
        if system.has_default_action(system.WAKE_SIGNAL):
            # asyncio would count a second SIGINT, which it sees on its wake-up descriptor.
            timer = _Timer(system.WAKE_SIGNAL)
            self._relays.append(_Relay(timer.signum, None))
            _signal.signal(timer.signum, self._relays[-1])
        if any(relay.signum == timer.signum for relay in self._relays):
            # A second signal can make a timer while the first one's is being made. Only one of them
            # is kept, and the other must not fire, as its SIGINT would be taken for a Ctrl-C.
            _start_thread(timer.run, _thread.get_ident(), lambda: self._timer is timer)
        return timer

    def _install_relays(self) -> None:
        for signum in _WATCHED:
            handler = _signal.getsignal(signum)
            if callable(handler):
                relay = _Relay(signum, handler.handler if type(handler) is _Relay else handler)
                if signum == _SIGINT:
                    is_own = relay.handler is not signal.default_int_handler
                    until = min(self._own_sigint_until, clock.now() + 1)
                    self._own_sigint_until = float("inf") if is_own else until
                system.sigaction(signum, None, relay.action)
                relay.is_special = _comparable(relay.action) != _Relay.plain_action
                self._relays.append(relay)
                relay.install(relay)

    def _remove_relays(self) -> None:
        while self._relays:
            relay = self._relays[-1]
            current = _signal.getsignal(relay.signum)
            original = _signal.SIG_DFL if relay.handler is None else relay.handler
            if current is relay or current is original:
                relay.install(original)
            self._relays.remove(relay)

    def _remove_relays_and_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._remove_relays()
        # A signal may have come meanwhile to a relay that was still in place, and made a new timer.
        while self._timer is not None:
            timer, self._timer = self._timer, None
            timer.cancel()
            self._remove_relays()

    def _leave(self, depth: int) -> None:
        if depth:
            del self._owners[depth:]
            return
        self._remove_relays_and_timer()
        self._owners.clear()
        if self._pending:
            self._deliver(sys._getframe())

    def _interrupt(self, frame: Optional[FrameType]) -> None:
        """Run the handlers from inside `run`, and show them the program's own signal set-up."""
        is_safe, self._is_safe, owners = self._is_safe, False, self._owners[:]
        try:
            try:
                if is_safe and system.TERM in self._pending:
                    self.before_sigterm(owners[-1])
                self._remove_relays_and_timer()
                self._owners.clear()
                self._deliver(frame)
            finally:
                self._owners[:] = owners
                self._remove_relays()
                self._install_relays()
        except BaseException as error:
            self._raised_id = 0 if is_safe else id(error)
            raise
        self._is_safe = is_safe
        if is_safe and self._pending:
            self._interrupt(frame)

    def _deliver(self, frame: Optional[FrameType]) -> None:
        """Run each pending handler, also if an earlier one raises."""
        if self._pending:
            signum = next(iter(self._pending))
            handler = self._pending.pop(signum)
            try:
                handler(signum, frame)
            finally:
                self._deliver(frame)


class _Relay:
    """Stands in for one handler, or for the default action if that is None."""

    plain_action: object = None  # the `_comparable` part of an action as `signal.signal` leaves it

    def __init__(self, signum: int, handler: Optional[Handler]) -> None:
        self.signum, self.handler = signum, handler
        self.action, self.is_special = signals.Action(), False

    def __call__(self, signum: int, frame: Optional[FrameType]) -> None:
        deferral._on_signal(self.handler, signum, frame)

    def install(self, handler: object) -> None:
        _signal.signal(self.signum, handler)
        if self.is_special:
            # That has overwritten a native handler in front of Python's (polars,
            # `faulthandler.register`), or the flags that asyncio sets. Put them back.
            replaced = signals.Action()
            system.sigaction(self.signum, self.action, replaced)
            _Relay.plain_action = _Relay.plain_action or _comparable(replaced)


class _Timer:
    """Signals the main thread after `MAX_DELAY`, so that a relay gets to run the handlers."""

    def __init__(self, signum: int) -> None:
        self.signum, self.due = signum, clock.now() + MAX_DELAY
        self._has_sent = self._is_cancelled = False
        self._over, self._firing = _thread.allocate_lock(), _thread.allocate_lock()
        self._over.acquire()

    def run(self, main: int, is_wanted: Callable[[], bool]) -> None:
        if not self._over.acquire(True, MAX_DELAY):
            with self._firing:
                if is_wanted() and not self._is_cancelled:
                    self._has_sent = True
                    system.send_to_thread(main, self.signum)

    def has_sent(self, signum: int) -> bool:
        has_sent, self._has_sent = self._has_sent and signum == self.signum, False
        return has_sent

    def cancel(self) -> None:
        if not self._is_cancelled:
            self._is_cancelled, self.due = True, float("inf")
            with self._firing:  # A signal that is on its way must still find its relay.
                self._over.release()


def _start_thread(function: Callable[..., None], *args: object) -> None:
    try:
        _thread.start_new_thread(function, args)  # `threading` takes locks that we may interrupt.
    except RuntimeError:  # The interpreter is shutting down.
        pass


deferral = Deferral()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: deferral.forget() if deferral._owners else None)
