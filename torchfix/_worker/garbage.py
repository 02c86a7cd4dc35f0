"""Keep a forked worker's cycle collector off the objects that it has inherited.

Some of them are garbage that the main process has yet to collect. Their finalizers expect its GPU
context and its threads, so in a worker they abort or wait for ever. `gc.freeze` hides them.

But it hides them from `gc.get_objects` too, with which a `worker_init_fn` finds the generators to
reseed, and from `gc.collect`. So the worker freezes only when that function has returned, and until
then no pass starts by itself.

A pass can also begin in a fork hook, before any code of ours runs in the worker. For that time the
worker inherits a callback, which freezes first. Freezing or disabling in the main process would
change when that one collects.
"""

import gc
import os
from _thread import get_ident
from contextlib import contextmanager, suppress
from typing import Iterator, Optional

_threshold: Optional[int] = None  # the program's, while the collector is paused


def obstacle() -> Optional[str]:
    if not hasattr(os, "fork"):
        return "workers are never forked here, so they inherit nothing"
    return None if hasattr(gc, "freeze") else "it needs gc.freeze, which came with Python 3.7"


class _FreezeInChild:
    def __init__(self) -> None:
        self.pid, self.thread, self.has_frozen = os.getpid(), get_ident(), False

    def __call__(self, phase: str, info: object) -> None:
        if os.getpid() != self.pid and get_ident() == self.thread:  # Other threads may fork too.
            self.has_frozen = True
            gc.freeze()


@contextmanager
def forking(is_wanted: bool) -> Iterator[None]:
    """The main process forks a worker inside this block."""
    callback = _FreezeInChild()
    try:
        if is_wanted and not obstacle():
            gc.callbacks.append(callback)
        yield
    finally:
        with suppress(ValueError):
            gc.callbacks.remove(callback)


def pause() -> None:
    """A worker calls this first. It does nothing unless `forking` has asked for it."""
    global _threshold
    ours = [each for each in gc.callbacks if type(each) is _FreezeInChild]
    if ours:
        # With `gc.disable`, we could not tell later whether `worker_init_fn` has called that too.
        _threshold = gc.get_threshold()[0]
        gc.set_threshold(0)
        gc.callbacks[:] = [each for each in gc.callbacks if each not in ours]
        if any(each.has_frozen for each in ours):
            gc.unfreeze()
        os.register_at_fork(after_in_child=freeze)  # That function may fork a helper.


def freeze() -> None:
    """A worker calls this when `worker_init_fn` has returned."""
    global _threshold
    if _threshold is not None:
        gc.freeze()
        gc.set_threshold(gc.get_threshold()[0] or _threshold)
        _threshold = None
