"""Every patch but the gate. Each one passes straight through, except for an iterator of ours."""

import multiprocessing.util
import os
from functools import partial
from typing import Any, Callable, Iterator, Tuple

import wrapt

from .._adapters.layout import locate
from . import descriptors, launch, pin
from .roster import local


def patches(layout: Any, module: Any) -> Iterator[Tuple[Any, str, Callable[[Any], Any]]]:
    """For each patch: its owner, its name, and what makes it from the original."""
    if layout.context_global:
        yield module, layout.context_global, _Multiprocessing
    if layout.signal_global:
        yield module, layout.signal_global, _Signal
    for name in layout.queue_classes:
        yield getattr(module, name), "__init__", _with(partial(_queue, name))
    if layout.pin_loop:
        yield (*locate(module, layout.pin_loop), _with(pin.loop))
    for dotted in layout.sigchld_calls:
        yield (*locate(module, dotted), _with(_sigchld))
    if os.name == "posix":
        from multiprocessing import forkserver, resource_sharer

        yield multiprocessing.util, "spawnv_passfds", _with(launch.spawn)
        yield forkserver, "connect_to_new_process", _with(launch.connect_to_server)
        if descriptors.SUPPORTED:
            yield resource_sharer.DupFd, "detach", _with(descriptors.detach)


def _with(wrapper: Any) -> Callable[[Any], Any]:
    return lambda original: wrapt.FunctionWrapper(original, wrapper)


def _sigchld(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep our workers from torch's SIGCHLD handler, which raises into whatever code runs."""
    if local.context is None:
        return wrapped(*args, **kwargs)
    local.context.workers_started()
    crew = local.context.crew
    if "dead_worker" in crew.fixes:
        return None
    if args:
        crew.registered = args[0]
    return wrapped(*args, **kwargs)


def _queue(name: str, wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if local.context is None:
        return wrapped(*args, **kwargs)
    # The class's name must stay as it is, for its own `super(Queue, self)`.
    ours = getattr(local.context, name)()
    instance.__class__, instance.__dict__ = type(ours), vars(ours)
    return None


def _from_context(name: str) -> property:
    return property(lambda self: getattr(local.context or self.__wrapped__, name))


class _Multiprocessing(wrapt.ObjectProxy):  # type: ignore[misc]
    """The module global from which old releases make their queues and processes."""

    Queue, SimpleQueue, Event, Process, Pool = map(
        _from_context, ("Queue", "SimpleQueue", "Event", "Process", "Pool")
    )


class _Signal(wrapt.ObjectProxy):  # type: ignore[misc]
    def signal(self, signum: int, handler: Any) -> Any:
        return None if local.context else self.__wrapped__.signal(signum, handler)


class Loader(wrapt.ObjectProxy):  # type: ignore[misc]
    """The loader as its iterator's constructor sees it."""

    def __init__(self, loader: Any, context: Any) -> None:
        super().__init__(loader)
        self._self_context = context

    @property
    def multiprocessing_context(self) -> Any:
        return self._self_context
