"""The caller's wait for workers to go, when a loop is left and when the process exits."""

import sys
from typing import FrozenSet, Optional, Sequence

from .._base import received
from .._base.deferral import deferral
from .._group.group import WorkerGroup
from .._reports import log
from .._supervisor.supervisor import Supervisor

_SLICE = 0.025  # the time between chances for a signal handler to run


def stop(supervisor: Supervisor) -> None:
    """End these workers, and return when they have gone."""
    deferral.run(supervisor.group, stop_all, [supervisor], supervisor.group)


def stop_all(supervisors: Sequence[Supervisor], owner: object) -> None:
    """An exception from a signal handler ends the grace, and a second one ends all clean-up."""
    groups, current = [supervisor.group for supervisor in supervisors], _interrupts()
    for group in groups:
        group.request_stop(hurry=not current <= group.lifecycle.past_interrupts)
    try:
        _join(supervisors, owner)
    except BaseException:
        for group in groups:
            group.request_stop(hurry=True)
        try:
            _join(supervisors, owner)
        except BaseException:
            for group in groups:
                group.lifecycle.abort()
                group.request_stop()
            _join(supervisors, owner)
            raise
        raise
    finally:
        received.update()
        log.flush()


def restore_grace(group: WorkerGroup) -> None:
    """The loader has begun or has handed out a batch, so no earlier Ctrl-C hurries its stop."""
    group.lifecycle.resume(_interrupts())


def _join(supervisors: Sequence[Supervisor], owner: object) -> None:
    for supervisor in supervisors:
        # Handlers must not run inside `join`, where an exception can mark a live thread as ended.
        while supervisor.can_be_joined() and not supervisor.join(_SLICE):
            deferral.wait(owner, int)


def _interrupts() -> FrozenSet[int]:
    """The id of each KeyboardInterrupt that this thread is handling, or that went uncaught.

    Keeping the exceptions themselves would keep their frames, and so the iterator.
    """
    error: Optional[BaseException]
    seen = {}
    for error in (sys.exc_info()[1], getattr(sys, "last_value", None)):
        while error is not None and id(error) not in seen:
            seen[id(error)] = isinstance(error, KeyboardInterrupt)
            error = error.__context__
    return frozenset(filter(seen.get, seen))
