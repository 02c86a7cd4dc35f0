"""Run the framework's constructor so that its workers are ours."""

from typing import Type

from .._base.config import Config
from .._base.deferral import deferral
from .._base.layout import Construction, Layout
from .._base.protocols import ProcessContext
from .._base.settings import Settings
from .._channel import requests
from .._reports import loaders, log
from . import calls, context, finalizers, launch, proxies, registry, stopping
from .context import Context
from .state import ATTRIBUTE, IteratorState, state_of


class Constructor:
    """What the gate calls for a loader with workers."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._build = layout, layout.load()

    def run(self, call: Construction) -> None:
        settings = Settings()
        if "interrupts" in settings.fixes:
            return deferral.run(call.instance, self._run, call, settings)
        self._run(call, settings)

    def _run(self, call: Construction, settings: Settings) -> None:
        registry.forget_inherited()
        log.use_file(settings.log_file)
        if "stall_report" in settings.fixes:
            requests.accept()
        chosen, outer = context.choose(self._layout, call, settings), context.current()
        try:
            context.use(None)  # A sampler may build a loader inside another's constructor.
            if chosen is None:
                call.init(*call.args, **call.kwargs)
            else:
                self._build(call, *chosen)
        finally:
            context.use(outer)

    def abandon(self, iterator: object, error: BaseException) -> None:
        """`run` has raised, and a kept traceback may hold the iterator."""
        calls.strip_frames(error)
        state = state_of(iterator)
        if state is not None:
            state.group.request_stop(launch.FAILED)
            stopping.stop(state.supervisor)


def build(
    call: Construction, real: ProcessContext, config: Config, kind: Type[Context] = Context
) -> None:
    """Build an iterator that starts its own workers."""
    layout, iterator, args, kwargs = config.layout, call.instance, call.args, call.kwargs
    gate = getattr(call.module, layout.gate)
    can_skip_del = finalizers.can_skip_del(type(iterator), gate, layout.shutdown)
    # A fork ends the supervisor's thread again, so start that first only if a wait can come first.
    may_wait_first = config.method != "fork" or not layout.starts_workers_at_once(call.loader)
    ours = kind(real, config, call)
    group = ours.group
    group.add_owner(iterator)
    group.add_owner(layout.loader(call))
    try:
        with ours:
            if may_wait_first:
                ours.supervisor.start()
            state = IteratorState(iterator, gate, ours.supervisor, ours.sent)
            setattr(iterator, ATTRIBUTE, state)
            ours.iterator = iterator
            ours.recipes = state.recipes if layout.can_replace(call) else None
            if can_skip_del:
                layout.skip_exit_hook(iterator)
            if not layout.context_global:
                args = (proxies.Loader(call.loader), *args[1:])
                kwargs = {name: value for name, value in kwargs.items() if name != "loader"}
            context.use(ours)
            calls.attend(group, lambda: call.init(*args, **kwargs))
        if not group.workers:
            reason = f"{type(iterator).__name__} starts its workers in a way of its own"
            loaders.note_stock(layout.kind, reason)
    finally:
        if group.workers:
            if layout.pids_flag:
                setattr(iterator, layout.pids_flag, False)
            layout.after_init(iterator)
            instead_of_del = can_skip_del and group.config.fixes.shutdown
            finalizers.stop_when_dropped(iterator, ours.supervisor, instead_of_del)
        else:  # It has failed early, or has started its workers in a way that we do not know.
            vars(iterator).pop(ATTRIBUTE, None)
            stopping.stop(ours.supervisor)
