"""The one loop in which the program's thread waits for a worker, and the errors that end it."""

from queue import Empty
from typing import Callable, Optional

from .._base import clock
from .._base.deferral import deferral, on_main_thread
from .._base.settings import DEFAULT_GRACE
from .._channel import failures
from .._group.group import Call, WorkerGroup
from .._reports import events, log

# A signal that comes just before a system call, or to another thread, does not end that call. So a
# wait is cut into slices of this length.
_SLICE = 0.25


class Ended(BaseException):
    """Comes out of a wait when a stop is requested. torch would replace an `Exception`."""


class Preempted(BaseException):
    """Comes out of a wait that has gone on for too long after a handled SIGTERM."""


class Vacancy(BaseException):
    """Comes out of a read or a wait while the group has a vacancy. See `replacement`."""


class Bypass(BaseException):
    """Carries an exception past torch, which would replace it and give a dead worker up."""


def wait(group: WorkerGroup, ready: Callable[[float], object], timeout: Optional[float]) -> None:
    """Call `ready(seconds)` until it is truthy. Signal handlers may raise from here."""
    call = group.call or Call()  # A subclass may wait outside any call of ours.
    try:
        call.is_waiting = group.header.awaits_workers = True
        _wait(group, call, ready, timeout)
    finally:
        call.is_waiting = group.header.awaits_workers = False


def _wait(
    group: WorkerGroup, call: Call, ready: Callable[[float], object], timeout: Optional[float]
) -> None:
    waited, is_extended = 0.0, False
    while True:
        check(group)
        seconds = _SLICE if timeout is None else max(0.0, min(_SLICE, timeout - waited))
        start = clock.now()
        is_ready, elapsed = deferral.wait(group, ready, seconds), clock.now() - start
        # Any more than that was a pause: Ctrl-Z, a debugger, or the program's own handler.
        spent = min(elapsed, seconds + 0.05)
        call.paused += elapsed - spent
        if is_ready:
            return
        waited += spent
        call.waited += spent
        # After Empty, torch would find a fresh death before the supervisor has explained it.
        if timeout is not None and waited >= timeout and not _has_lost_worker(group):
            if is_extended or not timeout or not _is_late_in_transit(group):
                raise Empty
            timeout, is_extended = timeout + max(timeout, DEFAULT_GRACE), True
        if call is group.call and group.lifecycle.counts_since_sigterm(call.began_at, start):
            call.waited_since_sigterm += spent
            if call.waited_since_sigterm >= 2 * (group.config.grace or DEFAULT_GRACE):
                raise Preempted
        group.supervisor_wakeup.wake()  # A dead worker's forked child can hide the death from it.


def _report_sigterm(owner: object) -> None:
    if isinstance(owner, WorkerGroup):
        events.on_sigterm(owner)
        log.flush()


deferral.before_sigterm = _report_sigterm


def safe_point(group: WorkerGroup) -> None:
    """Let deferred signal handlers run, and raise if a stop has been requested."""
    wait(group, lambda seconds: True, None)


def check(group: WorkerGroup) -> None:
    if group.lifecycle.is_stop_requested:
        # Only `calls.attend` can turn Ended into an error, and a subclass may go around it.
        raise Ended if group.call else failure(group)


def failure(group: WorkerGroup) -> BaseException:
    """Why this group serves no more batches."""
    if group.is_inherited:
        return RuntimeError(
            f"This DataLoader iterator belongs to process {group.pid}, and this is a fork of "
            "it. Call iter() on the loader to get workers of this process's own."
        )
    if group.lifecycle.is_exiting and not on_main_thread():
        return SystemExit()  # This ends a daemon thread without a traceback.
    text = group.lifecycle.error or "This DataLoader iterator has been shut down."
    return failures.rebuild(group.lifecycle.error_kind, text)


def _has_lost_worker(group: WorkerGroup) -> bool:
    serving = (w for w in group.workers if w.number not in group.traffic.retired and not w.loss)
    return group.config.fixes.dead_worker and any(worker.has_exited() for worker in serving)


def _is_late_in_transit(group: WorkerGroup) -> bool:
    """Whether a time-out must be put off, once. A stuck worker or pin thread must still trip it."""
    return not group.pin.is_busy() and any(group.batches_in_transit(w) > 0 for w in group.workers)
