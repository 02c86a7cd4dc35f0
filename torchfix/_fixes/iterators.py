"""Run the framework's constructor for an iterator with workers, and give it a crew."""

import weakref
from typing import Any

from .._base import settings as base_settings
from .._base import shield
from . import calls, context, drops, leaving, methods, pool, roster, seams


def build(layout: Any, module: Any, iterator: Any, init: Any, args: Any, kwargs: Any) -> None:
    """Run the framework's constructor `init` with a context of ours."""
    settings = base_settings.read()

    def construct(args: Any, kwargs: Any) -> None:
        init.__get__(iterator)(*args, **kwargs)

    def run() -> None:
        roster.forget_inherited()
        real, by_setting = context.choose(layout, module, layout.loader(args, kwargs), settings)
        outer, roster.local.context = roster.local.context, None
        try:
            if real is not None and layout.pooled:
                roster.local.context = pool.Maker(layout, settings, real, by_setting, iterator)
            elif real is not None:
                size = layout.worker_count(args, kwargs)
                ours = context.begin(layout, settings, size, real, by_setting, iterator)
                ours.crew.gate = getattr(module, layout.gate)
                return _construct(ours, iterator, construct, args, kwargs)
            construct(args, kwargs)
        finally:
            roster.local.context = outer

    return shield.run(iterator, run) if "interrupts" in settings.fixes else run()


def _construct(
    ours: context.Context, iterator: Any, construct: Any, args: Any, kwargs: Any
) -> None:
    crew, layout = ours.crew, ours.crew.layout
    ends_alone = _ends_alone(iterator, layout, crew.gate)
    # A fork ends the keeper's thread again, so it runs before one only if a wait can come first.
    is_quick = layout.starts_workers_at_once(layout.loader(args, kwargs))
    ours.watches_from_start = crew.method != "fork" or not is_quick
    try:
        with ours:
            iterator._torchfix, ours.iterator = crew, iterator
            crew.iterator = weakref.ref(iterator)
            if ends_alone:
                layout.skip_exit_hook(iterator)
            if not layout.context_global:
                args = (seams.Loader(layout.loader(args, kwargs)), *args[1:])
                kwargs = {name: value for name, value in kwargs.items() if name != "loader"}
            roster.local.context = ours
            calls.attend(crew, construct, args, kwargs)
    finally:
        if crew.children:
            if layout.pids_flag:
                setattr(iterator, layout.pids_flag, False)
            layout.after_init(iterator)
            layout.prepare_exit()
            drops.stop_when_dropped(iterator, crew, ends_alone and "shutdown" in crew.fixes)
        else:  # it has failed early, or has started its workers in a way that we do not know
            vars(iterator).pop("_torchfix", None)
            leaving.stop(crew)


def _ends_alone(iterator: Any, layout: Any, gate: Any) -> bool:
    """Whether no code of the program's would run if the iterator's `__del__` did."""
    kind = type(iterator)
    return all(
        getattr(kind, name) is getattr(gate, name)
        and methods.is_frameworks(getattr(gate, name), gate)
        for name in (layout.shutdown, drops.ATTRIBUTE)
    ) and (kind.__del__ is gate.__del__ and type(kind.__del__) is drops.Finalizer)


def abandon(iterator: Any, error: BaseException) -> None:
    """The constructor has raised, and a kept traceback may hold the iterator."""
    calls.tidy(error)
    crew = vars(iterator).get("_torchfix")
    if crew is not None:
        crew.release(context.FAILED)
        leaving.stop(crew)
