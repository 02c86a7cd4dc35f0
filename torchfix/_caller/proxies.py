"""The ways by which a constructor gets our context. Outside one, each passes straight through."""

from typing import Any, Dict, Sequence

import wrapt

from .._base.patch import Site, wrapper
from . import context


class Loader(wrapt.ObjectProxy):  # type: ignore[misc]
    """The loader as its iterator's constructor sees it."""

    @property
    def multiprocessing_context(self) -> object:
        return context.current() or self.__wrapped__.multiprocessing_context


def _from_context(name: str) -> property:
    return property(lambda self: getattr(context.current() or self.__wrapped__, name))


class _Multiprocessing(wrapt.ObjectProxy):  # type: ignore[misc]
    Queue, SimpleQueue, Event, Process, Pool = map(
        _from_context, ("Queue", "SimpleQueue", "Event", "Process", "Pool")
    )


def multiprocessing(site: Site) -> object:
    """For the module global from which old releases make their queues and processes."""
    return _Multiprocessing(site.original)


@wrapper
def register_pids(
    wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]
) -> object:
    """Keep our workers from torch's SIGCHLD handler, which raises into whatever code runs.

    That handler is still installed. It replaces an ignored SIGCHLD, and programs depend on that.
    """
    ours = context.current()
    if isinstance(ours, context.Context) and ours.group.workers:
        ours.workers_started()
        if ours.group.config.fixes.dead_worker:
            return None
        ours.group.note_pids_registered(args[0])
    return wrapped(*args, **kwargs)
