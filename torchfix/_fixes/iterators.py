"""The iterator that the program gets: the framework's own, with a thin subclass over it.

Only iterators with workers get that subclass. So none of this runs for `num_workers=0`, and
`disable()` leaves running iterators as they began.
"""

import os
import sys
import weakref
from typing import Any, Dict, Sequence

from .._adapters.layout import code_of
from .._base import settings as base_settings
from .._base import shield
from . import calls, context, drops, pool, roster, seams
from .crew import NOTHING, Crew


class _Failed:
    """An error of `next()`, kept like a batch so that an interrupt cannot take its place."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def build(layout: Any, module: Any, iterator: Any, init: Any, args: Any, kwargs: Any) -> None:
    """Run the framework's constructor `init` with a context of ours."""
    settings = base_settings.read()
    if "pin_loop" not in settings.fixes and layout.pins(args, kwargs):
        settings.fixes -= {"shutdown", "dead_worker"}  # only torch's shutdown stops torch's loop

    def construct(args: Any, kwargs: Any) -> None:
        init.__get__(iterator)(*args, **kwargs)

    def run() -> None:
        roster.forget_inherited()
        real, by_setting = context.choose(layout, module, layout.loader(args, kwargs), settings)
        outer, roster.local.context = roster.local.context, None
        try:
            if real is None:
                _give_back(iterator)
            elif layout.pooled:
                roster.local.context = pool.Maker(layout, settings, real, by_setting, iterator)
            else:
                size = layout.worker_count(args, kwargs)
                ours = context.begin(layout, settings, size, real, by_setting, iterator)
                iterator._torchfix_gate = getattr(module, layout.gate)
                return _construct(ours, iterator, construct, args, kwargs)
            construct(args, kwargs)
        finally:
            roster.local.context = outer

    return shield.run(iterator, run) if "interrupts" in settings.fixes else run()


def _construct(
    ours: context.Context, iterator: Any, construct: Any, args: Any, kwargs: Any
) -> None:
    crew, layout = ours.crew, ours.crew.layout
    try:
        with ours:
            iterator._torchfix, ours.iterator = crew, iterator
            iterator.__class__ = _subclass(layout, type(iterator), "shutdown" not in crew.fixes)
            if not layout.context_global:
                args = (seams.Loader(layout.loader(args, kwargs), ours), *args[1:])
                kwargs = {name: value for name, value in kwargs.items() if name != "loader"}
            roster.local.context = ours
            calls.attend(crew, construct, args, kwargs)
    finally:
        if layout.pids_flag:
            setattr(iterator, layout.pids_flag, False)
        layout.after_init(iterator)
        layout.prepare_exit()
        drops.release_when_dropped(iterator, crew)


def _give_back(iterator: Any) -> None:
    iterator.__class__ = vars(type(iterator)).get("_torchfix_base", type(iterator))
    vars(iterator).pop("__del__", None)


def abandon(iterator: Any, error: BaseException) -> None:
    """The constructor has raised, and a kept traceback may hold the iterator."""
    crew = vars(iterator).get("_torchfix")
    if crew is not None:
        crew.release(context.FAILED, roster.is_interrupt(error))
    calls.tidy(error)


def _subclass(layout: Any, base: Any, ends_itself: bool) -> Any:
    base = vars(base).get("_torchfix_base", base)
    if "_torchfix_subclasses" not in vars(base):
        base._torchfix_subclasses = {}
    if ends_itself not in base._torchfix_subclasses:
        methods = _methods(layout, base)
        methods.update(layout.overrides(base, lambda self: self._torchfix.kept is not NOTHING))
        if not ends_itself and _only_shuts_down(base.__del__, layout):
            methods["__del__"] = int  # any callable that runs no bytecode: see `drops`
        same = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace = {**same, **methods, "__slots__": (), "_torchfix_base": base}
        base._torchfix_subclasses[ends_itself] = type(base)(base.__name__, (base,), namespace)
    return base._torchfix_subclasses[ends_itself]


def _methods(layout: Any, base: Any) -> Dict[str, Any]:
    def __next__(self: Any) -> Any:
        crew = outcome = None
        try:
            crew = self._torchfix
            if crew.kept is NOTHING:
                crew.shielded(crew, _advance, crew, self)
            # The program's handlers are back. Until we have returned, `except` keeps the outcome.
            outcome = [crew.kept]
            crew.kept = NOTHING
            if type(outcome[0]) is not _Failed:
                crew.interrupted = False
                return outcome[0]
            raise outcome[0].error
        except BaseException as error:
            del self
            if outcome and not (type(outcome[0]) is _Failed and outcome[0].error is error):
                crew.kept = outcome[0]  # type: ignore[union-attr]
            outcome = None
            if crew is not None and type(crew.kept) is _Failed:
                calls.tidy(crew.kept.error)
            calls.tidy(error, crew)
            raise error

    def reset(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        crew = self._torchfix
        if crew.building:
            return getattr(base, layout.reset)(self, loader, *args, **kwargs)  # type: ignore[no-any-return]
        try:
            if crew.released_at is not None or crew.pid != os.getpid():
                return _restart(layout, self, loader)
            crew.shielded(crew, calls.attend, crew, _reset, crew, self, loader, args, kwargs)
        except BaseException as error:
            del self, loader
            calls.tidy(error, crew)
            raise error

    def shut_down(self: Any) -> None:
        self._torchfix.shielded(self._torchfix, _shut_down, self._torchfix, self)

    methods: Dict[str, Any] = {"__next__": __next__, layout.shutdown: shut_down}
    if hasattr(base, "next"):  # until 1.12 an alias of the original, which would go around ours
        methods["next"] = __next__
    if layout.reset and hasattr(base, layout.reset):
        methods[layout.reset] = reset
    return methods


def _only_shuts_down(finalizer: Any, layout: Any) -> bool:
    code = code_of(finalizer)
    return code is not None and {*code.co_names} <= {layout.shutdown, "num_workers"}


def _advance(crew: Crew, iterator: Any) -> None:
    try:
        loader = crew.redo_reset and crew.redo_reset()
        if loader is not None:
            calls.attend(crew, _reset, crew, iterator, loader, (), {})
        crew.kept = calls.attend(crew, iterator._torchfix_base.__next__, iterator)
    except Exception as error:
        crew.kept = _Failed(error)


def _reset(crew: Crew, iterator: Any, loader: Any, args: Sequence[Any], kwargs: Any) -> None:
    crew.kept, crew.redo_reset = NOTHING, weakref.ref(loader)
    # torch would take those of a reset that was cut short for its own, and ours for batches.
    while crew.acknowledgements > 0:
        getattr(iterator, crew.layout.data_queue).get()
    try:
        getattr(iterator._torchfix_base, crew.layout.reset)(iterator, loader, *args, **kwargs)
    finally:
        if not crew.acknowledgements:
            crew.redo_reset = None


def _restart(layout: Any, iterator: Any, loader: Any) -> None:
    """Give a persistent loader's iterator new workers, as its own have gone."""
    init = iterator._torchfix_gate.__init__
    if not getattr(init, "_torchfix_is_open", bool)():  # `disable()` was called meanwhile
        _give_back(iterator)
    init(iterator, *layout.restart_arguments(loader))


def _shut_down(crew: Crew, iterator: Any) -> None:
    layout = crew.layout
    try:
        if "shutdown" not in crew.fixes and crew.released_at is None:
            getattr(iterator._torchfix_base, layout.shutdown)(iterator)
    finally:
        setattr(iterator, layout.shutdown_flag, True)
        crew.release(hurry=roster.is_interrupt(sys.exc_info()[1]))
