"""The methods that we put on the framework's own iterator class, beneath any subclass.

Each of them passes straight through for an iterator that has no workers of ours.
"""

import os
import sys
import weakref
from typing import Any, Callable, Dict, List, Optional, Sequence

from .._base.layout import Layout
from .._base.patch import Site
from . import calls, stopping
from .replacement import Again
from .state import ATTRIBUTE, NOTHING, IteratorState, running, state_of

_FORMER_CLASS = "_torchfix_base"


class _Failed:
    """An error of `next()`, kept like a batch so that an interrupt cannot take its place."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def next_batch(site: Site) -> object:
    def __next__(self: object) -> object:
        state: Optional[IteratorState] = None
        outcome: List[object] = []
        try:
            state = self.__dict__.get(ATTRIBUTE)
            if state is None:
                return site.bind(self)()
            if state.kept is NOTHING:
                calls.deferring(state.group, _advance, state, self, site)
            # The program's handlers are back. Until we have returned, `except` keeps the outcome.
            outcome = [state.kept]
            state.kept = NOTHING
            if type(outcome[0]) is not _Failed:
                stopping.restore_grace(state.group)
                return outcome[0]
            raise outcome[0].error
        except BaseException as error:
            if ATTRIBUTE not in self.__dict__:
                raise
            del self
            if state is not None:
                if outcome and not (type(outcome[0]) is _Failed and outcome[0].error is error):
                    state.kept = outcome[0]
                if type(state.kept) is _Failed:
                    calls.strip_frames(state.kept.error)
            outcome = []
            calls.strip_frames(error, state.group if state else None)
            raise error

    # Until torch 1.12, `next` is a second name for `__next__`.
    is_next = getattr(site.owner, site.name) is site.owner.__next__ or site.name == "__next__"
    return site.method(__next__) if is_next else None


def _advance(state: IteratorState, iterator: object, site: Site) -> None:
    try:
        loader = state.redo_reset and state.redo_reset()
        if loader is not None and site.layout.reset:
            getattr(iterator, site.layout.reset)(loader)
        state.kept = calls.attend(state.group, _next, state, site.bind(iterator))
        state.group.count_batch()
    except Exception as error:
        state.kept = _Failed(error)


def _next(state: IteratorState, original: Callable[[], object]) -> object:
    while True:
        try:
            if state.group.lost and state.places:  # Its error comes even if a batch is ready.
                state.places.attend()
            return original()
        except Again as again:
            again.__traceback__ = None  # One of its frames holds it, and another the iterator.


def reset(site: Site) -> object:
    def _reset(self: object, loader: object, *args: Any, **kwargs: Any) -> object:
        state = state_of(self)
        if state is None or state.group.lifecycle.is_starting:
            return site.bind(self)(loader, *args, **kwargs)
        group = state.group
        try:
            has_ended = group.lifecycle.is_stop_requested or group.is_inherited
            if has_ended or (state.places and state.places.has_gap()):
                _restart(state, self, loader)
            else:
                calls.deferring(
                    group, calls.attend, group, _resume, state, self, site, loader, args, kwargs
                )
        except BaseException as error:
            del self, loader
            calls.strip_frames(error, group)
            raise error
        return None

    return site.method(_reset)


def _resume(
    state: IteratorState,
    iterator: object,
    site: Site,
    loader: object,
    args: Sequence[Any],
    kwargs: Dict[str, Any],
) -> None:
    state.kept, state.redo_reset = NOTHING, weakref.ref(loader)
    # torch would take the acknowledgements of a reset that was cut short for those of this one.
    while state.group.traffic.acknowledgements > 0:
        getattr(iterator, site.layout.data_queue).get()
    try:
        site.bind(iterator)(loader, *args, **kwargs)
    finally:
        if not state.group.traffic.acknowledgements:
            state.redo_reset = None


def _restart(state: IteratorState, iterator: object, loader: object) -> None:
    """Give a persistent loader's iterator new workers, as its own have gone, or some have."""
    if not state.group.is_inherited:
        stopping.stop(state.supervisor)
    iterator.__class__ = vars(type(iterator)).get(_FORMER_CLASS, type(iterator))
    for name in [name for name in vars(iterator) if name.startswith(ATTRIBUTE)]:
        del vars(iterator)[name]
    arguments = state.group.config.layout.restart_arguments(loader)
    state.gate.__init__(iterator, *arguments)  # type: ignore[misc]


def shutdown(site: Site) -> object:
    # At exit, this module's globals may have gone before the iterator does.
    attribute, getpid, is_finalizing = ATTRIBUTE, os.getpid, sys.is_finalizing

    def shut_down(self: object, *args: Any, **kwargs: Any) -> object:
        state: Optional[IteratorState] = self.__dict__.get(attribute)
        if state is None:
            return site.bind(self)(*args, **kwargs)
        if state.group.pid != getpid() or is_finalizing():
            return None
        return calls.deferring(state.group, _shut_down, state, self, site, args, kwargs)

    return site.method(shut_down)


def _shut_down(
    state: IteratorState, iterator: object, site: Site, args: Sequence[Any], kwargs: Dict[str, Any]
) -> object:
    """The framework's own shutdown runs, to update its own state. Its first use of a queue or of
    the done event ends the workers, so its joins find nothing to wait for."""
    group = state.group
    group.unregister_pids()
    if site.layout.pids_flag:
        setattr(iterator, site.layout.pids_flag, False)
    try:
        # With that fix off, it could hang on a lock that was held by a worker that we have ended.
        if group.config.fixes.shutdown or not group.lifecycle.is_stop_requested:
            return site.bind(iterator)(*args, **kwargs)
        return None
    finally:
        stopping.stop(state.supervisor)


def keep_for_running(make_methods: Callable[[Layout, type], Dict[str, object]]) -> None:
    """`disable()` has taken our methods off the class, so give each running iterator its own."""
    for state in list(running):
        iterator = state.iterator()
        if iterator is None or _FORMER_CLASS in vars(type(iterator)):
            continue
        kind, gate = type(iterator), state.gate
        ours = type(gate.__name__, (gate,), {"__module__": gate.__module__})
        for name, method in make_methods(state.group.config.layout, ours).items():
            setattr(ours, name, method)
        bases = (ours,) if kind is gate else (kind, ours)
        namespace = {"__module__": kind.__module__, _FORMER_CLASS: kind}
        iterator.__class__ = type(kind.__name__, bases, namespace)
