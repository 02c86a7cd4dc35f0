"""The one loop in which the program's thread waits for a worker, and the errors that end it."""

import time
from functools import partial
from queue import Empty
from typing import Callable, Optional

from .._base import clock
from .._base.deferral import deferral, on_main_thread
from .._base.prelude import prelude
from .._base.settings import DEFAULT_GRACE
from .._channel import control, status
from .._group.group import Call, WorkerGroup
from .._group.handle import WorkerHandle
from .._reports import events, log
from .._supervisor.escalation import TO_ANSWER

# A signal that comes just before a system call, or to another thread, does not end that call. So a
# wait is cut into slices of this length.
_SLICE = 0.25
_TO_REPORT = 2.0  # the longest that a SIGTERM waits for the supervisor's report


class Ended(BaseException):
    """Comes out of a wait when a stop is requested. torch would replace an `Exception`."""


class Preempted(BaseException):
    """Comes out of a wait that has gone on for too long after a handled SIGTERM."""


def wait(group: WorkerGroup, ready: Callable[[float], object], timeout: Optional[float]) -> None:
    """Call `ready(seconds)` until it is truthy. Signal handlers may raise from here."""
    call = group.call or Call()  # A subclass may wait outside any call of ours.
    try:
        call.is_waiting = True
        _wait(group, call, ready, timeout)
    finally:
        call.is_waiting = False


def _wait(
    group: WorkerGroup, call: Call, ready: Callable[[float], object], timeout: Optional[float]
) -> None:
    waited, is_extended = 0.0, False
    while True:
        check(group)
        seconds = _SLICE if timeout is None else max(0.0, min(_SLICE, timeout - waited))
        start = clock.now()
        if call.waited and call is group.call:
            _watch_sigterm(group, call)
        if deferral.wait(group, ready, seconds):
            if call.waited:
                stop_watching_sigterm()
            return
        # Any more than that was a pause: Ctrl-Z, a debugger, or the program's own handler.
        spent = min(clock.now() - start, seconds + 0.05)
        waited += spent
        call.waited += spent
        # After Empty, torch would find a fresh death before the supervisor has explained it.
        if timeout is not None and waited >= timeout and not _has_lost_worker(group):
            if is_extended or not timeout or not deferral.wait(group, _is_late_in_transit, group):
                raise Empty
            timeout, is_extended = timeout + max(timeout, DEFAULT_GRACE), True
        if call is group.call and group.lifecycle.counts_since_sigterm(call.began_at, start):
            call.waited_since_sigterm += spent
            if call.waited_since_sigterm >= 2 * (group.config.grace or DEFAULT_GRACE):
                raise Preempted
        group.supervisor_wakeup.wake()  # A dead worker's forked child can hide the death from it.


def _watch_sigterm(group: WorkerGroup, call: Call) -> None:
    """This lasts beyond one `wait`, because torch ends that and begins another every 5 s."""
    if events.is_long(group, call.waited) and on_main_thread():
        prelude.arm(partial(_await_report, group, call))


def stop_watching_sigterm() -> None:
    if prelude.run is not None and on_main_thread():
        prelude.disarm()


def _await_report(group: WorkerGroup, call: Call) -> None:
    """A second SIGTERM, such as the one that torchrun passes on, joins this wait."""
    if not group.is_inherited:  # Another thread may have forked while the main one waited.
        call.sigterm_at = call.sigterm_at or clock.now()
        group.supervisor_wakeup.wake()
        while not call.has_sigterm_report and clock.now() < call.sigterm_at + _TO_REPORT:
            time.sleep(0.005)
        log.flush()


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
    return RuntimeError(group.lifecycle.error or "This DataLoader iterator has been shut down.")


def _has_lost_worker(group: WorkerGroup) -> bool:
    serving = (worker for worker in group.workers if worker.number not in group.traffic.retired)
    return group.config.fixes.dead_worker and any(worker.has_exited() for worker in serving)


def _is_late_in_transit(group: WorkerGroup) -> bool:
    """Whether a time-out must be put off, once. A stuck worker or pin thread must still trip it."""
    return not group.pin.is_busy() and any(
        group.batches_in_transit(worker) > 0 or _holds_up_fetch(group, worker)
        for worker in group.workers
    )


def _holds_up_fetch(group: WorkerGroup, worker: WorkerHandle) -> bool:
    """Whether stock torch would still be fetching our last batch from this worker.

    That fetch waits for the worker's GIL, and `timeout=` does not count it. So on stock a sample
    that holds the GIL can outlast the time-out, and programs that work rely on that.
    """
    words, taken = worker.status, group.traffic.taken_at_receipt[worker.number]
    if words.state != status.LOADING or words.taken != taken:
        return False
    answered, deadline = words.pings, clock.now() + TO_ANSWER
    worker.ask(control.PING)
    while words.pings == answered and clock.now() < deadline:
        time.sleep(0.001)
    return words.pings == answered
