"""Release a crew when the program drops what owns it."""

import sys
from typing import Any, Generator, Optional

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


def _until_dropped(held: Any) -> Generator[None, None, Any]:
    # A handler can raise before the shield is up, or as it comes down. A loop would have a gap
    # between its rounds, so there is one `try` for each of two signals in quick succession.
    # Each branch returns where it is: Python 3.11 puts a shared exit outside every `try`.
    try:
        try:
            try:
                yield
            except GeneratorExit:
                return sys.is_finalizing() or shield.run(None, _drop, held, None)
        except BaseException as error:
            return shield.run(None, _drop, held, error)
    except BaseException as error:
        return _drop(held, error)


def _drop(held: Any, caught: Optional[BaseException]) -> None:
    if caught is not None:
        shield.raise_soon(caught, outside=_until_dropped.__code__)
    if held:
        held[0].release(hurry=roster.is_interrupt(sys.exc_info()[1]))
        held.clear()
