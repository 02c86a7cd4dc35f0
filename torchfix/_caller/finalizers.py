"""Stop the workers when the program drops their iterator, and never swallow a Ctrl-C meanwhile.

A signal handler can raise on entry to a `__del__`, before any `try`, and Python then prints and
drops the exception. So the work is done by closing a suspended generator, the guard, which is
already inside its `try`.
"""

import sys
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any, Callable, Generator, List, Optional

from .._base.deferral import deferral
from .._base.patch import Site, is_frameworks
from .._supervisor.supervisor import Supervisor
from . import state, stopping

_DEL, _GUARD = "_torchfix_del", "_torchfix_guard"
_Guard = Generator[None, None, object]


class Finalizer(property):
    """A `__del__` that calls the object's `_torchfix_del`, with no bytecode on the way there."""

    def __init__(self, site: Site) -> None:
        super().__init__(attrgetter(_DEL))
        self._default = default(site)
        update_wrapper(self, self._default, updated=())

    def __call__(self, owner: object) -> None:
        """A subclass or a monkey-patch calls it on the class."""
        self._default(owner)


def default(site: Site) -> Callable[..., object]:
    """The class's `_torchfix_del`, for an iterator that has no guard under that name."""
    # At exit, this module's globals may have gone before the iterator does.
    original, attribute, is_finalizing = site.owner.__del__, state.ATTRIBUTE, sys.is_finalizing

    def __del__(self: object) -> None:
        if attribute in self.__dict__ and not is_finalizing():
            return _run_deferring(original.__get__(self))
        original.__get__(self)()

    return Site(site.layout, site.owner, "__del__").method(__del__)


def _run_deferring(original: Callable[[], None]) -> None:
    try:
        deferral.run(None, original)
    except Exception:
        raise
    except BaseException as error:
        deferral.raise_soon(error)


def can_skip_del(kind: Any, gate: Any, shutdown: str) -> bool:
    """Whether the `__del__` of this kind of iterator would run no code of the program's."""
    return all(
        getattr(kind, name) is getattr(gate, name) and is_frameworks(getattr(gate, name), gate)
        for name in (shutdown, _DEL)
    ) and (kind.__del__ is gate.__del__ and type(kind.__del__) is Finalizer)


def stop_when_dropped(owner: object, supervisor: Supervisor, instead_of_del: bool) -> None:
    former = vars(owner)
    attributes = {name: value for name, value in former.items() if name not in (_DEL, _GUARD)}
    if instead_of_del:
        attributes[_DEL] = _guard([supervisor], is_last=False).close
    # This guard comes last in the dictionary. So the processes, threads and queues, which have
    # finalizers of their own, are freed inside its `try` too.
    held = [supervisor, state.state_of(owner), *supervisor.group.queues]
    attributes[_GUARD] = _guard(held, is_last=True)
    object.__setattr__(owner, "__dict__", attributes)
    former.clear()  # Free-threaded Python keeps a replaced dictionary until its next collection.


def _guard(held: List[object], is_last: bool) -> _Guard:
    guard = _until_dropped(partial(_drop, held, is_last), sys.is_finalizing)
    next(guard)
    return guard


def _until_dropped(
    drop: Callable[[Optional[BaseException]], object], is_too_late: Callable[[], bool]
) -> _Guard:
    # A handler can raise just before handlers are deferred, or just after. A loop would have a gap
    # between its rounds, so there is one `try` for each of two signals in quick succession.
    # Each branch returns where it is, because Python 3.11 puts a shared exit outside every `try`.
    try:
        try:
            try:
                yield
            except GeneratorExit:
                # At exit the workers have gone, and this module's globals may have gone too.
                return is_too_late() or deferral.run(None, drop, None)
        except BaseException as error:
            return deferral.run(None, drop, error)
    except BaseException as error:
        return drop(error)
    return None


def _drop(held: List[object], is_last: bool, caught: Optional[BaseException]) -> object:
    if caught is not None:
        deferral.raise_soon(caught)
    if held and isinstance(held[0], Supervisor) and not held[0].group.is_inherited:
        stopping.stop_all([held[0]], None)
    held.clear()
    # An exception that is raised any earlier could land in the closing of the sampler's generator.
    return deferral.reminder() if is_last else None
