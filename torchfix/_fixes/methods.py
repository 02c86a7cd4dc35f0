"""The methods that we put on the framework's own iterator class, beneath any subclass.

Each passes straight through for an iterator that has no crew.
"""

import os
import sys
import weakref
from functools import wraps
from typing import Any, Callable, Dict, Sequence

from . import calls, drops, leaving, roster
from .crew import NOTHING, Crew

Bind = Callable[[Any], Callable[..., Any]]  # from an iterator to the method that ours replaces


class _Failed:
    """An error of `next()`, kept like a batch so that an interrupt cannot take its place."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def make(layout: Any, owner: Any) -> Dict[str, Any]:
    """Our methods for this class, by name."""
    factories = {
        "__next__": _next,
        layout.reset: _reset,
        layout.shutdown: _shutdown,
        **layout.overrides(_keeps_batch),
    }
    if getattr(owner, "next", None) is owner.__next__:  # until torch 1.12
        factories["next"] = _next
    made = {
        name: wraps(getattr(owner, name))(factory(_replaced(owner, name)))
        for name, factory in factories.items()
        if name and hasattr(owner, name)
    }
    for method in made.values():
        method._torchfix_wrapper = method.__code__  # type: ignore[attr-defined]
    finalizer = _finalizer(owner.__del__)
    return {**made, drops.ATTRIBUTE: finalizer, "__del__": drops.Finalizer(finalizer)}


def _replaced(owner: Any, name: str) -> Bind:
    if name in vars(owner):
        original = vars(owner)[name]
        return getattr(original, "__get__", lambda iterator: original)
    # Looked up at each call, because a profiler may patch the base class later.
    return lambda iterator: getattr(super(owner, iterator), name)


def _next(bind: Bind) -> Callable[[Any], Any]:
    def __next__(self: Any) -> Any:
        crew = outcome = None
        try:
            crew = self.__dict__.get("_torchfix")
            if crew is None:
                return bind(self)()
            if crew.kept is NOTHING:
                crew.shielded(crew, _advance, crew, self, bind)
            # The program's handlers are back. Until we have returned, `except` keeps the outcome.
            outcome = [crew.kept]
            crew.kept = NOTHING
            if type(outcome[0]) is not _Failed:
                leaving.end_interruption(crew)
                return outcome[0]
            raise outcome[0].error
        except BaseException as error:
            if "_torchfix" not in self.__dict__:
                raise
            del self
            if outcome and not (type(outcome[0]) is _Failed and outcome[0].error is error):
                crew.kept = outcome[0]  # type: ignore[union-attr]
            outcome = None
            if crew is not None and type(crew.kept) is _Failed:
                calls.tidy(crew.kept.error)
            calls.tidy(error, crew)
            raise error

    return __next__


def _advance(crew: Crew, iterator: Any, bind: Bind) -> None:
    try:
        loader = crew.redo_reset and crew.redo_reset()
        if loader is not None:
            getattr(iterator, crew.layout.reset)(loader)
        crew.kept = calls.attend(crew, bind(iterator))
    except Exception as error:
        crew.kept = _Failed(error)


def _keeps_batch(iterator: Any) -> bool:
    crew = vars(iterator).get("_torchfix")
    return crew is not None and crew.kept is not NOTHING


def _reset(bind: Bind) -> Callable[..., Any]:
    def reset(self: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        crew = vars(self).get("_torchfix")
        if crew is None or crew.building:
            return bind(self)(loader, *args, **kwargs)
        try:
            if crew.released_at is not None or crew.pid != os.getpid():
                return _restart(crew, self, loader)
            crew.shielded(crew, calls.attend, crew, _resume, crew, self, bind, loader, args, kwargs)
        except BaseException as error:
            del self, loader
            calls.tidy(error, crew)
            raise error

    return reset


def _resume(
    crew: Crew, iterator: Any, bind: Bind, loader: Any, args: Sequence[Any], kwargs: Any
) -> None:
    crew.kept, crew.redo_reset = NOTHING, weakref.ref(loader)
    # torch would take those of a reset that was cut short for its own, and ours for batches.
    while crew.acknowledgements > 0:
        getattr(iterator, crew.layout.data_queue).get()
    try:
        bind(iterator)(loader, *args, **kwargs)
    finally:
        if not crew.acknowledgements:
            crew.redo_reset = None


def _restart(crew: Crew, iterator: Any, loader: Any) -> None:
    """Give a persistent loader's iterator new workers, as its own have gone."""
    if crew.pid == os.getpid():
        leaving.stop(crew)
    iterator.__class__ = vars(type(iterator)).get("_torchfix_base", type(iterator))
    for name in [name for name in vars(iterator) if name.startswith("_torchfix")]:
        del vars(iterator)[name]
    crew.gate.__init__(iterator, *crew.layout.restart_arguments(loader))


def _shutdown(bind: Bind) -> Callable[..., Any]:
    getpid, is_finalizing = os.getpid, sys.is_finalizing  # at exit, globals may have gone

    def shut_down(self: Any, *args: Any, **kwargs: Any) -> Any:
        crew = self.__dict__.get("_torchfix")
        if crew is None:
            return bind(self)(*args, **kwargs)
        if crew.pid == getpid() and not is_finalizing():
            return crew.shielded(crew, _shut_down, crew, self, bind, args, kwargs)

    return shut_down


def _shut_down(crew: Crew, iterator: Any, bind: Bind, args: Sequence[Any], kwargs: Any) -> Any:
    """The framework's own shutdown keeps its books. Its first word to a queue or to the done event
    ends the workers, so its joins find nothing to wait for."""
    crew.unregister()
    if crew.layout.pids_flag:
        setattr(iterator, crew.layout.pids_flag, False)
    try:
        # With that fix off, only workers that we have already ended could have left a lock taken.
        if "shutdown" in crew.fixes or crew.released_at is None:
            return bind(iterator)(*args, **kwargs)
    finally:
        leaving.stop(crew)


def _finalizer(original: Any) -> Callable[[Any], None]:
    is_finalizing = sys.is_finalizing

    @wraps(original, updated=())
    def __del__(self: Any) -> None:
        if "_torchfix" in self.__dict__ and not is_finalizing():
            return drops.finalize(original.__get__(self))
        original.__get__(self)()

    __del__._torchfix_wrapper = __del__.__code__  # type: ignore[attr-defined]
    return __del__


def is_frameworks(method: Any, owner: Any) -> bool:
    """Whether this is the class's own method, under no wrapper but ours."""
    while vars(method).get("_torchfix_wrapper", NOTHING) is getattr(method, "__code__", None):
        method = method.__wrapped__
    return getattr(method, "__globals__", {}).get("__name__") == owner.__module__


def keep_for_running() -> None:
    """`disable()` has taken our methods off the class, so give each running iterator its own."""
    for crew in list(roster.built):
        iterator = crew.iterator and crew.iterator()
        if iterator is None or "_torchfix_base" in vars(type(iterator)):
            continue
        kind, gate = type(iterator), crew.gate
        ours = type(gate.__name__, (gate,), {"__module__": gate.__module__})
        for name, method in make(crew.layout, ours).items():
            setattr(ours, name, method)
        bases = (ours,) if kind is gate else (kind, ours)
        namespace = {"__module__": kind.__module__, "_torchfix_base": kind}
        iterator.__class__ = type(kind.__name__, bases, namespace)
