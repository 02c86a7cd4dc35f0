"""Every patch but the gate. Each one passes straight through, except for an iterator of ours."""

import multiprocessing.util
import os
from functools import partial
from typing import Any, Iterator, Tuple

import wrapt

from .._adapters.layout import locate
from .._channel import descriptors
from . import launch, methods, pin
from .roster import local


def patches(layout: Any, module: Any) -> Iterator[Tuple[Any, str, Any]]:
    """For each patch: its owner, its name, and what takes the original's place."""
    if not layout.pooled:
        gate = getattr(module, layout.gate)
        for name, method in methods.make(layout, gate).items():
            yield gate, name, method
    for name, proxy in ((layout.context_global, _Multiprocessing), (layout.signal_global, _Signal)):
        if name:
            yield module, name, proxy(vars(module)[name])
    for name in layout.queue_classes:
        yield _wrap(getattr(module, name), "__init__", partial(_queue, name))
    if layout.register_pids:
        yield _wrap(*locate(module, layout.register_pids), _register_pids)
    if os.name == "posix":
        from multiprocessing import forkserver, reduction, spawn

        yield _wrap(multiprocessing.util, "spawnv_passfds", launch.spawn)
        yield _wrap(spawn, "get_preparation_data", launch.prepare)
        yield _wrap(forkserver, "connect_to_new_process", launch.connect_to_server)
        yield reduction, "DupFd", descriptors.collecting(reduction.DupFd)


def pin_patches(layout: Any, module: Any) -> Iterator[Tuple[Any, str, Any]]:
    """For each iterator: it reads what our wrapper passes on, so a replaced loop needs one too."""
    if layout.pin_loop:
        owner, name = locate(module, layout.pin_loop)
        if getattr(vars(owner)[name], "_self_wrapper", None) is not pin.loop:
            yield _wrap(owner, name, pin.loop)


def _wrap(owner: Any, name: str, wrapper: Any) -> Tuple[Any, str, Any]:
    return owner, name, wrapt.FunctionWrapper(vars(owner)[name], wrapper)


def _register_pids(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Keep our workers from torch's SIGCHLD handler, which raises into whatever code runs.

    That handler is still installed: it replaces an ignored SIGCHLD, and programs depend on that.
    """
    if local.context is None or not local.context.crew.children:
        return wrapped(*args, **kwargs)
    local.context.workers_started()
    crew = local.context.crew
    if "dead_worker" in crew.fixes:
        return None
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

    @property
    def multiprocessing_context(self) -> Any:
        return local.context or self.__wrapped__.multiprocessing_context
