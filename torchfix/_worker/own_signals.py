"""Tell a signal that a worker sends to itself from one that is sent to the whole job.

A dataset's watchdog calls `_thread.interrupt_main` or `os.kill`, and expects the handler that the
worker has inherited. Python does not tell a handler who sent its signal, so in a worker those
functions are wrapped.
"""

import _thread
import os
import signal
import sys
from functools import lru_cache, wraps
from types import ModuleType
from typing import Callable, Dict, List

_SENDERS = {
    name: getattr(module, name)
    for module, name in (
        (_thread, "interrupt_main"),
        (os, "kill"),
        (signal, "pthread_kill"),
        (signal, "raise_signal"),
    )
    if hasattr(module, name)
}
_globals_of = vars(ModuleType)["__dict__"].__get__  # `vars` would load a lazy module.


def find() -> List[str]:
    """The modules that have those functions, also by `from _thread import interrupt_main`.

    The main process does this for a forked worker, which would copy a page for each module.
    """
    return ["__main__", *_scan(len(sys.modules))]


@lru_cache(maxsize=1)
def _scan(module_count: int) -> List[str]:
    return [name for name in list(sys.modules) if not _globals(name).keys().isdisjoint(_SENDERS)]


def _globals(name: str) -> Dict[str, object]:
    module = sys.modules.get(name)
    return _globals_of(module) if issubclass(type(module), ModuleType) else {}


def watch(modules: List[str], announce: Callable[[int], None]) -> None:
    """Have those functions call `announce` before they signal this process."""

    def announcing(name: str) -> Callable[..., object]:
        send = _SENDERS[name]

        @wraps(send)
        def wrapper(*args: int) -> object:
            if name != "kill" or args[:1] == (os.getpid(),):
                announce(args[-1] if args else signal.SIGINT)
            return send(*args)

        return wrapper

    wrappers = {name: announcing(name) for name in _SENDERS}
    for names in map(_globals, modules):
        for name, send in _SENDERS.items():
            if names.get(name) is send:
                names[name] = wrappers[name]
