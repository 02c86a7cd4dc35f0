"""One call from the program into a loader: its signals, its errors and its traceback."""

import os
from _thread import get_ident
from contextlib import suppress
from inspect import CO_GENERATOR
from typing import Any, Callable, Optional

from .._base import clock, shield
from . import stall
from .crew import Crew, Ended, Preempted

_OURS = tuple(f"torchfix._{name}" for name in ("base", "channel", "fixes", "adapters", "patching"))
_LIBRARIES = (*_OURS, "torch.utils.data.", "torch._utils", "torchdata.", "mxnet.gluon.data.")
_TORN = (
    "This DataLoader iterator cannot go on: KeyboardInterrupt had to be raised in the middle of "
    "its bookkeeping, as its sampler or a worker's start would not return. Call iter() on the "
    "loader again."
)


def attend(crew: Crew, function: Callable[..., Any], *args: Any) -> Any:
    """Call into the framework, with the keeper watching."""
    if crew.error or crew.pid != os.getpid():
        raise crew.failure()
    outer = crew.call
    crew.call, crew.waited, crew.waited_since_sigterm = (get_ident(), clock.now()), 0.0, 0.0
    try:
        return function(*args)
    except Preempted as error:
        tidy(error)
        failure: Optional[BaseException] = stall.on_sigterm(crew)
        crew.interrupted = True  # so that leaving the loop does not wait for the stuck worker
    except BaseException as error:
        crew.call = outer
        if isinstance(error, KeyboardInterrupt):
            note_interrupt(crew)
            stall.on_ctrl_c(crew)
            # Going on would silently lose a batch. After any other exception stock does just that.
            if shield.has_torn(error):
                crew.release(_TORN)
                raise
        # torch's own checks can trip over a crew that has just ended. The cause is the news.
        tripped = crew.error and isinstance(error, (AssertionError, RuntimeError, ValueError))
        if not tripped and not isinstance(error, Ended):
            if crew.layout.is_timeout(error):
                stall.on_timeout(crew, error)
            raise
        tidy(error)
        failure = None
    finally:
        crew.call = outer
    try:
        raise failure or crew.failure()
    finally:
        del failure  # or it would hold its own traceback, through this frame


def note_interrupt(crew: Crew) -> None:
    crew.interrupted, crew.interrupted_at = True, clock.now()


def tidy(error: BaseException, crew: Optional[Crew] = None) -> None:
    """Empty the libraries' frames, so that a kept traceback does not keep the iterator.

    Follow this with `raise error`: before Python 3.11, a bare `raise` brings the old frames back.
    """
    if crew is not None and isinstance(error, KeyboardInterrupt):
        note_interrupt(crew)
    shown, program_ran = None, False
    trace = error.__traceback__
    while trace is not None:
        module = _module(trace.tb_frame)
        if shown is None and not module.startswith(_OURS):
            shown = trace
        program_ran |= not module.startswith(_LIBRARIES)
        trace = trace.tb_next
    link: Optional[BaseException] = error
    for _ in range(8):  # a chain can be a loop
        if link is not None:
            _clear(link.__traceback__)
            link = link.__cause__ or link.__context__
    # For a Ctrl-C, the libraries' frames say nothing. A slow sampler's frames do.
    plain_ctrl_c = isinstance(error, KeyboardInterrupt) and not program_ran
    error.__traceback__ = None if plain_ctrl_c else shown


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def _clear(trace: Any) -> None:
    while trace is not None:
        frame, trace = trace.tb_frame, trace.tb_next
        # Its callers too: those that returned normally are in no traceback, but it holds them.
        with suppress(RuntimeError):  # from here up they are still running
            while frame is not None and _module(frame).startswith(_LIBRARIES):
                caller = frame.f_back
                if not frame.f_code.co_flags & CO_GENERATOR:  # clearing that would close it
                    frame.clear()
                    frame.f_locals  # noqa: B018 - refreshes the copy that a tracer has made
                frame = caller
