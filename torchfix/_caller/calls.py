"""One call from the program into a loader: its signals, its errors and its traceback."""

from contextlib import suppress
from inspect import CO_GENERATOR
from types import FrameType, TracebackType
from typing import Callable, Optional, TypeVar

from .._base import frames, received
from .._base.deferral import deferral, on_main_thread
from .._group.group import Call, WorkerGroup
from .._reports import events, log
from . import waiting
from .waiting import Bypass, Ended, Preempted

T = TypeVar("T")
_FRAMEWORKS = ("torch.utils.data.", "torch._utils", "torchdata.", "mxnet.gluon.data.")
_CUT_SHORT = (
    "This DataLoader iterator cannot go on: KeyboardInterrupt had to be raised in the middle of "
    "its bookkeeping, as its sampler or a worker's start would not return. Call iter() on the "
    "loader again."
)


def deferring(group: WorkerGroup, function: Callable[..., T], *args: object) -> T:
    """Call it with the program's signal handlers deferred, if that fix is on."""
    if group.config.fixes.interrupts:
        return deferral.run(group, function, *args)
    return function(*args)


def attend(group: WorkerGroup, function: Callable[..., T], *args: object) -> T:
    """Call into the framework while the supervisor times the call, and explain what it raises."""
    if group.lifecycle.error or group.is_inherited:
        raise waiting.failure(group)
    if on_main_thread():  # An event loop may have taken the wake-up descriptor since the last call.
        received.update()
    outer, call = group.call, Call()
    group.call, group.header.waiting_since = call, call.began_at
    try:
        result = function(*args)
        if call.has_stall_report:
            events.on_recovery(call)
        return result
    except Preempted as error:
        strip_frames(error)
        failure: Optional[BaseException] = events.sigterm_error(group, call.waited_since_sigterm)
        group.lifecycle.preempt()  # Leaving the loop must not wait for the stuck worker.
    except Bypass as carrier:
        failure = carrier.args[0]
        if failure and group.config.layout.is_timeout(failure):
            events.on_last_try(group, failure, call.waited)
    except BaseException as error:
        group.call = outer
        if isinstance(error, StopIteration) and call.has_stall_report:
            events.on_recovery(call)
        if isinstance(error, KeyboardInterrupt):
            group.lifecycle.interrupt()
            events.on_ctrl_c(group, call.waited)
            # Going on would silently lose a batch. After any other exception, stock does just that.
            if deferral.has_forced(error):
                group.request_stop(_CUT_SHORT)
                raise
        # torch's own checks can fail on a group that has just ended. The program needs the cause.
        is_effect = isinstance(error, (AssertionError, RuntimeError, ValueError))
        if not (group.lifecycle.error and is_effect) and not isinstance(error, Ended):
            if group.config.layout.is_timeout(error):
                events.on_timeout(group, error, call.waited)
            log.flush()  # The program may read the log next, or print a traceback.
            raise
        strip_frames(error)
        failure = None
    finally:
        group.call, group.header.waiting_since = outer, outer.began_at if outer else 0
        if outer is None:
            group.count_wait(call)
    try:
        log.flush()
        raise failure or waiting.failure(group)
    finally:
        del failure  # Otherwise it would hold its own traceback, through this frame.


def strip_frames(error: BaseException, group: Optional[WorkerGroup] = None) -> None:
    """Empty our frames and the framework's, so that a kept traceback does not keep the iterator.

    Follow this with `raise error`. Before Python 3.11, a bare `raise` brings the old frames back.
    """
    if group is not None and isinstance(error, KeyboardInterrupt):
        group.lifecycle.interrupt()
    shown, has_program_run = None, False
    trace = error.__traceback__
    while trace is not None:
        if shown is None and not frames.is_ours(trace.tb_frame.f_code.co_filename):
            shown = trace
        has_program_run |= not _is_library(trace.tb_frame)
        trace = trace.tb_next
    link: Optional[BaseException] = error
    for _ in range(8):  # A chain of exceptions can be a loop.
        if link is not None:
            _clear(link.__traceback__)
            link = link.__cause__ or link.__context__
    # For a Ctrl-C, the libraries' frames say nothing, but a slow sampler's frames do.
    is_plain_ctrl_c = isinstance(error, KeyboardInterrupt) and not has_program_run
    error.__traceback__ = None if is_plain_ctrl_c else shown


def _is_library(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_FRAMEWORKS) or frames.is_ours(frame.f_code.co_filename)


def _clear(trace: Optional[TracebackType]) -> None:
    while trace is not None:
        frame: Optional[FrameType] = trace.tb_frame
        trace = trace.tb_next
        # A frame also holds its callers, even those that have returned and are in no traceback.
        with suppress(RuntimeError):  # From here up, the frames are still running.
            while frame is not None and _is_library(frame):
                caller = frame.f_back
                if not frame.f_code.co_flags & CO_GENERATOR:  # Clearing would close a generator.
                    frame.clear()
                    frame.f_locals  # noqa: B018 - This refreshes the copy that a tracer has made.
                frame = caller
