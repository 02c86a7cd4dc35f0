"""End a crew when the program drops what owns it, in a way that cannot swallow a Ctrl-C.

A handler can raise on entry to a `__del__`, before any `try`, and Python then prints and drops the
exception. A suspended generator is already inside its `try` when it is closed.
"""

import os
import sys
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any, Callable, Generator, List, Optional

from .._base import shield
from . import leaving
from .crew import Crew

ATTRIBUTE = "_torchfix_del"


class Finalizer(property):
    """A `__del__` that calls the object's `_torchfix_del`, with no bytecode on the way there."""

    def __init__(self, default: Callable[[Any], None]) -> None:
        super().__init__(attrgetter(ATTRIBUTE))
        self._default = default
        update_wrapper(self, default, updated=())  # type: ignore[arg-type]

    def __call__(self, owner: object) -> None:
        """For a subclass or a monkey-patch that calls it on the class."""
        self._default(owner)


def stop_when_dropped(owner: Any, crew: Crew, instead_of_del: bool) -> None:
    attributes = {k: v for k, v in vars(owner).items() if k not in (ATTRIBUTE, "_torchfix_guard")}
    if instead_of_del:
        attributes[ATTRIBUTE] = _guard([crew], is_last=False).close
    # This one comes last in the dictionary, so the crew's processes, threads and queues, which
    # have finalizers of their own, are freed inside its `try` too.
    attributes["_torchfix_guard"] = _guard([crew, *crew.parts], is_last=True)
    object.__setattr__(owner, "__dict__", attributes)


def finalize(original: Callable[[], None]) -> None:
    """Run the framework's own `__del__`, for an iterator whose shutdown the program extends."""
    try:
        shield.run(None, original)
    except Exception:
        raise
    except BaseException as error:
        shield.raise_soon(error)


def _guard(held: List[Any], is_last: bool) -> Generator[None, None, object]:
    guard = _until_dropped(partial(_drop, held, is_last), sys.is_finalizing)
    next(guard)
    return guard


def _until_dropped(drop: Any, too_late: Callable[[], bool]) -> Generator[None, None, object]:
    # A handler can raise before the shield is up, or as it comes down. A loop would have a gap
    # between its rounds, so there is one `try` for each of two signals in quick succession.
    # Each branch returns where it is: Python 3.11 puts a shared exit outside every `try`.
    try:
        try:
            try:
                yield
            except GeneratorExit:
                # At exit the workers have gone, and this module's globals may have gone too.
                return too_late() or shield.run(None, drop, None)
        except BaseException as error:
            return shield.run(None, drop, error)
    except BaseException as error:
        return drop(error)
    return None


def _drop(held: List[Any], is_last: bool, caught: Optional[BaseException]) -> object:
    if caught is not None:
        shield.raise_soon(caught)
    if held and held[0].pid == os.getpid():
        leaving.stop_all(held[:1], None)
    held.clear()
    # Raised any earlier, it could land in the closing of the sampler's generator.
    return shield.reminder() if is_last else None
