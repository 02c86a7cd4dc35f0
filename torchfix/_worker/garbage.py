"""Keep a forked worker's cycle collector off the objects that it has inherited.

Some of them are garbage that the main process has yet to collect. Their finalizers expect its GPU
context and its threads, so in a worker they abort or wait for ever.

A pass can begin in a fork hook, before any code of ours runs in the worker. So the worker inherits
a callback, which freezes first. Freezing or disabling in the main process would change when that
one collects.
"""

import gc
import os
from _thread import get_ident
from contextlib import contextmanager, suppress
from typing import Iterator, Optional


def obstacle() -> Optional[str]:
    if not hasattr(os, "fork"):
        return "workers are never forked here, so they inherit nothing"
    return None if hasattr(gc, "freeze") else "it needs gc.freeze, which came with Python 3.7"


class _FreezeInChild:
    def __init__(self) -> None:
        self._pid, self._thread = os.getpid(), get_ident()

    def __call__(self, phase: str, info: object) -> None:
        if os.getpid() != self._pid and get_ident() == self._thread:  # Other threads may fork too.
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


def freeze() -> None:
    """A worker calls this first. It does nothing unless `forking` has asked for it."""
    for callback in [each for each in gc.callbacks if type(each) is _FreezeInChild]:
        gc.freeze()
        gc.callbacks.remove(callback)
