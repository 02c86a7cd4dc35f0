"""The caller's wait for released workers, when a loop is left and when the process exits."""

import sys
from typing import FrozenSet, Optional, Sequence

from .._base import shield
from . import stall
from .crew import Crew

_SLICE = 0.025  # between chances for a signal handler to run


def stop(crew: Crew) -> None:
    """End this crew's workers, and return when they have gone."""
    shield.run(crew, stop_all, [crew], crew)


def stop_all(crews: Sequence[Crew], owner: object) -> None:
    """An exception from a signal handler ends the grace, and a second one ends all clean-up."""
    current = interrupts()
    for crew in crews:
        crew.release(hurry=not current <= crew.past_interrupts)
    try:
        _join(crews, owner)
    except BaseException:
        for crew in crews:
            crew.release(hurry=True)
        try:
            _join(crews, owner)
        except BaseException:
            for crew in crews:
                crew.abort()
            _join(crews, owner)
            raise
        raise
    finally:
        for crew in crews:
            stall.on_cut_short(crew)


def _join(crews: Sequence[Crew], owner: object) -> None:
    for crew in crews:
        # Not `join` at the safe point: an exception inside it can mark a live thread as ended.
        while crew.keeper.can_be_joined() and not crew.keeper.join(_SLICE):
            shield.wait(owner, int)


def interrupts() -> FrozenSet[int]:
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


def end_interruption(crew: Crew) -> None:
    """The loader has begun or handed out a batch, so no earlier Ctrl-C costs it its grace."""
    crew.interrupted, crew.past_interrupts = False, interrupts()
