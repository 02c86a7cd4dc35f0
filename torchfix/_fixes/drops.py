"""Release a crew when the program drops what owns it."""

import sys
from typing import Any, Generator

from .._base import shield
from . import roster
from .crew import Crew


def release_when_dropped(owner: Any, crew: Crew) -> None:
    """Release the crew when `owner` goes, in a way that cannot swallow a Ctrl-C.

    A handler can raise on entry to a `__del__`, before any `try`. A suspended generator is already
    inside its `try` when it is closed. It comes last in the dictionary, so the crew's processes and
    threads, which have finalizers of their own, are freed inside that `try` too.
    """
    guard = _until_dropped([crew])
    next(guard)
    attributes = {name: value for name, value in vars(owner).items() if name != "_torchfix_guard"}
    attributes["__del__"] = crew.release  # for programs that call it by hand
    attributes["_torchfix_guard"] = guard
    object.__setattr__(owner, "__dict__", attributes)


def _until_dropped(held: Any) -> Generator[None, None, None]:
    try:
        try:
            yield
        except GeneratorExit:
            if not sys.is_finalizing():
                shield.run(None, _drop, held)
    except BaseException as error:
        _drop(held, hurry=isinstance(error, KeyboardInterrupt))
        shield.raise_soon(error)


def _drop(held: Any, hurry: bool = False) -> None:
    if held:
        held[0].release(hurry=hurry or roster.is_interrupt(sys.exc_info()[1]))
        held.clear()
